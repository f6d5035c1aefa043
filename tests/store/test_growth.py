"""Neither the cost of an operation nor the size of the data grows with use."""

import asyncio
import contextlib
import sqlite3

import pytest

from ferrule.store import Event, store_for
from ferrule.testing.contract.base import claim_one, create, listed, lock, move, sweep_all
from ferrule.testing.contract.waiting import park

pytestmark = pytest.mark.anyio


@pytest.fixture
def connections(monkeypatch):
    """Every SQLite connection that is opened."""
    made, connect = [], sqlite3.connect

    def recording(*args, **kwargs):
        made.append(connect(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(sqlite3, "connect", recording)
    return made


@pytest.fixture(params=["memory", "sqlite"])
async def store(request, store_url, connections):
    store = store_for("memory://" if request.param == "memory" else store_url, "desk")
    await store.open()
    yield store
    await store.close()


@contextlib.contextmanager
def instructions(connections):
    """Counts steps of SQLite's virtual machine, which unlike time do not depend on the load."""
    steps = []
    for connection in connections:
        connection.set_progress_handler(lambda: steps.append(None), 1)
    yield steps
    for connection in connections:
        connection.set_progress_handler(None, 1)


@pytest.mark.parametrize("backlog", ["queued", "of another tool", "running", "waiting", "asleep", "finished"])
async def test_a_tasks_life_costs_the_same_beside_many_others(store, connections, backlog):
    async def cost(task_id):
        with instructions(connections) as steps:
            await create(store, task_id)
            task, lease, _ = await claim_one(store)
            await store.append(lease, {"hold": "1"})
            await store.renew([lease], 3600)
            await move(store, task.id, "completed", lease=lease)
            await store.get_task(task_id)
            await store.claim_tasks(["idle"], 100, 10)
            await store.claim_tasks(["report"], 100, 10, skip_owners=["ann"], caps={"report": 0})
            await store.add_signal(task_id, "k", "1", 3600)
            await store.overdue_tasks(10)
            await store.sweep()
            await listed(store, limit=1)
            await listed(store, owners=["ann", "bob"], limit=1)
        return len(steps)

    alone = await cost("first")
    tool = "report" if backlog == "of another tool" else "export"
    ids = [f"t{n}" for n in range(1000)]
    await asyncio.gather(*(create(store, t, "ann" if n % 2 else t, tool) for n, t in enumerate(ids)))
    if backlog == "running":
        await store.claim_tasks([tool], len(ids), 3600)
    if status := {"waiting": "input_required", "finished": "completed"}.get(backlog):
        await asyncio.gather(*(move(store, task_id, status) for task_id in ids))
    if backlog == "asleep":
        await asyncio.gather(*(park(store, task_id, 3600, {task_id: 0}) for task_id in ids))
    assert await cost("zlast") < alone + 500


async def test_a_skipped_backlog_does_not_slow_a_claim(store, connections):
    async def cost(task_id):
        await create(store, task_id, "bob")
        with instructions(connections) as steps:
            assert len(await store.claim_tasks(["export"], 9, 3600, skip_owners=["ann"])) == 1
        return len(steps)

    alone = await cost("first")
    await asyncio.gather(*(create(store, f"t{n}") for n in range(1000)))
    assert await cost("last") < alone + 500


async def test_nothing_is_left_of_what_has_expired(store, connections):
    async def use(name):
        await store.add("keys", name, "x" * 2000, 0)
        await store.add_signal(name, "k", "x" * 2000, 0)
        lease = await lock(store, f"run-{name}", ttl=0)
        await store.append(lease, {"hold": "x" * 2000})
        await store.release(lease)
        await create(store, name, name, journal={"hold": "x" * 2000})
        await move(store, name, "completed", 0)

    database, sizes = connections[-1], []
    for round_ in range(4):
        await asyncio.gather(*(use(f"{round_}-{n}") for n in range(200)))
        await sweep_all(store)
        sizes += database.execute("PRAGMA page_count").fetchone()
    tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    used = {name for (name,) in tables if database.execute(f"SELECT 1 FROM {name} LIMIT 1").fetchall()}
    assert used == {"apps", "events", "sqlite_sequence"}
    assert sizes[-1] < sizes[0] * 1.1


async def test_events_are_bounded_and_a_listener_that_fell_behind_is_told(store_url, tmp_path):
    store, heard = store_for(store_url, "desk"), asyncio.Queue()
    await store.open()
    async with store.listen(heard.put_nowait):
        # With no await, as if this process were frozen while another published.
        with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as database, database:
            database.executemany("INSERT INTO events VALUES (NULL, 1, 'n', ?)", zip(range(12_000)))
            assert database.execute("SELECT count(*) FROM events").fetchone() == (10_000,)
        assert [await heard.get(), await heard.get()] == [Event("resync"), Event("n", "2000")]
    await store.close()
