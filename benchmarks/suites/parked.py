"""Tasks that sleep and wait: what they cost, how soon they wake, and how fast they are listed."""

import asyncio
import contextlib
import dataclasses
import random
import statistics
import time

import uvloop

from benchmarks import servers, work
from benchmarks.machine import cpu_seconds
from benchmarks.plan import Figure, Table
from benchmarks.wire import TASKS, call, connect, expect, text
from ferrule.store import store_for
from ferrule.testing.contract.base import sweep_all
from tests.support.postgres import cluster

APP = "benchmarks.apps.reporting"
_FILTERS = [
    {},
    {"status": "completed"},
    {"failed": True},
    {"tool": "hook"},
    {"owners": ["owner 1"]},
    {"owners": ["owner 1"], "tool": "hook", "status": "waiting"},
    {"since": 1.0, "before": (2.0, "")},
]


async def park(store, connection, tool, arguments):
    handle = await connection.result(call(tool, arguments, capabilities=TASKS))
    while (task := await store.get_task(handle["taskId"])).status != "waiting":
        await asyncio.sleep(0.01)
    return task


async def copy_parked(store, model, count):
    """Park copies of a real sleeping task for a day. Return their ids."""
    journal, ids = await store.journal(model.id), [random.randbytes(16).hex() for _ in range(count)]
    numbered = enumerate(ids)

    def sleep(task, now):
        return dataclasses.replace(task, status="waiting", due_at=now + 86_400)

    async def write():
        for number, task_id in numbered:
            task = dataclasses.replace(model, id=task_id, owner=f"owner {number % 2}")
            await store.create_task(task, journal, per_owner=10**9, total=10**9)
            await store.update_task(task_id, sleep)

    await asyncio.gather(*(write() for _ in range(400)))
    return ids


async def _idle(worker, database, seconds):
    def spent():
        return cpu_seconds(worker.pid) + (cpu_seconds(database) if database else 0)

    await asyncio.sleep(min(3, seconds))
    before = spent()
    await asyncio.sleep(seconds)
    return 100 * (spent() - before) / seconds, worker.memory / 1e6


async def _wake_times(store, connection, count):
    times = []
    for number in range(count):
        task = await park(store, connection, "hook", {"name": f"hook {number}"})
        # Long enough for the worker to be back at its slowest poll.
        await asyncio.sleep(random.uniform(0.3, 0.45))
        await connection.result(call("send", {"name": f"hook {number}"}))
        state = await work.settled(connection, {"resultType": "task", "taskId": task.id})
        times.append(float(text(state["result"])))
    return times


async def _slowest_list(store):
    times = []
    for filters in _FILTERS:
        started = time.perf_counter()
        await store.list_tasks(**{"owners": None, "status": None, "before": None, "limit": 50, **filters})
        times.append(time.perf_counter() - started)
    return max(times)


async def _measure(plan, url, postgres):
    env = {"MCP_STORE_URL": url, "MCP_MAX_PARKED_TASKS": str(10**9)}
    store, database = store_for(url, "bench"), postgres and postgres.pid
    async with contextlib.AsyncExitStack() as stack:
        await store.open()
        stack.push_async_callback(store.close)
        front = stack.enter_context(servers.ferrule({**env, "MCP_RUN_TASKS": "false"}, app=APP))
        # No worker runs while the copies are made. Their recorded sleep is over, so once woken they end.
        with servers.ferrule(env, app=APP):
            async with connect(front.port) as connection:
                model = await park(store, connection, "nap", {"seconds": 1})
        ids = await copy_parked(store, model, 100)
        with servers.ferrule(env, app=APP) as worker:
            _, few = await _idle(worker, database, 1)
        ids += await copy_parked(store, model, plan.stored - 100)
        if postgres:
            # The clean-up after so many writes is done now, so that only the cost of sleeping is measured.
            postgres.sql(f"DELETE FROM {store.schema}.events")
            await sweep_all(store)
            postgres.sql("VACUUM ANALYZE; CHECKPOINT")
        worker = stack.enter_context(servers.ferrule(env, app=APP))
        share, many = await _idle(worker, database, plan.seconds * plan.runs)
        listing = await _slowest_list(store)
        async with connect(front.port) as connection:
            times = await _wake_times(store, connection, plan.signals)

        due, parked = ids[: plan.stored // 10], (await store.queue_stats()).parked
        due_at = time.time() + 1 + len(due) / 1000
        await asyncio.gather(
            *(store.update_task(i, lambda t, _: dataclasses.replace(t, due_at=due_at)) for i in due)
        )
        expect(time.time() < due_at, "the tasks were not all parked in time")
        async with asyncio.timeout(600):
            while (stats := await store.queue_stats()).parked > parked - len(due) or stats.depth:
                await asyncio.sleep(0.2)
            while await store.list_tasks(owners=None, status="working", before=None, limit=1):
                await asyncio.sleep(0.05)
        drained = time.time() - due_at
        ended = await asyncio.gather(*map(store.get_task, due))
        expect(
            all(task.status == "completed" and not task.errored for task in ended), "a task did not complete"
        )
    return (
        share,
        few,
        many,
        1000 * statistics.median(times),
        1000 * statistics.quantiles(times, n=100, method="inclusive")[98],
        drained,
        1000 * listing,
    )


def parked(plan):
    with cluster() as postgres, servers.scratch() as folder:
        stores = {
            "SQLite": (f"sqlite:///{folder}/store.db", None),
            "PostgreSQL": (postgres.url, postgres),
        }
        rows = {name: uvloop.run(_measure(plan, *where)) for name, where in stores.items()}
    columns = [
        "idle, % of a core",
        "MB with 100",
        "MB with all",
        "signal to handler, median ms",
        "99th percentile",
        "seconds to run a tenth, due together",
        "slowest list, ms",
    ]
    figures = [
        Figure(f"{what}, on {name}", row[n], at_most=target)
        for n, what, target in [
            (0, f"% of a core with {plan.stored:,} tasks asleep", 1),
            (2, "The worker's MB then", None),
            (4, "ms from a signal to its handler, 99th percentile", 250),
            (5, f"Seconds to run {plan.stored // 10:,} that fall due together", None),
            (6, "ms for the slowest list", 200),
        ]
        for name, row in rows.items()
    ]
    unit = f"{plan.stored:,} sleeping tasks and one worker. CPU time includes the database's"
    return Table("Parked tasks", unit, columns, rows, figures)
