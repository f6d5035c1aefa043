"""Claims tasks from the store and runs them, so many at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from mcp_types import INTERNAL_ERROR

from ferrule.catalog import Tool
from ferrule.errors import StoreError
from ferrule.runs.leases import Held, Leases
from ferrule.runs.runner import Runner
from ferrule.runs.tasks.job import Job
from ferrule.runs.tasks.service import CANCELLED, Tasks
from ferrule.store import Claim, Event, LeaseLost, Store

logger = logging.getLogger("ferrule.tasks")

_WORK = Event("work")
_POLL_SECONDS = 1
# The last attempts of a task that has outlived workers run one to a process. That way a task that
# kills its worker does not take the tasks around it down to their own last attempt.
_LAST_ATTEMPTS = 2
_FINAL_WRITE_SECONDS = 2


class Worker:
    def __init__(
        self, tasks: Tasks, runner: Runner, leases: Leases, tools: Callable[[], Mapping[str, Tool]]
    ) -> None:
        self.jobs: dict[asyncio.Task[None], Job] = {}
        self._tasks = tasks
        self._settings = tasks.settings
        self._runner = runner
        self._leases = leases
        self._tools = tools
        self._wake = asyncio.Event()
        self._backlog = False
        """Whether more tasks may be queued than the last claim could take."""
        self._suspect: asyncio.Task[None] | None = None
        self._chores: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Work until the process shuts down, then hand over what is left."""
        events, closing = self._tasks.events, self._tasks.closing
        events.add(_WORK, self.wake)
        failing = False
        while not closing.is_set():
            self._wake.clear()
            try:
                await self._claim()
                failing = False
            except Exception as error:
                if not failing:
                    unexpected = not isinstance(error, StoreError)
                    logger.error("Cannot claim tasks, and will keep trying: %s", error, exc_info=unexpected)
                failing = True
            timer = asyncio.get_running_loop().call_later(
                min(_POLL_SECONDS, self._leases.seconds), self._wake.set
            )
            await self._wake.wait()
            timer.cancel()
        await self._hand_over()

    def wake(self, _: object = None) -> None:
        self._wake.set()

    def begin_hand_over(self) -> None:
        self.wake()
        for job in self.jobs.values():
            self._chore(job.hand_over())

    async def _claim(self) -> None:
        store = await self._tasks.store()
        await self._tasks.events.connect()
        free, tools = self._settings.task_concurrency - len(self.jobs), self._tools()
        if free <= 0 or not tools:
            return
        now = time.time()
        self._backlog = True
        claims = await store.claim_tasks(tools.keys(), free, self._leases.seconds)
        self._backlog = len(claims) == free
        for claim in claims:
            self._start(store, claim, tools[claim.task.tool], now)

    def _start(self, store: Store, claim: Claim, tool: Tool, claimed_at: float) -> None:
        held = self._leases.hold(store, claim.lease, claimed_at)
        left = self._settings.task_max_attempts - claim.task.crashes
        suspect = claim.task.crashes > 1 and left <= _LAST_ATTEMPTS
        if left <= 0:
            self._chore(self._give_up(claim, held))
        elif self._tasks.closing.is_set() or (suspect and self._suspect in self.jobs):
            self._chore(held.release(self._leases.seconds / 2 if suspect else 0))
        else:
            try:
                job = Job(claim, held, tool, self._runner, self._tasks)
            except Exception:
                logger.exception("A stored task of tool %r cannot be read", tool.name)
            else:
                running = asyncio.create_task(self._work(job))
                self.jobs[running] = job
                running.add_done_callback(self._done)
                self._suspect = running if suspect else self._suspect
                return
        self._leases.drop(held)

    async def _give_up(self, claim: Claim, held: Held) -> None:
        message = f"The task's worker died {claim.task.crashes} times (MCP_TASK_MAX_ATTEMPTS)."
        logger.error("Tool %r: %s", claim.task.tool, message)
        error, lifecycle = {"code": INTERNAL_ERROR, "message": message}, self._tasks.lifecycle
        with contextlib.suppress(StoreError, LeaseLost):
            await held.store.update_task(
                claim.task.id, lambda t, now: lifecycle.fail(t, now, error), held.lease
            )
            self._tasks.telemetry.task_finished(claim.task.tool, "failed")

    async def _work(self, job: Job) -> None:
        def hint(_: Event) -> None:
            self._chore(job.check(lost=False))

        topic = Event(CANCELLED, job.task.id)
        self._tasks.events.add(topic, hint)
        try:
            await job.run()
        except Exception:
            logger.exception("A task of tool %r was left for another attempt", job.task.tool)
        finally:
            self._tasks.events.discard(topic, hint)

    def _done(self, running: asyncio.Task[None]) -> None:
        if self._backlog or len(self.jobs) >= self._settings.task_concurrency:
            self.wake()
        self._leases.drop(self.jobs.pop(running).held)

    def _chore(self, work: Coroutine[Any, Any, None]) -> None:
        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)

    async def _hand_over(self) -> None:
        if self.jobs:
            await asyncio.wait(self.jobs, timeout=self._settings.shutdown_grace_seconds)
        for running, job in self.jobs.items():
            job.interrupt()
            running.cancel()
            self._chore(job.held.release())
        if unfinished := {*self.jobs, *self._chores}:
            await asyncio.wait(unfinished, timeout=_FINAL_WRITE_SECONDS)
        for chore in self._chores:
            chore.cancel()
