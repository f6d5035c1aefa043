"""One claimed task, from its claim to the write that parks, ends or hands it over."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from mcp import MCPError
from pydantic_core import to_jsonable_python

from ferrule.catalog import Tool
from ferrule.errors import StoreError
from ferrule.runs import faults
from ferrule.runs.call import Call
from ferrule.runs.dialogue import Asking, Dialogue
from ferrule.runs.journal import Run, steps_in
from ferrule.runs.leases import Held
from ferrule.runs.rounds import too_large
from ferrule.runs.runner import Runner
from ferrule.runs.signals import Crash, HandOver, Stop
from ferrule.runs.tasks.request import StoredCall, load_call
from ferrule.runs.tasks.service import Tasks
from ferrule.store import FINISHED, Claim, LeaseLost, Task

logger = logging.getLogger("ferrule.tasks")

_PROGRESS_SECONDS = 0.25
_POLL_AGAIN_SECONDS = 1

Change = Callable[[Task, float], Task | None]


class Job:
    def __init__(self, claim: Claim, held: Held, tool: Tool, runner: Runner, tasks: Tasks) -> None:
        self.task = claim.task
        self.held = held
        held.on_lost = self.check
        self._runner = runner
        self._tasks = tasks
        self._lifecycle = tasks.lifecycle
        stored = load_call(claim.task.request)
        detail = json.loads(claim.task.detail)
        dialogue = Dialogue(**detail.get("dialogue", {}))
        self._reached = detail.get("progress", {}).get("done", 0)
        self._attempt = runner.begin(
            Run(stored.run_id, steps_in(claim.journal), dialogue, held, stored.origin)
        )
        peer = _StoredPeer(stored, self._progress)
        self._call = Call(tool, "tools/call", tool.name, stored.arguments, stored.caller, peer, claim.task.id)
        self._latest: tuple[float, float | None, str | None] | None = None
        self._reporting: asyncio.Task[None] | None = None

    async def run(self) -> None:
        try:
            await self._conclude(await self._perform())
        except Crash:
            return
        except Stop:
            if not self._attempt.cancelled:
                await self._attempt.drain()
                await self.held.release()

    def interrupt(self) -> None:
        """Stop the handler now, and let its clean-up run."""
        self._attempt.halt(HandOver())
        self._attempt.interrupt()

    async def hand_over(self) -> None:
        """Let the steps under way finish, start no more, and stop the handler."""
        self._attempt.halt(HandOver())
        await self._attempt.drain()
        self.interrupt()

    async def check(self, *, lost: bool = True) -> None:
        """Stop if the task is not this job's any more, and tell the handler whether that was a cancel."""
        with contextlib.suppress(StoreError):
            task = await self.held.store.get_task(self.task.id)
            if task is not None and task.status == "cancelled":
                self._attempt.cancelled = lost = True
        if lost:
            self.interrupt()

    async def _perform(self) -> Change:
        lifecycle, call, attempt = self._lifecycle, self._call, self._attempt
        if attempt.stopped is not None:
            raise attempt.stopped
        try:
            outcome = await self._runner.run(call, attempt)
        except MCPError as raised:
            error = to_jsonable_python(raised.error, exclude_none=True, inf_nan_mode="null", fallback=str)
            return lambda task, now: lifecycle.fail(task, now, error)
        finally:
            if self._reporting is not None:
                self._reporting.cancel()
        if isinstance(outcome, Asking):
            asking = outcome
            if asking.questions:
                return lambda task, now: lifecycle.ask(task, now, asking, attempt.run.dialogue)
            # The handler asked only to be called again, with its state.
            await asyncio.sleep(_POLL_AGAIN_SECONDS)
            return lambda task, now: (
                (parked := lifecycle.ask(task, now, asking, attempt.run.dialogue))
                and (lifecycle.answer(parked, now, {}))
            )
        limit = self._tasks.settings.max_result_bytes
        result = outcome if len(json.dumps(outcome)) <= limit else faults.tool_error(str(too_large(limit)))
        return lambda task, now: lifecycle.complete(task, now, result)

    async def _conclude(self, change: Change) -> None:
        held = self.held
        task = await held.write(lambda: held.store.update_task(self.task.id, change, held.lease))
        if task is not None and task.status in FINISHED:
            self._tasks.telemetry.task_finished(task.tool, task.status)
        elif task is not None and task.status == "working":
            await held.release()

    def _progress(self, done: float, total: float | None, message: str | None) -> None:
        # While recorded steps are replayed, the task has been further already.
        if self._attempt.run.steps and not self._attempt.steps_started and done < self._reached:
            return
        self._latest = done, total, message
        if not self._attempt.over and (self._reporting is None or self._reporting.done()):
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


class _StoredPeer:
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
