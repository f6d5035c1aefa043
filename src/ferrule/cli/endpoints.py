"""From a TARGET to something that speaks MCP: a URL as it is, or an app started in this process."""

import contextlib
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import click
import httpx2

from ferrule.caller import Caller
from ferrule.cli import targets
from ferrule.cli.connection import Endpoint
from ferrule.cli.text import printable, stdout_reserved

if TYPE_CHECKING:
    from ferrule.app import App


class _Trusting:
    """Vouches for one caller. It is safe only because no socket leads to its app."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def verify(self, token: str) -> Caller:
        return self._caller


def endpoint_for(
    target: str, token: str | None, user: str | None, scopes: Iterable[str]
) -> AbstractAsyncContextManager[Endpoint]:
    granted = frozenset(re.findall(r"[^\s,]+", " ".join(scopes)))
    if targets.is_url(target):
        if user or granted:
            raise click.UsageError("--as and --scope are for a file. A URL takes --token.")
        return contextlib.nullcontext(remote(target, token))
    if click.get_current_context().get_parameter_source("token") is click.ParameterSource.COMMANDLINE:
        raise click.UsageError("--token is for a URL. A file takes --as and --scope.")
    if granted and not user:
        raise click.UsageError("Scopes belong to a user. Add --as USER.")
    with stdout_reserved():
        app = targets.load_app(target)
    return in_process(app, Caller(user, scopes=granted) if user else None)


def remote(url: str, token: str | None) -> Endpoint:
    """The token may be as people paste it: with space around it, or with the word Bearer."""
    try:
        parsed = httpx2.URL(url.strip())
    except httpx2.InvalidURL as error:
        raise click.UsageError(printable(f"That is not a valid URL: {error}.")) from None
    if not parsed.host or not 0 < (parsed.port or 80) < 65536:
        raise click.UsageError("That is not a valid URL: it needs a host, and any port must be 1 to 65535.")
    words = (token or "").split()
    if len(words) == 2 and words[0].lower() == "bearer":
        del words[0]
    if len(words) > 1 or not all(word.isascii() and word.isprintable() for word in words):
        raise click.UsageError("A token is one word of ASCII characters.")
    return Endpoint(str(parsed), words[0] if words else None)


@contextlib.asynccontextmanager
async def in_process(app: "App", caller: Caller | None = None) -> AsyncIterator[Endpoint]:
    from ferrule.settings import Auth, SignIn
    from ferrule.store.memory import MemoryStore
    from ferrule.testing.transport import StreamingTransport

    replica = app.replica(
        # On the app's own store, this process would take up everybody's queued tasks.
        store=MemoryStore(),
        run_tasks=True,
        task_poll_interval_ms=50,
        shutdown_grace_seconds=1,
        auth=Auth(verifiers=(_Trusting(caller or Caller("")),), required=False),
        sign_in=SignIn(),
    )
    url = f"http://localhost{replica.runtime.settings.path}"
    stack = contextlib.AsyncExitStack()
    try:
        await stack.enter_async_context(replica.runtime.running())
        await stack.enter_async_context(replica.serving())
        yield Endpoint(url, "local" if caller else None, StreamingTransport(replica))
    finally:
        # As in any shutdown: a failure of the command is not thrown into the app's lifespan hooks.
        await stack.aclose()
