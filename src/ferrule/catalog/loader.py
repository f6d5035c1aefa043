"""Runs the function that fills a module whose entries come from elsewhere."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import NamedTuple

logger = logging.getLogger("ferrule.catalog")

FIRST_RETRY_SECONDS = 1.0
MAX_RETRY_SECONDS = 60.0


class _Run(NamedTuple):
    task: asyncio.Task[None]
    ended: concurrent.futures.Future[None]
    """Not an asyncio future, because apps on several event loops may share the module."""
    wait_until: float


class Loader:
    """Runs `fn` when it is due: at first need, after `reload`, and after a failure, with backoff.

    Requests wait for a run until it is `wait` seconds old. At `timeout` seconds it counts as failed.
    """

    def __init__(
        self, fn: Callable[[], Awaitable[object]], subject: str, wait: float, timeout: float
    ) -> None:
        self._fn = fn
        self._subject = subject
        self._wait = wait
        self._timeout = timeout
        self._lock = threading.Lock()
        self._run: _Run | None = None
        self._due_at = -math.inf
        self._retry_delay = FIRST_RETRY_SECONDS
        self._failed_slowly = False
        self.has_succeeded = False
        self.after_success: dict[object, Callable[[], None]] = {}
        """What to call after each run that succeeds, by who asked for it."""

    def reload(self) -> None:
        """Make a run due. One that is under way may have read old data, so it does not count."""
        self._due_at = -math.inf

    def start(self) -> _Run | None:
        """Start a run if one is due. Returns the run under way, if any."""
        with self._lock:
            if self._run is None and self._due_at <= (now := time.monotonic()):
                self._due_at = math.inf
                # An empty context: the run serves every caller, and must see nothing of the first one.
                task = asyncio.create_task(self._load(), context=contextvars.Context())
                wait_until = now if self._failed_slowly else now + self._wait
                self._run = _Run(task, concurrent.futures.Future(), wait_until)
                task.add_done_callback(self._end)
            return self._run

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """At shutdown, cancel the run under way. The next start-up loads afresh."""
        try:
            yield
        finally:
            if (run := self._run) and run.task.get_loop() is asyncio.get_running_loop():
                run.task.cancel()
                await asyncio.wait([run.task])
            self.reload()

    async def _load(self) -> None:
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout):
                await self._fn()
                # Again after a reload that came meanwhile, since later requests wait for this same run.
                if self._due_at == -math.inf:
                    self._due_at = math.inf
                    await self._fn()
        except (Exception, SystemExit):
            logger.exception("The %s failed, and is due again in %g s", self._subject, self._retry_delay)
            now = time.monotonic()
            self._failed_slowly = now - started > self._wait
            self._due_at = now + self._retry_delay
            self._retry_delay = min(2 * self._retry_delay, MAX_RETRY_SECONDS)
        else:
            self._failed_slowly, self._retry_delay = False, FIRST_RETRY_SECONDS
            self.has_succeeded = True
            for hook in list(self.after_success.values()):
                hook()

    def _end(self, task: asyncio.Task[None]) -> None:
        with self._lock:
            run, self._run = self._run, None
            if task.cancelled():
                self.reload()
        if run is not None:
            run.ended.set_result(None)


async def run_due(loaders: Iterable[Loader], until: Callable[[], object] | None) -> None:
    """Start the loaders that are due, and wait for each run while it is young and `until()` is false."""
    runs = [run for loader in loaders if (run := loader.start()) and run.wait_until > time.monotonic()]
    if not runs or (until and until()):
        return
    waiting = {asyncio.wrap_future(run.ended): run.wait_until for run in runs}
    while waiting and not (until and until()):
        timeout = min(waiting.values()) - time.monotonic()
        await asyncio.wait(waiting, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        now = time.monotonic()
        waiting = {ended: limit for ended, limit in waiting.items() if limit > now and not ended.done()}
