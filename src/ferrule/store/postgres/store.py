"""Records, journals, events and expiry in PostgreSQL, joined with the task queue into a store."""

import functools
import hashlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any

from ferrule.errors import StoreUnavailable
from ferrule.store.base import Rewrite, Store
from ferrule.store.model import Event, Lease, LeaseLost
from ferrule.store.postgres.database import LARGE_BYTES, Connection
from ferrule.store.postgres.functions import UNSTORABLE
from ferrule.store.postgres.listener import Listener
from ferrule.store.postgres.schema import check_format, migrate
from ferrule.store.postgres.tasks import PostgresTaskQueue

PAGE_BYTES = 4_000_000

# Table, primary key with the holder first, column, and which values count.
_VALUES = (
    ("records", "space, key_digest", "value", "value !~ '^[0-9]+$'"),
    ("journals", "id, key_digest", "value", "true"),
    ("signals", "name, number", "value", "true"),
    ("tasks", "id", "request", "true"),
    ("tasks", "id", "message", "message IS NOT NULL"),
    ("tasks", "id", "detail", "true"),
)


class PostgresStore(PostgresTaskQueue, Store):
    """One app's schema in a PostgreSQL database."""

    interface_version = 2

    def __init__(self, url: str, app_name: str) -> None:
        super().__init__(url, app_name)
        self._twin: Callable[[], PostgresStore] = lambda: PostgresStore(url, app_name)

    async def open(self) -> None:
        self._database.open()
        try:
            self.id = await migrate(self._database, self.schema, self._jobs)
        except BaseException:
            await self._database.close()
            raise

    async def close(self) -> None:
        await self._database.close()
        for batch in list(self._batches.values()):
            await batch.drain()

    def for_thread(self) -> "PostgresStore":
        return self._twin()

    async def ping(self) -> None:
        check_format(self.schema, await self._call("check_writable"))

    async def sweep(self) -> int:
        woken = await self._call_with_jobs("wake_due") if await self._call("any_due") else 0
        return int(woken + await self._call("delete_expired"))

    async def get(self, space: str, key: str) -> str | None:
        value: str | None = await self._call("get_record", space, _digest(key))
        return value

    async def add(self, space: str, key: str, value: str, ttl: float | None) -> str:
        return str(await self._call("add_record", space, _digest(key), value, ttl))

    async def swap(self, space: str, key: str, old: str, new: str, ttl: float | None) -> bool:
        return bool(await self._call("swap_record", space, _digest(key), old, new, ttl))

    async def take(self, space: str, key: str) -> str | None:
        value: str | None = await self._call("take_record", space, _digest(key))
        return value

    async def increment(self, space: str, key: str, ttl: float) -> int:
        return int(await self._call("increment", space, _digest(key), ttl))

    async def count(self, space: str) -> int:
        return int(await self._call("count_records", space))

    async def list_records(self, space: str, after: str, limit: int) -> list[tuple[str, str]]:
        query = (
            f"SELECT key_digest, value FROM {self.schema}.records WHERE space = $1 AND key_digest > $2"
            f" AND expires_at > {self.schema}.clock() ORDER BY key_digest LIMIT $3"
        )
        rows = await self._query(query, space, bytes.fromhex(after), limit)
        return [(key.hex(), value) for key, value in rows]

    async def lock_run(self, run_id: str, seconds: float, ttl: float) -> Lease | None:
        token = await self._call("lease_run", run_id, seconds, ttl)
        return Lease(run_id, token) if token else None

    async def journal(self, run_or_task_id: str) -> dict[str, str]:
        if UNSTORABLE.search(run_or_task_id):
            return {}
        entries = await self._call("list_entries", run_or_task_id, LARGE_BYTES) or []
        journal = {key: value for key, _, value in entries}
        unread = [(key, size) for key, size, value in reversed(entries) if value is None]
        while unread:
            keys, page = [], 0
            while unread and page < PAGE_BYTES:
                key, size = unread.pop()
                keys.append(key)
                page += size
            journal |= await self._call("read_entries", run_or_task_id, keys, reads=page)
        if None in journal.values():
            raise StoreUnavailable("The journal expired while it was read.")
        return journal

    async def append(self, lease: Lease, entries: Mapping[str, str]) -> None:
        call = {**lease._asdict(), "keys": [*entries], "entries": [*entries.values()]}
        if not await self._batch(self._call, "append_all").call(call):
            raise LeaseLost(lease.id)

    async def renew(self, leases: Collection[Lease], seconds: float) -> list[Lease]:
        if not leases:
            return []
        ids, tokens = map(list, zip(*leases, strict=True))

        async def renew(connection: Connection) -> list[Lease]:
            lost, jobs = await self._call_on(connection, "renew_leases", ids, tokens, seconds)
            await self._jobs.keep_alive(connection, jobs)
            return [Lease(*lease) for lease in lost]

        return await self._database.use(renew, transaction=True)

    async def release(self, lease: Lease, delay: float = 0) -> None:
        await self._call_with_jobs("release_lease", *lease, delay)

    async def publish(self, event: Event) -> None:
        await self._call("publish", f"{event.kind} {event.key}")
        self._wake_listeners()

    @asynccontextmanager
    async def listen(self, deliver: Callable[[Event], None]) -> AsyncIterator[None]:
        listener = Listener(self._database, functools.partial(self._call, "read_events"), deliver)
        self._listeners.add(listener)
        try:
            async with listener.running():
                yield
        finally:
            self._listeners.discard(listener)

    async def rewrite_values(self, rewrite: Rewrite) -> None:
        for place in _VALUES:
            after: list[Any] | None = []
            while after is not None:
                after = await self._rewrite_some(rewrite, *place, after)

    async def _rewrite_some(
        self, rewrite: Rewrite, table: str, key: str, column: str, condition: str, after: list[Any]
    ) -> list[Any] | None:
        """Rewrite a page of one column. Return the last key of it, or None if there was none."""
        table = f"{self.schema}.{table}"
        later = f"({key}) > ({_places(after)})" if after else "true"
        listing = f"SELECT {key}, octet_length({column}) FROM {table} WHERE {later} ORDER BY {key} LIMIT 200"
        last, size = None, 0
        for *row, length in await self._query(listing, *after):
            last, size = row, size + (length or 0)
            if size > PAGE_BYTES:
                break
        if last is None:
            return None
        span = f"{later} AND ({key}) <= ({_places(last, len(after))}) AND {condition}"
        page = await self._query(
            f"SELECT {key}, {column} FROM {table} WHERE {span}", *after, *last, size=size
        )
        # A value that was written meanwhile stays.
        update = f"UPDATE {table} SET {column} = $1 WHERE {column} = $2 AND ({key}) = ({_places(last, 2)})"
        for *row, old in page:
            if (new := rewrite(row[0], old)) is not None:
                await self._query(update, new, old, *row, size=len(old) + len(new))
        return last

    async def _query(self, query: str, *arguments: object, size: int = 0) -> list[tuple[Any, ...]]:
        async def run(connection: Connection) -> list[tuple[Any, ...]]:
            cursor = await connection.execute(query, arguments)
            return await cursor.fetchall() if cursor.description else []

        return await self._database.use(run, size=size)


def _places(values: Collection[object], before: int = 0) -> str:
    return ", ".join(f"${before + number + 1}" for number in range(len(values)))


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
