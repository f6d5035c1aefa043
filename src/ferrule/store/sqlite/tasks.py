"""Tasks, their queue and their signals in SQLite's tables. Lists are passed to statements as JSON arrays."""

import heapq
import json
from collections.abc import Collection, Mapping
from typing import get_args

from ferrule.store.base import TaskQueue
from ferrule.store.model import (
    MAX_SIGNALS,
    PARKED,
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
from ferrule.store.sqlite.database import Database, Transaction, new_lease

EXPIRED = "status IN ('completed', 'failed', 'cancelled') AND expires_at <= :now"
DUE = "SELECT number FROM tasks WHERE app = :app AND due_at <= :now"

_WAKE_AT_ONCE = 500
_PRESENT = f"({EXPIRED}) IS NOT TRUE"
_FAILED = "(status = 'failed' OR errored)"
_SELECT = """SELECT number, errored, id, owner, tool, request, status, message, detail, expires_at,
    created_at, updated_at, revision, attempts, crashes, due_at FROM tasks JOIN requests ON task = number"""
_NUMBERS = "(SELECT value FROM json_each(:numbers))"
_NEXT_SIGNAL = """SELECT number, value FROM signals INDEXED BY signals_by_name
    WHERE app = :app AND name = :name AND number > :after AND expires_at > :now ORDER BY number LIMIT 1"""
_ADD_JOB = """INSERT INTO jobs (app, id, task, owner, tool, ready_at)
    VALUES (:app, :id, :number, :owner, :tool, :now)"""
_CHANGING = ("status", "message", "detail", "expires_at", "revision", "crashes", "due_at", "errored")
_UPDATE = f"""UPDATE tasks SET {", ".join(f"{column} = :{column}" for column in _CHANGING)}, updated_at = :now
    WHERE number = :number"""
_DEPTH = "SELECT count(*) FROM jobs WHERE app = :app AND task IS NOT NULL AND token IS NULL"

# Indexes are named because the planner, with no statistics, may prefer to walk all of an app's jobs.
_OF_TOOLS = "app = :app AND tool IN (SELECT value FROM json_each(:tools))"
_LAPSED = f"{_OF_TOOLS} AND tool IS NOT NULL AND due <= :now"
_LEASED = """SELECT count(*) FROM jobs INDEXED BY jobs_due
    WHERE app = :app AND tool = :tool AND due > :now AND token IS NOT NULL"""
# Each inner query is one step into an index, so the cost follows the number of tools and skipped owners.
_NEXT_TASK = """
    SELECT (SELECT min((
        SELECT min(task) FROM jobs INDEXED BY jobs_ready
        WHERE app = :app AND owner = lanes.owner AND tool = named.value AND due IS NULL
    )) FROM json_each(:tools) AS named)
    FROM lanes WHERE turn = (SELECT min((
        SELECT turn FROM lanes INDEXED BY lanes_by_turn WHERE app = :app AND tool = named.value
        AND owner NOT IN (SELECT value FROM json_each(:skip)) ORDER BY turn LIMIT 1
    )) FROM json_each(:tools) AS named)
"""
# Every tool that has ready jobs, at one step into the index for each.
_WITH_READY_TOOLS = """
    WITH RECURSIVE ready(name) AS (
        SELECT min(tool) FROM lanes WHERE app = :app UNION ALL
        SELECT (SELECT min(tool) FROM lanes WHERE app = :app AND tool > name)
        FROM ready WHERE name IS NOT NULL
    )"""
_READY = "jobs INDEXED BY jobs_by_wait WHERE app = :app AND due IS NULL"
_ALL_LAPSED = "jobs INDEXED BY jobs_due WHERE app = :app AND tool IS NOT NULL AND due IS NOT NULL"


class SqlTaskQueue(Database, TaskQueue):
    """The task queue of the SQLite and memory stores."""

    async def create_task(
        self,
        task: Task,
        journal: Mapping[str, str],
        *,
        per_owner: int,
        total: int,
        parked: ParkedLimits | None = None,
    ) -> Task:
        def create(db: Transaction) -> Task:
            if number := db.value("SELECT number FROM tasks WHERE app = :app AND id = :id", id=task.id):
                if existing := _get(db, task.id):
                    return existing
                delete(db, number)
            _check_limits(db, task.owner, per_owner, total, parked)
            number = db.run(
                """INSERT INTO tasks
                    (app, id, owner, tool, status, message, detail, expires_at, created_at, updated_at)
                VALUES (:app, :id, :owner, :tool, 'working', :message, :detail, :expires_at, :now, :now)""",
                id=task.id,
                owner=task.owner,
                tool=task.tool,
                message=task.message,
                detail=task.detail,
                expires_at=task.expires_at,
            ).lastrowid
            db.run("INSERT INTO requests VALUES (:number, :request)", number=number, request=task.request)
            db.write_journal(task.id, journal)
            db.run(_ADD_JOB, id=task.id, number=number, owner=task.owner, tool=task.tool)
            db.publish("work")
            return as_created(task, db.now)

        return await self._write(create)

    async def get_task(self, task_id: str) -> Task | None:
        return self._read(lambda db: _get(db, task_id))

    async def update_task(self, task_id: str, change: Change, lease: Lease | None = None) -> Task | None:
        def update(db: Transaction) -> Task | None:
            if (old := _get(db, task_id)) is None:
                return None
            if lease is not None:
                if lease.id != task_id:
                    raise LeaseLost(lease.id)
                db.check_lease(lease)
            new = change(old, db.now)
            return old if new is None else _store(db, old, as_updated(old, new, db.now))

        return await self._write(update)

    async def claim_tasks(
        self,
        tools: Collection[str],
        limit: int,
        seconds: float,
        *,
        caps: Mapping[str, int] | None = None,
        skip_owners: Collection[str] = (),
    ) -> list[Claim]:
        names, skip = list(tools), json.dumps(list(skip_owners))
        capped = {tool: cap for tool, cap in (caps or {}).items() if tool in names}

        def room(db: Transaction) -> dict[str, int]:
            free = {tool: cap - db.value(_LEASED, tool=tool) for tool, cap in capped.items()}
            return {tool: slots for tool in names if (slots := free.get(tool, limit)) > 0}

        def has_work(db: Transaction) -> bool:
            sql = f"""SELECT ({_NEXT_TASK}) IS NOT NULL OR EXISTS ({DUE})
                OR EXISTS (SELECT 1 FROM jobs INDEXED BY jobs_due WHERE {_LAPSED})"""
            return bool(db.value(sql, tools=json.dumps(list(room(db))), skip=skip))

        def claim(db: Transaction) -> list[Claim]:
            wake_due(db)
            # The worker of a lapsed job may renew it until another takes it, unless its slot is given away.
            db.run(
                f"""UPDATE jobs INDEXED BY jobs_due SET due = NULL, ready_at = due,
                    token = CASE WHEN capped AND token IS NOT NULL THEN hex(randomblob(12)) ELSE token END
                WHERE {_LAPSED}""",
                tools=json.dumps(names),
            )
            slots = room(db)
            claims: list[Claim] = []
            with_room = json.dumps(list(slots))
            while len(claims) < limit:
                if (number := db.value(_NEXT_TASK, tools=with_room, skip=skip)) is None:
                    break
                claims.append(_lease(db, number, seconds, with_room, capped))
                slots[tool := claims[-1].task.tool] -= 1
                if not slots[tool]:
                    with_room = json.dumps([name for name, free in slots.items() if free])
            return claims

        return await self._write(claim) if limit > 0 and self._read(has_work) else []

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
        # One walk down an index for each owner and status, because a query for them all would sort them all.
        index = "by_owner" if owners is not None else "by_age" if tool is None else "by_tool"
        sql = f"""SELECT created_at, id, number FROM tasks INDEXED BY tasks_{"failed" if failed else index}
            WHERE app = :app AND status = :status AND created_at >= :since AND (created_at, id) < (:at, :id)
            {"" if owners is None else "AND owner = :owner"} {"" if tool is None else "AND tool = :tool"}
            {f"AND {_FAILED}" if failed else ""} AND {_PRESENT}
            ORDER BY created_at DESC, id DESC LIMIT :limit"""
        at, below = before or (float("inf"), "")
        filters = {"at": at, "id": below, "tool": tool, "since": since or 0, "limit": limit}

        def page(db: Transaction) -> list[Task]:
            found = (
                row
                for owner in ({""} if owners is None else set(owners))
                for each in ([status] if status else get_args(Status))
                for row in db.rows(sql, owner=owner, status=each, **filters)
            )
            newest = heapq.nlargest(limit, found)
            return [task for *_, number in newest if (task := _find(db, "number = :n", n=number))]

        return self._read(page)

    async def overdue_tasks(self, limit: int) -> list[str]:
        sql = """SELECT id FROM tasks WHERE app = :app AND status = 'input_required' AND expires_at <= :now
            ORDER BY expires_at LIMIT :limit"""
        return self._read(lambda db: db.column(sql, limit=limit))

    async def queue_depth(self) -> int:
        return int(self._read(lambda db: db.value(_DEPTH)))

    async def queue_stats(self) -> QueueStats:
        sql = f"""{_WITH_READY_TOOLS} SELECT ({_DEPTH}),
            :now - min(
                :now,
                ifnull((SELECT min((SELECT min(ready_at) FROM {_READY} AND tool = name)) FROM ready), :now),
                ifnull((SELECT min(due) FROM {_ALL_LAPSED}), :now)
            ),
            (SELECT parked FROM apps WHERE number = :app),
            (SELECT count(*) FROM tasks WHERE app = :app AND {_FAILED}
                AND (expires_at <= :now) IS NOT TRUE)"""
        return QueueStats(*self._read(lambda db: db.rows(sql))[0])

    async def unclaimed_tasks(self, known_tools: Collection[str], seconds: float, limit: int) -> list[str]:
        unknown = "NOT IN (SELECT value FROM json_each(:known))"
        sql = f"""{_WITH_READY_TOOLS}
            SELECT id FROM {_READY} AND tool IN (SELECT name FROM ready WHERE name {unknown})
                AND ready_at < :now - :seconds
            UNION ALL SELECT id FROM {_ALL_LAPSED} AND tool {unknown} AND due < :now - :seconds
            LIMIT :limit"""
        known = json.dumps(list(known_tools))
        return self._read(lambda db: db.column(sql, known=known, seconds=seconds, limit=limit))

    async def add_signal(
        self, name: str, key: str, value: str, ttl: float, *, limit: int = MAX_SIGNALS
    ) -> bool:
        the_signal = "signals WHERE app = :app AND name = :name AND key = :key"

        def add(db: Transaction) -> bool:
            db.run(f"DELETE FROM {the_signal} AND expires_at <= :now", name=name, key=key)
            if db.value(f"SELECT 1 FROM {the_signal}", name=name, key=key):
                return False
            if db.value("SELECT signals FROM apps WHERE number = :app") >= limit:
                raise TooManySignals(limit)
            insert = "INSERT INTO signals VALUES (NULL, :app, :name, :key, :now + :ttl, :value)"
            number = db.run(insert, name=name, key=key, ttl=ttl, value=value).lastrowid
            waiting = "SELECT task FROM waits WHERE app = :app AND name = :name AND taken < :number"
            _wake(db, db.column(waiting, name=name, number=number))
            db.publish("signal", name)
            return True

        return await self._write(add)

    async def next_signal(self, name: str, after: int) -> Signal | None:
        rows = self._read(lambda db: db.rows(_NEXT_SIGNAL, name=name, after=after))
        return Signal(*rows[0]) if rows else None


def delete(db: Transaction, number: int) -> int:
    """Delete a finished task with its journal. Return how many rows that was."""
    entries = db.run(
        "DELETE FROM journal WHERE (app, id) = (SELECT app, id FROM tasks WHERE number = :number)",
        number=number,
    ).rowcount
    db.run("DELETE FROM requests WHERE task = :number", number=number)
    db.run("DELETE FROM tasks WHERE number = :number", number=number)
    return entries + 1


def wake_due(db: Transaction) -> int:
    """Wake a batch of the tasks whose time has come. Return how many."""
    numbers = db.column(f"{DUE} ORDER BY due_at LIMIT {_WAKE_AT_ONCE}")
    _wake(db, numbers)
    return len(numbers)


def _get(db: Transaction, task_id: str) -> Task | None:
    # An id comes from a client, and SQLite cannot take every string.
    return _find(db, f"app = :app AND id = :id AND {_PRESENT}", id=task_id) if task_id.isascii() else None


def _find(db: Transaction, condition: str, **parameters: object) -> Task | None:
    for number, errored, *columns in db.rows(f"{_SELECT} WHERE {condition}", **parameters):
        waits = "SELECT name, taken FROM waits WHERE task = :number"
        signals = dict(db.rows(waits, number=number)) if columns[4] in PARKED else {}
        columns += [signals, bool(errored)]
        return Task(*columns)
    return None


def _check_limits(
    db: Transaction, owner: str, per_owner: int, total: int, parked: ParkedLimits | None
) -> None:
    [(app_unfinished, app_parked, own_unfinished, own_parked)] = db.rows(
        """SELECT apps.unfinished, apps.parked, ifnull(owners.unfinished, 0), ifnull(owners.parked, 0)
        FROM apps LEFT JOIN owners ON app = number AND owner = :owner WHERE number = :app""",
        owner=owner,
    )
    if own_unfinished - (own_parked if parked else 0) >= per_owner:
        raise TooManyTasks("caller")
    if app_unfinished - (app_parked if parked else 0) >= total:
        raise TooManyTasks("total")
    if parked and own_parked >= parked.per_owner:
        raise TooManyTasks("parked_caller")
    if parked and app_parked >= parked.total:
        raise TooManyTasks("parked_total")


def _store(db: Transaction, old: Task, new: Task) -> Task | None:
    [(number, holds_a_slot)] = db.rows(
        """SELECT number, capped AND token IS NOT NULL FROM tasks LEFT JOIN jobs USING (app, id)
        WHERE app = :app AND id = :id""",
        id=new.id,
    )
    db.run(_UPDATE, number=number, **{column: getattr(new, column) for column in _CHANGING})
    db.publish("task", new.id)
    if old.status == "working" and new.status != "working":
        if holds_a_slot:
            db.publish("work")
        db.run("DELETE FROM jobs WHERE app = :app AND id = :id", id=new.id)
    elif old.status != "working" and new.status == "working":
        _enqueue(db, f"[{number}]")
    if old.signals:
        db.run("DELETE FROM waits WHERE task = :number", number=number)
    for name, taken in new.signals.items():
        db.run("INSERT INTO waits VALUES (:n, :name, :app, :taken)", n=number, name=name, taken=taken)
    is_due = new.due_at is not None and new.due_at <= db.now
    if is_due or any(db.value(_NEXT_SIGNAL, name=name, after=taken) for name, taken in new.signals.items()):
        _wake(db, [number])
        return _get(db, new.id)
    return new


def _enqueue(db: Transaction, numbers: str) -> None:
    db.run(
        f"""INSERT INTO jobs (app, id, task, owner, tool, ready_at)
        SELECT app, id, number, owner, tool, :now FROM tasks WHERE number IN {_NUMBERS}""",
        numbers=numbers,
    )
    db.publish("work")


def _wake(db: Transaction, parked: list[int]) -> None:
    if not parked:
        return
    numbers = json.dumps(parked)
    for statement in (
        f"""UPDATE tasks SET status = 'working', message = NULL, expires_at = NULL, due_at = NULL,
            updated_at = :now, revision = revision + 1 WHERE number IN {_NUMBERS}""",
        f"DELETE FROM waits WHERE task IN {_NUMBERS}",
        f"INSERT INTO events (app, kind, key) SELECT app, 'task', id FROM tasks WHERE number IN {_NUMBERS}",
    ):
        db.run(statement, numbers=numbers)
    _enqueue(db, numbers)


def _lease(db: Transaction, number: int, seconds: float, tools: str, capped: Collection[str]) -> Claim:
    db.run(
        """UPDATE tasks SET attempts = attempts + 1,
            crashes = crashes + (SELECT token IS NOT NULL FROM jobs WHERE app = :app AND id = tasks.id)
        WHERE number = :number""",
        number=number,
    )
    task = _find(db, "number = :number", number=number)
    assert task is not None
    lease = new_lease(task.id)
    db.run(
        """UPDATE jobs SET token = :token, due = :now + :seconds, capped = :capped
        WHERE app = :app AND id = :id""",
        **lease._asdict(),
        seconds=seconds,
        capped=task.tool in capped,
    )
    # A replaced row gets the highest turn, which sends the owner to the back.
    db.run(
        f"""REPLACE INTO lanes (app, owner, tool)
        SELECT app, owner, tool FROM lanes WHERE {_OF_TOOLS} AND owner = :owner
        AND turn < (SELECT max(turn) FROM lanes)""",
        tools=tools,
        owner=task.owner,
    )
    return Claim(task, lease, db.read_journal(task.id))
