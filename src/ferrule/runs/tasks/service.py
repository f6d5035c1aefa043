"""What clients and operators can do with tasks, from any process."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ferrule import audit
from ferrule.caller import Caller, owner_of
from ferrule.runs import faults
from ferrule.runs.access import Access
from ferrule.runs.call import Call
from ferrule.runs.journal import Run, digest
from ferrule.runs.links import Links, askable
from ferrule.runs.task_record import TaskDetail, dump_call, timestamp
from ferrule.runs.tasks.lifecycle import Lifecycle, can_retry
from ferrule.settings import Settings
from ferrule.store import FINISHED, PARKED, Event, ParkedLimits, Store, Task, TooManyTasks
from ferrule.store.events import EventBus
from ferrule.telemetry import Telemetry

logger = logging.getLogger("ferrule.tasks")

CANCELLED = "cancel"
"""The kind of event that tells a task's worker to stop."""
CLOSING = Event("closing")
"""Delivered within one process when it starts to shut down."""

_ID_LENGTH = 32
_OVERDUE_BATCH = 100
# Events are hints, so a wait also looks for itself now and then.
_REREAD_SECONDS = 5
_LIMITS = {
    "caller": ("You have", "unfinished", "max_tasks_per_caller"),
    "total": ("The server has", "unfinished", "max_tasks"),
    "parked_caller": ("You have", "waiting", "max_parked_tasks_per_caller"),
    "parked_total": ("The server has", "waiting", "max_parked_tasks"),
}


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
    links: Links

    def id_of(self, run: Run) -> str:
        """128 secret bits. A round that is served again finds the task that it made."""
        return digest("task", run.id)

    async def create(
        self, call: Call, run: Run, task_id: str | None = None, keyed_arguments: str | None = None
    ) -> Task:
        """Store and queue the run as a task, with what it has recorded so far."""
        settings = self.settings
        task = Task(
            id=task_id or self.id_of(run),
            owner=owner_of(call.caller),
            tool=call.name,
            request=dump_call(call, run, run.trace or self.telemetry.carrier(), keyed_arguments),
            detail=TaskDetail(run.questions, retries=run.retries, took_steps=run.took_steps).dump(),
        )
        try:
            return await (await self.store()).create_task(
                task,
                run.journal,
                per_owner=settings.max_tasks_per_caller,
                total=settings.max_tasks,
                parked=ParkedLimits(settings.max_parked_tasks_per_caller, settings.max_parked_tasks),
            )
        except TooManyTasks as error:
            who, kind, name = _LIMITS[error.limit]
            problem = f"{who} {getattr(settings, name)} {kind} tasks (MCP_{name.upper()})"
            raise faults.limit_reached(f"{problem}. Try again when some have ended.") from None

    async def create_finished(self, call: Call, result: dict[str, Any]) -> Task:
        """A task that only holds a result. It names no tool, so no worker takes it."""
        store = await self.store()
        task = await self.create(dataclasses.replace(call, name=""), Run())
        return (
            await store.update_task(task.id, lambda t, now: self.lifecycle.complete(t, now, result)) or task
        )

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

    def wait_seconds(self, name: str) -> float:
        """How long a client with no tasks waits for this tool's task before it gets a handle."""
        tool = self.access.catalog.tools.get(name)
        own = tool.task_wait_seconds if tool else None
        return self.settings.task_wait_seconds if own is None else own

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
        # A task that waits for nothing that its client can give is, to that client, at work.
        asking = bool(askable(task))
        link = None if asking else self.links.of(task)
        shape = {
            "taskId": task.id,
            "status": "working" if task.status in PARKED and not asking else task.status,
            "createdAt": timestamp(task.created_at),
            "lastUpdatedAt": timestamp(task.updated_at),
            ttl_key: int(ttl * 1000),
            poll_key: self.settings.task_poll_interval_ms,
        }
        if link is not None:
            return {**shape, "statusMessage": link.text, "_meta": link.meta()}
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

    async def answer(self, task_id: str, responses: Mapping[str, Any]) -> bool:
        """Pass responses to a task, and say whether it took any. The caller must have checked whose it is."""
        taken = False

        def change(task: Task, now: float) -> Task | None:
            nonlocal taken
            changed = self.lifecycle.answer(task, now, responses)
            taken = changed is not None and changed.status != "failed"
            return changed

        await (await self.store()).update_task(task_id, change)
        return taken

    async def answer_from_client(
        self, task: Task, responses: Mapping[str, Any], caller: Caller | None
    ) -> None:
        """`answer`, with a record in the audit trail for a caller who has a token."""
        if await self.answer(task.id, responses) and caller is not None:
            audit.record("answered", caller, tool=task.tool, task_id=task.id, via="client")

    async def cancel(self, task_id: str) -> Task | None:
        """Return the task as it then stands. The caller must have checked whose it is."""
        task = await (await self.store()).update_task(task_id, self.lifecycle.cancel)
        if task is not None and task.status == "cancelled":
            await self.events.publish(Event(CANCELLED, task_id))
        return task

    async def retry(self, task_id: str) -> Task | None:
        """Put a failed task back to work, and return it. None if it is in no state for that."""
        store = await self.store()
        if (task := await store.get_task(task_id)) is None or not can_retry(task):
            return None
        return await store.update_task(task_id, self.lifecycle.retry)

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

    async def fail_orphans(self, store: Store) -> None:
        """Fail the tasks whose tool this app lacks, and that no other process has taken for a long time."""
        known, seconds = self.access.summary.task_tools.keys(), self.settings.task_orphan_seconds

        def fail(task: Task, now: float) -> Task | None:
            message = f"No server has the tool {task.tool!r} any more (MCP_TASK_ORPHAN_SECONDS)."
            return self.lifecycle.fail(task, now, {"code": INTERNAL_ERROR, "message": message})

        while orphans := await store.unclaimed_tasks(known, seconds, _OVERDUE_BATCH):
            for task_id in orphans:
                await store.update_task(task_id, fail)
            logger.error("%d tasks have failed, since their tools are gone.", len(orphans))
