"""Runs blocking functions off the event loop."""

import asyncio
import collections
import contextvars
import functools
import inspect
import io
import logging
import queue
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger("ferrule.runs")

STALL_SECONDS = 30.0


class ReservedThread:
    """Runs one call's functions in turn on one thread, for objects that are bound to it, as in `sqlite3`.

    The thread is whichever calls `serve`.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        self._released = False

    @property
    def free(self) -> bool:
        """Whether a function that is submitted now would start at once."""
        return not self._released and (self._last is None or self._last.done())

    def submit(self, fn: Callable[[], T]) -> Future[T]:
        """Call `fn` after those submitted before it."""
        future: Future[T] = Future()
        self._last = future
        self._jobs.put((future, fn))
        return future

    def release(self) -> None:
        """Let `serve` return, once what was submitted has run."""
        self._released = True
        self._jobs.put(None)

    def serve(self) -> None:
        """Run what is submitted until `release`, or until no event loop is left to call it."""
        while not (self._loop.is_closed() and self._jobs.empty()):
            try:
                job = self._jobs.get(timeout=1)
            except queue.Empty:
                continue
            if job is None:
                return
            future, fn = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(_guarded(fn))
                except BaseException as error:
                    future.set_exception(error)


reserved_thread = contextvars.ContextVar[ReservedThread | None]("reserved_thread", default=None)
"""The thread on which this call's plain `def` dependencies ran."""


class Threads:
    """A pool of at most `limit` threads."""

    def __init__(self, limit: int, stall_seconds: float = STALL_SECONDS) -> None:
        self._pool = ThreadPoolExecutor(limit, "ferrule")
        self._limit = limit
        self._stall_seconds = stall_seconds
        self._queued: collections.deque[tuple[float, weakref.ref[Future[Any]]]] = collections.deque()
        self._timer: asyncio.TimerHandle | None = None
        self._logged = False

    @property
    def stalled(self) -> bool:
        """Whether a function has been waiting `stall_seconds` or more for a free thread."""
        return self._longest_wait() >= self._stall_seconds

    def run(self, fn: Callable[[], T]) -> asyncio.Future[T]:
        """Call `fn` with this task's context variables. Cancelling stops the wait, not the thread.

        It runs on the call's reserved thread, if there is one and it is free.
        """
        in_context = contextvars.copy_context().run
        if (thread := reserved_thread.get()) is not None and thread.free:
            return asyncio.wrap_future(thread.submit(functools.partial(in_context, fn)))
        future = self._pool.submit(in_context, _guarded, fn)
        self._forget_started()
        self._queued.append((time.monotonic(), weakref.ref(future)))
        if self._timer is None:
            self._watch()
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """Cancel what has not started. A function that is running is left to finish."""
        if self._timer is not None:
            self._timer.cancel()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _forget_started(self) -> None:
        while self._queued and ((first := self._queued[0][1]()) is None or first.running() or first.done()):
            self._queued.popleft()

    def _longest_wait(self) -> float:
        self._forget_started()
        return time.monotonic() - self._queued[0][0] if self._queued else 0.0

    def _watch(self) -> None:
        left = self._stall_seconds - self._longest_wait()
        if left <= 0 and not self._logged:
            logger.error(
                "Calls have waited %g s for a thread: all %d are busy. "
                "Give blocking code a timeout of its own, or raise MCP_MAX_THREADS.",
                self._stall_seconds,
                self._limit,
            )
        self._logged, self._timer = left <= 0, None
        if self._queued:
            delay = left if left > 0 else self._stall_seconds
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(delay, self._watch, context=contextvars.Context())


def call_and_read(fn: Callable[[], Any]) -> Any:
    """The function's value, with an iterator read into a list: a cursor works only on its own thread."""
    value = fn()
    is_lazy = isinstance(value, Iterator) and not (isinstance(value, io.IOBase) or inspect.isawaitable(value))
    return list(value) if is_lazy else value


def _guarded(fn: Callable[[], T]) -> T:
    try:
        return fn()
    except (StopIteration, SystemExit, KeyboardInterrupt) as error:
        # A future cannot carry the first, and the others would end the event loop.
        raise RuntimeError(f"the function raised {error!r}") from error
