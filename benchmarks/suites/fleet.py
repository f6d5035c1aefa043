"""Workers on a PostgreSQL that is 5 ms away and takes 5 ms to commit."""

import asyncio
import contextlib
import time

import psutil
import psycopg
import uvloop

from benchmarks import machine, servers
from benchmarks.plan import Figure, Table
from benchmarks.wire import TASKS, call, connect, expect
from ferrule.store.postgres.schema import schema_name
from tests.support.link import slow_link
from tests.support.postgres import cluster

DELAY_SECONDS = 0.005
# With one slot a worker waits for the database, so that two cores can show eight workers.
FEW_SLOTS, DEFAULT_SLOTS = 1, 100
_SCHEMA = schema_name("bench")
_SAMPLE = f"""SELECT ({_SCHEMA}.queue_stats() ->> 0)::int,
    count(*) FILTER (WHERE holder.application_name <> waiter.application_name), count(*)
    FROM pg_stat_activity waiter JOIN pg_stat_activity holder ON holder.pid = (
        CASE WHEN waiter.wait_event_type = 'Lock' THEN pg_blocking_pids(waiter.pid) END
    )[1]"""
_DONE = f"SELECT count(*) FROM {_SCHEMA}.tasks WHERE status = 'completed'"


async def _measure(postgres, workers, slots, seconds):
    """Clients on every worker keep a short queue, while the database is sampled for sessions that wait."""
    short = asyncio.Event()
    short.set()

    async def submit(port):
        async with connect(port) as connection:
            while await short.wait():
                handle = await connection.result(call("report", capabilities=TASKS))
                expect(handle.get("resultType") == "task", handle)

    async with await psycopg.AsyncConnection.connect(postgres.url, autocommit=True) as observer:

        async def sample(seconds):
            waiting, ends = [], time.monotonic() + seconds
            while time.monotonic() < ends:
                depth, *locked = await (await observer.execute(_SAMPLE)).fetchone()
                short.set() if depth < 2 * len(workers) * max(slots, 10) else short.clear()
                waiting.append(locked)
                await asyncio.sleep(0.05)
            return [sum(column) / len(waiting) for column in zip(*waiting, strict=True)]

        async def totals():
            [done] = await (await observer.execute(_DONE)).fetchone()
            psutil.cpu_percent()
            own = sum(machine.cpu_seconds(worker.pid) for worker in workers)
            return done, time.monotonic(), machine.cpu_seconds(postgres.pid), own

        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(submit(w.port)) for w in workers for _ in range(min(slots, 40))]
            await sample(1.5)
            before = await totals()
            waiting = await sample(seconds)
            busy = psutil.cpu_percent()
            done, elapsed, database, own = (b - a for a, b in zip(before, await totals(), strict=True))
            for client in clients:
                client.cancel()
    return done / elapsed, *waiting, busy, 1000 * own / done, 1000 * database / done


def scaling(plan):
    rows = {}
    with machine.on_cores(machine.CORES), cluster() as postgres:
        delay = (
            f"ALTER SYSTEM SET commit_delay = {DELAY_SECONDS * 1e6:.0f}; ALTER SYSTEM SET commit_siblings = 0"
        )
        postgres.sql(f"{delay}; SELECT pg_reload_conf()")
        with slow_link(postgres.port, delay=DELAY_SECONDS) as port:
            for slots in (FEW_SLOTS, DEFAULT_SLOTS):
                env = {"MCP_STORE_URL": postgres.url_at(port), "MCP_TASK_CONCURRENCY": str(slots)}
                env |= {"MCP_MAX_TASKS_PER_CALLER": "100000", "MCP_MAX_TASKS": "100000"}
                with contextlib.ExitStack() as stack:
                    workers = []
                    for count in plan.workers:
                        while len(workers) < count:
                            env["PGAPPNAME"] = f"worker {len(workers)}"
                            worker = servers.ferrule(
                                env, app="benchmarks.apps.reporting", cores=machine.CORES
                            )
                            workers.append(stack.enter_context(worker))
                        uvloop.run(_open(workers))
                        rows[count, slots] = uvloop.run(
                            _measure(postgres, workers, slots, plan.seconds * plan.runs)
                        )
    one = rows[1, FEW_SLOTS][0]
    most = plan.workers[-1]
    figures = [
        *(
            Figure(
                f"Tasks a second of {count} workers with a slot each, against {count} times one",
                rows[count, FEW_SLOTS][0],
                count * one,
                at_least=0.85,
            )
            for count in plan.workers[1:]
        ),
        Figure(f"Sessions that wait for another of {most} workers' locks", rows[most, DEFAULT_SLOTS][1]),
        Figure(f"Tasks a second of one worker with {DEFAULT_SLOTS} slots", rows[1, DEFAULT_SLOTS][0]),
    ]
    columns = [
        "tasks a second",
        "sessions waiting for another worker's lock",
        "for any lock",
        "CPU busy, %",
        "workers' CPU, ms a task",
        "database's CPU, ms a task",
    ]
    named = {f"{count} x {slots} slots": row for (count, slots), row in rows.items()}
    unit = "Tasks that report progress and record a step, with 5 ms added to each round trip and commit"
    return Table("Workers on a distant PostgreSQL", unit, columns, named, figures)


async def _open(workers):
    for worker in workers:
        async with connect(worker.port) as connection:
            await connection.result(call("report", capabilities=TASKS))
