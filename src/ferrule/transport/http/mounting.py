"""Serves an app inside a Starlette or FastAPI application."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from starlette.datastructures import URLPath
from starlette.routing import BaseRoute, Match, NoMatchFound
from starlette.types import Receive, Scope, Send

from ferrule.transport.http.app import HttpApp

if TYPE_CHECKING:
    from starlette.applications import Starlette


def mount(make_replica: Callable[[], HttpApp], parent: "Starlette", prefix: str = "") -> None:
    """Add the app's routes under `prefix`, its well-known routes at the root, and its lifespan."""
    route = _Mounted(make_replica, f"/{prefix.strip('/')}".rstrip("/"))
    parents_lifespan = parent.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(application: Any) -> AsyncIterator[Any]:
        # The parent starts first and stops last, so that tools can use what it opens.
        async with parents_lifespan(application) as state, route.replica(fresh=True).running():
            yield state

    parent.router.lifespan_context = lifespan
    # First, so that a catch-all route does not hide it. It claims only its own paths.
    parent.router.routes.insert(0, route)


class _Mounted(BaseRoute):
    def __init__(self, make_replica: Callable[[], HttpApp], prefix: str) -> None:
        self._make_replica = make_replica
        self._prefix = prefix
        self._replica: HttpApp | None = None

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope["type"] != "http":
            return Match.NONE, {}
        root = scope.get("root_path", "")
        # A server may or may not have put its root path in front of the path.
        path = scope["path"] if scope["path"].startswith(root + "/") else root + scope["path"]
        inner = {
            "path": path,
            "root_path": root + self._prefix,
            "app_root_path": scope.get("app_root_path", root),
        }
        ours = (path + "/").startswith((f"{root}{self._prefix}/", f"{root}/.well-known/"))
        return (Match.FULL, inner) if ours and self.replica().serves({**scope, **inner}) else (Match.NONE, {})

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.replica()(scope, receive, send)

    def url_path_for(self, name: str, /, **path_params: Any) -> URLPath:
        raise NoMatchFound(name, path_params)

    def replica(self, *, fresh: bool = False) -> HttpApp:
        if self._replica is None or fresh or self._replica.stopped:
            self._replica = self._make_replica()
            self._replica.address.prefix = self._prefix
        return self._replica
