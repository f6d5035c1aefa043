"""Runs blocking functions off the event loop."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Threads:
    def __init__(self, limit: int) -> None:
        self._pool = ThreadPoolExecutor(limit, "ferrule")

    def run(self, fn: Callable[[], T]) -> asyncio.Future[T]:
        """Call `fn` with this task's context variables. Cancelling stops the wait, not the thread."""
        return asyncio.wrap_future(self._pool.submit(contextvars.copy_context().run, _guarded, fn))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _guarded(fn: Callable[[], T]) -> T:
    try:
        return fn()
    except (StopIteration, SystemExit, KeyboardInterrupt) as error:
        # A future cannot carry the first, and the others would end the event loop.
        raise RuntimeError(f"the function raised {error!r}") from error
