"""Every route but the MCP endpoint and the probes: those of auth and sign-in, and the app's own."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.catalog.route import HttpRoute
from ferrule.errors import FORBIDDEN, StoreError
from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.runs import faults
from ferrule.transport.http.body import BodyReader
from ferrule.transport.http.host_check import AllowedHosts, foreign_origin
from ferrule.transport.http.responses import Refusal, not_allowed, respond, unavailable

Protect = Callable[[ASGIApp, frozenset[str]], ASGIApp]
"""Puts auth, with these scopes, in front of an app."""


class Routes:
    """Finds a request's route, and applies auth and the body limit.

    The paths of `origin_routes`, which are public, count from the root of the origin. Both sources are read
    at each request, so a route may be added at any time.
    """

    def __init__(
        self,
        origin_routes: Callable[[], Sequence[Route]],
        routes: Callable[[], Iterable[HttpRoute]],
        protect: Protect | None,
        allowed: AllowedHosts,
        bodies: BodyReader,
    ) -> None:
        self._origin_routes = origin_routes
        self._routes = routes
        self._protect = protect
        self._allowed = allowed
        self._bodies = bodies

    def serves(self, scope: Scope) -> bool:
        """Whether any route has this path."""
        return any(route.matches(seen)[0] is not Match.NONE for route, seen, _ in self._candidates(scope))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request for which `serves` is true."""
        methods: set[str] = set()
        for route, seen, own in self._candidates(scope):
            match, found = route.matches(seen)
            if match is Match.FULL:
                scopes = None if own is None or own.public else own.scopes
                app: ASGIApp = functools.partial(self._serve, route, scopes, bool(own and own.reads_body))
                if scopes is not None and self._protect:
                    app = self._protect(app, scopes)
                return await app({**seen, **found}, receive, send)
            if match is Match.PARTIAL:
                methods.update(route.methods or ())
        return await not_allowed(", ".join(sorted(methods))).send(scope[HTTP_STATE], send)

    def _candidates(self, scope: Scope) -> Iterator[tuple[Route, Scope, HttpRoute | None]]:
        """Each route, the request as it sees it, and its declaration if it is one of the app's."""
        root = scope.get("root_path", "")
        from_origin = {**scope, "root_path": scope.get("app_root_path", root)}
        for route in self._origin_routes():
            yield route, from_origin, None
        # As at the MCP endpoint, a trailing slash makes no difference.
        path = scope["path"].rstrip("/")
        trimmed = {**scope, "path": f"{path}/" if path in (root, "") else path}
        for own in self._routes():
            yield own.route, trimmed, own

    async def _serve(
        self,
        route: Route,
        scopes: frozenset[str] | None,
        reads_body: bool,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        state: HttpState = scope[HTTP_STATE]
        try:
            if scopes is not None and state.caller is None:
                self._check_anonymous(scopes, state.headers.get(b"origin"))
            unread = [] if reads_body else [await self._bodies.read(state, receive)]
        except Refusal as refusal:
            return await refusal.send(state, send)
        except ClientDisconnect:
            return await respond(send, 400)
        started = False

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        async def note_start(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        scope["state"] = {**scope.get("state", {}), "caller": state.caller}
        try:
            return await ExceptionMiddleware(route.handle)(scope, replay, note_start)
        except (Exception, SystemExit) as error:
            if started:
                raise
            if isinstance(error, StoreError):
                failure = faults.store_failed(error)
                return await unavailable(failure.message, failure.code).send(state, send)
            failure = faults.internal(f"The route {route.path}", error)
            return await Refusal(500, failure.message, code=failure.code).send(state, send)

    def _check_anonymous(self, scopes: frozenset[str], origin: bytes | None) -> None:
        if scopes:
            text = "This route needs a scope, but no token is checked: set AUTH_SERVER_URL or a verifier."
            raise Refusal(403, text, code=FORBIDDEN)
        # A foreign page cannot send a token, so only a request with none needs its origin checked.
        if origin is not None and not self._allowed.allows_origin(origin):
            raise foreign_origin(origin)
