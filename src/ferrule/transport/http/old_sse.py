"""The HTTP+SSE transport of 2024-11-05: one GET stream carries every response of a session."""

import contextlib
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import pydantic_core
from mcp.server.runner import serve_loop
from mcp.server.sse import SseServerTransport
from starlette.datastructures import QueryParams
from starlette.types import Message, Receive, Scope, Send

from ferrule.protocol.exchange import EXCHANGE, Exchange
from ferrule.transport.http.reply import Reply, data_of
from ferrule.transport.http.responses import Refusal, not_allowed, request_id, unavailable
from ferrule.transport.http.sessions import Standing, session_call
from ferrule.transport.http.traffic import Traffic

if TYPE_CHECKING:
    from ferrule.runtime import Runtime


class _Stream(Standing):
    def __init__(self, scope: Scope, receive: Receive, send: Send, runtime: "Runtime") -> None:
        super().__init__(scope, receive, send, runtime)
        self.session = ""
        self.calls: set[tuple[str, str]] = set()

    def wind_down(self) -> None:
        if not self.calls:
            self.cancel()


class OldSse:
    def __init__(self, runtime: "Runtime", traffic: Traffic, messages_path: str) -> None:
        self._runtime = runtime
        self._traffic = traffic
        # The body has been measured already.
        self._transport = SseServerTransport(messages_path, max_request_body_size=sys.maxsize)
        self._streams: dict[str, _Stream] = {}
        self._room = runtime.settings.max_sessions
        self._lifespan_state: Any = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._runtime.server.lifespan(self._runtime.server) as self._lifespan_state:
            yield

    async def stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "GET":
            raise not_allowed("GET")
        if not self._room:
            raise unavailable("Too many open sessions (MCP_MAX_SESSIONS).")
        stream = _Stream(scope, receive, send, self._runtime)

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
                        self._settle(stream, sent["id"])

            async with self._transport.connect_sse(scope, receive, observe) as (reader, writer):
                await serve_loop(self._runtime.server, reader, writer, lifespan_state=self._lifespan_state)

        self._room -= 1
        try:
            await self._traffic.carry(stream, serve, scope, None)
        finally:
            self._room += 1
            self._streams.pop(stream.session, None)
            self._traffic.calls -= stream.calls

    async def messages(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        if (message := exchange.message) is None:
            raise not_allowed("POST")
        stream = self._streams.get(QueryParams(scope["query_string"]).get("session_id", ""))
        if stream is None:
            raise Refusal(404, "Session not found.")
        exchange.session = stream.session
        accepted = False

        async def observe(response: Message) -> None:
            nonlocal accepted
            accepted = accepted or response.get("status") == 202
            await send(response)

        # Whatever this POST accepts, the session has its stream.
        exchange.headers[b"accept"] = b"*/*"
        reply = Reply(scope, receive, observe, self._runtime.settings.subscription_keepalive_seconds)
        if (request := request_id(message)) is not None:
            call = session_call(self._traffic, stream.session, request)
            self._traffic.admit(call)
            stream.calls.add(call)
        try:
            await self._traffic.carry(reply, self._transport.handle_post_message, scope, None)
        finally:
            if request is not None and not accepted:
                self._settle(stream, request)
        if accepted and message.get("method") == "notifications/cancelled":
            self._settle(stream, (message.get("params") or {}).get("requestId"))

    def _settle(self, stream: _Stream, request: object) -> None:
        call = (stream.session, str(request))
        stream.calls.discard(call)
        self._traffic.calls.discard(call)
