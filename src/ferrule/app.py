"""The app: a module that can be served."""

import asyncio
import contextlib
import inspect
import os
import pkgutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from mcp_types import Icon
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider
from starlette.types import Receive, Scope, Send

from ferrule.errors import DefinitionError, SettingsError
from ferrule.event_loop import running_loop
from ferrule.module import Module
from ferrule.runs.approvals import ApprovalRequest
from ferrule.runs.awaiting import Done
from ferrule.runs.signals import channel_of
from ferrule.runtime import AppDefinition, Runtime
from ferrule.settings import Settings, SettingsOptions, load_settings
from ferrule.store import Store
from ferrule.store.events import resource_event
from ferrule.telemetry import Telemetry

if TYPE_CHECKING:
    from mcp.server.extension import Extension
    from starlette.applications import Starlette

    from ferrule.catalog.route import HttpRoute
    from ferrule.protocol.skills import SkillFolders
    from ferrule.replica import Replica

Hook = TypeVar("Hook", bound=Callable[..., Any])


class App(Module):
    """An MCP server, and an ASGI app. Any setting can be given as a keyword."""

    def __init__(
        self,
        name: str,
        *,
        version: str = "0",
        instructions: str | None = None,
        title: str | None = None,
        description: str | None = None,
        website_url: str | None = None,
        icons: Sequence[Icon] | None = None,
        list_changed: bool = False,
        extensions: Iterable["Extension"] = (),
        store: Store | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        **settings: Unpack[SettingsOptions],
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError(
                "App", "it has no name", "Give it one: its tasks and keys are kept under it"
            )
        Settings.check_names(settings)
        super().__init__(name)
        # `App.from_openapi` and its like stand between the author's file and this call.
        depth = 2 if sys._getframe(1).f_globals.get("__name__") == Module.__module__ else 1
        declared_in = sys._getframe(depth).f_globals.get("__file__")
        self.file = Path(declared_in).absolute() if declared_in else None
        self.dependency_overrides: dict[Callable[..., Any], Callable[..., Any]] = {}
        about = {
            "version": str(version),
            "instructions": instructions,
            "title": title,
            "description": description,
            "website_url": website_url,
            "icons": icons and list(icons),
        }
        self._routes: list[HttpRoute] = []
        self._extensions = list(extensions)
        self._skills: SkillFolders | None = None
        self._approval_hooks: list[Callable[[ApprovalRequest], Any]] = []
        self._definition = AppDefinition(
            name,
            about,
            self.catalog,
            list_changed,
            self.dependency_overrides,
            self._live,
            self._routes,
            self._extensions,
            self._approval_hooks,
        )
        self.declared_settings = settings
        """The settings that were given as keywords, before any other source is read."""
        self._store = store
        self._providers = tracer_provider, meter_provider
        self._running: dict[Runtime, asyncio.AbstractEventLoop] = {}
        self._own_replica: Replica | None = None
        self._own_tools: set[str] = set()
        self.catalog.watchers.append(self._offer_own_tools)
        if self._definition.extensions:
            from ferrule.protocol.extensions import declare_tools

            declare_tools(self, self._definition.extensions)

    def route(
        self,
        path: str,
        methods: Iterable[str] = ("GET",),
        *,
        scopes: Iterable[str] = (),
        public: bool = False,
    ) -> Callable[[Hook], Hook]:
        """Serve a Starlette endpoint beside `/mcp`. Its caller is `request.state.caller`.

        Args:
            scopes: What the caller's token must have.
            public: Check no token, as for a webhook that carries a signature of its own.
        """
        from ferrule.catalog.route import HttpRoute

        if callable(path):
            raise DefinitionError("route", "it has no path", 'Write @app.route("/path")')

        def declare(endpoint: Hook) -> Hook:
            new = HttpRoute(path, endpoint, methods=methods, scopes=scopes, public=public)
            if any(old.route.path == new.route.path and old.methods & new.methods for old in self._routes):
                raise DefinitionError(f"route {path!r}", "it is declared twice", "Remove one of them")
            self._routes.append(new)
            return endpoint

        return declare

    def on_startup(self, hook: Hook) -> Hook:
        """Call a function, which may take the app, before the first request."""
        self.catalog.add_hooks(lifespans=[lambda: _around(self._bound(hook), None)])
        return hook

    def on_shutdown(self, hook: Hook) -> Hook:
        """Call a function, which may take the app, after the last request."""
        self.catalog.add_hooks(lifespans=[lambda: _around(None, self._bound(hook))])
        return hook

    def skills(self, folder: str | os.PathLike[str], *, scopes: Iterable[str] = ()) -> None:
        """Serve the Agent Skills in a folder, to callers who hold the scopes. Call it before serving.

        A relative path counts from the file that declares the app.
        """
        from ferrule.protocol.skills import SkillFolders

        if self._skills is None:
            self._skills = SkillFolders()
            self._extensions.append(self._skills.extension)
        self._skills.add(self, (self.file.parent if self.file else Path()) / folder, scopes)

    def on_approval(self, hook: Hook) -> Hook:
        """Call a function with each new `ApprovalRequest`, so that it can tell the approvers."""
        self._approval_hooks.append(hook)
        return hook

    def resource_updated(self, uri: str) -> Coroutine[Any, Any, None]:
        """Tell those who subscribed to this URI, on every replica. It works from a separate script too.

        Await it; in a `def` handler, which runs in a thread, just call it.
        """
        event = resource_event(str(uri))
        return self._on_runtime(lambda runtime: runtime.events.publish(event))

    def signal(self, name: str, value: Any = None, *, key: str | None = None) -> Coroutine[Any, Any, None]:
        """Store a signal for the runs that wait for this name, now or later, on any replica.

        One with the same name and `key`, or with no key the same value, is not stored twice.
        Await it; in a plain `def` or a script with no event loop, just call it.
        """
        channel = channel_of(name)
        return self._on_runtime(lambda runtime: runtime.signals.send(channel, value, key))

    def run(self, **flags: Unpack[SettingsOptions]) -> None:
        """Serve until told to stop, on stdio unless a setting or `transport=` says otherwise."""
        from ferrule.serving import serve

        try:
            serve(self.runtime, flags)
        except SettingsError as error:
            raise SystemExit(str(error)) from error

    def mount(self, parent: "Starlette", prefix: str = "") -> None:
        """Serve from a Starlette or FastAPI app at `prefix`/mcp, starting and stopping with it."""
        from ferrule.transport.http import mount

        mount(self.replica, parent, prefix)

    def replica(self, store: Store | None = None, **flags: Unpack[SettingsOptions]) -> "Replica":
        """An independent ASGI app. `flags` are settings that win over every other source."""
        from ferrule.replica import Replica

        return Replica(self.runtime(store, **flags))

    def runtime(self, store: Store | None = None, **flags: Any) -> Runtime:
        """Load the settings and compose the parts. Nothing starts. A store given here is not closed."""
        env_file = self.file and self.file.parent / ".env"
        settings = load_settings(code=self.declared_settings, flags=flags, env_file=env_file)
        telemetry = Telemetry(*self._providers)
        if store is not None:
            return Runtime(self._definition, settings, store, telemetry, owns_store=False)
        return Runtime(self._definition, settings, None if settings.store_url else self._store, telemetry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replica = self._own_replica
        if (
            replica is None
            or replica.stopped
            or (scope["type"] == "lifespan" and replica.runtime.closing.is_set())
        ):
            replica = self._own_replica = self.replica()
        await replica(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _live(self, runtime: Runtime) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            self._running[runtime] = asyncio.get_running_loop()
            stack.callback(self._running.pop, runtime)
            for lifespan in self.catalog.lifespans():
                await stack.enter_async_context(lifespan())
            self._offer_own_tools("tools")
            yield

    def _on_runtime(self, work: Callable[[Runtime], Awaitable[object]]) -> Coroutine[Any, Any, None]:
        """Do the work on the loop of a runtime that is running, or else with one made for the purpose."""
        here = running_loop()
        running = sorted(self._running.copy().items(), key=lambda item: item[1] is not here)

        async def do() -> None:
            if running:
                await work(running[0][0])
                return
            async with contextlib.aclosing(self.runtime()) as runtime:
                await work(runtime)

        if running and (loop := running[0][1]) is not here:
            sending = asyncio.run_coroutine_threadsafe(do(), loop)
            if here is not None:
                return asyncio.to_thread(sending.result)
            sending.result()
        elif here is None:
            asyncio.run(do())
        else:
            return do()
        return Done()

    def _offer_own_tools(self, kind: str) -> None:
        """Declare Ferrule's own tools once something needs them."""
        if kind != "tools" or not self._running:
            return
        tools, settings = self.catalog.tools.values(), [runtime.settings for runtime in self._running.copy()]
        needs: dict[str, Callable[[], object]] = {
            "ferrule.runs.tasks.waiting:add_waiting_tools": lambda: any(tool.durable for tool in tools),
            "ferrule.runs.tool_search:add_search_tools": lambda: any(each.tool_search for each in settings),
            "ferrule.runs.read_result:add_reading_tool": lambda: (
                any(each.max_result_tokens for each in settings)
                or any(tool.max_result_tokens for tool in tools)
            ),
        }
        for declare, is_needed in needs.items():
            if declare not in self._own_tools and is_needed():
                self._own_tools.add(declare)
                pkgutil.resolve_name(declare)(self)


@contextlib.asynccontextmanager
async def _around(before: Callable[[], Any] | None, after: Callable[[], Any] | None) -> AsyncIterator[None]:
    async def call(hook: Callable[[], Any] | None) -> None:
        if hook is not None and inspect.isawaitable(result := hook()):
            await result

    await call(before)
    try:
        yield
    finally:
        await call(after)
