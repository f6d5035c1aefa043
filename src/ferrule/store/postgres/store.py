"""The store's methods. Each write is one call of a database function, so no lock outlasts a round trip."""

import asyncio
import hashlib
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import fields, replace
from typing import Any, get_args

from asyncpg import Record

from ferrule.store.base import Store
from ferrule.store.model import Claim, Event, Lease, LeaseLost, Status, Task, TooManyTasks
from ferrule.store.postgres.batch import Batch
from ferrule.store.postgres.database import Database
from ferrule.store.postgres.listener import Listener
from ferrule.store.postgres.schema import migrate, schema_name

MAX_NOTIFY_BYTES = 7999
# A larger task is read alone, so that a batch of reads is never too large to arrive in time.
SMALL_TASK_BYTES = 65_536

_TASK_FIELDS = tuple(field.name for field in fields(Task))[:13]
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class PostgresStore(Store):
    def __init__(self, url: str, app_name: str) -> None:
        self.schema = schema_name(app_name)
        self._database = Database(url)
        self._creates = Batch(self._database, self._select("create_task", 11))
        self._updates = Batch(self._database, self._select("update_task", 9))
        self._reads = Batch(self._database, self._select("get_task", 2, f"*, {self.schema}.epoch() AS now"))

    async def open(self) -> None:
        await self._database.open()
        try:
            self.id = await migrate(self._database, self.schema)
        except BaseException:
            self._database.drop_connections()
            raise

    async def close(self) -> None:
        await self._database.close()
        for batch in (self._creates, self._updates, self._reads):
            await batch.drain()

    def _select(self, function: str, arity: int, columns: str = "*") -> str:
        places = ", ".join(f"${number + 1}" for number in range(arity))
        return f"SELECT {columns} FROM {self.schema}.{function}({places}) AS result"

    async def _query(self, query: str, *arguments: object) -> list[Record]:
        return await self._database.use(lambda connection: connection.fetch(query, *arguments))

    async def _rows(self, function: str, *arguments: object, columns: str = "*") -> list[Record]:
        return await self._query(self._select(function, len(arguments), columns), *arguments)

    async def _value(self, function: str, *arguments: object) -> Any:
        return (await self._rows(function, *arguments))[0][0]

    async def ping(self) -> None:
        await self._rows("epoch")

    async def sweep(self) -> int:
        return int(await self._value("sweep"))

    async def get(self, space: str, key: str) -> str | None:
        value: str | None = await self._value("get_record", space, _digest(key))
        return value

    async def add(self, space: str, key: str, value: str, ttl: float | None) -> str:
        return str(await self._value("add_record", space, _digest(key), value, ttl))

    async def swap(self, space: str, key: str, old: str, new: str, ttl: float | None) -> bool:
        return bool(await self._value("swap_record", space, _digest(key), old, new, ttl))

    async def take(self, space: str, key: str) -> str | None:
        value: str | None = await self._value("take_record", space, _digest(key))
        return value

    async def increment(self, space: str, key: str, ttl: float) -> int:
        return int(await self._value("increment", space, _digest(key), ttl))

    async def count(self, space: str) -> int:
        return int(await self._value("count_records", space))

    async def list_records(self, space: str, after: str, limit: int) -> list[tuple[str, str]]:
        query = (
            f"SELECT key_digest, value FROM {self.schema}.records WHERE space = $1 AND key_digest > $2"
            f" AND expires_at > {self.schema}.epoch() ORDER BY key_digest LIMIT $3"
        )
        rows = await self._query(query, space, bytes.fromhex(after), limit)
        return [(row["key_digest"].hex(), row["value"]) for row in rows]

    async def lock_run(self, run_id: str, seconds: float, ttl: float) -> Lease | None:
        token = await self._value("lock_run", run_id, seconds, ttl)
        return Lease(run_id, token) if token else None

    async def journal(self, run_or_task_id: str) -> dict[str, str]:
        if _UNSTORABLE.search(run_or_task_id):
            return {}
        rows = await self._rows("read_journal", run_or_task_id, columns="key, value")
        return {row["key"]: row["value"] for row in rows}

    async def append(self, lease: Lease, entries: Mapping[str, str]) -> None:
        if not await self._value("append", *lease, list(entries), list(entries.values())):
            raise LeaseLost

    async def renew(self, leases: Collection[Lease], seconds: float) -> list[Lease]:
        if not leases:
            return []
        ids, tokens = zip(*leases, strict=True)
        lost = {tuple(row) for row in await self._rows("renew", ids, tokens, seconds)}
        return [lease for lease in leases if lease in lost]

    async def release(self, lease: Lease, delay: float = 0) -> None:
        await self._rows("release", *lease, delay)

    async def create_task(  # type: ignore[override]
        self, task: Task, journal: Mapping[str, str], *, per_owner: int, total: int
    ) -> Task:
        given = (task.id, task.owner, task.tool, task.request, task.message, task.detail, task.expires_at)
        entries = (list(journal), list(journal.values()))
        while True:
            refused, now = await self._creates.call(*given, *entries, per_owner, total)
            if not refused:
                return replace(
                    task, status="working", created_at=now, updated_at=now, revision=0, attempts=0, crashes=0
                )
            if refused != "exists":
                raise TooManyTasks(refused)
            if existing := await self.get_task(task.id):
                return existing

    async def _task_row(self, task_id: str) -> Record | None:
        # Ids come from clients, and PostgreSQL refuses even to compare such text.
        if _UNSTORABLE.search(task_id):
            return None
        row = await self._reads.call(task_id, SMALL_TASK_BYTES)
        if row["id"] is not None and row["request"] is None:
            row = await self._reads.call_alone(task_id, None)
        return None if row["id"] is None else row

    async def get_task(self, task_id: str) -> Task | None:
        row = await self._task_row(task_id)
        return _task(row) if row else None

    async def update_task(
        self, task_id: str, change: Callable[[Task, float], Task | None], lease: Lease | None = None
    ) -> Task | None:
        # The write goes through only if the revision that was read still stands.
        while row := await self._task_row(task_id):
            if lease and lease != (task_id, row["token"]):
                raise LeaseLost
            task, now = _task(row), row["now"]
            if not (new := change(task, now)):
                return task
            condition = (task_id, task.revision, lease.token if lease else None, row["job"])
            values = (new.status, new.message, new.detail, new.expires_at, now)
            attempts, crashes = await self._updates.call(*condition, *values)
            if attempts is not None:
                return replace(
                    task,
                    status=new.status,
                    message=new.message,
                    detail=new.detail,
                    expires_at=new.expires_at,
                    updated_at=now,
                    revision=task.revision + 1,
                    attempts=attempts,
                    crashes=crashes,
                )
        return None

    async def claim_tasks(self, tools: Collection[str], limit: int, seconds: float) -> list[Claim]:  # type: ignore[override]
        if limit < 1:
            return []
        granted = await self._rows("claim_tasks", list(set(tools)), limit, seconds)
        claims = await asyncio.gather(*(self._read_claim(*row) for row in granted))
        return [claim for claim in claims if claim]

    async def _read_claim(self, task_id: str, token: str, has_journal: bool) -> Claim | None:
        row = await self._task_row(task_id)
        if row is None or row["token"] != token:
            return None
        return Claim(_task(row), Lease(task_id, token), await self.journal(task_id) if has_journal else {})

    async def list_tasks(  # type: ignore[override]
        self,
        *,
        owners: Collection[str] | None,
        status: Status | None,
        before: tuple[float, str] | None,
        limit: int,
    ) -> list[Task]:
        whose = None if owners is None else list(set(owners))
        statuses = [status] if status else get_args(Status)
        created_at, task_id = before or (math.inf, "")
        rows = await self._rows(
            "list_tasks", whose, statuses, created_at, _UNSTORABLE.sub("", task_id), limit
        )
        return [_task(row) for row in rows]

    async def overdue_tasks(self, limit: int) -> list[str]:
        return list(await self._value("overdue_tasks", limit))

    async def queue_depth(self) -> int:
        return int(await self._value("queue_depth"))

    async def publish(self, event: Event) -> None:
        payload = f"{event.kind} {event.key}"
        if len(payload.encode()) > MAX_NOTIFY_BYTES:
            payload = "resync "
        await self._query("SELECT pg_notify($1, $2)", self.schema, payload)

    def listen(self, deliver: Callable[[Event], None]) -> AbstractAsyncContextManager[None]:
        return Listener(self._database, self.schema, deliver).running()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _task(row: Record) -> Task:
    return Task(*(row[name] for name in _TASK_FIELDS))
