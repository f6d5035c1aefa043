"""An app that runs in the client's own process, and is reached through its HTTP layers with no socket."""

import asyncio
import contextlib
import contextvars
import itertools
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx2
from starlette.types import ASGIApp, Message, Scope

from ferrule.app import App
from ferrule.auth import InvalidToken
from ferrule.caller import Caller
from ferrule.errors import ToolError
from ferrule.settings import Auth, SignIn
from ferrule.store import Store


class InProcessServer(httpx2.AsyncBaseTransport):
    """Replicas that take requests in turn. They accept the tokens issued here, and those of `auth`.

    httpx2's own ASGI transport would hold a response back until it ends.
    """

    def __init__(
        self, app: App, store: Store, auth: Auth, flags: Mapping[str, Any], replicas: int = 1
    ) -> None:
        self._callers: dict[str, Caller] = {}
        auth = auth.model_copy(update={"verifiers": (self, *auth.verifiers)})
        flags = {"run_tasks": True, **flags, "auth": auth, "sign_in": SignIn()}
        self.replicas = [app.replica(store, **flags) for _ in range(replicas)]
        for replica in self.replicas:
            replica.runtime.use_provider_tokens(_stand_in_token)
        self.runtime = self.replicas[0].runtime
        self.url = httpx2.URL(self.runtime.resource_uri).copy_with(path=self.runtime.settings.path)
        self._turns = itertools.cycle(self.replicas)

    def issue_token(self, caller: Caller) -> str:
        """A bearer token that stands for `caller`."""
        token = secrets.token_hex(16)
        self._callers[token] = caller
        return token

    async def verify(self, token: str) -> Caller:
        """The caller that `issue_token` gave this token for."""
        if token not in self._callers:
            raise InvalidToken
        return self._callers[token]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the replicas, and shut them down after the block."""
        stack = contextlib.AsyncExitStack()
        try:
            for replica in self.replicas:
                await stack.enter_async_context(replica.runtime.running())
                await stack.enter_async_context(replica.serving())
            for replica in self.replicas:
                stack.callback(replica.runtime.begin_shutdown)
            yield
        finally:
            # As in any shutdown: the client's failure is not thrown into the app's lifespan hooks.
            await stack.aclose()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Pass a request to the next replica, and return as soon as its response starts."""
        stream = _ResponseStream(next(self._turns), _scope(request), await request.aread())
        try:
            start = await stream.next_message()
        except BaseException:
            await stream.aclose()
            raise
        return httpx2.Response(start["status"], headers=start.get("headers", []), stream=stream)


async def _stand_in_token(caller: Caller | None) -> str:
    if caller is None:
        raise ToolError("This needs a user who has signed in.")
    return f"provider-token-for-{caller.subject}"


class _ResponseStream(httpx2.AsyncByteStream):
    def __init__(self, app: ASGIApp, scope: Scope, body: bytes) -> None:
        self._unread = [{"type": "http.request", "body": body}]
        self._sent: asyncio.Queue[Message | None] = asyncio.Queue()
        self._disconnected = asyncio.Event()

        async def serve() -> None:
            await app(scope, self._receive, self._sent.put)

        # A server sees none of its client's context variables.
        self._serving = asyncio.create_task(serve(), context=contextvars.Context())
        self._serving.add_done_callback(lambda _: self._sent.put_nowait(None))

    async def _receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def next_message(self) -> Message:
        if (message := await self._sent.get()) is None:
            self._serving.result()
            raise httpx2.RemoteProtocolError("The app ended without finishing its response.")
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            message = await self.next_message()
            yield message.get("body", b"")
            if not message.get("more_body"):
                return

    async def aclose(self) -> None:
        self._disconnected.set()


def _scope(request: httpx2.Request) -> Scope:
    url = request.url
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": url.scheme,
        "path": url.path,
        "raw_path": url.raw_path.partition(b"?")[0],
        "query_string": url.query,
        "root_path": "",
        "headers": [(name.lower(), value) for name, value in request.headers.raw],
        "client": ("127.0.0.1", 0),
        "server": (url.host, url.port),
    }
