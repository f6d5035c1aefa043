"""The guard's routes, which need no token. Their paths count from the root of the origin."""

from collections.abc import Sequence

from starlette.requests import ClientDisconnect
from starlette.routing import Match, Route
from starlette.types import Message, Receive, Scope, Send

from ferrule.protocol.exchange import EXCHANGE, Exchange
from ferrule.transport.http.intake import Uploads
from ferrule.transport.http.responses import Refusal, not_allowed, respond


class PublicRoutes:
    def __init__(self, routes: Sequence[Route], uploads: Uploads) -> None:
        self._routes = routes
        self._uploads = uploads

    def serves(self, scope: Scope) -> bool:
        return any(route.matches(_from_root(scope))[0] is not Match.NONE for route in self._routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        scope = _from_root(scope)
        methods: set[str] = set()
        for route in self._routes:
            match, found = route.matches(scope)
            if match is Match.FULL:
                return await self._serve(route, {**scope, **found}, receive, send)
            if match is Match.PARTIAL:
                methods.update(route.methods or ())
        return await not_allowed(", ".join(sorted(methods))).send(exchange, send)

    async def _serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            unread = [await self._uploads.read(scope[EXCHANGE], receive)]
        except Refusal as refusal:
            return await refusal.send(scope[EXCHANGE], send)
        except ClientDisconnect:
            return await respond(send, 400)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        return await route.handle(scope, replay, send)


def _from_root(scope: Scope) -> Scope:
    return {**scope, "root_path": scope.get("app_root_path", scope.get("root_path", ""))}
