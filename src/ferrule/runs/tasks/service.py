"""What clients and operators can do with tasks, from any process."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from mcp import MCPError
from mcp_types import INVALID_PARAMS
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ferrule.caller import Caller, owner_of
from ferrule.runs import faults
from ferrule.runs.access import Access
from ferrule.runs.call import Call
from ferrule.runs.journal import Run, digest
from ferrule.runs.tasks.lifecycle import Lifecycle
from ferrule.runs.tasks.record import TaskDetail, dump_call, timestamp
from ferrule.settings import Settings
from ferrule.store import FINISHED, Event, Store, Task, TooManyTasks
from ferrule.store.events import EventBus
from ferrule.telemetry import Telemetry

CANCELLED = "cancel"
"""The kind of event that tells a task's worker to stop."""
CLOSING = Event("closing")
"""Delivered within one process when it starts to shut down."""

_ID_LENGTH = 32
_OVERDUE_BATCH = 100
# Events are hints, so a wait also looks for itself now and then.
_REREAD_SECONDS = 5


def task_id_of(run: Run) -> str:
    """128 secret bits. A round that is served again finds the task that it made."""
    return digest("task", run.id)


@dataclasses.dataclass
class TaskService:
    """Creates, finds, answers and cancels tasks."""

    settings: Settings
    access: Access
    lifecycle: Lifecycle
    events: EventBus
    telemetry: Telemetry
    closing: asyncio.Event
    store: Callable[[], Awaitable[Store]]

    async def create(self, call: Call, run: Run) -> Task:
        """Store and queue the run as a task, with what it has recorded so far."""
        task = Task(
            id=task_id_of(run),
            owner=owner_of(call.caller),
            tool=call.name,
            request=dump_call(call, run, run.trace or self.telemetry.carrier()),
            detail=TaskDetail(run.questions).dump(),
        )
        per_owner, total = self.settings.max_tasks_per_caller, self.settings.max_tasks
        try:
            return await (await self.store()).create_task(task, run.journal, per_owner=per_owner, total=total)
        except TooManyTasks as error:
            problem = (
                f"You have {per_owner} unfinished tasks (MCP_MAX_TASKS_PER_CALLER)"
                if error.limit == "caller"
                else f"The server has {total} unfinished tasks (MCP_MAX_TASKS)"
            )
            raise faults.limit_reached(f"{problem}. Try again when some have ended.") from None

    async def find(self, task_id: str, caller: Caller | None) -> Task | None:
        """The caller's task. Anyone else's is exactly like a missing one."""
        if len(task_id) != _ID_LENGTH or not (task_id.isascii() and task_id.isalnum()):
            return None
        store = await self.store()
        task = await store.get_task(task_id)
        if task is None or task.owner != owner_of(caller):
            return None
        if self.lifecycle.is_overdue(task, time.time()):
            return await store.update_task(task_id, self.lifecycle.expire)
        return task

    async def get(self, task_id: str, caller: Caller | None) -> Task:
        """The task, if it is the caller's and the caller may still use its tool."""
        if (task := await self.find(task_id, caller)) is None:
            raise MCPError(INVALID_PARAMS, "Task not found. It never existed, or it has expired.")
        if tool := self.access.catalog.tools.get(task.tool):
            self.access.authorize(tool, caller)
        return task

    def may_see(self, task: Task, caller: Caller | None) -> bool:
        """Whether the caller still has the scopes of the task's tool."""
        tool = self.access.catalog.tools.get(task.tool)
        return tool is None or tool.scopes.issubset(caller.scopes if caller else ())

    def summary(self, task: Task, ttl_key: str, poll_key: str) -> dict[str, Any]:
        """What both eras show of any task. They differ in the names of two fields."""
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

    def result_for(self, task: Task, version: str) -> dict[str, Any]:
        """A completed task's result, in the shape of the client that asks for it."""
        result = TaskDetail.of(task).result
        if version in MODERN_PROTOCOL_VERSIONS:
            return result
        if tool := self.access.catalog.tools.get(task.tool):
            return tool.for_2025(result)
        if isinstance(value := result.get("structuredContent", {}), dict):
            return result
        return {**result, "structuredContent": {"result": value}}

    async def answer(self, task_id: str, responses: Mapping[str, Any]) -> None:
        """Pass responses to a task. The caller must have checked whose it is."""
        await (await self.store()).update_task(
            task_id, lambda t, now: self.lifecycle.answer(t, now, responses)
        )

    async def cancel(self, task_id: str) -> Task | None:
        """Return the task as it then stands. The caller must have checked whose it is."""
        task = await (await self.store()).update_task(task_id, self.lifecycle.cancel)
        if task is not None and task.status == "cancelled":
            await self.events.publish(Event(CANCELLED, task_id))
        return task

    async def follow(self, task_id: str, caller: Caller | None, seconds: float) -> AsyncGenerator[Task, None]:
        """The task now and after each change, until it ends, the time is up or the server shuts down."""
        if caller is not None and caller.expires_at is not None:
            seconds = min(seconds, caller.expires_at - time.time())
        deadline, revision = time.monotonic() + seconds, -1
        async with self.events.watch(Event("task", task_id), CLOSING) as changed:
            while True:
                changed.clear()
                task = await self.get(task_id, caller)
                if task.revision != revision:
                    revision = task.revision
                    yield task
                left = deadline - time.monotonic()
                if task.status in FINISHED or left <= 0 or self.closing.is_set():
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(left, _REREAD_SECONDS)):
                        await changed.wait()

    async def fail_overdue(self, store: Store) -> None:
        """Fail the tasks that have waited too long for an answer."""
        while overdue := await store.overdue_tasks(_OVERDUE_BATCH):
            for task_id in overdue:
                await store.update_task(task_id, self.lifecycle.expire)
            if len(overdue) < _OVERDUE_BATCH:
                return
