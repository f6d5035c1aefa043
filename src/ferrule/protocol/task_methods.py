"""`tasks/*`: the same records in the shapes of the 2026 extension and of revision 2025-11-25."""

import asyncio
import contextlib
import dataclasses
import math
import re
from collections.abc import Coroutine
from typing import Any

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND

from ferrule.caller import Caller, owner_of
from ferrule.errors import ToolError
from ferrule.protocol.methods import METHODS
from ferrule.protocol.request import ClientRequest
from ferrule.runs import faults
from ferrule.runs.access import Access
from ferrule.runs.links import askable
from ferrule.runs.task_record import TaskDetail
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Settings
from ferrule.store import FINISHED, Task

_RELATED_TASK = "io.modelcontextprotocol/related-task"
_PROGRESS = "ferrule/progress"
_PAGE = 50
_CURSOR = re.compile(r"(\d{1,12}(?:\.\d{1,20})?)/([0-9a-f]{32})", re.ASCII)


@dataclasses.dataclass
class TaskMethods:
    """The handlers of `tasks/*`."""

    access: Access
    settings: Settings
    tasks: TaskService

    def detailed(self, task: Task) -> dict[str, Any]:
        """A task in the 2026 shape, with its questions, result or error."""
        shape, detail = self.tasks.summary(task, "ttlMs", "pollIntervalMs"), TaskDetail.of(task)
        if shape["status"] == "input_required":
            shape["inputRequests"] = askable(task)
        elif task.status == "completed":
            shape["result"] = {"resultType": "complete", **detail.result}
        elif task.status == "failed":
            shape["error"] = detail.error
        elif detail.progress:
            shape["_meta"] = {**shape.get("_meta", {}), _PROGRESS: detail.progress._asdict()}
        return shape

    def for_2025(self, task: Task) -> dict[str, Any]:
        """A task in the shape of 2025-11-25."""
        shape = self.tasks.summary(task, "ttl", "pollInterval")
        # In that revision a tool's error counts as a failure.
        if task.status == "completed" and TaskDetail.of(task).result.get("isError"):
            shape["status"] = "failed"
        return shape

    async def get(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `tasks/get`."""
        task = await self._task(request, self._caller(request))
        return self.detailed(task) if request.modern else self.for_2025(task)

    async def update(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `tasks/update`, which brings answers."""
        task = await self._task(request, self._caller(request))
        responses = request.params.get("inputResponses")
        if not isinstance(responses, dict):
            raise MCPError(INVALID_PARAMS, "inputResponses must be an object.")
        await self.tasks.answer_from_client(task, responses, request.caller)
        return {}

    async def cancel(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `tasks/cancel`."""
        task = await self._task(request, self._caller(request))
        ended = task.status in FINISHED
        if not ended:
            task = await self.tasks.cancel(task.id) or task
        if request.modern:
            return {}
        if ended or task.status != "cancelled":
            raise MCPError(INVALID_PARAMS, f"Cannot cancel a task that is already {task.status}.")
        return self.for_2025(task)

    async def result(self, request: ClientRequest) -> dict[str, Any]:
        """Wait for the end, and put the task's questions to the client on the way."""
        caller, tasks = self._caller(request), self.tasks
        task = await self._task(request, caller)
        related = {_RELATED_TASK: {"taskId": task.id}}
        async with contextlib.aclosing(tasks.follow(task.id, caller, math.inf)) as changes:
            async for task in changes:
                if askable(task):
                    await _first_of(self._relay(request, task, related), self._next_change(task, caller))
        if task.status == "completed":
            result = self.tasks.result_for(task, request.version)
            return {**result, "_meta": {**result.get("_meta", {}), **related}}
        if task.status == "failed":
            raise MCPError(**TaskDetail.of(task).error)
        if task.status == "cancelled":
            raise MCPError(INTERNAL_ERROR, "The task was cancelled.")
        raise faults.retryable("This wait has ended, but the task goes on. Ask for its result again.")

    async def page(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `tasks/list`."""
        caller = self._caller(request)
        before = None
        if cursor := request.params.get("cursor"):
            if not (match := _CURSOR.fullmatch(cursor)):
                raise MCPError(INVALID_PARAMS, "Invalid cursor. List again from the start.")
            before = float(match[1]), match[2]
        if caller is not None:
            store = await self.tasks.store()
            found = await store.list_tasks(
                owners=[owner_of(caller)], status=None, before=before, limit=_PAGE + 1
            )
        else:
            found = await self._of_session(request, before)
        page = {"tasks": [self.for_2025(task) for task in found[:_PAGE] if self.tasks.may_see(task, caller)]}
        if len(found) <= _PAGE:
            return page
        return {**page, "nextCursor": f"{found[_PAGE - 1].created_at!r}/{found[_PAGE - 1].id}"}

    async def _relay(self, request: ClientRequest, task: Task, related: dict[str, Any]) -> None:
        key, question = next(iter(askable(task).items()))
        try:
            response = await request.ask(question, self.settings.answer_timeout_seconds, related)
        except ToolError as error:
            raise faults.retryable(f"{error} The task is still waiting.") from None
        await self.tasks.answer_from_client(task, {key: response}, request.caller)

    async def _next_change(self, task: Task, caller: Caller | None) -> None:
        async with contextlib.aclosing(self.tasks.follow(task.id, caller, math.inf)) as changes:
            async for current in changes:
                if current.revision != task.revision:
                    return

    async def _of_session(self, request: ClientRequest, before: tuple[float, str] | None) -> list[Task]:
        """Anonymous clients cannot be told apart, so each sees only what its own session made."""
        ids = list(reversed(request.session.task_ids)) if request.session else []
        found = []
        for task_id in ids[ids.index(before[1]) + 1 :] if before and before[1] in ids else ids:
            if task := await self.tasks.find(task_id, None):
                found.append(task)
            if len(found) > _PAGE:
                break
        return found

    def _caller(self, request: ClientRequest) -> Caller | None:
        if (
            not METHODS[request.context.method].exists_in(request.version)
            or not self.access.summary.task_tools
        ):
            raise MCPError(METHOD_NOT_FOUND, "Method not found", request.context.method)
        if request.modern and not request.follows_tasks:
            raise faults.needs_tasks(f"{request.context.method} is for clients that follow tasks.")
        return request.caller

    async def _task(self, request: ClientRequest, caller: Caller | None) -> Task:
        if not isinstance(task_id := request.params.get("taskId"), str):
            raise MCPError(INVALID_PARAMS, "taskId must be a string.")
        return await self.tasks.get(task_id, caller)


async def _first_of(*coroutines: Coroutine[Any, Any, None]) -> None:
    running = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for each in running:
            each.cancel()
