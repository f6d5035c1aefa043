"""The HTTP+SSE transport of 2024-11-05: one GET stream carries every response of a session."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from typing import Any

import pydantic_core
from mcp.server.lowlevel import Server
from mcp.server.runner import serve_loop
from mcp.server.sse import SseServerTransport
from starlette.datastructures import QueryParams
from starlette.types import Message, Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.settings import Settings
from ferrule.transport.http.in_flight import InFlight
from ferrule.transport.http.reply import Reply, data_of
from ferrule.transport.http.responses import Refusal, not_allowed, request_id, unavailable
from ferrule.transport.http.sessions import GetStream, session_call


class _Stream(GetStream):
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, settings: Settings, *, closing: bool
    ) -> None:
        super().__init__(scope, receive, send, settings, closing=closing)
        self.session = ""
        self.calls: set[tuple[str, str]] = set()

    def on_shutdown(self) -> None:
        if not self.calls:
            self.cancel()


class OldSse:
    """The two endpoints of that transport."""

    def __init__(
        self,
        server: Server[Any],
        settings: Settings,
        in_flight: InFlight,
        closing: asyncio.Event,
        messages_path: str,
    ) -> None:
        self._server = server
        self._settings = settings
        self._closing = closing
        self._in_flight = in_flight
        # The body has been measured already.
        self._transport = SseServerTransport(messages_path, max_request_body_size=sys.maxsize)
        self._streams: dict[str, _Stream] = {}
        self._free_slots = settings.max_sessions
        self._lifespan_state: Any = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The lifespan of the SDK's server."""
        async with self._server.lifespan(self._server) as self._lifespan_state:
            yield

    async def stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve `GET /sse`: one session, for as long as the stream is open."""
        if scope["method"] != "GET":
            raise not_allowed("GET")
        if not self._free_slots:
            raise unavailable("Too many open sessions (MCP_MAX_SESSIONS).")
        stream = _Stream(scope, receive, send, self._settings, closing=self._closing.is_set())

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            async def observe(message: Message) -> None:
                frame: bytes = message.get("body", b"")
                if frame.startswith(b"event: endpoint"):
                    stream.session = data_of(frame).rpartition(b"=")[2].decode()
                    self._streams[stream.session] = stream
                await send(message)
                if frame.startswith(b"event: message"):
                    sent = pydantic_core.from_json(data_of(frame))
                    if "method" not in sent:
                        self._release(stream, sent["id"])

            async with self._transport.connect_sse(scope, receive, observe) as (reader, writer):
                await serve_loop(self._server, reader, writer, lifespan_state=self._lifespan_state)

        self._free_slots -= 1
        try:
            await self._in_flight.serve(stream, serve, scope, None)
        finally:
            self._free_slots += 1
            self._streams.pop(stream.session, None)
            self._in_flight.calls -= stream.calls

    async def messages(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a POST. Its response comes on the session's stream."""
        state: HttpState = scope[HTTP_STATE]
        if (message := state.message) is None:
            raise not_allowed("POST")
        stream = self._streams.get(QueryParams(scope["query_string"]).get("session_id", ""))
        if stream is None:
            raise Refusal(404, "Session not found.")
        state.session = stream.session
        accepted = False

        async def observe(response: Message) -> None:
            nonlocal accepted
            accepted = accepted or response.get("status") == 202
            await send(response)

        # Whatever this POST accepts, the session has its stream.
        state.headers[b"accept"] = b"*/*"
        reply = Reply(scope, receive, observe, self._settings.subscription_keepalive_seconds)
        if (request := request_id(message)) is not None:
            call = session_call(self._in_flight, stream.session, request)
            self._in_flight.admit(call)
            stream.calls.add(call)
        try:
            await self._in_flight.serve(reply, self._transport.handle_post_message, scope, None)
        finally:
            if request is not None and not accepted:
                self._release(stream, request)
        if accepted and message.get("method") == "notifications/cancelled":
            self._release(stream, (message.get("params") or {}).get("requestId"))

    def _release(self, stream: _Stream, request: object) -> None:
        call = (stream.session, str(request))
        stream.calls.discard(call)
        self._in_flight.calls.discard(call)
