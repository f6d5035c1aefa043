"""Records, journals, events and expiry in SQLite's tables, joined with the task queue into a store."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any, ClassVar, TypeVar

from ferrule.errors import StoreError, StoreUnavailable
from ferrule.store.base import JournalStore, RecordStore, Rewrite, Store
from ferrule.store.model import Event, Lease
from ferrule.store.sqlite import tasks
from ferrule.store.sqlite.database import HELD, Database, Transaction, new_lease

T = TypeVar("T")

_LIVE = "app = :app AND space = :space AND (expires_at IS NULL OR expires_at > :now)"
_THE_RECORD = f"{_LIVE} AND key = :key"
_GET_RECORD = f"SELECT value FROM records WHERE {_THE_RECORD}"
_PUT_RECORD = "REPLACE INTO records VALUES (:app, :space, :key, :now + :ttl, :value)"

# For every app in the file, so that a retired one leaves nothing behind.
_SWEEP_ROWS = 500
_EXPIRED_RECORDS = "SELECT rowid FROM records WHERE expires_at <= :now"
_EXPIRED_SIGNALS = "SELECT rowid FROM signals WHERE expires_at <= :now"
_EXPIRED_RUNS = "SELECT app, id FROM jobs WHERE expires_at <= :now AND due <= :now"
_EXPIRED_TASKS = f"SELECT number FROM tasks WHERE {tasks.EXPIRED}"
_ANYTHING_TO_SWEEP = "SELECT " + " OR ".join(
    f"EXISTS ({query})"
    for query in (_EXPIRED_RECORDS, _EXPIRED_SIGNALS, _EXPIRED_RUNS, _EXPIRED_TASKS, tasks.DUE)
)

# Table, column and the value's holder, which is null in another app's rows.
_VALUES = (
    (
        "records",
        "value",
        "CASE WHEN app = :app AND expires_at IS NOT 0 AND value GLOB '*[^0-9]*' THEN space END",
    ),
    ("journal", "value", "CASE WHEN app = :app THEN id END"),
    ("signals", "value", "CASE WHEN app = :app THEN name END"),
    ("tasks", "message", "CASE WHEN app = :app THEN id END"),
    ("tasks", "detail", "CASE WHEN app = :app THEN id END"),
    ("requests", "request", "(SELECT id FROM tasks WHERE number = task AND app = :app)"),
)
_REWRITE_BYTES = 1_000_000


class _Records(Database, RecordStore):
    async def get(self, space: str, key: str) -> str | None:
        value: str | None = self._read(lambda db: db.value(_GET_RECORD, space=space, key=key))
        return value

    async def add(self, space: str, key: str, value: str, ttl: float | None) -> str:
        return await self._write(lambda db: _add_record(db, space, key, value, ttl))

    async def swap(self, space: str, key: str, old: str, new: str, ttl: float | None) -> bool:
        sql = (
            f"UPDATE records SET value = :new, expires_at = :now + :ttl WHERE {_THE_RECORD} AND value = :old"
        )
        return await self._write(
            lambda db: db.run(sql, space=space, key=key, old=old, new=new, ttl=ttl).rowcount > 0
        )

    async def take(self, space: str, key: str) -> str | None:
        def take(db: Transaction) -> str | None:
            value: str | None = db.value(_GET_RECORD, space=space, key=key)
            db.run(f"DELETE FROM records WHERE {_THE_RECORD}", space=space, key=key)
            return value

        return await self._write(take)

    async def increment(self, space: str, key: str, ttl: float) -> int:
        def increment(db: Transaction) -> int:
            total = int(_add_record(db, space, key, "0", ttl)) + 1
            db.run(f"UPDATE records SET value = :n WHERE {_THE_RECORD}", space=space, key=key, n=total)
            return total

        return await self._write(increment)

    async def count(self, space: str) -> int:
        return int(
            self._read(lambda db: db.value(f"SELECT count(*) FROM records WHERE {_LIVE}", space=space))
        )

    async def list_records(self, space: str, after: str, limit: int) -> list[tuple[str, str]]:
        # A key may be empty, so a cursor is the key after one character.
        sql = (
            f"SELECT '>' || key, value FROM records WHERE {_LIVE} AND key >= :key AND '>' || key > :after"
            " ORDER BY key LIMIT :limit"
        )
        return self._read(lambda db: db.rows(sql, space=space, key=after[1:], after=after, limit=limit))


class _Journals(Database, JournalStore):
    async def lock_run(self, run_id: str, seconds: float, ttl: float) -> Lease | None:
        lease = new_lease(run_id)
        sql = """INSERT INTO jobs (app, id, token, due, expires_at)
            VALUES (:app, :id, :token, :now + :seconds, :now + :ttl)
            ON CONFLICT (app, id) DO UPDATE
            SET token = :token, due = excluded.due, expires_at = max(expires_at, excluded.expires_at)
            WHERE token IS NULL OR due <= :now"""
        locked = await self._write(
            lambda db: db.run(sql, id=run_id, token=lease.token, seconds=seconds, ttl=ttl).rowcount
        )
        return lease if locked else None

    async def journal(self, run_or_task_id: str) -> dict[str, str]:
        return self._read(lambda db: db.read_journal(run_or_task_id))

    async def append(self, lease: Lease, entries: Mapping[str, str]) -> None:
        def append(db: Transaction) -> None:
            db.check_lease(lease)
            db.write_journal(lease.id, entries)
            db.run("UPDATE tasks SET crashes = 0 WHERE app = :app AND id = :id AND crashes > 0", id=lease.id)

        await self._write(append)

    async def renew(self, leases: Collection[Lease], seconds: float) -> list[Lease]:
        held, sql = tuple(leases), f"UPDATE jobs SET due = :now + :seconds WHERE {HELD}"

        def renew(db: Transaction) -> list[Lease]:
            return [each for each in held if not db.run(sql, **each._asdict(), seconds=seconds).rowcount]

        return await self._write(renew) if held else []

    async def release(self, lease: Lease, delay: float = 0) -> None:
        def release(db: Transaction) -> None:
            for task in db.column(f"SELECT task FROM jobs WHERE {HELD}", **lease._asdict()):
                db.run(
                    "UPDATE jobs SET token = NULL, due = :due, ready_at = :now WHERE app = :app AND id = :id",
                    id=lease.id,
                    due=db.now if task is None else db.now + delay if delay > 0 else None,
                )
                if task is not None:
                    db.publish("work")

        await self._write(release)


class SqlStore(_Records, _Journals, tasks.SqlTaskQueue, Store):
    """The store interface, over any way of reading and writing the tables."""

    interface_version = 2
    poll_seconds: ClassVar[float | None]
    """How often a listener looks for the events of other processes."""

    def __init__(self) -> None:
        self._listeners: set[_Listener] = set()

    @staticmethod
    def _opened(database: T | None) -> T:
        if database is None:
            raise StoreUnavailable("The store is not open.")
        return database

    def _wake_listeners(self) -> None:
        for listener in tuple(self._listeners):
            listener.wake()

    async def sweep(self) -> int:
        return await self._write(_sweep) if self._read(lambda db: db.value(_ANYTHING_TO_SWEEP)) else 0

    async def rewrite_values(self, rewrite: Rewrite) -> None:
        for place in _VALUES:
            after: int | None = 0
            while after is not None:
                after = await self._write(functools.partial(_rewrite_some, rewrite, *place, after))
                # Other processes only try for the file's lock, and must find it free now and then.
                await asyncio.sleep(0.01)

    async def publish(self, event: Event) -> None:
        await self._write(lambda db: db.publish(event.kind, event.key))

    @asynccontextmanager
    async def listen(self, deliver: Callable[[Event], None]) -> AsyncIterator[None]:
        listener = _Listener(self._read, deliver, self.poll_seconds)
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.discard(listener)
            listener.stop()


class _Listener:
    """Delivers the events that it has not seen: when woken, and every `interval` seconds if one is given."""

    def __init__(
        self,
        read: Callable[[Callable[[Transaction], Any]], Any],
        deliver: Callable[[Event], None],
        interval: float | None,
    ) -> None:
        self._read = read
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._seen: int = read(lambda db: db.value("SELECT ifnull(max(number), 0) FROM events"))
        self._stopped = False
        self._timer: asyncio.TimerHandle | None = None
        if interval is not None:
            self._tick(interval)

    def wake(self) -> None:
        """Look for events soon. Safe from any thread."""
        self._loop.call_soon_threadsafe(self._catch_up)

    def stop(self) -> None:
        """Deliver nothing more."""
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self, interval: float) -> None:
        self._timer = self._loop.call_later(interval, self._tick, interval)
        self._catch_up()

    def _catch_up(self) -> None:
        if self._stopped:
            return
        sql = "SELECT number, app = :app, kind, key FROM events WHERE number > :seen ORDER BY number"
        try:
            rows = self._read(lambda db: db.rows(sql, seen=self._seen))
        except StoreError:
            return  # The events wait in the table for the next try.
        if not rows:
            return
        missed = rows[0][0] != self._seen + 1
        self._seen = rows[-1][0]
        if missed:
            self._deliver(Event("resync"))
        for _, ours, kind, key in rows:
            if ours:
                self._deliver(Event(kind, key))


def _add_record(db: Transaction, space: str, key: str, value: str, ttl: float | None) -> str:
    if (held := db.value(_GET_RECORD, space=space, key=key)) is not None:
        return str(held)
    db.run(_PUT_RECORD, space=space, key=key, value=value, ttl=ttl)
    return value


def _sweep(db: Transaction) -> int:
    """Delete about `_SWEEP_ROWS` rows. A journal goes whole, since a part of one would repeat steps."""
    done = 0
    for table, expired in (("records", _EXPIRED_RECORDS), ("signals", _EXPIRED_SIGNALS)):
        done += db.run(f"DELETE FROM {table} WHERE rowid IN ({expired} LIMIT {_SWEEP_ROWS})").rowcount
    for app, run_id in db.rows(f"{_EXPIRED_RUNS} LIMIT {_SWEEP_ROWS}"):
        if done >= _SWEEP_ROWS:
            break
        for table in ("journal", "jobs"):
            done += db.run(f"DELETE FROM {table} WHERE app = :app AND id = :id", app=app, id=run_id).rowcount
    for number in db.column(f"{_EXPIRED_TASKS} LIMIT {_SWEEP_ROWS}"):
        if done >= _SWEEP_ROWS:
            break
        done += tasks.delete(db, number)
    return done + tasks.wake_due(db)


def _rewrite_some(
    rewrite: Rewrite, table: str, column: str, holder: str, after: int, db: Transaction
) -> int | None:
    """Rewrite a batch of one column. Return the last row of it, or None if there was none."""
    last, size = None, 0
    for last in db.column(
        f"SELECT rowid FROM {table} WHERE rowid > :after ORDER BY 1 LIMIT 500", after=after
    ):
        [(held_by, value)] = db.rows(f"SELECT {holder}, {column} FROM {table} WHERE rowid = :row", row=last)
        if held_by is not None and value is not None:
            if (new := rewrite(held_by, value)) is not None:
                db.run(f"UPDATE {table} SET {column} = :new WHERE rowid = :row", new=new, row=last)
            if (size := size + len(value)) > _REWRITE_BYTES:
                break
    return last
