"""`tasks/*`: the same records in the shapes of the 2026 extension and of revision 2025-11-25."""

import asyncio
import contextlib
import dataclasses
import json
import math
import re
import time
from collections.abc import Coroutine
from typing import Any

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND

from ferrule.caller import Caller, owner_of
from ferrule.errors import ToolError
from ferrule.protocol.access import Access
from ferrule.protocol.peer import TASKS_EXTENSION, RequestPeer
from ferrule.runs import faults
from ferrule.runs.tasks.report import timestamp
from ferrule.settings import Settings
from ferrule.store import FINISHED, Task

_RELATED_TASK = "io.modelcontextprotocol/related-task"
_PROGRESS = "ferrule/progress"
_PAGE = 50
_CURSOR = re.compile(r"(\d{1,12}(?:\.\d{1,20})?)/([0-9a-f]{32})", re.ASCII)


def needs_tasks(message: str) -> MCPError:
    return faults.missing_capability(
        f"{message} Declare the extension {TASKS_EXTENSION}.", {"extensions": {TASKS_EXTENSION: {}}}
    )


@dataclasses.dataclass
class TaskMethods:
    access: Access
    settings: Settings

    def handle(self, task: Task) -> dict[str, Any]:
        return {"resultType": "task", **self._summary(task, "ttlMs", "pollIntervalMs")}

    def detailed(self, task: Task) -> dict[str, Any]:
        shape, detail = self._summary(task, "ttlMs", "pollIntervalMs"), json.loads(task.detail)
        if task.status == "input_required":
            shape["inputRequests"] = detail["requests"]
        elif task.status == "completed":
            shape["result"] = {"resultType": "complete", **detail["result"]}
        elif task.status == "failed":
            shape["error"] = detail["error"]
        elif "progress" in detail:
            shape["_meta"] = {_PROGRESS: detail["progress"]}
        return shape

    def for_2025(self, task: Task) -> dict[str, Any]:
        shape = self._summary(task, "ttl", "pollInterval")
        # In that revision a tool's error counts as a failure.
        if task.status == "completed" and json.loads(task.detail)["result"].get("isError"):
            shape["status"] = "failed"
        return shape

    async def get(self, peer: RequestPeer) -> dict[str, Any]:
        task = await self._task(peer, await self._caller(peer))
        return self.detailed(task) if peer.modern else self.for_2025(task)

    async def update(self, peer: RequestPeer) -> dict[str, Any]:
        task = await self._task(peer, await self._caller(peer, served=peer.modern))
        responses = peer.params.get("inputResponses")
        if not isinstance(responses, dict):
            raise MCPError(INVALID_PARAMS, "inputResponses must be an object.")
        await self.access.tasks.answer(task.id, responses)
        return {}

    async def cancel(self, peer: RequestPeer) -> dict[str, Any]:
        task = await self._task(peer, await self._caller(peer))
        ended = task.status in FINISHED
        if not ended:
            task = await self.access.tasks.cancel(task.id) or task
        if peer.modern:
            return {}
        if ended or task.status != "cancelled":
            raise MCPError(INVALID_PARAMS, f"Cannot cancel a task that is already {task.status}.")
        return self.for_2025(task)

    async def result(self, peer: RequestPeer) -> dict[str, Any]:
        """Wait for the end, and put the task's questions to the client on the way."""
        caller, tasks = await self._caller(peer, served=not peer.modern), self.access.tasks
        task = await self._task(peer, caller)
        related = {_RELATED_TASK: {"taskId": task.id}}
        async with contextlib.aclosing(tasks.follow(task.id, caller, math.inf)) as changes:
            async for task in changes:
                if task.status == "input_required":
                    await _first_of(self._relay(peer, task, related), self._next_change(task, caller))
        if task.status == "completed":
            result = self.access.result_for(task, peer.request.protocol_version)
            return {**result, "_meta": {**result.get("_meta", {}), **related}}
        if task.status == "failed":
            raise MCPError(**json.loads(task.detail)["error"])
        if task.status == "cancelled":
            raise MCPError(INTERNAL_ERROR, "The task was cancelled.")
        raise faults.retryable("This wait has ended, but the task goes on. Ask for its result again.")

    async def page(self, peer: RequestPeer) -> dict[str, Any]:
        caller = await self._caller(peer, served=not peer.modern)
        before = None
        if cursor := peer.params.get("cursor"):
            if not (match := _CURSOR.fullmatch(cursor)):
                raise MCPError(INVALID_PARAMS, "Invalid cursor. List again from the start.")
            before = float(match[1]), match[2]
        if caller is not None:
            store = await self.access.tasks.store()
            found = await store.list_tasks(
                owners=[owner_of(caller)], status=None, before=before, limit=_PAGE + 1
            )
        else:
            found = await self._of_session(peer, before)
        page = {"tasks": [self.for_2025(task) for task in found[:_PAGE] if self.access.may_see(task, caller)]}
        if len(found) <= _PAGE:
            return page
        return {**page, "nextCursor": f"{found[_PAGE - 1].created_at!r}/{found[_PAGE - 1].id}"}

    async def _relay(self, peer: RequestPeer, task: Task, related: dict[str, Any]) -> None:
        key, question = next(iter(json.loads(task.detail)["requests"].items()))
        try:
            response = await peer.ask(question, self.settings.answer_timeout_seconds, related)
        except ToolError as error:
            raise faults.retryable(f"{error} The task is still waiting.") from None
        await self.access.tasks.answer(task.id, {key: response})

    async def _next_change(self, task: Task, caller: Caller | None) -> None:
        async with contextlib.aclosing(self.access.tasks.follow(task.id, caller, math.inf)) as changes:
            async for current in changes:
                if current.revision != task.revision:
                    return

    async def _of_session(self, peer: RequestPeer, before: tuple[float, str] | None) -> list[Task]:
        """Anonymous clients cannot be told apart, so each sees only what its own session made."""
        ids = list(reversed(peer.session.task_ids)) if peer.session else []
        found = []
        for task_id in ids[ids.index(before[1]) + 1 :] if before and before[1] in ids else ids:
            if task := await self.access.tasks.find(task_id, None):
                found.append(task)
            if len(found) > _PAGE:
                break
        return found

    async def _caller(self, peer: RequestPeer, *, served: bool = True) -> Caller | None:
        if not served or not self.access.survey.task_tools:
            raise MCPError(METHOD_NOT_FOUND, "Method not found", peer.request.method)
        if peer.modern and not peer.follows_tasks:
            raise needs_tasks(f"{peer.request.method} is for clients that follow tasks.")
        return await self.access.caller(peer)

    async def _task(self, peer: RequestPeer, caller: Caller | None) -> Task:
        if not isinstance(task_id := peer.params.get("taskId"), str):
            raise MCPError(INVALID_PARAMS, "taskId must be a string.")
        return await self.access.task(task_id, caller)

    def _summary(self, task: Task, ttl_key: str, poll_key: str) -> dict[str, Any]:
        if task.status in FINISHED and task.expires_at is not None:
            ttl = task.expires_at - task.created_at
        else:
            # An unfinished task is never evicted, and is kept for the retention after its end.
            age = max(0, time.time() - task.created_at)
            ttl = age // 60 * 60 + self.settings.task_retention_seconds
        shape = {
            "taskId": task.id,
            "status": task.status,
            "createdAt": timestamp(task.created_at),
            "lastUpdatedAt": timestamp(task.updated_at),
            ttl_key: int(ttl * 1000),
            poll_key: self.settings.task_poll_interval_ms,
        }
        return {**shape, "statusMessage": task.message} if task.message else shape


async def _first_of(*rivals: Coroutine[Any, Any, None]) -> None:
    running = [asyncio.create_task(rival) for rival in rivals]
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for rival in running:
            rival.cancel()
