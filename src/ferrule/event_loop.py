"""The running event loop, and work on it that outlasts the request that began it."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop of this thread, if one is running."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Background:
    """Holds each piece of work until it ends, so that a shutdown can wait for it."""

    def __init__(self) -> None:
        self._running: set[asyncio.Future[Any]] = set()

    def add(self, work: Awaitable[T]) -> asyncio.Future[T]:
        """Start the work, unless it is a task already. Its exception is for whoever awaits it, if anyone."""
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    async def wait(self, timeout: float) -> None:
        """Return when all of it has ended, or after `timeout` seconds."""
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)

    def _forget(self, task: asyncio.Future[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()
