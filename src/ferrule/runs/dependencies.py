"""Makes what `Depends` asks for, and cleans it up."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any

from ferrule.catalog.handler import Dependency, Handler, name_of
from ferrule.errors import DefinitionError

logger = logging.getLogger("ferrule.runs")


class Dependencies:
    def __init__(
        self,
        overrides: Mapping[Callable[..., Any], Callable[..., Any]],
        run_sync: Callable[..., Awaitable[Any]],
    ) -> None:
        self._overrides = overrides
        self._run_sync = run_sync
        self._substitutes: dict[Hashable, Handler] = {}
        self._shared: dict[Hashable, asyncio.Future[Any]] = {}
        self._keepers: dict[asyncio.Task[None], asyncio.Event] = {}

    def check(self, handlers: Iterable[Handler]) -> None:
        """Raise `DefinitionError` for a cycle, or for a per-process value that needs a per-call one."""
        sound: set[tuple[Hashable, str]] = set()

        def visit(handler: Handler, chain: tuple[Dependency, ...]) -> None:
            for dependency in handler.dependencies.values():
                provider = self._provider(handler, dependency)
                _check_link(chain, dependency, provider)
                if (dependency.key, dependency.scope) not in sound:
                    visit(provider, (*chain, dependency))
                    sound.add((dependency.key, dependency.scope))

        for handler in handlers:
            visit(handler, ())

    async def resolve(self, handler: Handler, ctx: Any, stack: AsyncExitStack) -> dict[str, Any]:
        """The handler's context and dependency arguments. Per-call clean-up goes on `stack`."""
        return await self._fill(handler, ctx, stack, {}, ())

    async def aclose(self) -> None:
        """Clean up the per-process values, the newest first."""
        while self._keepers:
            keeper, release = self._keepers.popitem()
            release.set()
            await asyncio.wait([keeper])
        self._shared.clear()

    async def _fill(
        self,
        handler: Handler,
        ctx: Any,
        stack: AsyncExitStack,
        made: dict[Hashable, Any],
        chain: tuple[Dependency, ...],
    ) -> dict[str, Any]:
        values = dict.fromkeys(handler.contexts, ctx)
        for name, dependency in handler.dependencies.items():
            provider = self._provider(handler, dependency)
            # Again, for entries and overrides that came after start-up.
            _check_link(chain, dependency, provider)
            key = dependency.key, dependency.scope
            if key not in made:
                arguments = await self._fill(provider, ctx, stack, made, (*chain, dependency))
                if dependency.scope == "process":
                    made[key] = await self._share(provider, arguments)
                else:
                    made[key] = await self._make(provider, arguments, stack)
            values[name] = made[key]
        return values

    def _provider(self, handler: Handler, dependency: Dependency) -> Handler:
        key: Any = dependency.key
        if (substitute := self._overrides.get(key)) is None:
            return handler.providers[key]
        if key not in self._substitutes or self._substitutes[key].fn is not substitute:
            self._substitutes[key] = Handler.of_dependency(substitute)
        return self._substitutes[key]

    async def _make(self, provider: Handler, arguments: dict[str, Any], stack: AsyncExitStack) -> Any:
        call = functools.partial(provider.fn, **arguments)
        if provider.is_async_generator:
            return await _enter(call(), stack)
        if provider.is_generator:
            return await self._enter_in_thread(call(), stack)
        value = call() if provider.is_async else await self._run_sync(call)
        return await value if provider.is_async or inspect.iscoroutine(value) else value

    async def _enter_in_thread(self, opened: Any, stack: AsyncExitStack) -> Any:
        manager = (
            opened
            if isinstance(opened, AbstractContextManager)
            else contextlib.contextmanager(lambda: opened)()
        )
        entering = asyncio.ensure_future(self._run_sync(manager.__enter__))

        async def leave(*details: Any) -> None:
            # A thread cannot be stopped: what it opens for a call that was cancelled must still be closed.
            await asyncio.wait([entering])
            if not entering.cancelled() and entering.exception() is None:
                await self._run_sync(functools.partial(manager.__exit__, *details))

        _push(stack, lambda *details: asyncio.shield(leave(*details)))
        return await asyncio.shield(entering)

    async def _share(self, provider: Handler, arguments: dict[str, Any]) -> Any:
        key = Dependency(provider.fn, "process").key
        if key not in self._shared:
            self._shared[key] = asyncio.get_running_loop().create_future()
            release = asyncio.Event()
            # A task of its own: the first caller may leave, and a task group must close where it opened.
            keeper = asyncio.create_task(
                self._keep(key, provider, arguments, release), context=contextvars.Context()
            )
            self._keepers[keeper] = release
            keeper.add_done_callback(lambda done: self._keepers.pop(done, None))
        return await asyncio.shield(self._shared[key])

    async def _keep(
        self, key: Hashable, provider: Handler, arguments: dict[str, Any], release: asyncio.Event
    ) -> None:
        value = self._shared[key]
        try:
            async with AsyncExitStack() as stack:
                value.set_result(await self._make(provider, arguments, stack))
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
