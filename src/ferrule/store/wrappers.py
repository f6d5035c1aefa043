"""Stores that stand in front of another: one that only forwards, and one that adapts an older interface."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from ferrule.store.base import Rewrite, Store
from ferrule.store.model import (
    MAX_SIGNALS,
    PARKED,
    Change,
    Claim,
    Event,
    Lease,
    QueueStats,
    Signal,
    Task,
    Unsupported,
)


class ForwardingStore(Store):
    """Passes every call to `inner`. A subclass overrides what it changes."""

    def __init__(self, inner: Store) -> None:
        self.inner = inner
        vars(self).update(durable=inner.durable, interface_version=inner.interface_version)

    async def open(self) -> None:
        await self.inner.open()
        self.id = self.inner.id

    async def close(self) -> None:
        await self.inner.close()

    async def ping(self) -> None:
        await self.inner.ping()

    async def sweep(self) -> int:
        return await self.inner.sweep()

    async def rewrite_values(self, rewrite: Rewrite) -> None:
        await self.inner.rewrite_values(rewrite)

    async def get(self, space: str, key: str) -> str | None:
        return await self.inner.get(space, key)

    async def add(self, space: str, key: str, value: str, ttl: float | None) -> str:
        return await self.inner.add(space, key, value, ttl)

    async def swap(self, space: str, key: str, old: str, new: str, ttl: float | None) -> bool:
        return await self.inner.swap(space, key, old, new, ttl)

    async def take(self, space: str, key: str) -> str | None:
        return await self.inner.take(space, key)

    async def increment(self, space: str, key: str, ttl: float) -> int:
        return await self.inner.increment(space, key, ttl)

    async def count(self, space: str) -> int:
        return await self.inner.count(space)

    async def list_records(self, space: str, after: str, limit: int) -> list[tuple[str, str]]:
        return await self.inner.list_records(space, after, limit)

    async def lock_run(self, run_id: str, seconds: float, ttl: float) -> Lease | None:
        return await self.inner.lock_run(run_id, seconds, ttl)

    async def journal(self, run_or_task_id: str) -> dict[str, str]:
        return await self.inner.journal(run_or_task_id)

    async def append(self, lease: Lease, entries: Mapping[str, str]) -> None:
        await self.inner.append(lease, entries)

    async def renew(self, leases: Collection[Lease], seconds: float) -> list[Lease]:
        return await self.inner.renew(leases, seconds)

    async def release(self, lease: Lease, delay: float = 0) -> None:
        await self.inner.release(lease, delay)

    async def create_task(self, task: Task, journal: Mapping[str, str], **limits: Any) -> Task:
        return await self.inner.create_task(task, journal, **limits)

    async def get_task(self, task_id: str) -> Task | None:
        return await self.inner.get_task(task_id)

    async def update_task(self, task_id: str, change: Change, lease: Lease | None = None) -> Task | None:
        return await self.inner.update_task(task_id, change, lease)

    async def claim_tasks(
        self, tools: Collection[str], limit: int, seconds: float, **options: Any
    ) -> list[Claim]:
        return await self.inner.claim_tasks(tools, limit, seconds, **options)

    async def list_tasks(self, **filters: Any) -> list[Task]:
        return await self.inner.list_tasks(**filters)

    async def overdue_tasks(self, limit: int) -> list[str]:
        return await self.inner.overdue_tasks(limit)

    async def queue_depth(self) -> int:
        return await self.inner.queue_depth()

    async def queue_stats(self) -> QueueStats:
        return await self.inner.queue_stats()

    async def unclaimed_tasks(self, known_tools: Collection[str], seconds: float, limit: int) -> list[str]:
        return await self.inner.unclaimed_tasks(known_tools, seconds, limit)

    async def add_signal(
        self, name: str, key: str, value: str, ttl: float, *, limit: int = MAX_SIGNALS
    ) -> bool:
        return await self.inner.add_signal(name, key, value, ttl, limit=limit)

    async def next_signal(self, name: str, after: int) -> Signal | None:
        return await self.inner.next_signal(name, after)

    async def publish(self, event: Event) -> None:
        await self.inner.publish(event)

    def listen(self, deliver: Callable[[Event], None]) -> AbstractAsyncContextManager[None]:
        return self.inner.listen(deliver)


class Version1Adapter(ForwardingStore):
    """Gives a store of interface version 1 only what it knows, and refuses what would be wrong without more.

    The limits on parked tasks and the owners to skip only refine the queue, so they are left out.
    """

    async def create_task(self, task: Task, journal: Mapping[str, str], **limits: Any) -> Task:
        limits.pop("parked", None)
        return await self.inner.create_task(task, journal, **limits)

    async def update_task(self, task_id: str, change: Change, lease: Lease | None = None) -> Task | None:
        def checked(task: Task, now: float) -> Task | None:
            new = change(task, now)
            if new and new.status in PARKED and (new.status == "waiting" or new.due_at or new.signals):
                raise Unsupported(self.inner, "tasks that sleep or wait for a signal")
            return new

        return await self.inner.update_task(task_id, checked, lease)

    async def claim_tasks(
        self, tools: Collection[str], limit: int, seconds: float, **options: Any
    ) -> list[Claim]:
        if options.get("caps"):
            raise Unsupported(self.inner, "a tool's concurrency")
        return await self.inner.claim_tasks(tools, limit, seconds)

    async def list_tasks(
        self, *, tool: str | None = None, failed: bool = False, since: float | None = None, **filters: Any
    ) -> list[Task]:
        if tool is not None or failed:
            raise Unsupported(self.inner, "listing tasks by tool or by tool error")
        page = [] if filters["status"] == "waiting" else await self.inner.list_tasks(**filters)
        return [task for task in page if task.created_at >= (since or 0)]
