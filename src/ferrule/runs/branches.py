"""Gives each asyncio task that a handler starts a name that is the same on every run.

Branches reach their steps in any order, but they are created in the order of the handler's code. Only the
loop's task factory sees that moment, so one is put in front of whatever factory the loop has.
"""

import asyncio
import contextlib
import contextvars
import dis
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_BELOW_A_HANDLER = frozenset({"ferrule.runs.runner", "asyncio.events", "asyncio.runners"})
# Code that handles an exception is placed last, and jumps back without being a loop.
_ENDS_A_HANDLER = frozenset({"CLEANUP_THROW", "POP_EXCEPT", "END_ASYNC_FOR"})


class Branch:
    __slots__ = ("_children", "cleans_up", "family", "one_of_many", "path")

    def __init__(self, parent: "Branch | None" = None, name: str = "") -> None:
        self.path = ""
        """Empty for the handler's own line."""
        self.family: set[str] = set()
        """The paths of all branches that this attempt has made so far. Empty once it has ended."""
        self.one_of_many = self.cleans_up = False
        self._children: Counter[str] = Counter()
        if parent is not None:
            self.path = f"{parent.path}/{name}#{parent._children[name]}"
            parent._children[name] += 1
            self.family = parent.family
            self.one_of_many = parent.one_of_many or in_loop()
            self.cleans_up = parent.is_cleaning_up()
        self.family.add(self.path)

    def rewind(self) -> None:
        self._children.clear()

    def is_cleaning_up(self) -> bool:
        return self.cleans_up or isinstance(sys.exception(), asyncio.CancelledError)


current_branch: contextvars.ContextVar[Branch | None] = contextvars.ContextVar("ferrule.branch", default=None)


class _Factory:
    def __init__(self, inner: Any) -> None:
        self._inner = inner or (
            lambda loop, coroutine, **options: asyncio.Task(coroutine, loop=loop, **options)
        )

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if (parent := current_branch.get()) is None or not parent.family:
            return self._inner(loop, coroutine, **options)
        # The new task copies the context as it is at this moment.
        token = current_branch.set(Branch(parent, getattr(coroutine, "__name__", "")))
        try:
            return self._inner(loop, coroutine, **options)
        finally:
            current_branch.reset(token)


@contextlib.contextmanager
def own_line() -> Iterator[None]:
    """Make the current task a handler's own line, from which its branches are counted."""
    loop = asyncio.get_running_loop()
    if not isinstance(factory := loop.get_task_factory(), _Factory):
        loop.set_task_factory(_Factory(factory))
    current_branch.set(line := Branch())
    try:
        yield
    finally:
        # A task that outlives the handler must not go on adding to it.
        line.family.clear()


def in_loop() -> bool:
    """Whether the running code is inside a loop, at any depth of calls within this task."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in _BELOW_A_HANDLER:
        if any(start <= frame.f_lasti < end for start, end in _loops(frame.f_code)):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _loops(code: CodeType) -> list[tuple[int, int]]:
    ops = list(dis.get_instructions(code))
    return [
        (op.offset, op.argval) if op.opname == "FOR_ITER" else (op.argval, op.offset)
        for index, op in enumerate(ops)
        if op.opname == "FOR_ITER"
        or (
            "JUMP_BACKWARD" in op.opname
            and op.opname != "JUMP_BACKWARD_NO_INTERRUPT"
            and _ENDS_A_HANDLER.isdisjoint(earlier.opname for earlier in ops[max(0, index - 5) : index])
        )
    ]
