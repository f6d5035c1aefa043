"""A clock that tests move forward, so that a wait of days takes no time."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

from ferrule.runs.clock import Clock
from ferrule.runs.task_record import TaskDetail
from ferrule.runs.tasks.lifecycle import Lifecycle
from ferrule.runs.tasks.service import TaskService
from ferrule.runs.tasks.waiting import sleeps_past
from ferrule.store import PARKED, Status, Store, Task

_POLL_SECONDS = 0.005
_BUSY_SECONDS = 2
_EVERY_TASK = 1_000_000


class SkippingClock(Clock):
    """Moves the time that waits go by. Leases and what expires in the store keep to the real time."""

    settle_seconds = 0.05

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lifecycle = Lifecycle(0, 0, self)
        self._skipped = 0.0
        self._idle: dict[asyncio.Event, float] = {}

    def now(self) -> float:
        """The real time, plus all that was skipped."""
        return time.time() + self._skipped

    async def idle(self, changed: asyncio.Event, until: float) -> None:
        """Wait, and let a skip end the wait."""
        self._idle[changed] = until
        try:
            await super().idle(changed, until)
        finally:
            del self._idle[changed]

    async def skip(self, seconds: float) -> None:
        """Move on by `seconds`, and stop at each deadline on the way until its task has gone on."""
        end = self._skipped + seconds
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_SECONDS):
                    while len(await self._tasks("working")) > len(self._idle):
                        await asyncio.sleep(_POLL_SECONDS)
            if self._skipped >= end:
                return
            parked = [task for status in PARKED for task in await self._tasks(status)]
            first = min([*map(_deadline, parked), *self._idle.values()], default=math.inf)
            await self._move(min(first - time.time(), end))
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def skipping_for(
        self, task_id: Callable[[], str | None], service: TaskService
    ) -> AsyncIterator[None]:
        """During the block, skip what a call waits for: inline, in its task, or in a task that it makes."""
        began = time.time()

        async def skip_waits() -> None:
            while True:
                await asyncio.sleep(_POLL_SECONDS * 2)
                own = task_id()
                made = [task for task in await self._tasks("waiting", 1) if task.created_at >= began]
                made = [task for task in made if not _gives_a_handle(task, service)]
                tasks = [await self._store.get_task(own)] if own else made
                deadlines = [_deadline(task) for task in tasks if task and task.status == "waiting"]
                if (first := min([*deadlines, *self._idle.values()], default=math.inf)) < math.inf:
                    await self._move(first - time.time())

        skipping = asyncio.create_task(skip_waits())
        try:
            yield
        finally:
            skipping.cancel()

    async def _move(self, skipped: float) -> None:
        self._skipped = max(self._skipped, skipped)
        for changed in self._idle:
            changed.set()
        for status in PARKED:
            for task in await self._tasks(status):
                if task.due_at is not None:
                    await self._store.update_task(task.id, self._lifecycle.reschedule)

    async def _tasks(self, status: Status, limit: int = _EVERY_TASK) -> list[Task]:
        await self._store.open()
        return await self._store.list_tasks(owners=None, status=status, before=None, limit=limit)


def _gives_a_handle(task: Task, service: TaskService) -> bool:
    """Whether the call that made this parked task returns at once, and so waits for none of its time."""
    tool = service.access.catalog.tools.get(task.tool)
    has_link = any(wait.approval for wait in TaskDetail.of(task).waits)
    return bool(tool and tool.durable and (has_link or sleeps_past(task, service.wait_seconds(task.tool))))


def _deadline(task: Task) -> float:
    return min((wait.until for wait in TaskDetail.of(task).waits if wait.until is not None), default=math.inf)
