"""The driver for one claimed task, from its claim to the write that parks, ends or hands it over."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from mcp_types import INTERNAL_ERROR
from pydantic_core import to_jsonable_python

from ferrule.catalog import Tool
from ferrule.errors import StoreError
from ferrule.runs.attempt import Attempt
from ferrule.runs.call import Call
from ferrule.runs.executor import Executor
from ferrule.runs.journal import Run, step_entries
from ferrule.runs.leases import HeldLease
from ferrule.runs.outcomes import Cancel, Completed, Crash, Failed, HandOver, Outcome, Stop, Suspended
from ferrule.runs.task_record import StoredCall, TaskDetail, load_call
from ferrule.runs.tasks.service import TaskService
from ferrule.store import FINISHED, Claim, LeaseLost, Task, Unreadable, Unsupported

logger = logging.getLogger("ferrule.tasks")

_PROGRESS_SECONDS = 0.25
_POLL_AGAIN_SECONDS = 1
_JOURNAL_READS = 3

Change = Callable[[Task, float], Task | None]


class TaskDriver:
    """Makes one attempt at a task under its lease, and stores the outcome."""

    def __init__(
        self, claim: Claim, held: HeldLease, tool: Tool, executor: Executor, tasks: TaskService
    ) -> None:
        self.task = claim.task
        self.held = held
        held.on_lost = self.check
        self._executor = executor
        self._tasks = tasks
        self._lifecycle = dataclasses.replace(tasks.lifecycle, claimed_at=time.time())
        stored, detail = load_call(claim.task.request), TaskDetail.of(claim.task)
        self._reached = detail.progress.done if detail.progress else 0
        run = Run(
            stored.run_id,
            step_entries(claim.journal or {}),
            detail.questions,
            held,
            stored.origin,
            stored.format,
        )
        run.retries, run.took_steps = detail.retries, detail.took_steps
        self._journal_unread = claim.journal is None
        self._attempt = Attempt(run)
        requester = _StoredRequester(stored, self._progress)
        self._call = Call(
            tool, "tools/call", tool.name, stored.arguments, stored.caller, requester, claim.task.id
        )
        self._call.durable = tool.durable
        self._latest: tuple[float, float | None, str | None] | None = None
        self._reporting: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Return once the task is parked, ended, or free for another worker. `task` then shows which."""
        try:
            if self._journal_unread and not await self._read_journal():
                return
        except Stop:
            return
        try:
            outcome = await self._executor.execute(self._call, self._attempt)
        finally:
            if self._reporting is not None:
                self._reporting.cancel()
        if (change := await self._change_for(outcome)) is not None:
            with contextlib.suppress(Stop):
                await self._store(change)
        elif not isinstance(self._attempt.stop, Crash | Cancel):
            await self._attempt.drain()
            await self.held.release()
        if self.task.status in FINISHED and not self._attempt.running:
            # Undoes the cycles that would keep the task and its result in memory until a collection.
            self.held.on_lost = lambda: asyncio.sleep(0)
            del self._call

    async def _read_journal(self) -> bool:
        """Read a journal that was too large to come with the claim, or else fail this task alone."""
        for _ in range(_JOURNAL_READS):
            try:
                self._attempt.run.journal.update(step_entries(await self.held.store.journal(self.task.id)))
                return True
            except Unreadable:
                raise  # A process that has the key may take it over.
            except StoreError as error:
                logger.warning("The task's recorded steps were not read: %s", error)
                # An outage of the whole store is waited out, and is not the task's fault.
                await self.held.write(self.held.store.ping)
        failure = {"code": INTERNAL_ERROR, "message": "The task's recorded steps could not be read."}
        await self._store(lambda task, now: self._lifecycle.fail(task, now, failure))
        return False

    def interrupt(self) -> None:
        """Stop the handler and its steps now, and let their clean-up run."""
        self._attempt.interrupt(HandOver(), steps=True)

    async def hand_over(self) -> None:
        """Let the steps under way finish, start no more, and stop the handler."""
        self._attempt.halt(HandOver())
        await self._attempt.drain()
        self.interrupt()

    async def check(self, *, lost: bool = True) -> None:
        """Stop if the task is not this worker's any more, and tell the handler whether that was a cancel."""
        with contextlib.suppress(StoreError):
            task = await self.held.store.get_task(self.task.id)
            if task is not None and task.status == "cancelled":
                self._attempt.interrupt(Cancel(), steps=True)
        if lost:
            self.interrupt()

    async def _change_for(self, outcome: Outcome) -> Change | None:
        lifecycle, questions = self._lifecycle, self._attempt.run.questions
        if isinstance(outcome, Completed):
            return lambda task, now: lifecycle.complete(task, now, outcome.result, outcome.cause)
        if isinstance(outcome, Failed):
            error = to_jsonable_python(
                outcome.error.error, exclude_none=True, inf_nan_mode="null", fallback=str
            )
            return lambda task, now: lifecycle.fail(task, now, error, outcome.cause)
        if not isinstance(outcome, Suspended):
            return None
        if outcome.questions or outcome.waits:
            return lambda task, now: lifecycle.park(task, now, outcome, questions)
        # The handler asked only to be called again, with its state.
        await asyncio.sleep(_POLL_AGAIN_SECONDS)
        return lambda task, now: (
            (parked := lifecycle.park(task, now, outcome, questions)) and lifecycle.answer(parked, now, {})
        )

    async def _store(self, change: Change) -> None:
        held = self.held
        try:
            task = await held.write(lambda: held.store.update_task(self.task.id, change, held.lease))
        except Unsupported as error:
            failure = {"code": INTERNAL_ERROR, "message": str(error)}
            await self._store(lambda task, now: self._lifecycle.fail(task, now, failure))
            return
        self.task = task or self.task
        if task is not None and task.status in FINISHED:
            self._tasks.telemetry.task_finished(task.tool, task.status)
        elif task is not None and task.status == "working":
            await held.release()

    def _progress(self, done: float, total: float | None, message: str | None) -> None:
        # While recorded steps are replayed, the task has been further already.
        if self._attempt.run.journal and not self._attempt.steps_started and done < self._reached:
            return
        self._latest = done, total, message
        if self._attempt.stop is None and (self._reporting is None or self._reporting.done()):
            self._reporting = asyncio.create_task(self._report())

    async def _report(self) -> None:
        """Write the latest progress, a few times a second at most."""
        while self._latest is not None:
            latest, self._latest = self._latest, None

            def change(task: Task, now: float, latest: Any = latest) -> Task | None:
                return self._lifecycle.progress(task, now, *latest)

            try:
                await self.held.store.update_task(self.task.id, change, self.held.lease)
            except (StoreError, LeaseLost) as error:
                logger.debug("Progress was not written: %r", error)
            await asyncio.sleep(_PROGRESS_SECONDS)


class _StoredRequester:
    def __init__(self, stored: StoredCall, report: Callable[[float, float | None, str | None], None]) -> None:
        self.modern = stored.modern
        self.client = stored.client
        self.headers = stored.headers
        self.trace = stored.trace
        self.answerable = stored.answerable
        self.params: Mapping[str, Any] = {}
        self._report = report

    async def progress(self, done: float, total: float | None, message: str | None) -> None:
        self._report(done, total, message)
        # A loop that awaits nothing else must not starve the renewal of its own lease.
        await asyncio.sleep(0)

    async def log(self, level: str, data: Any) -> None:
        logger.debug("A task logged at %s: %r", level, data)
