"""Claims tasks from the store and runs them, so many at a time."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from mcp_types import INTERNAL_ERROR

from ferrule.catalog import Tool
from ferrule.errors import StoreError
from ferrule.runs.call import current_task_id
from ferrule.runs.executor import Executor
from ferrule.runs.leases import HeldLease, LeaseRenewer
from ferrule.runs.tasks.activity import Activity
from ferrule.runs.tasks.driver import TaskDriver
from ferrule.runs.tasks.service import CANCELLED, TaskService
from ferrule.store import Claim, Event, LeaseLost, Store

logger = logging.getLogger("ferrule.tasks")

_WORK = Event("work")
_POLL_SECONDS = 1
# A shorter sleep ends on time. A longer one ends at the next poll, and costs no timer.
_PROMPT_SECONDS = 10
# The last attempts of a task that has outlived workers run one to a process. That way a task that
# kills its worker does not take the tasks around it down to their own last attempt.
_LAST_ATTEMPTS = 2
_FINAL_WRITE_SECONDS = 2


class Worker:
    """The part of a process that runs tasks."""

    def __init__(
        self,
        tasks: TaskService,
        executor: Executor,
        leases: LeaseRenewer,
        tools: Callable[[], Mapping[str, Tool]],
    ) -> None:
        self.running: dict[asyncio.Task[None], TaskDriver] = {}
        self._tasks = tasks
        self._settings = tasks.settings
        self._executor = executor
        self._leases = leases
        self._tools = tools
        self._wake = asyncio.Event()
        self._backlog = False
        """Whether more tasks may be queued than the last claim could take."""
        self._isolated: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[None]] = set()
        self._activity = Activity(
            tasks.store, lambda: {"running": len(self.running), "slots": self._settings.task_concurrency}
        )

    async def run(self) -> None:
        """Work until the process shuts down, then hand over what is left."""
        async with self._activity.reporting():
            await self._claim_until_closing()
            await self._hand_over()

    async def _claim_until_closing(self) -> None:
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

    def wake(self, _: object = None) -> None:
        """Look for tasks now."""
        self._wake.set()

    def begin_hand_over(self) -> None:
        """Start no more steps, and free each task once its running steps are recorded."""
        self.wake()
        for driver in self.running.values():
            self._spawn(driver.hand_over())

    async def _claim(self) -> None:
        store = await self._tasks.store()
        await self._tasks.events.connect()
        free, tools = self._settings.task_concurrency - len(self.running), self._tools()
        if free <= 0 or not tools:
            return
        caps = {name: tool.concurrency for name, tool in tools.items() if tool.concurrency}
        while free > 0:
            # The last slots go one at a time, and only to callers who have nothing running here.
            shared = free - self._reserved_slots()
            busy = () if shared > 0 else {driver.task.owner for driver in self.running.values()}
            wanted, now = max(shared, 1), time.time()
            self._backlog = True
            claims = await store.claim_tasks(
                tools.keys(), wanted, self._leases.seconds, caps=caps, skip_owners=busy
            )
            for claim in claims:
                self._start(store, claim, tools[claim.task.tool], now)
            if len(claims) < wanted:
                self._backlog = bool(busy)
                return
            free -= wanted

    def _reserved_slots(self) -> int:
        slots = self._settings.task_concurrency
        return max(slots // 10, 1) if slots > 3 and self._tasks.access.protected else 0

    def _start(self, store: Store, claim: Claim, tool: Tool, claimed_at: float) -> None:
        held = self._leases.hold(store, claim.lease, claimed_at)
        left = self._settings.task_max_attempts - claim.task.crashes
        isolate = claim.task.crashes > 1 and left <= _LAST_ATTEMPTS
        if left <= 0:
            self._spawn(self._give_up(claim, held))
        elif self._tasks.closing.is_set() or (isolate and self._isolated in self.running):
            self._spawn(held.release(self._leases.seconds / 2 if isolate else 0))
        else:
            try:
                driver = TaskDriver(claim, held, tool, self._executor, self._tasks)
            except Exception:
                logger.exception("A stored task of tool %r cannot be read", tool.name)
            else:
                running = asyncio.create_task(self._work(driver))
                self.running[running] = driver
                running.add_done_callback(self._done)
                self._isolated = running if isolate else self._isolated
                return
        self._leases.drop(held)

    async def _give_up(self, claim: Claim, held: HeldLease) -> None:
        current_task_id.set(claim.task.id)
        message = f"The task's worker died {claim.task.crashes} times (MCP_TASK_MAX_ATTEMPTS)."
        logger.error("Tool %r: %s", claim.task.tool, message)
        error, lifecycle = {"code": INTERNAL_ERROR, "message": message}, self._tasks.lifecycle
        with contextlib.suppress(StoreError, LeaseLost):
            await held.store.update_task(
                claim.task.id, lambda t, now: lifecycle.fail(t, now, error), held.lease
            )
            self._tasks.telemetry.task_finished(claim.task.tool, "failed")
            self._activity.ended(dataclasses.replace(claim.task, status="failed"))

    async def _work(self, driver: TaskDriver) -> None:
        def hint(_: Event) -> None:
            self._spawn(driver.check(lost=False))

        topic = Event(CANCELLED, driver.task.id)
        self._tasks.events.add(topic, hint)
        current_task_id.set(driver.task.id)
        self._activity.started(driver.task)
        try:
            await driver.run()
            if driver.task.status in ("completed", "failed"):
                self._activity.ended(driver.task)
            if (due_at := driver.task.due_at) and (left := due_at - driver.task.updated_at) < _PROMPT_SECONDS:
                asyncio.get_running_loop().call_later(left + 0.005, self.wake)
        except Exception:
            logger.exception("A task of tool %r was left for another attempt", driver.task.tool)
        finally:
            self._tasks.events.discard(topic, hint)

    def _done(self, running: asyncio.Task[None]) -> None:
        if self._backlog or len(self.running) >= self._settings.task_concurrency:
            self.wake()
        self._leases.drop(self.running.pop(running).held)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def _hand_over(self) -> None:
        if self.running:
            await asyncio.wait(self.running, timeout=self._settings.shutdown_grace_seconds)
        for task, driver in self.running.items():
            driver.interrupt()
            task.cancel()
            self._spawn(driver.held.release())
        if unfinished := {*self.running, *self._background}:
            await asyncio.wait(unfinished, timeout=_FINAL_WRITE_SECONDS)
        for task in self._background:
            task.cancel()
