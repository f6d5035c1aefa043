"""Tasks: how many a second, at what cost in a full store, and what waiting for them costs."""

import asyncio
import contextlib
import dataclasses
import random
import statistics
import time

import uvloop

from benchmarks import servers, work
from benchmarks.load import Converse, run
from benchmarks.machine import cpu_seconds
from benchmarks.plan import FERRULE, Figure, Table, compared
from benchmarks.suites.calls import FEATURES
from benchmarks.wire import connect, expect
from ferrule.store import store_for
from tests.support.postgres import cluster

SQLITE, POSTGRES, REDIS = "Ferrule on SQLite", "Ferrule on PostgreSQL", "FastMCP on Redis"
CLIENTS = 64
_WRITERS = 100
_CLAIMED = 10


@contextlib.contextmanager
def _backed(plan):
    """Each server, with the process id of its database."""
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        postgres = start(cluster())
        postmaster = postgres.pid
        running = {
            SQLITE: (start(servers.ferrule(FEATURES)), None),
            POSTGRES: (start(servers.ferrule({**FEATURES, "MCP_STORE_URL": postgres.url})), postmaster),
        }
        if "fastmcp" in plan.peers:
            redis = start(servers.redis())
            # With the default pool of 100 connections, calls fail under this load.
            env = {"BENCH_REDIS": f"redis://127.0.0.1:{redis.port}/0?max_connections=2000"}
            running[REDIS] = (start(servers.peer("fastmcp", env)), redis.pid)
        yield running


async def _one_task(server):
    async with connect(server.port) as connection:
        return (await work.task(connection))["taskId"]


def throughput(plan):
    with _backed(plan) as running:
        rows = plan.interleave(
            {name: Converse(server, work.task, CLIENTS, pid) for name, (server, pid) in running.items()}
        )
    figures = [
        figure
        for name, target in ((SQLITE, 8), (POSTGRES, 5))
        for figure in compared(
            f"Tasks a second{name.removeprefix(FERRULE)}, against {REDIS}",
            rows,
            name,
            REDIS,
            1,
            at_least=target,
        )
    ]
    unit = "No-op tasks created, run and read over HTTP. CPU time includes the database's"
    return Table("Tasks", unit, ["per CPU-second", "per second"], rows, figures)


def idle(plan):
    def spent():
        return [(cpu_seconds(server.pid), cpu_seconds(pid) if pid else 0) for server, pid in running.values()]

    def watch(seconds):
        before = spent()
        time.sleep(seconds)
        return [
            100 * (late - early) / seconds
            for pair in zip(before, spent(), strict=True)
            for early, late in zip(*pair, strict=True)
        ]

    with _backed(plan) as running:
        for server, _ in running.values():
            run(_one_task(server))
        shares = plan.interleave({"all": watch})["all"]
    rows = {name: shares[2 * n : 2 * n + 2] for n, name in enumerate(running)}
    figures = [
        Figure(f"% of a core for an idle worker{name.removeprefix(FERRULE)}", sum(rows[name]))
        for name in (SQLITE, POSTGRES)
    ]
    return Table("An idle task worker", "Percent of one core", ["server", "database"], rows, figures)


@contextlib.asynccontextmanager
async def _opened(url):
    store = store_for(url, "bench")
    await store.open()
    try:
        yield store
    finally:
        await store.close()


async def _fill(url, model_id, size):
    """Copy a real task, half as finished and half as queued for a tool that the server lacks."""
    finished = []

    def finish(task, now):
        return dataclasses.replace(
            task, status=model.status, detail=model.detail, expires_at=model.expires_at
        )

    async def write(numbers):
        for number in numbers:
            task = dataclasses.replace(
                model,
                id=random.randbytes(16).hex(),
                status="working",
                detail="{}",
                expires_at=None,
                tool="queued",
            )
            if number % 2:
                task = dataclasses.replace(task, owner=f"owner {number % 200}")
            await store.create_task(task, {}, per_owner=size, total=size)
            if not number % 2:
                await store.update_task(task.id, finish)
                finished.append(task.id)

    async with _opened(url) as store:
        model, numbers = await store.get_task(model_id), iter(range(size))
        await asyncio.gather(*(write(numbers) for _ in range(_WRITERS)))
    return finished


async def _claim(url, seconds):
    """The median time of a claim. Its tasks go back, so the queue keeps its length."""
    times, deadline = [], time.monotonic() + seconds
    async with _opened(url) as store:
        while len(times) < 5 or time.monotonic() < deadline:
            started = time.perf_counter()
            claims = await store.claim_tasks(["queued"], _CLAIMED, 60)
            times.append(time.perf_counter() - started)
            expect(len(claims) == _CLAIMED, claims)
            await asyncio.gather(*(store.release(claim.lease) for claim in claims))
    return statistics.median(times)


def _costs(server, url, size, database):
    finished = uvloop.run(_fill(url, run(_one_task(server)), size))

    async def get(connection):
        state = await work.get_task(connection, task_id := random.choice(finished))
        expect(state["taskId"] == task_id and state["status"] == "completed", state)

    def measure(seconds):
        reads = Converse(server, get, database=database)(seconds * 2 / 3)
        return 1000 / reads.per_cpu_second, 1000 * run(_claim(url, seconds / 3), seconds)

    return measure


def stored(plan):
    few, measures = plan.stored // 100, {}
    with contextlib.ExitStack() as stack:
        postgres, folder = stack.enter_context(cluster()), stack.enter_context(servers.scratch())
        postmaster = postgres.pid
        for size in (few, plan.stored):
            urls = {"SQLite": f"sqlite:///{folder}/{size}.db", "PostgreSQL": postgres.database()}
            for name, url in urls.items():
                server = stack.enter_context(servers.ferrule({**FEATURES, "MCP_STORE_URL": url}))
                measures[name, size] = _costs(server, url, size, None if name == "SQLite" else postmaster)
        costs = plan.interleave(measures)
    figures = [
        Figure(
            f"{what} on {name} with {plan.stored:,} tasks, against {few:,}",
            costs[name, plan.stored][n],
            costs[name, few][n],
            at_most=1.1,
        )
        for name in urls
        for n, what in enumerate(["CPU ms of `tasks/get`", f"ms to claim {_CLAIMED}"])
    ]
    rows = {f"{name}, {size:,} tasks": costs[name, size] for name, size in sorted(costs)}
    columns = ["`tasks/get`, CPU time", f"claiming {_CLAIMED}, elapsed"]
    return Table("A full store", "Milliseconds, with half of the tasks queued", columns, rows, figures)
