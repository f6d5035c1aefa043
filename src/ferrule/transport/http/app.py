"""One replica as an ASGI app: its routes, the layers on each, and its lifespan."""

import asyncio
import contextlib
import contextvars
import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

from mcp.server.lowlevel import Server
from sse_starlette.sse import AppStatus
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.catalog.route import HttpRoute
from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.protocol.inspector import RequestInspector
from ferrule.protocol.subscriptions import Subscriptions
from ferrule.settings import exposure
from ferrule.settings.address import Address
from ferrule.transport.http.body import BodyReader, MessageParser
from ferrule.transport.http.eras import EraCheck
from ferrule.transport.http.host_check import AllowedHosts, HostCheck
from ferrule.transport.http.in_flight import InFlight
from ferrule.transport.http.probes import Probes
from ferrule.transport.http.responses import Header, Refusal, unavailable
from ferrule.transport.http.routes import Routes
from ferrule.transport.http.sessionless import SessionlessQuestions
from ferrule.transport.http.signals import on_exit_signal
from ferrule.transport.http.stateless import StatelessEndpoint

if TYPE_CHECKING:
    from ferrule.auth.guard import Guard

logger = logging.getLogger(__name__)


class Lifecycle(Protocol):
    """How the rest of the replica starts and stops."""

    closing: asyncio.Event

    def running(self) -> AbstractAsyncContextManager[None]:
        """Its lifespan."""

    def begin_shutdown(self) -> None:
        """Set `closing`, and end the idle streams."""

    async def readiness(self) -> str | None:
        """The reason why it should get no requests, or None."""


class HttpApp:
    """Stacks the layers on each route, and gives each layer the parts that it needs."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        *,
        address: Address,
        server: Server[Any],
        inspector: RequestInspector,
        subscriptions: Subscriptions,
        questions: SessionlessQuestions,
        guard: "Guard | None",
        routes: Callable[[], Iterable[HttpRoute]],
    ) -> None:
        self.address = address
        self.stopped = False
        """A replica runs once. A test client that starts an app again needs a new one."""
        self._lifecycle = lifecycle
        self._name = server.name
        self._settings = settings = address.settings
        self._protected = guard is not None and guard.protects
        self._local_only = exposure.is_local_only(settings, protected=self._protected)
        self._in_flight = InFlight(settings)
        self._transports: list[Callable[[], AbstractAsyncContextManager[None]]] = []
        self._serving = False
        self._started: asyncio.Event | None = None
        self._host: asyncio.Task[None] | None = None

        auth = None
        if guard is not None:
            from ferrule.transport.http.auth import AuthLayers

            auth = AuthLayers(guard, inspector, has_sessions=settings.protocol_era == "legacy")
        allowed, bodies = AllowedHosts(settings), BodyReader(settings)
        check_host = functools.partial(HostCheck, allowed=allowed, cors=settings.enable_cors)

        self._endpoints: dict[str, ASGIApp] = {}
        for path, app in self._mcp_endpoints(server, inspector, subscriptions, questions).items():
            # From the innermost layer outwards.
            app = auth.authorize(app) if auth else app
            app = EraCheck(app, settings.protocol_era)
            app = MessageParser(app, bodies, settings, self._in_flight, subscriptions.session_version)
            app = auth.authenticate(app) if auth else app
            self._endpoints[path] = check_host(app)
        probes = Probes(settings.protocol_era, lifecycle.readiness)
        for name, probe in (("health", probes.health), ("ready", probes.ready)):
            # An orchestrator calls these by the address of the pod.
            self._endpoints[f"{settings.path.rstrip('/')}/{name}"] = check_host(probe, any_host=True)

        @functools.cache
        def auth_routes(prefix: str) -> list[Route]:
            """Cached by prefix, since their paths depend on it."""
            return guard.routes() if guard else []

        protect = auth.protect if auth else None
        self._routes = Routes(lambda: auth_routes(address.prefix), routes, protect, allowed, bodies)
        # Webhooks and identity providers post from other origins. `Routes` decides which may.
        self._checked_routes = check_host(self._routes, any_origin=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a lifespan or a request."""
        if scope["type"] == "lifespan":
            return await Router(lifespan=lambda _: self.running()).lifespan(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        headers = dict(scope["headers"])
        if len(headers) != len(scope["headers"]):
            headers = _join_repeats(scope["headers"])
        state = scope[HTTP_STATE] = HttpState(headers=headers)
        if not self._serving and not await self._start(scope):
            return await unavailable("The server is not running. See its log.").send(state, send)
        # Another ASGI server does not say where it listens, but each connection says what it reached.
        if self._local_only and exposure.is_network_address((scope.get("server") or ("",))[0]):
            message = f"The server has no auth, so it serves only its own machine. {exposure.FIX}"
            return await Refusal(403, message).send(state, send)
        app = self._endpoints.get(_own_path(scope))
        if app is None and self._routes.serves(scope):
            app = self._checked_routes
        if app is None:
            endpoint = scope.get("root_path", "") + self._settings.path
            return await Refusal(404, f"Not found. The MCP endpoint is {endpoint}.").send(state, send)
        return await app(scope, receive, send)

    def serves(self, scope: Scope) -> bool:
        """Whether the request's path is one of this app's."""
        return _own_path(scope) in self._endpoints or self._routes.serves(scope)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The whole lifespan: the runtime, and the transports within it."""
        started = self._started = self._started or asyncio.Event()
        try:
            exposure.refuse_exposure(self._settings, protected=self._protected)
            with on_exit_signal(self._lifecycle.begin_shutdown):
                async with self._lifecycle.running(), self.serving():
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
                self._lifecycle.begin_shutdown()
                await self._in_flight.drain()

    async def _drain_on_closing(self) -> None:
        await self._lifecycle.closing.wait()
        await self._in_flight.drain()
        # A parent app may have event streams of its own that count on it.
        AppStatus.enable_automatic_graceful_drain_mode()  # type: ignore[no-untyped-call]

    async def _start(self, scope: Scope) -> bool:
        """Start on the first request, where the server or the parent app passes no lifespan on."""
        if self._started is None:
            self._started = asyncio.Event()
            root = scope.get("root_path", "")
            self.address.prefix = self.address.prefix or root.removeprefix(scope.get("app_root_path", root))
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
            logger.exception("%s failed", self._name)

    def _mcp_endpoints(
        self,
        server: Server[Any],
        inspector: RequestInspector,
        subscriptions: Subscriptions,
        questions: SessionlessQuestions,
    ) -> dict[str, ASGIApp]:
        settings, in_flight, closing = self._settings, self._in_flight, self._lifecycle.closing
        path = settings.path.rstrip("/")
        if settings.protocol_era != "legacy":
            stateless = StatelessEndpoint(
                server, settings, inspector, subscriptions.lists, questions, in_flight
            )
            self._transports.append(stateless.running)
            return {path: stateless}

        from ferrule.transport.http.old_sse import OldSse
        from ferrule.transport.http.sessions import SessionEndpoint

        sessions = SessionEndpoint(server, settings, inspector, in_flight, closing)
        old = OldSse(server, settings, in_flight, closing, f"{path}/messages")
        self._transports += [sessions.running, old.running]
        return {"/sse": old.stream, f"{path}/messages": old.messages, path: sessions}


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
