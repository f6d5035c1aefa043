"""One replica as an ASGI app: its routes, the layers on each, and its lifespan."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from sse_starlette.sse import AppStatus
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.protocol.exchange import EXCHANGE, Exchange
from ferrule.settings import exposure
from ferrule.transport.http.eras import Eras
from ferrule.transport.http.gate import Gate
from ferrule.transport.http.intake import Intake, Uploads
from ferrule.transport.http.probes import Probes
from ferrule.transport.http.public import PublicRoutes
from ferrule.transport.http.responses import Header, Refusal, unavailable
from ferrule.transport.http.signals import on_exit_signal
from ferrule.transport.http.sites import Sites
from ferrule.transport.http.stateless import Stateless
from ferrule.transport.http.traffic import Traffic

if TYPE_CHECKING:
    from ferrule.runtime import Runtime

logger = logging.getLogger(__name__)


class HttpApp:
    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.stopped = False
        """A replica runs once. A test client that starts an app again needs a new one."""
        self._protected = runtime.guard is not None and runtime.guard.protects
        self._local_only = exposure.is_local_only(runtime.settings, protected=self._protected)
        self._sites = Sites(runtime.settings)
        self._uploads = Uploads(runtime.settings)
        self._traffic = Traffic(runtime.settings)
        self._routes: dict[str, ASGIApp] = {}
        self._transports: list[Callable[[], AbstractAsyncContextManager[None]]] = []
        self._public: PublicRoutes | None = None
        self._serving = False
        self._started: asyncio.Event | None = None
        self._host: asyncio.Task[None] | None = None
        self._add_routes()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await Router(lifespan=lambda _: self.running()).lifespan(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        headers = dict(scope["headers"])
        if len(headers) != len(scope["headers"]):
            headers = _join_repeats(scope["headers"])
        exchange = scope[EXCHANGE] = Exchange(headers=headers)
        if not self._serving and not await self._start(scope):
            return await unavailable("The server is not running. See its log.").send(exchange, send)
        # Another ASGI server does not say where it listens, but each connection says what it reached.
        if self._local_only and exposure.is_network_address((scope.get("server") or ("",))[0]):
            message = f"The server has no auth, so it serves only its own machine. {exposure.FIX}"
            return await Refusal(403, message).send(exchange, send)
        app = self._routes.get(_own_path(scope))
        if app is None and (public := self._public_routes()).serves(scope):
            # An identity provider may post to the sign-in callback. Those routes check forms themselves.
            app = Gate(public, self._sites, cors=self.runtime.settings.enable_cors, any_origin=True)
        if app is None:
            endpoint = scope.get("root_path", "") + self.runtime.settings.path
            return await Refusal(404, f"Not found. The MCP endpoint is {endpoint}.").send(exchange, send)
        return await app(scope, receive, send)

    def serves(self, scope: Scope) -> bool:
        return _own_path(scope) in self._routes or self._public_routes().serves(scope)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The whole lifespan: the runtime, and the transports within it."""
        started = self._started = self._started or asyncio.Event()
        try:
            exposure.refuse_exposure(self.runtime.settings, protected=self._protected)
            with on_exit_signal(self.runtime.begin_shutdown):
                async with self.runtime.running(), self.serving():
                    yield
            self.stopped = True
        finally:
            started.set()

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """The transports alone, for a host that has entered `runtime.running()` itself."""
        async with contextlib.AsyncExitStack() as stack:
            for running in self._transports:
                await stack.enter_async_context(running())
            # Left to itself, sse-starlette cuts every 2025 call in flight when uvicorn is told to exit.
            AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
            draining = asyncio.create_task(self._drain_on_closing())
            self._serving = True
            self._started = self._started or asyncio.Event()
            self._started.set()
            try:
                yield
            finally:
                self._serving = False
                draining.cancel()
                self.runtime.begin_shutdown()
                await self._traffic.drain()

    async def _drain_on_closing(self) -> None:
        await self.runtime.closing.wait()
        await self._traffic.drain()
        # A parent app may have event streams of its own that count on it.
        AppStatus.enable_automatic_graceful_drain_mode()  # type: ignore[no-untyped-call]

    async def _start(self, scope: Scope) -> bool:
        """Start on the first request, where the server or the parent app passes no lifespan on."""
        if self._started is None:
            self._started = asyncio.Event()
            root = scope.get("root_path", "")
            self.runtime.prefix = self.runtime.prefix or root.removeprefix(scope.get("app_root_path", root))
            self._public = None
            self._host = asyncio.create_task(self._run_until_cancelled(), context=contextvars.Context())
        await self._started.wait()
        return self._serving

    async def _run_until_cancelled(self) -> None:
        try:
            async with self.running():
                # The loop's runner cancels every task at the end, which is the only notice there is.
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
        except Exception:
            logger.exception("%s failed", self.runtime.name)

    def _add_routes(self) -> None:
        runtime, settings = self.runtime, self.runtime.settings
        path = settings.path.rstrip("/")
        endpoints: dict[str, ASGIApp]
        if settings.protocol_era == "legacy":
            from ferrule.transport.http.old_sse import OldSse
            from ferrule.transport.http.sessions import Sessions

            sessions = Sessions(runtime, self._traffic)
            old = OldSse(runtime, self._traffic, f"{path}/messages")
            endpoints = {"/sse": old.stream, f"{path}/messages": old.messages, path: sessions}
            self._transports += [sessions.running, old.running]
        else:
            stateless = Stateless(runtime, self._traffic)
            endpoints = {path: stateless}
            self._transports.append(stateless.running)

        guard = runtime.guard
        for route, app in endpoints.items():
            app = guard.authorize(app) if guard else app
            app = Intake(Eras(app, settings.protocol_era), self._uploads)
            app = guard.authenticate(app) if guard else app
            self._routes[route] = Gate(app, self._sites, cors=settings.enable_cors)

        probes = Probes(runtime)
        for name, probe in (("health", probes.health), ("ready", probes.ready)):
            # An orchestrator calls these by the address of the pod.
            self._routes[f"{path}/{name}"] = Gate(
                probe, self._sites, cors=settings.enable_cors, any_host=True
            )

    def _public_routes(self) -> PublicRoutes:
        """Made late, since their paths depend on the prefix."""
        if self._public is None:
            guard = self.runtime.guard
            self._public = PublicRoutes(guard.routes() if guard else (), self._uploads)
        return self._public


def _own_path(scope: Scope) -> str:
    path: str = scope["path"]
    root = scope.get("root_path")
    if root and (path + "/").startswith(root + "/"):
        path = path[len(root) :]
    return path.rstrip("/")


def _join_repeats(pairs: list[Header]) -> dict[bytes, bytes]:
    values: dict[bytes, list[bytes]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    return {name: b", ".join(copies) for name, copies in values.items()}
