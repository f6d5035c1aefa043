"""The endpoint in era legacy. The SDK keeps the sessions, with their cap, idle timeout and owners."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.protocol.inspector import RequestInspector
from ferrule.protocol.methods import method_info
from ferrule.settings import Settings
from ferrule.transport.http.in_flight import InFlight
from ferrule.transport.http.reply import Reply
from ferrule.transport.http.responses import SESSION, Refusal, not_allowed, request_id, unavailable


class SessionCall(Reply):
    """In a session a disconnect is not a cancellation. The call keeps its slot, up to the idle timeout."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        super().__init__(scope, receive, send, settings.subscription_keepalive_seconds)
        self._linger = settings.session_timeout_ms / 1000

    def _on_disconnect(self) -> None:
        self._http.disconnected = True
        self._cancel_scope.deadline = min(self._cancel_scope.deadline, anyio.current_time() + self._linger)


class GetStream(Reply):
    """A stream opened by GET. It ends as if by a disconnect, which is how the SDK frees what it holds."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, settings: Settings, *, closing: bool
    ) -> None:
        super().__init__(scope, receive, send, settings.subscription_keepalive_seconds)
        if not self._accepts.events:
            raise Refusal(406, "Accept must allow text/event-stream for GET.")
        if closing:
            raise unavailable("The server is shutting down.")
        self._over = asyncio.Event()

    def cancel(self) -> None:
        """End the stream."""
        self._over.set()

    def on_shutdown(self) -> None:
        """End the stream, since no call depends on it."""
        self.cancel()

    async def _disconnect(self) -> None:
        await self._over.wait()


def session_call(in_flight: InFlight, session: str, request: str | int) -> tuple[str, str]:
    """The SDK routes responses by the text of the id, so a second 0 or "0" would take the first's."""
    call = (session, str(request))
    if call in in_flight.calls:
        raise Refusal(400, "A request with this id is still in flight in this session.")
    return call


class SessionEndpoint:
    """Hands each request to the SDK's session manager."""

    def __init__(
        self,
        server: Server[Any],
        settings: Settings,
        inspector: RequestInspector,
        in_flight: InFlight,
        closing: asyncio.Event,
    ) -> None:
        self._settings = settings
        self._inspector = inspector
        self._closing = closing
        self._in_flight = in_flight
        self._manager = StreamableHTTPSessionManager(
            server,
            session_idle_timeout=settings.session_timeout_ms / 1000,
            max_sessions=settings.max_sessions,
        )

    def running(self) -> AbstractAsyncContextManager[None]:
        """The lifespan of the SDK's session manager."""
        return self._manager.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a message, a session's stream or the end of a session."""
        if scope["method"] not in ("GET", "POST", "DELETE"):
            raise not_allowed("GET, POST, DELETE")
        state: HttpState = scope[HTTP_STATE]
        call: object = None
        message = state.message or {}
        method, params = method_info(message.get("method")), message.get("params") or {}
        if method.target:
            await self._inspector.load(method, params)
        if (session := state.headers.get(SESSION)) is not None:
            state.session = session.decode("latin-1")
            if (request := request_id(state.message)) is not None:
                call = session_call(self._in_flight, state.session, request)
        elif not method.handshake:
            raise Refusal(400, "The Mcp-Session-Id header is missing. Begin with initialize.")
        if scope["method"] == "GET":
            # Nothing is kept to resume from, and the SDK would send no response at all.
            scope["headers"] = [pair for pair in scope["headers"] if pair[0] != b"last-event-id"]
            reply: Reply = GetStream(scope, receive, send, self._settings, closing=self._closing.is_set())
        else:
            reply = SessionCall(scope, receive, send, self._settings)
            state.may_emit = self._inspector.may_emit(method, params)
        await self._in_flight.serve(reply, self._manager.asgi_app.app, scope, call)
