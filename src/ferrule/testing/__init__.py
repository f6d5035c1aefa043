"""Test an app in process, over the real wire code, and test a store of your own."""

from typing import TYPE_CHECKING, Any

from ferrule.client.connection import RequestError
from ferrule.testing.async_client import AsyncClient, AsyncTask
from ferrule.testing.client import Client, Task
from ferrule.testing.reply import Progress, Question, Reply

if TYPE_CHECKING:
    from ferrule.testing.contract import StoreContract as StoreContract

__all__ = ["AsyncClient", "AsyncTask", "Client", "Progress", "Question", "Reply", "RequestError", "Task"]


def __getattr__(name: str) -> Any:
    # The contract needs pytest, and the clients do not.
    if name == "StoreContract":
        from ferrule.testing.contract import StoreContract

        return StoreContract
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
