"""Makes what `Depends` asks for, and cleans it up."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from ferrule.catalog.handler import Dependency, Handler, name_of
from ferrule.errors import DefinitionError
from ferrule.runs.threads import ReservedThread, reserved_thread

logger = logging.getLogger("ferrule.runs")


@dataclass(slots=True)
class _Scope:
    """What has been made for one call, or for one per-process value."""

    handler: Handler | None
    ctx: Any
    stack: AsyncExitStack
    made: dict[Hashable, Any] = field(default_factory=dict)
    thread: ReservedThread | None = None


class Dependencies:
    """Makes dependencies, and keeps the per-process ones. `run_sync` runs a function in the thread pool."""

    def __init__(
        self,
        overrides: Mapping[Callable[..., Any], Callable[..., Any]],
        run_sync: Callable[[Callable[[], Any]], asyncio.Future[Any]],
    ) -> None:
        self._overrides = overrides
        self._run_sync = run_sync
        self._substitutes: dict[Hashable, Handler] = {}
        self._shared: dict[Hashable, asyncio.Future[Any]] = {}
        self._owners: dict[asyncio.Task[None], asyncio.Event] = {}

    def check(self, handlers: Iterable[Handler]) -> None:
        """Raise `DefinitionError` for a cycle, or for a per-process value that needs a per-call one."""
        checked: set[tuple[Hashable, str]] = set()

        def visit(handler: Handler, chain: tuple[Dependency, ...]) -> None:
            for dependency in handler.dependencies.values():
                provider = self._provider(handler, dependency)
                _check_link(chain, dependency, provider)
                if (dependency.key, dependency.scope) not in checked:
                    visit(provider, (*chain, dependency))
                    checked.add((dependency.key, dependency.scope))

        for handler in handlers:
            visit(handler, ())

    async def resolve(self, handler: Handler, ctx: Any, stack: AsyncExitStack) -> dict[str, Any]:
        """The handler's context and dependency arguments. Per-call clean-up goes on `stack`."""
        return await self._fill(handler, _Scope(handler, ctx, stack), ())

    async def aclose(self) -> None:
        """Clean up the per-process values, the newest first."""
        while self._owners:
            owner, release = self._owners.popitem()
            release.set()
            await asyncio.wait([owner])
        self._shared.clear()

    async def _fill(self, handler: Handler, scope: _Scope, chain: tuple[Dependency, ...]) -> dict[str, Any]:
        values, made = dict.fromkeys(handler.contexts, scope.ctx), scope.made
        for name, dependency in handler.dependencies.items():
            provider = self._provider(handler, dependency)
            # Again, for entries and overrides that came after start-up.
            _check_link(chain, dependency, provider)
            key = dependency.key, dependency.scope
            if key not in made:
                arguments = await self._fill(provider, scope, (*chain, dependency))
                if dependency.scope == "process":
                    made[key] = await self._share(provider, arguments)
                else:
                    made[key] = await self._make(provider, arguments, scope)
            values[name] = made[key]
        return values

    def _provider(self, handler: Handler, dependency: Dependency) -> Handler:
        key: Any = dependency.key
        if (substitute := self._overrides.get(key)) is None:
            return handler.providers[key]
        if key not in self._substitutes or self._substitutes[key].fn is not substitute:
            self._substitutes[key] = Handler.of_dependency(substitute)
        return self._substitutes[key]

    async def _make(self, provider: Handler, arguments: dict[str, Any], scope: _Scope) -> Any:
        call = functools.partial(provider.fn, **arguments)
        if provider.is_async_generator:
            return await _enter(call(), scope.stack)
        if provider.is_async:
            return await call()
        if provider.is_generator:
            return await _enter_in_thread(call(), self._thread(scope), scope.stack)
        # A per-process value stays out of the pool, whose threads may all be reserved by calls that need it.
        thread = self._thread(scope) if scope.handler is None or _needs_one_thread(scope.handler) else None
        context = contextvars.copy_context()
        in_context = functools.partial(context.run, call)
        value = await (
            asyncio.wrap_future(thread.submit(in_context)) if thread else self._run_sync(in_context)
        )
        _copy_variables(context)
        return await value if inspect.iscoroutine(value) else value

    def _thread(self, scope: _Scope) -> ReservedThread:
        """The one thread for the scope's plain `def` dependencies, its handler and their clean-up."""
        if scope.thread is None:
            thread = scope.thread = ReservedThread()
            scope.stack.callback(thread.release)
            if scope.handler is not None and _runs_in_thread(scope.handler):
                self._run_sync(thread.serve)
            else:
                # It is idle nearly all the time. In the pool it would keep others from running.
                threading.Thread(target=thread.serve, name="ferrule-dependency", daemon=True).start()
            scope.stack.callback(_reset, reserved_thread.set(thread))
        return scope.thread

    async def _share(self, provider: Handler, arguments: dict[str, Any]) -> Any:
        key = Dependency(provider.fn, "process").key
        if key not in self._shared:
            self._shared[key] = asyncio.get_running_loop().create_future()
            release = asyncio.Event()
            # A task of its own: the first caller may leave, and a task group must close where it opened.
            owner = asyncio.create_task(
                self._own(key, provider, arguments, release), context=contextvars.Context()
            )
            self._owners[owner] = release
            owner.add_done_callback(lambda done: self._owners.pop(done, None))
        return await asyncio.shield(self._shared[key])

    async def _own(
        self, key: Hashable, provider: Handler, arguments: dict[str, Any], release: asyncio.Event
    ) -> None:
        value = self._shared[key]
        try:
            async with AsyncExitStack() as stack:
                value.set_result(await self._make(provider, arguments, _Scope(None, None, stack)))
                await release.wait()
        except (Exception, SystemExit) as error:
            if value.done():
                logger.exception("The per-process %s failed", provider.subject)
            else:
                value.set_exception(error)
                # Marks it as seen, in case every caller has left.
                value.exception()
        finally:
            value.cancel()
            # So the next call tries again.
            del self._shared[key]


def _runs_in_thread(handler: Handler) -> bool:
    return handler.thread and not handler.is_async


def _needs_one_thread(handler: Handler) -> bool:
    return _runs_in_thread(handler) or any(provider.is_generator for provider in handler.providers.values())


async def _enter_in_thread(opened: Any, thread: ReservedThread, stack: AsyncExitStack) -> Any:
    is_manager = isinstance(opened, AbstractContextManager)
    manager = opened if is_manager else contextlib.contextmanager(lambda: opened)()
    # One context for both halves, since a token can be reset only where it was made.
    context = contextvars.copy_context()
    entering = thread.submit(functools.partial(context.run, manager.__enter__))

    def exit_if_entered(*details: Any) -> None:
        if entering.exception() is None:
            context.run(manager.__exit__, *details)

    async def leave(*details: Any) -> None:
        # A thread cannot be stopped: what it opens for a call that was cancelled must still be closed.
        if not entering.cancel():
            exiting = thread.submit(functools.partial(exit_if_entered, *details))
            await asyncio.shield(asyncio.wrap_future(exiting))

    _push(stack, leave)
    value = await asyncio.wrap_future(entering)
    for token in _copy_variables(context):
        stack.callback(_reset, token)
    return value


def _copy_variables(context: contextvars.Context) -> list[contextvars.Token[Any]]:
    """Set in this task what a thread has set in its copy of the task's context."""
    here = contextvars.copy_context()
    return [name.set(value) for name, value in context.items() if name not in here or here[name] is not value]


def _reset(token: contextvars.Token[Any]) -> None:
    # Another task may close the stack, and the variable was never set there.
    with contextlib.suppress(ValueError):
        token.var.reset(token)


async def _enter(opened: Any, stack: AsyncExitStack) -> Any:
    is_manager = isinstance(opened, AbstractAsyncContextManager)
    manager = opened if is_manager else contextlib.asynccontextmanager(lambda: opened)()
    value = await manager.__aenter__()
    _push(stack, manager.__aexit__)
    return value


def _push(stack: AsyncExitStack, leave: Callable[..., Awaitable[Any]]) -> None:
    """A dependency sees the handler's failure and may raise another, but cannot swallow it."""

    async def clean_up(kind: Any, error: BaseException | None, traceback: Any) -> None:
        await leave(kind, error, traceback)

    stack.push_async_exit(clean_up)


def _check_link(chain: tuple[Dependency, ...], dependency: Dependency, provider: Handler) -> None:
    if any(link.key == dependency.key for link in chain):
        names = " -> ".join(name_of(link.fn) for link in (*chain, dependency))
        raise DefinitionError(
            "dependencies", f"they form a cycle, {names}", "Move what they share into another"
        )
    if dependency.scope == "process" and provider.contexts:
        raise DefinitionError(
            f"dependency {name_of(dependency.fn)!r}",
            "it lives for the process, but takes a call's Context",
            'Drop scope="process", or the Context',
        )
    if chain and chain[-1].scope == "process" and dependency.scope == "call":
        raise DefinitionError(
            f"dependency {name_of(chain[-1].fn)!r}",
            f"it lives for the process, but needs {name_of(dependency.fn)!r}, which lives for one call",
            "Give both the same scope",
        )
