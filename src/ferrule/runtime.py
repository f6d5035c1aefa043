"""The running parts of one replica of an app."""

import asyncio
import contextlib
import contextvars
import dataclasses
import logging
from collections import ChainMap
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, MutableMapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from mcp.server.lowlevel import Server

from ferrule.caller import Caller
from ferrule.catalog import Catalog
from ferrule.console import operator
from ferrule.console.routes import page_routes
from ferrule.errors import StoreError, StoreUnavailable
from ferrule.protocol.calls import Calls
from ferrule.protocol.inspector import RequestInspector
from ferrule.protocol.lists import Lists
from ferrule.protocol.server import register
from ferrule.protocol.server_card import card_route
from ferrule.protocol.subscriptions import Subscriptions
from ferrule.protocol.task_methods import TaskMethods
from ferrule.protocol.tracing import TelemetryMiddleware
from ferrule.runs.access import Access
from ferrule.runs.approvals import ApprovalRequest, Approvals
from ferrule.runs.clock import Clock
from ferrule.runs.dependencies import Dependencies
from ferrule.runs.drivers import CallDriver
from ferrule.runs.executor import Executor
from ferrule.runs.files import FileStore
from ferrule.runs.leases import LeaseRenewer
from ferrule.runs.links import Browsers, Links
from ferrule.runs.once import OnceDriver
from ferrule.runs.results import Results
from ferrule.runs.rounds import RoundDriver
from ferrule.runs.signals import Signals
from ferrule.runs.steps import StepRunner
from ferrule.runs.tasks.lifecycle import Lifecycle
from ferrule.runs.tasks.service import CLOSING, TaskService
from ferrule.runs.tasks.waiting import current_task_service
from ferrule.runs.tasks.worker import Worker
from ferrule.runs.threads import Threads
from ferrule.runs.waits import Waits
from ferrule.settings import Settings
from ferrule.settings.address import Address
from ferrule.store import Event, Store, store_for
from ferrule.store.events import EventBus
from ferrule.store.lazy import LazyStore
from ferrule.store.sealing import Sealer
from ferrule.telemetry import Telemetry

if TYPE_CHECKING:
    from mcp.server.extension import Extension

    from ferrule.auth.guard import Guard
    from ferrule.catalog.route import HttpRoute
    from ferrule.console.loopback import LoopbackServer
    from ferrule.sign_in import AuthorizationServer

logger = logging.getLogger("ferrule")

_SWEEP_SECONDS = 30
_QUEUE_DEPTH_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class AppDefinition:
    """What the author declared. Any number of runtimes can be made from it."""

    name: str
    about: Mapping[str, Any]
    catalog: Catalog
    list_changed: bool
    dependency_overrides: MutableMapping[Callable[..., Any], Callable[..., Any]]
    lifespan: Callable[["Runtime"], AbstractAsyncContextManager[object]]
    routes: Sequence["HttpRoute"]
    extensions: Sequence["Extension"]
    approval_hooks: Sequence[Callable[[ApprovalRequest], Any]]


class Runtime:
    """Composes the parts of one replica, and starts and stops them. No part is given the whole."""

    def __init__(
        self,
        definition: AppDefinition,
        settings: Settings,
        store: Store | None,
        telemetry: Telemetry,
        *,
        owns_store: bool = True,
    ) -> None:
        self.name, self.version, self.catalog = (
            definition.name,
            definition.about["version"],
            definition.catalog,
        )
        self.settings = settings
        self.definition = definition
        self.address = Address(settings)
        self.routes: list[HttpRoute] = []
        """Ferrule's own pages. A part that has some adds them here, and they come before the author's."""
        self.closing = asyncio.Event()
        self.after_step: Callable[[str], None] | None = None
        self._lifespan = definition.lifespan
        self._announces_changes = definition.list_changed
        self._telemetry = telemetry
        self._background: set[asyncio.Task[None]] = set()
        self._working: asyncio.Task[None] | None = None
        self._changed: set[str] = set()
        self._serving = False

        if store is None and settings.store_url:
            # Now, so that a bad URL stops start-up. The default store is not even imported until needed.
            store = store_for(settings.store_url.get_secret_value(), self.name)
        keys = [key.get_secret_value() for key in settings.secret_keys]
        self._lazy_store = LazyStore(
            lambda: store or store_for(None, self.name),
            owned=owns_store,
            interval=min(
                _SWEEP_SECONDS,
                settings.task_retention_seconds,
                settings.task_input_timeout_seconds,
                settings.task_orphan_seconds,
            ),
            chores=self._chores,
            keys=keys,
        )
        self.store = self._lazy_store.get
        self.sealer = Sealer(self.name, keys, self.store)
        self.events = EventBus(self.store)
        clock = Clock()
        self.signals = Signals(settings, clock, self.store)
        self._waits = waits = Waits(settings, clock, self.signals, self.events)
        lifecycle = Lifecycle(settings.task_retention_seconds, settings.task_input_timeout_seconds, clock)
        search = None
        if settings.tool_search:
            from ferrule.catalog.search import ToolSearch

            search = ToolSearch(settings.search_model)
        self._access = access = Access(self.catalog, search, settings.max_result_tokens)
        self._loopback: LoopbackServer | None = None
        self.links = Links(
            self.address,
            self.store,
            lambda: self.sign_in.sessions if self.sign_in else None,
            self._local_origin,
        )
        self.approvals = approvals = Approvals(self.links, self.signals, definition.approval_hooks)
        self.tasks = tasks = TaskService(
            settings, access, lifecycle, self.events, telemetry, self.closing, self.store, self.links
        )
        self.routes += page_routes(self.name, tasks, approvals, lambda: self.guard)
        self.routes.append(card_route(self.name, definition.about, settings, self.links.url))

        async def task_service() -> TaskService:
            return tasks

        self._overrides = ChainMap[Any, Any](
            {current_task_service: task_service}, definition.dependency_overrides
        )
        self._threads = threads = Threads(settings.max_threads)
        self._dependencies = dependencies = Dependencies(self._overrides, threads.run)
        steps = StepRunner(settings, threads, dependencies, telemetry, self._stepped)
        results = Results(settings, access, self.links, FileStore(settings, self.store))
        self._executor = executor = Executor(
            settings, access, threads, dependencies, steps, waits, approvals, results, telemetry
        )
        self._leases = LeaseRenewer(settings.lease_seconds, settings.hang_seconds)
        self._once = OnceDriver(settings, executor, self._leases, tasks, self.store)
        self._rounds = RoundDriver(settings, executor, self.sealer, self._leases, telemetry, self.store)
        self._worker = Worker(tasks, executor, self._leases, lambda: access.summary.task_tools)

        self.sign_in = self._make_sign_in() if settings.sign_in.active else None
        """None unless browsers can sign in. It has their `sessions`, and the operator's `sign_ins`."""
        if self.sign_in and settings.sign_in.provider_tokens:
            self.use_provider_tokens(self.sign_in.provider_token)
        if self.sign_in and not any(own.route.path.split("/")[1] == "console" for own in definition.routes):
            self.routes += self.console().routes()
        self.guard = self._make_guard() if settings.auth.active or settings.sign_in.active else None
        access.protected = self.guard is not None and self.guard.protects

        self.inspector = RequestInspector(
            access, tasks, settings.subscription_max_topics, extended=bool(definition.extensions)
        )
        task_methods = TaskMethods(access, settings, tasks)
        changing = definition.list_changed or bool(self.catalog.loaders)
        self._lists = Lists(access, settings, definition.about["instructions"], changing)
        self._calls = Calls(
            access, settings, CallDriver(settings, executor, self._rounds, self._once, tasks), tasks
        )
        self.subscriptions = Subscriptions(
            access, settings, self.events, self._lists, tasks, task_methods, self.closing
        )
        self.server: Server[Any] = Server(self.name, **definition.about)
        identify = self.guard.identify if self.guard else None
        register(self.server, self.inspector, self._lists, self._calls, self.subscriptions, identify)
        self._extensions_lifespan: AbstractAsyncContextManager[None] | None = None
        if definition.extensions:
            from ferrule.protocol import extensions

            extensions.install(self.server, definition.extensions, self.inspector, self._lists)
            self._extensions_lifespan = extensions.running(self.server)

    @property
    def dependency_overrides(self) -> MutableMapping[Any, Any]:
        """This replica's overrides, in front of the app's."""
        return self._overrides

    @property
    def resource_uri(self) -> str:
        """The URL of the MCP endpoint."""
        return self.address.resource_uri

    @property
    def asks(self) -> bool:
        """Whether any handler can ask a question."""
        return self._access.summary.asks

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The replica's lifespan."""
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._threads.close)
            stack.push_async_callback(self.aclose)
            await stack.enter_async_context(self._lifespan(self))
            stack.push_async_callback(self._dependencies.aclose)
            self._check()
            self._observe()
            if (search := self._access.search) is not None:
                stack.callback(search.close)
                search.index(self._access.summary.searchable)
            if self.guard is not None:
                await stack.enter_async_context(self.guard.running())
            if self._extensions_lifespan is not None:
                await stack.enter_async_context(self._extensions_lifespan)
            loop = asyncio.get_running_loop()
            # Background work must not inherit the span or variables of the request that set it off.
            context = contextvars.copy_context()

            def watcher(kind: str) -> None:
                loop.call_soon_threadsafe(self._catalog_changed, kind, context=context.copy())

            self.catalog.watchers.append(watcher)
            stack.callback(self.catalog.watchers.remove, watcher)
            stack.push_async_callback(self._finish_work)
            self._start_worker()
            self._serving = True
            yield

    def console(self, browsers: Browsers | None = None) -> operator.Console:
        """The operator's pages, for those whom `browsers` admits, or else for those who have signed in."""
        return operator.Console(self.name, self.tasks, self.signals, self.sign_in, browsers)

    def use_clock(self, clock: Clock) -> None:
        """Let waits go by another clock. Call it before the runtime starts."""
        self._waits.clock = self.signals.clock = self.tasks.lifecycle.clock = clock

    def use_provider_tokens(self, source: Callable[[Caller | None], Awaitable[str]]) -> None:
        """Set what answers `ctx.provider_token()`."""
        self._executor.provider_token = source

    def begin_shutdown(self) -> None:
        """Set `closing`, end the idle streams and hand over the tasks."""
        if not self.closing.is_set():
            self.closing.set()
            self.subscriptions.close()
            self.events.deliver(CLOSING)
            self._worker.begin_hand_over()

    async def aclose(self) -> None:
        """Close the store. `running` does this itself."""
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        if self._loopback is not None:
            await self._loopback.close()
        await self._leases.close()
        await self.events.close()
        await self._lazy_store.close()

    async def readiness(self) -> str | None:
        """The reason why this replica should get no requests, or None."""
        if self.closing.is_set():
            return "shutting down"
        if self._threads.stalled:
            return "every thread is busy"
        summary = self._access.summary
        # A probe must not create a store for an app that may never need one.
        if self._lazy_store.opened or self.settings.store_url or summary.task_tools:
            try:
                await (await self.store()).ping()
            except StoreError as error:
                logger.warning("Not ready: %s", error)
                return (
                    "the store is down" if isinstance(error, StoreUnavailable) else "the store cannot be used"
                )
        return None

    def _make_guard(self) -> "Guard":
        from ferrule.auth.guard import Guard

        return Guard(self.name, self.address, self.catalog, self.store, self.sign_in)

    def _make_sign_in(self) -> "AuthorizationServer":
        from ferrule.sign_in import AuthorizationServer

        address = self.address
        return AuthorizationServer(
            self.name,
            self.settings,
            self.catalog,
            self.tasks,
            self.sealer,
            lambda: (address.resource_uri, address.prefix),
        )

    def _local_origin(self) -> str:
        if self._loopback is None:
            from ferrule.console.loopback import LoopbackServer

            pages = (page.route for page in self.routes if page.public)
            self._loopback = LoopbackServer(pages)
        return self._loopback.origin

    async def _chores(self, store: Store) -> None:
        await self.tasks.fail_overdue(store)
        # A command that only looks at the store has not loaded the app's tools.
        if self._serving:
            await self.tasks.fail_orphans(store)

    def _check(self) -> None:
        entries = self._access.summary.entries
        self._dependencies.check(entry.handler for entry in entries)
        if not self._access.protected and (scoped := [entry.name for entry in entries if entry.scopes]):
            logger.warning(
                "No token is checked, so what needs a scope will be refused: %s. "
                "Set AUTH_SERVER_URL or another verifier.",
                ", ".join(scoped[:10]),
            )

    def _observe(self) -> None:
        telemetry = self._telemetry
        telemetry.start(lambda: len(self.subscriptions.open), lambda: len(self._worker.running))
        if telemetry.tracing or telemetry.metering:
            self.server.middleware.insert(0, TelemetryMiddleware(telemetry, self._access, self.server))
        if telemetry.metering and self._access.summary.task_tools:
            self._spawn(self._measure_queue())

    async def _measure_queue(self) -> None:
        while True:
            try:
                self._telemetry.queue = (await (await self.store()).queue_stats())._asdict()
            except StoreError:
                self._telemetry.queue = {}
            await asyncio.sleep(_QUEUE_DEPTH_SECONDS)

    def _start_worker(self) -> None:
        if self._working is None and self.settings.run_tasks and self._access.summary.task_tools:
            self._working = asyncio.create_task(self._worker.run())

    async def _finish_work(self) -> None:
        self.begin_shutdown()
        if self._working is not None:
            await self._working
        grace = self.settings.shutdown_grace_seconds
        await asyncio.gather(self._rounds.close(grace), self._once.close(grace))
        await self._executor.close()

    def _catalog_changed(self, kind: str) -> None:
        self._lists.changing = True
        if not self.closing.is_set() and kind not in self._changed:
            self._changed.add(kind)
            self._spawn(self._announce(kind))

    async def _announce(self, kind: str) -> None:
        self._changed.discard(kind)
        self._start_worker()
        # A listener opens the store, so with none open an app that announced no changes has nobody to tell.
        if self._lazy_store.opened or self._announces_changes:
            await self.events.publish(Event("list", kind))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    def _stepped(self, name: str) -> None:
        if self.after_step is not None:
            self.after_step(name)
