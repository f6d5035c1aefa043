"""What the HTTP layers learn about a request, for the layers and handlers further in."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ferrule.caller import Caller

HTTP_STATE = "ferrule.http_state"
"""The key of the `HttpState` in the ASGI scope."""

current_caller: ContextVar[Caller | None] = ContextVar("ferrule.caller", default=None)
"""Who sent the request that is being served."""


@dataclass(slots=True)
class HttpState:
    """One HTTP request, or one message of a batch."""

    caller: Caller | None = None
    message: dict[str, Any] | None = None
    """The JSON-RPC message in the body, once it is read."""
    session: str | None = None
    """The id of the server-side session, in era legacy."""
    disconnected: bool = False
    """Whether the client has hung up on a call in its session, which goes on."""
    capabilities: dict[str, Any] | None = None
    """What a 2025 client declared in its handshake."""
    ask: Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]] | None = None
    """Sends a request to a 2025 client with no session, and returns its result or raises `MCPError`."""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    """The request's headers by lower-case name. Repeated ones are joined with commas."""
    body: bytes = b""
    streams: bool = True
    """Whether the client takes an event stream, and so can be sent anything before the result."""
    may_emit: bool = False
    """Whether the handler can send anything before the result."""
    echo: tuple[tuple[bytes, bytes], ...] = ()
    """Headers for the response."""
