"""What parked tasks cost, how soon they wake, and how the cost of steps grows."""

import asyncio
import contextlib
import statistics
import time

from benchmarks import servers, work
from benchmarks.machine import CLIENT_CORES, cpu_seconds
from benchmarks.plan import Table, Target
from benchmarks.wire import TASKS, call, connect, expect
from ferrule.store import store_for
from tests.support.postgres import cluster

APP = "benchmarks.apps.waiting_app"
_CLIENTS = 32
_BATCH = 5000


async def _start(server, tool, each):
    arguments, ids = iter(each), []

    async def client():
        async with connect(server.port) as connection:
            for given in arguments:
                ids.append((await connection.result(call(tool, given, capabilities=TASKS)))["taskId"])

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return ids


async def _park(server, store, tool, each):
    """In batches, since a caller may queue only so many."""
    ids = []
    for start in range(0, len(each), _BATCH):
        parked = (await store.queue_stats()).parked
        ids += await _start(server, tool, batch := each[start : start + _BATCH])
        while (await store.queue_stats()).parked < parked + len(batch):
            await asyncio.sleep(0.2)
    return ids


async def _result(connection, task_id):
    while (state := await work.get_task(connection, task_id))["status"] == "working":
        await asyncio.sleep(0.02)
    expect(state["status"] == "completed" and not state["result"].get("isError"), state)
    return state["result"]["structuredContent"]


async def _measure(plan, url, front, worker, database):
    def spent():
        return cpu_seconds(worker.pid) + (cpu_seconds(database) if database else 0)

    store, few, due = store_for(url, "waiting"), plan.stored // 1000, plan.stored // 10
    await store.open()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        connection = await stack.enter_async_context(connect(front.port))
        far = [{"moment": time.time() + 86_400}]
        # A first burst runs and ends, so that the worker's heap has its working size before it is compared.
        for task_id in await _start(front, "sleep_until", [{"moment": 0}] * (plan.stored // 50)):
            await _result(connection, task_id)
        await _park(front, store, "sleep_until", far * few)
        memory = worker.memory
        await _park(front, store, "sleep_until", far * (plan.stored - few))
        memory, before, watched = worker.memory / memory, spent(), plan.seconds * 10
        await asyncio.sleep(watched)
        idle = 100 * (spent() - before) / watched

        # The server closes a connection that has been idle for long.
        connection, delays = await stack.enter_async_context(connect(front.port)), []
        for number in range(max(plan.stored // 500, 2)):
            [task_id] = await _start(front, "listen", [{"name": f"s{number}"}])
            while (await store.get_task(task_id)).status != "waiting":
                await asyncio.sleep(0.01)
            await connection.result(call("send", {"name": f"s{number}"}))
            delays.append(1000 * await _result(connection, task_id))

        async with connect(worker.port) as inside:
            [woken, _] = (await inside.result(call("wakes")))["structuredContent"]
        moment = time.time() + 3 + due / 150
        await _park(front, store, "sleep_until", [{"moment": moment}] * due)
        await asyncio.sleep(moment - time.time())
        async with connect(worker.port) as inside:
            while (await inside.result(call("wakes")))["structuredContent"][0] < woken + due:
                await asyncio.sleep(0.1)
        all_due = time.time() - moment

        connection, costs = await stack.enter_async_context(connect(front.port)), []
        for count in (plan.stored // 100, plan.stored // 10):
            before = cpu_seconds(worker.pid)
            [task_id] = await _start(front, "steps", [{"count": count}])
            expect(await _result(connection, task_id) == sum(range(count)), task_id)
            costs.append(max(cpu_seconds(worker.pid) - before, 0.01))
    return (
        idle,
        memory,
        statistics.quantiles(delays, n=100, method="inclusive")[98],
        all_due,
        costs[1] / costs[0],
    )


def parked(plan):
    rows = {}
    with cluster() as postgres, servers.scratch() as folder:
        for name, url in {"SQLite": f"sqlite:///{folder}/store.db", "PostgreSQL": postgres.url}.items():
            with (
                servers.ferrule(
                    {"MCP_STORE_URL": url, "MCP_RUN_TASKS": "false"}, app=APP, cores=CLIENT_CORES
                ) as front,
                servers.ferrule({"MCP_STORE_URL": url}, app=APP) as worker,
            ):
                database = postgres.pid if name == "PostgreSQL" else None
                rows[name] = asyncio.run(_measure(plan, url, front, worker, database))
    columns = [
        "idle, % of a core",
        f"memory against {plan.stored // 1000:,} tasks",
        "signal to step, p99 in ms",
        f"{plan.stored // 10:,} due together, s",
        "cost of ten times the steps",
    ]
    bounds = {0: 1, 1: 1.05, 2: 250, 4: 12}
    targets = [
        Target(f"{name}: {columns[index]}", row[index], bound, at_least=False)
        for name, row in rows.items()
        for index, bound in bounds.items()
    ]
    unit = f"A worker and its database with {plan.stored:,} sleeping tasks. Signals come from another replica"
    return Table("Parked tasks", unit, columns, rows, targets)
