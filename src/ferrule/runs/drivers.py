"""Decides how a client's call runs, and where it waits when it is suspended.

A 2026 client comes back with its answers (`rounds.py`), a 2025 client keeps its request open (here), and a
task waits in the store (`tasks/worker.py`).
"""

import asyncio
import dataclasses
import time
from typing import Any

from mcp import MCPError
from mcp_types import METHOD_NOT_FOUND

from ferrule.catalog import Tool
from ferrule.errors import ToolError
from ferrule.runs import faults
from ferrule.runs.attempt import Attempt
from ferrule.runs.call import Call, OpenRequest
from ferrule.runs.context import Context
from ferrule.runs.executor import Executor
from ferrule.runs.journal import Run
from ferrule.runs.outcomes import Completed, Detached, Outcome, Suspended, result_of
from ferrule.runs.rounds import Perform, RoundDriver
from ferrule.runs.tasks import waiting
from ferrule.runs.tasks.service import TaskService, task_id_of
from ferrule.settings import Settings

_CALL_AGAIN_SECONDS = 0.25


@dataclasses.dataclass
class CallDriver:
    """Serves a call over as many attempts as its request can hold."""

    settings: Settings
    executor: Executor
    rounds: RoundDriver
    tasks: TaskService

    async def serve(self, call: Call, request: OpenRequest) -> dict[str, Any]:
        """The result in the shape of the client's era: a value, questions or a task. Or raise `MCPError`."""
        tool = call.entry if isinstance(call.entry, Tool) else None
        perform = self._inline if tool is None else self._mode(call, tool, request)
        if request.modern and (state := request.params.get("requestState")) is not None:
            result = await self.rounds.resume(
                call, state, request.params.get("inputResponses") or {}, perform
            )
            if result.get("resultType") == "task" and not request.follows_tasks:
                raise faults.needs_tasks("This call has become a task.")
            return result

        outcome: Outcome
        run = None
        if perform == self._inline and self.executor.is_plain(call):
            outcome = await self.executor.execute_plain(call)
        else:
            outcome = await perform(call, Attempt(run := Run()))
        if isinstance(outcome, Suspended):
            if request.modern:
                return await self.rounds.begin(call, run or Run(), outcome)
            outcome = await self._keep_open(call, request, run or Run(), outcome, perform)
        result = result_of(outcome)
        # A wait gives the result the shape that its own tool has in this era.
        waited = perform == self._as_awaited_task or call.entry.handler.fn is waiting.wait_for_task
        return result if request.modern or tool is None or waited else tool.for_2025(result)

    def _mode(self, call: Call, tool: Tool, request: OpenRequest) -> Perform:
        if tool.task == "forbidden":
            return self._inline
        if request.modern and request.follows_tasks:
            call.may_detach = True
            return self._inline if tool.ask_first else self._as_task
        if tool.durable:
            return self._as_awaited_task
        if tool.task == "optional":
            return self._inline
        if request.modern:
            raise faults.needs_tasks(f"The tool {tool.name!r} runs only as a task.")
        raise MCPError(METHOD_NOT_FOUND, f"The tool {tool.name!r} runs only as a task: send params.task.")

    async def _keep_open(
        self, call: Call, request: OpenRequest, run: Run, outcome: Outcome, perform: Perform
    ) -> Outcome:
        """A 2025 client keeps its request open, so the rounds all happen here."""
        while isinstance(outcome, Suspended):
            questions = run.questions.start_round(outcome.questions, outcome.state)
            if not questions:
                await asyncio.sleep(_CALL_AGAIN_SECONDS)
            relayed = outcome.state == waiting.RELAYED
            try:
                for key, question in questions.items():
                    timeout = self.settings.answer_timeout_seconds
                    if relayed:
                        # The client must have its handle before it stops waiting.
                        timeout = call.received_at + self.settings.task_wait_seconds - time.monotonic()
                    run.questions.receive({key: await request.ask(question, timeout)})
            except ToolError as error:
                if not relayed:
                    return self.executor.failure(call, error)
            outcome = await perform(call, Attempt(run))
        return outcome

    async def _inline(self, call: Call, attempt: Attempt) -> Outcome:
        outcome = await self.executor.execute(call, attempt)
        return await self._detach(call, attempt.run) if isinstance(outcome, Detached) else outcome

    async def _as_task(self, call: Call, attempt: Attempt) -> Outcome:
        return self.executor.check_arguments(call) or await self._detach(call, attempt.run)

    async def _detach(self, call: Call, run: Run) -> Outcome:
        task = await self.tasks.create(call, run)
        return Completed({"resultType": "task", **self.tasks.summary(task, "ttlMs", "pollIntervalMs")})

    async def _as_awaited_task(self, call: Call, attempt: Attempt) -> Outcome:
        run = attempt.run
        if refusal := self.executor.check_arguments(call):
            return refusal
        if run.questions.round:
            task = await self.tasks.get(task_id_of(run), call.caller)
        else:
            task = await self.tasks.create(call, run)

        async def wait(ctx: Context) -> Any:
            return await waiting.wait(ctx, self.tasks, task)

        return await self.executor.execute(call, attempt, wait)
