"""The queue: PgQueuer's `Queries`, used inside the transaction that changes a task's record.

A working task has one job. Its entrypoint is the tool, its payload and dedupe key are the task's id, and its
priority is the caller's turn. PgQueuer's `QueueManager` is not used: it needs LISTEN, which a pooler in
transaction mode does not carry, and it acknowledges jobs that it has lost.
"""

import uuid
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from pgqueuer import Job, JobId, PsycopgDriver, Queries
from pgqueuer.adapters.persistence.qb import (
    DBSettings,
    QueryBuilderEnvironment,
    QueryQueueBuilder,
    QuerySchedulerBuilder,
)
from pgqueuer.queries import EntrypointExecutionParameter
from pgqueuer.types import QueueEntrypoint, QueueManagerId

from ferrule.store.postgres.database import Connection

# PgQueuer runs high priorities first, and has 32 bits for them. When the turns wrap around, the tasks then
# in the queue yield to newer ones until a worker has room to spare.
_TURNS = 2**31
_AHEAD_OF_ALL = 1
_NEVER = timedelta(days=36_500)


class Jobs:
    """One app's jobs. Each method takes the connection of the caller's transaction."""

    def __init__(self, schema: str) -> None:
        # `Queries` takes a schema only through these, from the module that PgQueuer's upgrade guide names.
        # The constructor would read PGQUEUER_* and bare names such as QUEUE_TABLE from the environment.
        # Its tables all stay in the WAL: PostgreSQL 15 can break an unlogged one's sequence in a failover.
        self._names = names = DBSettings.model_construct(db_schema=schema)
        self._builders = (
            QueryBuilderEnvironment(names),
            QueryQueueBuilder(names),
            QuerySchedulerBuilder(names),
        )
        self._manager = QueueManagerId(uuid.uuid4())

    def queries(self, connection: Connection) -> Queries:
        """PgQueuer's interface to the app's schema."""
        return Queries(PsycopgDriver(connection), *self._builders)

    async def disable_notifications(self, connection: Connection) -> None:
        """A commit that has sent NOTIFY holds one lock for the whole server until it is flushed."""
        table = self._names.qualified.queue_table
        await connection.execute(f"ALTER TABLE {table} DISABLE TRIGGER {self._names.trigger}")

    async def apply(self, connection: Connection, reply: Sequence[Any]) -> Any:
        """End and queue the jobs that a function's `_with_jobs` names, and return its result."""
        result, ended, queued = reply
        if ended:
            jobs = [job for _, job in ended if job is not None]
            jobs += await self._find(connection, list({task_id for task_id, job in ended if job is None}))
            await self.queries(connection).log_jobs(
                [(Job.model_construct(id=job), "successful", None) for job in jobs]
            )
        if queued:
            ids, tools, turns, delays = map(list, zip(*queued, strict=True))
            await self.queries(connection).enqueue(
                tools,
                [task_id.encode() for task_id in ids],
                [-(turn % _TURNS) for turn in turns],
                [timedelta(seconds=delay) for delay in delays],
                ids,
                on_conflict="skip",
            )
        return result

    async def _find(self, connection: Connection, ids: list[str]) -> list[JobId]:
        """The jobs of tasks that no worker holds. An enqueue that meets a job with its key gives that job."""
        if not ids:
            return []
        count = len(ids)
        return await self.queries(connection).enqueue(
            [""] * count, [None] * count, [-_TURNS] * count, dedupe_key=[*ids], on_conflict="update_priority"
        )

    async def promote(self, connection: Connection, tasks: Sequence[tuple[str, str]]) -> None:
        """Move the jobs of these ids and tools to the head of the queue."""
        ids, tools = map(list, zip(*tasks, strict=True))
        await self.queries(connection).enqueue(
            tools,
            [task_id.encode() for task_id in ids],
            [_AHEAD_OF_ALL] * len(ids),
            dedupe_key=[*ids],
            on_conflict="update_priority",
        )

    async def dequeue(
        self,
        connection: Connection,
        tools: Sequence[str],
        caps: Mapping[str, int],
        limit: int,
        stale: float | None,
    ) -> dict[str, JobId]:
        """The next tasks and their jobs, among them those whose last heartbeat is `stale` seconds old."""
        entrypoints = {
            QueueEntrypoint(tool): EntrypointExecutionParameter(caps.get(tool, 0)) for tool in tools
        }
        timeout = _NEVER if stale is None else timedelta(seconds=stale)
        jobs = await self.queries(connection).dequeue(limit, entrypoints, self._manager, None, timeout)
        return {job.payload.decode(): job.id for job in jobs if job.payload}

    async def keep_alive(self, connection: Connection, jobs: list[JobId]) -> None:
        """Send the jobs' heartbeat."""
        if jobs:
            await self.queries(connection).update_heartbeat(jobs)
