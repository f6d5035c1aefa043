"""Decides how a client's call runs, and where it waits when it is suspended.

A 2026 client comes back with its answers (`rounds.py`), a 2025 client keeps its request open (here), and a
task waits in the store (`tasks/worker.py`). A call with a key waits in the store too (`once.py`).
"""

import asyncio
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from mcp import MCPError
from mcp_types import METHOD_NOT_FOUND

from ferrule.catalog import Tool
from ferrule.errors import ToolError
from ferrule.runs import faults
from ferrule.runs.asking import audit_answers
from ferrule.runs.attempt import Attempt
from ferrule.runs.call import Call, OpenRequest
from ferrule.runs.context import Context
from ferrule.runs.executor import Executor
from ferrule.runs.journal import Run
from ferrule.runs.once import Answers, Asking, Key, OnceDriver
from ferrule.runs.outcomes import Completed, Detached, Outcome, Suspended, result_of
from ferrule.runs.questions import is_relayed
from ferrule.runs.rounds import Perform, RoundDriver
from ferrule.runs.tasks import waiting
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Settings
from ferrule.store import Task

_CALL_AGAIN_SECONDS = 0.25


@dataclasses.dataclass
class CallDriver:
    """Serves a call over as many attempts as its request can hold."""

    settings: Settings
    executor: Executor
    rounds: RoundDriver
    once: OnceDriver
    tasks: TaskService

    async def serve(self, call: Call, request: OpenRequest) -> dict[str, Any]:
        """The result in the shape of the client's era: a value, questions or a task. Or raise `MCPError`."""
        tool = call.entry if isinstance(call.entry, Tool) else None
        perform = self._inline if tool is None else self._mode(call, tool, request)
        if request.modern and (sealed := request.params.get("requestState")) is not None:
            return await self._resume(call, request, await self.rounds.unseal(call, sealed), perform)
        if tool is not None and (key := self.once.key_of(call, tool)) is not None:
            if refusal := self.executor.check_arguments(call):
                return result_of(refusal)
            return await self._serve_keyed(call, request, key, None, perform)
        return await self._serve(call, request, perform)

    async def start_task(self, call: Call, tool: Tool) -> Task:
        """For a 2025 client that has asked for a task."""
        if (key := self.once.key_of(call, tool)) is None:
            return await self.tasks.create(call, Run())
        found = await self.once.advance(call, key, None, inline=False)
        if isinstance(found, Task):
            return found
        assert not isinstance(found, Asking)
        # The client can only be given a task, so the outcome goes into one that is finished at once.
        return await self.tasks.create_finished(call, result_of(found))

    async def _serve(self, call: Call, request: OpenRequest, perform: Perform) -> dict[str, Any]:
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
        # A wait gives the result the shape that its own tool has in this era.
        if perform != self._inline or call.entry.handler.fn is waiting.wait_for_task:
            return result_of(outcome)
        return _in_era(call, result_of(outcome))

    async def _resume(
        self, call: Call, request: OpenRequest, state: dict[str, Any], perform: Perform
    ) -> dict[str, Any]:
        responses = request.params.get("inputResponses") or {}
        if "key" in state:
            answers = Answers(state["run"], state["round"], responses)
            return await self._serve_keyed(call, request, Key(*state["key"]), answers, perform)
        if is_relayed(state["dialogue"]["state"]) and call.entry.handler.fn is not waiting.wait_for_task:
            perform = functools.partial(self._as_awaited_task, request)
        result = await self.rounds.resume(call, state, responses, perform)
        if result.get("resultType") == "task" and not request.follows_tasks:
            raise faults.needs_tasks("This call has become a task.")
        return result

    async def _serve_keyed(
        self, call: Call, request: OpenRequest, key: Key, answers: Answers | None, perform: Perform
    ) -> dict[str, Any]:
        inline = perform == self._inline
        while isinstance(found := await self.once.advance(call, key, answers, inline=inline), Asking):
            if request.modern:
                state = {"key": key, "run": found.run, "round": found.round}
                return result_of(await self.rounds.seal(call, found.requests, state))
            try:
                responses = await self._ask(request, found.requests, self.settings.answer_timeout_seconds)
            except ToolError as error:
                return result_of(self.executor.failure(call, error))
            answers = Answers(found.run, found.round, responses)
        if not isinstance(found, Task):
            return _in_era(call, result_of(found))
        if request.modern and request.follows_tasks:
            return self._handle(found).result
        return await self._serve(call, request, functools.partial(self._await, found))

    def _mode(self, call: Call, tool: Tool, request: OpenRequest) -> Perform:
        if tool.task == "forbidden":
            return self._inline
        if request.modern and request.follows_tasks:
            call.may_detach = True
            return self._inline if tool.ask_first else self._as_task
        awaited = functools.partial(self._as_awaited_task, request)
        if tool.durable:
            return awaited
        if tool.task == "optional":
            # Only tasks are counted against a cap.
            return self._inline if tool.concurrency is None else awaited
        if request.modern:
            raise faults.needs_tasks(f"The tool {tool.name!r} runs only as a task.")
        raise MCPError(METHOD_NOT_FOUND, f"The tool {tool.name!r} runs only as a task: send params.task.")

    async def _keep_open(
        self, call: Call, request: OpenRequest, run: Run, outcome: Outcome, perform: Perform
    ) -> Outcome:
        """A 2025 client keeps its request open, so the rounds all happen here."""

        def receive(responses: Mapping[str, Any]) -> None:
            audit_answers(call, run.questions, responses)
            run.questions.receive(responses)

        while isinstance(outcome, Suspended):
            questions = run.questions.start_round(outcome.questions, outcome.state)
            relayed, timeout = is_relayed(outcome.state), self.settings.answer_timeout_seconds
            if relayed:
                # The client must have its handle before it stops waiting.
                left = call.received_at + self._patience(call) - time.monotonic()
                timeout = min(timeout, left)
            try:
                await self._ask(request, questions, timeout, receive)
            except ToolError as error:
                if not relayed:
                    return self.executor.failure(call, error)
            outcome = await perform(call, Attempt(run))
        return outcome

    async def _ask(
        self,
        request: OpenRequest,
        questions: Mapping[str, Any],
        timeout: float,
        receive: Callable[[Mapping[str, Any]], None] = lambda _: None,
    ) -> dict[str, Any]:
        if not questions:
            await asyncio.sleep(_CALL_AGAIN_SECONDS)
        responses = {}
        for key, question in questions.items():
            responses[key] = await request.ask(question, timeout)
            receive(responses)
        return responses

    async def _inline(self, call: Call, attempt: Attempt) -> Outcome:
        outcome = await self.executor.execute(call, attempt)
        if isinstance(outcome, Detached):
            return self._handle(await self.tasks.create(call, attempt.run))
        return outcome

    async def _as_task(self, call: Call, attempt: Attempt) -> Outcome:
        return self.executor.check_arguments(call) or self._handle(await self.tasks.create(call, attempt.run))

    def _handle(self, task: Task) -> Completed:
        return Completed({"resultType": "task", **self.tasks.summary(task, "ttlMs", "pollIntervalMs")})

    async def _as_awaited_task(self, request: OpenRequest, call: Call, attempt: Attempt) -> Outcome:
        run, task = attempt.run, None
        if refusal := self.executor.check_arguments(call):
            return refusal
        if run.questions.round:
            # In format 1 the state does not name the task.
            task_id = (run.questions.state or "").partition(" ")[2] or self.tasks.id_of(run)
            task = await self.tasks.get(task_id, call.caller)
        return await self.once.await_task(call, request, run, task, lambda t: self._await(t, call, attempt))

    async def _await(self, task: Task, call: Call, attempt: Attempt) -> Outcome:
        async def wait(ctx: Context) -> Any:
            return await waiting.wait(ctx, self.tasks, task, self._patience(call), first=True)

        return await self.executor.execute(call, attempt, wait)

    def _patience(self, call: Call) -> float:
        """How long a call waits for a task. Only a durable tool's result can be a handle."""
        if getattr(call.entry, "durable", False) or call.entry.handler.fn is waiting.wait_for_task:
            return self.tasks.wait_seconds(call.name)
        return math.inf


def _in_era(call: Call, result: dict[str, Any]) -> dict[str, Any]:
    return (
        call.entry.for_2025(result) if isinstance(call.entry, Tool) and not call.requester.modern else result
    )
