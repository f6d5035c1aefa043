"""The ASGI layers that apply the guard's decisions."""

import asyncio
import contextlib
import math
import time

import anyio
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.auth.guard import Guard
from ferrule.auth.refusal import Refusal, unavailable
from ferrule.caller import Caller, owner_of
from ferrule.errors import StoreError
from ferrule.protocol.http_state import HTTP_STATE, HttpState, current_caller
from ferrule.protocol.inspector import RequestInspector
from ferrule.protocol.methods import method_info


class AuthLayers:
    """Makes the layers for one replica."""

    def __init__(self, guard: Guard, inspector: RequestInspector, *, has_sessions: bool) -> None:
        self._guard = guard
        self._inspector = inspector
        self._has_sessions = has_sessions

    def authenticate(self, app: ASGIApp) -> ASGIApp:
        """The layer that checks the token. It runs before the body is read."""
        if not self._guard.protects:
            return app

        async def layer(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                caller = await self._guard.authenticate(_bearer_token(scope))
            except Refusal as refusal:
                return await self._refuse(refusal, scope, receive, send)
            scope[HTTP_STATE].caller = caller
            current_caller.set(caller)
            if self._has_sessions:
                scope["user"] = _session_owner(caller)
            if scope["method"] == "GET" and caller and caller.expires_at is not None:
                return await self._serve_stream(caller.expires_at, app, scope, receive, send)
            return await app(scope, receive, send)

        return layer

    def authorize(self, app: ASGIApp) -> ASGIApp:
        """The layer for the rate limit and scopes. It goes by the body, never by routing headers."""
        guard = self._guard

        async def layer(scope: Scope, receive: Receive, send: Send) -> None:
            state: HttpState = scope[HTTP_STATE]
            message = state.message
            if message and "method" in message:
                method, params = method_info(message["method"]), message.get("params") or {}
                try:
                    # Answers and cancellations are free, or a caller at the limit could not finish a call.
                    if "id" in message:
                        await guard.charge(state.caller, _client_address(scope))
                    if guard.protects:
                        needed = await self._inspector.required_scopes(method, params, state.caller)
                        guard.require(needed, state.caller)
                except StoreError:
                    return await self._refuse(unavailable("The task"), scope, receive, send)
                except Refusal as refusal:
                    return await self._refuse(refusal, scope, receive, send)
                if method.stream and state.caller:  # The protocol ends it when the token expires.
                    return await self._serve_stream(math.inf, app, scope, receive, send)
            return await app(scope, receive, send)

        return layer

    def protect(self, app: ASGIApp, scopes: frozenset[str]) -> ASGIApp:
        """The token check, the rate limit and fixed scopes, for a route."""

        async def layer(scope: Scope, receive: Receive, send: Send) -> None:
            caller = scope[HTTP_STATE].caller
            try:
                await self._guard.charge(caller, _client_address(scope))
                self._guard.require(scopes, caller)
            except Refusal as refusal:
                return await self._refuse(refusal, scope, receive, send)
            return await app(scope, receive, send)

        return self.authenticate(layer)

    async def _serve_stream(
        self, expires_at: float, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """End it when its token expires or is revoked. The app sees a disconnect, the client a clean end."""
        ended = unfinished = False
        waiting: set[anyio.CancelScope] = set()

        async def watch() -> None:
            nonlocal ended
            with anyio.move_on_after(expires_at - time.time()), contextlib.suppress(StoreError):
                await self._guard.revoked(_bearer_token(scope) or "")
            ended = True
            for receiving in waiting:
                receiving.cancel()

        async def receive_until_ended() -> Message:
            if not ended:
                with anyio.CancelScope() as receiving:
                    waiting.add(receiving)
                    try:
                        return await receive()
                    finally:
                        waiting.discard(receiving)
            return {"type": "http.disconnect"}

        async def send_and_note(message: Message) -> None:
            nonlocal unfinished
            unfinished = message["type"] == "http.response.start" or message.get("more_body", False)
            await send(message)

        watching = asyncio.create_task(watch())
        try:
            await app(scope, receive_until_ended, send_and_note)
        finally:
            watching.cancel()
        if ended and unfinished:
            await send({"type": "http.response.body"})

    async def _refuse(self, refusal: Refusal, scope: Scope, receive: Receive, send: Send) -> None:
        state: HttpState = scope[HTTP_STATE]
        await self._guard.response(refusal, state.caller, state.message or {})(scope, receive, send)


def _client_address(scope: Scope) -> str:
    return str((scope.get("client") or [""])[0])


def _bearer_token(scope: Scope) -> str | None:
    headers = scope[HTTP_STATE].headers
    if (value := headers.get(b"authorization")) is None:
        return None
    if (
        len(headers) != len(scope["headers"])
        and [name for name, _ in scope["headers"]].count(b"authorization") > 1
    ):
        raise Refusal(400, "The request has more than one Authorization header.", error="invalid_request")
    scheme, _, token = value.decode("latin-1").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _session_owner(caller: Caller | None) -> AuthenticatedUser | None:
    """What the SDK compares to tie a session to whoever opened it."""
    if caller is None:
        return None
    owner = AccessToken(token="", client_id=caller.client_id or "", scopes=[], subject=owner_of(caller))
    return AuthenticatedUser(owner)
