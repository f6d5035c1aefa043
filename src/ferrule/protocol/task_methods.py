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
from ferrule.protocol.request import ClientRequest
from ferrule.runs import faults
from ferrule.runs.access import Access
from ferrule.runs.tasks.record import TaskDetail
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Settings
from ferrule.store import FINISHED, Task

_RELATED_TASK = "io.modelcontextprotocol/related-task"
_PROGRESS = "ferrule/progress"
_PAGE = 50
_CURSOR = re.compile(r"(\d{1,12}(?:\.\d{1,20})?)/([0-9a-f]{32})", re.ASCII)


@dataclasses.dataclass
class TaskMethods:
    access: Access
    settings: Settings
    tasks: TaskService

    def detailed(self, task: Task) -> dict[str, Any]:
        shape, detail = self.tasks.summary(task, "ttlMs", "pollIntervalMs"), TaskDetail.of(task)
        if task.status == "input_required":
            shape["inputRequests"] = detail.requests
        elif task.status == "completed":
            shape["result"] = {"resultType": "complete", **detail.result}
        elif task.status == "failed":
            shape["error"] = detail.error
        elif detail.progress:
            shape["_meta"] = {_PROGRESS: detail.progress._asdict()}
        return shape

    def for_2025(self, task: Task) -> dict[str, Any]:
        shape = self.tasks.summary(task, "ttl", "pollInterval")
        # In that revision a tool's error counts as a failure.
        if task.status == "completed" and TaskDetail.of(task).result.get("isError"):
            shape["status"] = "failed"
        return shape

    async def get(self, peer: ClientRequest) -> dict[str, Any]:
        task = await self._task(peer, await self._caller(peer))
        return self.detailed(task) if peer.modern else self.for_2025(task)

    async def update(self, peer: ClientRequest) -> dict[str, Any]:
        task = await self._task(peer, await self._caller(peer, served=peer.modern))
        responses = peer.params.get("inputResponses")
        if not isinstance(responses, dict):
            raise MCPError(INVALID_PARAMS, "inputResponses must be an object.")
        await self.tasks.answer(task.id, responses)
        return {}

    async def cancel(self, peer: ClientRequest) -> dict[str, Any]:
        task = await self._task(peer, await self._caller(peer))
        ended = task.status in FINISHED
        if not ended:
            task = await self.tasks.cancel(task.id) or task
        if peer.modern:
            return {}
        if ended or task.status != "cancelled":
            raise MCPError(INVALID_PARAMS, f"Cannot cancel a task that is already {task.status}.")
        return self.for_2025(task)

    async def result(self, peer: ClientRequest) -> dict[str, Any]:
        """Wait for the end, and put the task's questions to the client on the way."""
        caller, tasks = await self._caller(peer, served=not peer.modern), self.tasks
        task = await self._task(peer, caller)
        related = {_RELATED_TASK: {"taskId": task.id}}
        async with contextlib.aclosing(tasks.follow(task.id, caller, math.inf)) as changes:
            async for task in changes:
                if task.status == "input_required":
                    await _first_of(self._relay(peer, task, related), self._next_change(task, caller))
        if task.status == "completed":
            result = self.tasks.result_for(task, peer.request.protocol_version)
            return {**result, "_meta": {**result.get("_meta", {}), **related}}
        if task.status == "failed":
            raise MCPError(**TaskDetail.of(task).error)
        if task.status == "cancelled":
            raise MCPError(INTERNAL_ERROR, "The task was cancelled.")
        raise faults.retryable("This wait has ended, but the task goes on. Ask for its result again.")

    async def page(self, peer: ClientRequest) -> dict[str, Any]:
        caller = await self._caller(peer, served=not peer.modern)
        before = None
        if cursor := peer.params.get("cursor"):
            if not (match := _CURSOR.fullmatch(cursor)):
                raise MCPError(INVALID_PARAMS, "Invalid cursor. List again from the start.")
            before = float(match[1]), match[2]
        if caller is not None:
            store = await self.tasks.store()
            found = await store.list_tasks(
                owners=[owner_of(caller)], status=None, before=before, limit=_PAGE + 1
            )
        else:
            found = await self._of_session(peer, before)
        page = {"tasks": [self.for_2025(task) for task in found[:_PAGE] if self.tasks.may_see(task, caller)]}
        if len(found) <= _PAGE:
            return page
        return {**page, "nextCursor": f"{found[_PAGE - 1].created_at!r}/{found[_PAGE - 1].id}"}

    async def _relay(self, peer: ClientRequest, task: Task, related: dict[str, Any]) -> None:
        key, question = next(iter(TaskDetail.of(task).requests.items()))
        try:
            response = await peer.ask(question, self.settings.answer_timeout_seconds, related)
        except ToolError as error:
            raise faults.retryable(f"{error} The task is still waiting.") from None
        await self.tasks.answer(task.id, {key: response})

    async def _next_change(self, task: Task, caller: Caller | None) -> None:
        async with contextlib.aclosing(self.tasks.follow(task.id, caller, math.inf)) as changes:
            async for current in changes:
                if current.revision != task.revision:
                    return

    async def _of_session(self, peer: ClientRequest, before: tuple[float, str] | None) -> list[Task]:
        """Anonymous clients cannot be told apart, so each sees only what its own session made."""
        ids = list(reversed(peer.session.task_ids)) if peer.session else []
        found = []
        for task_id in ids[ids.index(before[1]) + 1 :] if before and before[1] in ids else ids:
            if task := await self.tasks.find(task_id, None):
                found.append(task)
            if len(found) > _PAGE:
                break
        return found

    async def _caller(self, peer: ClientRequest, *, served: bool = True) -> Caller | None:
        if not served or not self.access.summary.task_tools:
            raise MCPError(METHOD_NOT_FOUND, "Method not found", peer.request.method)
        if peer.modern and not peer.follows_tasks:
            raise faults.needs_tasks(f"{peer.request.method} is for clients that follow tasks.")
        return await peer.caller()

    async def _task(self, peer: ClientRequest, caller: Caller | None) -> Task:
        if not isinstance(task_id := peer.params.get("taskId"), str):
            raise MCPError(INVALID_PARAMS, "taskId must be a string.")
        return await self.tasks.get(task_id, caller)


async def _first_of(*rivals: Coroutine[Any, Any, None]) -> None:
    running = [asyncio.create_task(rival) for rival in rivals]
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for rival in running:
            rival.cancel()
