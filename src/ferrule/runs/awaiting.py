"""Keeps a missing `await` from passing for an answer, and lets threads call what the loop must do."""

import functools
from collections.abc import Callable, Coroutine, Generator
from typing import Any, ParamSpec, TypeVar

from ferrule.errors import DefinitionError
from ferrule.event_loop import running_loop

P = ParamSpec("P")
T = TypeVar("T")


class _Unawaited(Coroutine[Any, Any, T]):
    """A coroutine, except that it has no truth value: `if ctx.confirm(...)` would always be a yes."""

    def __init__(self, coroutine: Coroutine[Any, Any, T], name: str) -> None:
        self._coroutine = coroutine
        self._name = name

    def __bool__(self) -> bool:
        self.close()
        raise DefinitionError(
            self._name, "its answer was used without `await`", f"Write `await {self._name}(...)`"
        )

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


class Done(Coroutine[Any, Any, None]):
    """Work that a thread has waited for already. It may be awaited, or dropped with no warning."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()

    def send(self, value: Any, /) -> Any:
        raise StopIteration

    def throw(self, error: Any, *_: Any) -> Any:
        raise error

    def close(self) -> None:
        pass


def require_loop(name: str) -> None:
    """Refuse a call from a thread."""
    if running_loop() is None:
        fix = "Make the handler an `async def`, and await it there, outside any step"
        raise DefinitionError(name, "it was called from a plain `def`", fix)


def must_be_awaited(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate a method of the context whose answer must not be used without `await`."""
    name = f"ctx.{method.__name__}"

    @functools.wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        require_loop(name)
        return _Unawaited(method(*args, **kwargs), name)

    return guarded
