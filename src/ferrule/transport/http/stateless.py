"""The endpoint in eras auto and modern, where no request depends on this process's memory."""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.protocol.exchange import EXCHANGE, Exchange
from ferrule.transport.http.capabilities import open_capabilities, seal_capabilities
from ferrule.transport.http.eras import HANDSHAKE, VERSION
from ferrule.transport.http.lists import LISTS, ListReplay
from ferrule.transport.http.questions import Questions
from ferrule.transport.http.reply import Reply
from ferrule.transport.http.responses import SESSION, Refusal, not_allowed, respond
from ferrule.transport.http.traffic import Traffic

if TYPE_CHECKING:
    from ferrule.runtime import Runtime


class Stateless:
    def __init__(self, runtime: "Runtime", traffic: Traffic) -> None:
        self._runtime = runtime
        self._traffic = traffic
        self._keepalive = runtime.settings.subscription_keepalive_seconds
        self._managers = [
            StreamableHTTPSessionManager(runtime.server, stateless=True, json_response=json_response)
            for json_response in (True, False)
        ]
        # `asgi_app` is only a size limit around `app`, and the body has been measured already.
        self._json, self._events = (manager.asgi_app.app for manager in self._managers)
        self._lists = ListReplay(self._json, runtime)
        self._questions = Questions(runtime)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._managers[0].run(), self._managers[1].run():
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        message = exchange.message
        is_2025 = exchange.headers.get(VERSION) in HANDSHAKE
        if message is None:
            sealed = is_2025 and SESSION in exchange.headers and self._runtime.settings.protocol_era == "auto"
            if sealed and scope["method"] == "DELETE":
                return await respond(send, 200, headers=exchange.echo)
            raise not_allowed("POST")

        method = message.get("method")
        if is_2025:
            if method is None or message.get("id") is None:
                # With no session, no notification has anything to act on. In particular a cancellation
                # names only a request id, which another client may be using too.
                if method is None:
                    await self._questions.answer(exchange.caller, message)
                return await respond(send, 202, headers=exchange.echo)
            if self._runtime.asks:
                await self._recall_capabilities(exchange, message)

        reply = Reply(scope, receive, send, self._keepalive)
        app: ASGIApp = self._json
        call: Reply | None = reply
        if method is None or "id" not in message:
            call = None
        elif method in LISTS:
            app = self._lists
        elif method == "subscriptions/listen" and not is_2025:
            if not exchange.streams:
                raise Refusal(406, "Accept must allow text/event-stream for subscriptions/listen.")
            call = None
        elif exchange.streams and self._runtime.may_emit(method, message.get("params")):
            app = self._events
            if is_2025:
                exchange.ask = functools.partial(self._questions.ask, reply, exchange.caller)
        return await self._traffic.carry(reply, app, scope, call)

    async def _recall_capabilities(self, exchange: Exchange, request: dict[str, Any]) -> None:
        if request["method"] == "initialize":
            declared = (request.get("params") or {}).get("capabilities")
            if sealed := await seal_capabilities(self._runtime, declared):
                exchange.echo += ((SESSION, sealed.encode()),)
        elif session_id := exchange.headers.get(SESSION):
            exchange.capabilities = await open_capabilities(self._runtime, session_id)
