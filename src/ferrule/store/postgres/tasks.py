"""Tasks, their queue and their signals in PostgreSQL."""

import asyncio
import json
import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, get_args

from ferrule.errors import StoreError
from ferrule.store.base import TaskQueue
from ferrule.store.model import (
    MAX_SIGNALS,
    Change,
    Claim,
    Lease,
    LeaseLost,
    ParkedLimits,
    QueueStats,
    Signal,
    Status,
    Task,
    TooManySignals,
    TooManyTasks,
    as_created,
    as_updated,
)
from ferrule.store.postgres.database import Connection
from ferrule.store.postgres.functions import UNSTORABLE, Functions

logger = logging.getLogger("ferrule.store")

# A larger task is read alone, so that it holds up no others.
SMALL_TASK_BYTES = 16_000
# What a claim reads inside its transaction must fit in the socket's buffers.
CLAIM_REPLY_BYTES = 100_000
# A claim stops at this much of requests, so that reading them takes a small part of the lease.
CLAIM_BYTES = 4_000_000


class PostgresTaskQueue(Functions, TaskQueue):
    """The task queue of the PostgreSQL store."""

    async def create_task(
        self,
        task: Task,
        journal: Mapping[str, str],
        *,
        per_owner: int,
        total: int,
        parked: ParkedLimits | None = None,
    ) -> Task:
        batch = self._batch(self._call_with_jobs, "create_tasks", per_owner, total, *(parked or (None, None)))
        given = {
            name: getattr(task, name) for name in ("id", "owner", "tool", "request", "message", "detail")
        }
        given |= {"expires_at": _time(task.expires_at), "keys": [*journal], "entries": [*journal.values()]}
        while (result := await batch.call(given)) == "exists":
            if existing := await self.get_task(task.id):
                return existing
        if result in ("caller", "total", "parked_caller", "parked_total"):
            raise TooManyTasks(result)
        return as_created(task, result)

    async def get_task(self, task_id: str) -> Task | None:
        found = await self._read(task_id)
        return found and found[0]

    async def _read(self, task_id: str, size: int = 0) -> tuple[Task, str | None, float] | None:
        """The task, its token and the time. `size` is its size, if that is known."""
        if UNSTORABLE.search(task_id):
            return None
        if size > SMALL_TASK_BYTES:
            [row] = await self._call("read_tasks", json.dumps([task_id]), None, reads=size)
        else:
            row = await self._batch(self._call, "read_tasks", SMALL_TASK_BYTES).call(task_id)
        if row is None:
            return None
        fields, token, now = row
        return await self._read(*fields) if len(fields) == 2 else (_task(fields), token, now)

    async def update_task(self, task_id: str, change: Change, lease: Lease | None = None) -> Task | None:
        # The write goes through only if the revision that was read still stands.
        while found := await self._read(task_id):
            old, token, now = found
            if lease and lease != (task_id, token):
                raise LeaseLost(lease.id)
            if (changed := change(old, now)) is None:
                return old
            new = as_updated(old, changed, now)
            values = {name: getattr(new, name) for name in ("id", "status", "message", "detail", "errored")}
            values |= {"revision": old.revision, "token": lease and token, "signals": new.signals or None}
            values |= {"now": now, "expires_at": _time(new.expires_at), "due_at": _time(new.due_at)}
            if old.status == new.status == "working":
                result = await self._batch(self._call_for_progress, "update_tasks").call(values)
            else:
                result = await self._batch(self._call_with_jobs, "update_tasks").call(values)
            if result is not None:
                attempts, crashes, woken = result
                return (
                    await self.get_task(task_id)
                    if woken
                    else replace(new, attempts=attempts, crashes=crashes)
                )
        return None

    async def _call_for_progress(self, function: str, calls: str) -> Any:
        """A task that goes on working keeps its job, so one statement is enough."""
        results, *_ = await self._call(function, calls)
        self._wake_listeners()
        return results

    async def claim_tasks(
        self,
        tools: Collection[str],
        limit: int,
        seconds: float,
        *,
        caps: Mapping[str, int] | None = None,
        skip_owners: Collection[str] = (),
    ) -> list[Claim]:
        if limit < 1:
            return []
        caps, skip = dict(caps or {}), list(skip_owners)
        search = "find_work", list(set(tools)), json.dumps(caps), skip, seconds
        due, found, stale = await self._call(*search)
        if due:
            await self._call_with_jobs("wake_due")
            _, found, stale = await self._call(*search)
        if not found:
            return []
        capped = {tool: caps[tool] for tool in found if tool in caps}

        async def claim(connection: Connection) -> Any:
            wanted = limit
            if capped or skip:
                first = await self._call_on(
                    connection, "prepare_claim", found, json.dumps(capped), skip, limit
                )
                if skip:
                    if not (wanted := len(first)):
                        return []
                    await self._jobs.promote(connection, first)
            if not (jobs := await self._jobs.dequeue(connection, found, capped, wanted, stale)):
                return []
            options = seconds, skip, found, len(jobs) == limit, CLAIM_REPLY_BYTES, CLAIM_BYTES
            leased = await self._call_on(connection, "lease_tasks", [*jobs], [*jobs.values()], *options)
            return await self._jobs.apply(connection, leased)

        granted = await self._database.use(claim, transaction=True)
        claims = [Claim(_task(f), Lease(f[0], token), journal) for f, token, journal in granted if len(f) > 2]
        unread = await asyncio.gather(*(self._read_claim(*row) for row in granted if len(row[0]) == 2))
        return claims + [claim for claim in unread if claim]

    async def _read_claim(self, brief: list[Any], token: str, journal: dict[str, str] | None) -> Claim | None:
        try:
            found = await self._read(*brief)
        except StoreError as error:
            logger.warning("Task %s was not read, and waits for its lease to run out. %s", brief[0], error)
            return None
        return Claim(found[0], Lease(brief[0], token), journal) if found and found[1] == token else None

    async def list_tasks(
        self,
        *,
        owners: Collection[str] | None,
        status: Status | None,
        before: tuple[float, str] | None,
        limit: int,
        tool: str | None = None,
        failed: bool = False,
        since: float | None = None,
    ) -> list[Task]:
        if tool is not None and UNSTORABLE.search(tool):
            return []
        whose = None if owners is None else [owner for owner in set(owners) if not UNSTORABLE.search(owner)]
        statuses = [status] if status else list(get_args(Status))
        created_at, task_id = before or (math.inf, "")
        span = since or 0.0, created_at, UNSTORABLE.sub("", task_id)
        page = await self._call("find_tasks", whose, statuses, tool, failed, *span, limit, SMALL_TASK_BYTES)
        tasks = []
        for fields in page:
            if len(fields) > 2:
                tasks.append(_task(fields))
            elif found := await self._read(*fields):
                tasks.append(found[0])
        return tasks

    async def overdue_tasks(self, limit: int) -> list[str]:
        return list(await self._call("find_overdue", limit))

    async def queue_depth(self) -> int:
        return (await self.queue_stats()).depth

    async def queue_stats(self) -> QueueStats:
        return QueueStats(*await self._call("queue_stats"))

    async def unclaimed_tasks(self, known_tools: Collection[str], seconds: float, limit: int) -> list[str]:
        return list(await self._call("find_unclaimed", list(known_tools), seconds, limit))

    async def add_signal(
        self, name: str, key: str, value: str, ttl: float, *, limit: int = MAX_SIGNALS
    ) -> bool:
        outcome = await self._call_with_jobs("add_signal", name, key, value, ttl, limit)
        if outcome == "full":
            raise TooManySignals(limit)
        return bool(outcome == "added")

    async def next_signal(self, name: str, after: int) -> Signal | None:
        found = await self._call("next_signal", name, after)
        return Signal(*found) if found else None


def _time(seconds: float | None) -> str | None:
    """As text, because JSON has no infinity."""
    return None if seconds is None else repr(seconds)


def _task(fields: list[Any]) -> Task:
    for time in (7, 13):
        fields[time] = fields[time] and float(fields[time])
    return Task(*fields)
