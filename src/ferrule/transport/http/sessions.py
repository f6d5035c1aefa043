"""The endpoint in era legacy. The SDK keeps the sessions, with their cap, idle timeout and owners."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import anyio
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from ferrule.protocol.exchange import EXCHANGE, Exchange
from ferrule.transport.http.reply import Reply
from ferrule.transport.http.responses import SESSION, Refusal, not_allowed, request_id, unavailable
from ferrule.transport.http.traffic import Traffic

if TYPE_CHECKING:
    from ferrule.runtime import Runtime


class SessionCall(Reply):
    """In a session a disconnect is not a cancellation. The call keeps its slot, up to the idle timeout."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, runtime: "Runtime") -> None:
        super().__init__(scope, receive, send, runtime.settings.subscription_keepalive_seconds)
        self._linger = runtime.settings.session_timeout_ms / 1000

    def _leave(self) -> None:
        self._cancel_scope.deadline = min(self._cancel_scope.deadline, anyio.current_time() + self._linger)


class Standing(Reply):
    """A stream opened by GET. It ends as if by a disconnect, which is how the SDK frees what it holds."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, runtime: "Runtime") -> None:
        super().__init__(scope, receive, send, runtime.settings.subscription_keepalive_seconds)
        if not self._accepts.events:
            raise Refusal(406, "Accept must allow text/event-stream for GET.")
        if runtime.closing.is_set():
            raise unavailable("The server is shutting down.")
        self._over = asyncio.Event()

    def cancel(self) -> None:
        self._over.set()

    def wind_down(self) -> None:
        self.cancel()

    async def _disconnect(self) -> None:
        await self._over.wait()


def session_call(traffic: Traffic, session: str, request: str | int) -> tuple[str, str]:
    """The SDK routes responses by the text of the id, so a second 0 or "0" would take the first's."""
    call = (session, str(request))
    if call in traffic.calls:
        raise Refusal(400, "A request with this id is still in flight in this session.")
    return call


class Sessions:
    def __init__(self, runtime: "Runtime", traffic: Traffic) -> None:
        self._runtime = runtime
        self._traffic = traffic
        self._manager = StreamableHTTPSessionManager(
            runtime.server,
            session_idle_timeout=runtime.settings.session_timeout_ms / 1000,
            max_sessions=runtime.settings.max_sessions,
        )

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._manager.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in ("GET", "POST", "DELETE"):
            raise not_allowed("GET, POST, DELETE")
        exchange: Exchange = scope[EXCHANGE]
        call: object = None
        if (session := exchange.headers.get(SESSION)) is not None:
            exchange.session = session.decode("latin-1")
            if (request := request_id(exchange.message)) is not None:
                call = session_call(self._traffic, exchange.session, request)
        elif (exchange.message or {}).get("method") != "initialize":
            raise Refusal(400, "The Mcp-Session-Id header is missing. Begin with initialize.")
        if scope["method"] == "GET":
            # Nothing is kept to resume from, and the SDK would send no response at all.
            scope["headers"] = [pair for pair in scope["headers"] if pair[0] != b"last-event-id"]
        reply = (Standing if scope["method"] == "GET" else SessionCall)(scope, receive, send, self._runtime)
        await self._traffic.carry(reply, self._manager.asgi_app.app, scope, call)
