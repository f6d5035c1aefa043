"""The running parts of one replica of an app."""

import asyncio
import contextlib
import contextvars
import dataclasses
import logging
from collections import ChainMap
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Mapping, MutableMapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from mcp.server.lowlevel import Server
from mcp_types import LOG_LEVEL_META_KEY, PROTOCOL_VERSION_META_KEY

from ferrule.caller import Caller
from ferrule.catalog import Catalog
from ferrule.errors import StoreError, StoreUnavailable
from ferrule.protocol.calls import Calls
from ferrule.protocol.lists import Lists
from ferrule.protocol.server import Observed, register
from ferrule.protocol.streams import Streams
from ferrule.protocol.task_methods import TaskMethods
from ferrule.runs.access import Access, has_context
from ferrule.runs.clock import Clock
from ferrule.runs.dependencies import Dependencies
from ferrule.runs.drivers import CallDriver
from ferrule.runs.executor import Executor
from ferrule.runs.leases import LeaseRenewer
from ferrule.runs.once import OnceDriver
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
from ferrule.store import Event, Store, store_for
from ferrule.store.events import EventBus
from ferrule.store.lazy import LazyStore
from ferrule.store.sealing import Sealer
from ferrule.telemetry import Telemetry

if TYPE_CHECKING:
    from ferrule.auth.guard import Guard

logger = logging.getLogger("ferrule")

_SWEEP_SECONDS = 30
_QUEUE_DEPTH_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """What the author declared. Any number of runtimes can be made from it."""

    name: str
    about: Mapping[str, Any]
    catalog: Catalog
    list_changed: bool
    dependency_overrides: MutableMapping[Callable[..., Any], Callable[..., Any]]
    lifespan: Callable[["Runtime"], AbstractAsyncContextManager[object]]


class Runtime:
    def __init__(
        self,
        blueprint: Blueprint,
        settings: Settings,
        store: Store | None,
        telemetry: Telemetry,
        *,
        owns_store: bool = True,
    ) -> None:
        self.name, self.version, self.catalog = blueprint.name, blueprint.about["version"], blueprint.catalog
        self.settings = settings
        self.prefix = ""
        self.closing = asyncio.Event()
        self.after_step: Callable[[str], None] | None = None
        self._lifespan = blueprint.lifespan
        self._announces_changes = blueprint.list_changed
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
        self._access = access = Access(self.catalog)
        self.tasks = tasks = TaskService(
            settings, access, lifecycle, self.events, telemetry, self.closing, self.store
        )

        async def task_service() -> TaskService:
            return tasks

        self._overrides = ChainMap[Any, Any](
            {current_task_service: task_service}, blueprint.dependency_overrides
        )
        self._threads = threads = Threads(settings.max_threads)
        self._dependencies = dependencies = Dependencies(self._overrides, threads.run)
        steps = StepRunner(settings, threads, dependencies, telemetry, self._stepped)
        self._executor = executor = Executor(settings, access, threads, dependencies, steps, waits, telemetry)
        self._leases = LeaseRenewer(settings.lease_seconds, settings.hang_seconds)
        self._once = OnceDriver(settings, executor, self._leases, tasks, self.store)
        self._rounds = RoundDriver(settings, executor, self.sealer, self._leases, telemetry, self.store)
        self._worker = Worker(tasks, executor, self._leases, lambda: access.summary.task_tools)

        self.guard: Guard | None = None
        if settings.auth.active or settings.sign_in.active:
            from ferrule.auth import guard

            self.guard = guard.Guard(self)
            access.protected = self.guard.protects

        task_methods = TaskMethods(access, settings, tasks)
        self._lists = Lists(access, settings, blueprint.about["instructions"], blueprint.list_changed)
        self._calls = Calls(
            access, settings, CallDriver(settings, executor, self._rounds, self._once, tasks), tasks
        )
        self._streams = Streams(access, settings, self.events, self._lists, tasks, task_methods, self.closing)
        self.server: Server[Any] = Server(self.name, **blueprint.about)
        register(
            self.server, self._lists, self._calls, self._streams, self.guard.identify if self.guard else None
        )

    @property
    def dependency_overrides(self) -> MutableMapping[Any, Any]:
        return self._overrides

    @property
    def resource_uri(self) -> str:
        settings = self.settings
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        return settings.resource_uri or f"http://{host}:{settings.port}{self.prefix}{settings.path}"

    @property
    def asks(self) -> bool:
        return self._access.summary.asks

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._threads.close)
            stack.push_async_callback(self.aclose)
            await stack.enter_async_context(self._lifespan(self))
            stack.push_async_callback(self._dependencies.aclose)
            self._check()
            self._observe()
            if self.guard is not None:
                await stack.enter_async_context(self.guard.running())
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

    def use_clock(self, clock: Clock) -> None:
        """Let waits go by another clock. Call it before the runtime starts."""
        self._waits.clock = self.signals.clock = self.tasks.lifecycle.clock = clock

    def begin_shutdown(self) -> None:
        if not self.closing.is_set():
            self.closing.set()
            self._streams.close()
            self.events.deliver(CLOSING)
            self._worker.begin_hand_over()

    async def aclose(self) -> None:
        """Close the store. `running` does this itself."""
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await self._leases.close()
        await self.events.close()
        await self._lazy_store.close()

    async def readiness(self) -> str | None:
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

    def may_emit(self, method: Any, params: Any) -> bool:
        if method in ("subscriptions/listen", "tasks/result"):
            return True
        if not isinstance(params, dict):
            return False
        meta = params.get("_meta")
        modern = isinstance(meta, dict) and PROTOCOL_VERSION_META_KEY in meta
        if modern and meta and "progressToken" not in meta and LOG_LEVEL_META_KEY not in meta:
            return False
        if method == "tools/call":
            tool = self.catalog.tools.get(str(params.get("name")))
            return tool is not None and (has_context(tool) or tool.durable)
        return method in ("resources/read", "prompts/get") and self.asks

    def list_key(self, method: str, caller: Caller | None) -> Hashable | None:
        return self._lists.key(method, caller)

    def required_scopes(self, method: Any, params: Any, caller: Caller | None) -> frozenset[str]:
        if not isinstance(params, dict):
            return frozenset()
        access, uris = self._access, []
        entries: list[Any] = []
        if method == "tools/call":
            entries = [access.tool(params.get("name"), caller)]
        elif method == "prompts/get":
            entries = [access.prompt(params.get("name"), caller)]
        elif method == "completion/complete":
            entries = [access.completable(params.get("ref"), caller)]
        elif method in ("resources/read", "resources/subscribe"):
            uris = [params.get("uri")]
        elif method == "subscriptions/listen" and isinstance(wanted := params.get("notifications"), Mapping):
            uris = wanted.get("resourceSubscriptions") or []
        for uri in uris[: self.settings.subscription_max_topics] if isinstance(uris, list) else ():
            if found := access.resource(uri, caller):
                entries.append(found[0])
        return frozenset().union(*(entry.scopes for entry in entries if entry))

    async def task_scopes(self, task_id: str, caller: Caller | None) -> frozenset[str]:
        task = await self.tasks.find(task_id, caller) if self._access.summary.task_tools else None
        tool = task and self.catalog.tools.get(task.tool)
        return tool.scopes if tool else frozenset()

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
        telemetry.start(lambda: len(self._streams.open), lambda: len(self._worker.running))
        if telemetry.tracing or telemetry.metering:
            self.server.middleware.insert(0, Observed(telemetry, self._calls, self.server))
        if telemetry.metering and self._access.summary.task_tools:
            self._spawn(self._measure_queue())

    async def _measure_queue(self) -> None:
        while True:
            try:
                self._telemetry.queue_depth = await (await self.store()).queue_depth()
            except StoreError:
                self._telemetry.queue_depth = None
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
