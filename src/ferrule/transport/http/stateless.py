"""The endpoint in eras auto and modern, where no request depends on this process's memory."""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.protocol.inspector import RequestInspector
from ferrule.protocol.lists import Lists
from ferrule.protocol.methods import method_info
from ferrule.settings import Settings
from ferrule.transport.http.eras import HANDSHAKE, VERSION
from ferrule.transport.http.exchange import Exchange
from ferrule.transport.http.in_flight import InFlight
from ferrule.transport.http.list_replay import ListReplay
from ferrule.transport.http.reply import Reply
from ferrule.transport.http.responses import JSON, SESSION, Refusal, not_allowed, respond
from ferrule.transport.http.sessionless import SessionlessQuestions


class StatelessEndpoint:
    """Hands each request to the SDK's router: directly if it can, or else through one of its transports."""

    def __init__(
        self,
        server: Server[Any],
        settings: Settings,
        inspector: RequestInspector,
        lists: Lists,
        questions: SessionlessQuestions,
        in_flight: InFlight,
    ) -> None:
        self._inspector = inspector
        self._catalog = inspector.access.catalog
        self._era = settings.protocol_era
        self._in_flight = in_flight
        self._keepalive = settings.subscription_keepalive_seconds
        self._managers = [
            StreamableHTTPSessionManager(server, stateless=True, json_response=json_response)
            for json_response in (True, False)
        ]
        # `asgi_app` is only a size limit around `app`, and the body has been measured already.
        self._json, self._events = (manager.asgi_app.app for manager in self._managers)
        self._lists = ListReplay(self._json, lists)
        self._exchange = Exchange(server)
        self._questions = questions

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The lifespan of the SDK's transports."""
        async with self._managers[0].run(), self._managers[1].run():
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request, a notification or an answer."""
        state: HttpState = scope[HTTP_STATE]
        message = state.message
        is_2025 = state.headers.get(VERSION) in HANDSHAKE
        if message is None:
            sealed = is_2025 and SESSION in state.headers and self._era == "auto"
            if sealed and scope["method"] == "DELETE":
                return await respond(send, 200, headers=state.echo)
            raise not_allowed("POST")

        is_request = "method" in message and message.get("id") is not None
        if is_2025 and not is_request:
            # With no session, no notification has anything to act on. In particular a cancellation
            # names only a request id, which another client may be using too.
            if "method" not in message and self._inspector.asks:
                await self._questions.answer(state.caller, message)
            return await respond(send, 202, headers=state.echo)

        method, params = method_info(message.get("method")), message.get("params") or {}
        if self._catalog.loaders and is_request and (method.needs_token or method.handshake):
            # Everything below reads the catalogue, and so does the SDK's check of `Mcp-Param-*` headers.
            await self._inspector.load(method, params)
        if is_2025 and self._inspector.asks:
            await self._recall_capabilities(scope, method.handshake, params)

        reply = Reply(scope, receive, send, self._keepalive)
        app: ASGIApp = self._json
        call: Reply | None = reply
        if not is_request:
            call = None
        elif method.cacheable:
            app = self._lists
            if not reply.sends_events and (kept := self._lists.response(state)):
                # Nothing runs, so there is nothing to watch or to cancel.
                self._in_flight.check_room()
                return await respond(send, 200, kept, (JSON, *state.echo))
        elif method.stream and not is_2025:
            if not state.streams:
                raise Refusal(406, f"Accept must allow text/event-stream for {message['method']}.")
            call, state.may_emit = None, True
        elif state.streams and self._inspector.may_emit(method, params):
            app, state.may_emit = self._events, True
            if is_2025:
                state.ask = functools.partial(self._questions.ask, reply, state.caller)
        if is_request and not (method.cacheable or method.handshake or self._inspector.extended):
            app = functools.partial(self._exchange.serve, reply, app)
        return await self._in_flight.serve(reply, app, scope, call)

    async def _recall_capabilities(self, scope: Scope, handshake: bool, params: dict[str, Any]) -> None:
        state: HttpState = scope[HTTP_STATE]
        if handshake:
            if sealed := await self._questions.seal_capabilities(params):
                state.echo += ((SESSION, sealed.encode()),)
        elif session_id := state.headers.get(SESSION):
            state.capabilities, agreed = await self._questions.open_capabilities(session_id)
            if agreed and VERSION not in state.headers:
                state.headers[VERSION] = agreed.encode()
                scope["headers"] = [*scope["headers"], (VERSION, agreed.encode())]
