"""How soon the console's task list opens when the store is full."""

import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import time

import httpx2
import uvloop

from benchmarks import servers
from benchmarks.plan import Figure, Table
from benchmarks.suites.parked import APP, copy_parked, park
from benchmarks.wire import connect, expect
from ferrule.store import store_for
from tests.support.postgres import cluster

_LOADS = 9
_VIEWS = {
    "no filter": ({}, 50),
    "status and tool": ({"status": "waiting", "tool": "nap"}, 50),
    "failed": ({"status": "failed"}, 0),
    "a caller's link": ({"owner": "owner 1"}, 50),
    "a time": ({"to": "2001-01-01T00:00"}, 0),
    "a typed caller who has no task": ({"caller": "nobody"}, 0),
}


async def _fill(url, count):
    store = store_for(url, "bench")
    await store.open()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        with servers.ferrule({"MCP_STORE_URL": url}, app=APP) as server:
            async with connect(server.port) as connection:
                model = await park(store, connection, "nap", {"seconds": 86_400})
        await asyncio.wait_for(copy_parked(store, model, count - 1), 1200)


def _load(browser, url, query, rows):
    started = time.perf_counter()
    page = browser.get(url, params=query)
    took = 1000 * (time.perf_counter() - started)
    expect(page.status_code == 200 and page.text.count('id="task-') == rows, f"a wrong page for {query}")
    return took


def _measure(plan, url, postgres=None):
    uvloop.run(_fill(url, plan.stored))
    if postgres:
        # The clean-up after so many writes is done now, and not during the measurement.
        postgres.sql("VACUUM ANALYZE; CHECKPOINT")
    command = [sys.executable, "-m", "ferrule", "console", f"{APP}:app"]
    env = {**os.environ, "MCP_STORE_URL": url, "MCP_LOG_LEVEL": "warning"}
    with (
        subprocess.Popen(command, cwd=servers.ROOT, env=env, stdout=subprocess.PIPE, text=True) as process,
        httpx2.Client(trust_env=False) as browser,
    ):
        try:
            page = browser.get(process.stdout.readline().strip()).headers["location"]
            first = _load(browser, page, {}, 50)
            loads = ([_load(browser, page, *view) for _ in range(_LOADS)] for view in _VIEWS.values())
            return (first, *map(statistics.median, loads))
        finally:
            process.terminate()


def task_list(plan):
    with cluster() as postgres, servers.scratch() as folder:
        rows = {
            "SQLite": _measure(plan, f"sqlite:///{folder}/store.db"),
            "PostgreSQL": _measure(plan, postgres.url, postgres),
        }
    figures = [
        Figure(f"ms for the slowest view of {plan.stored:,} tasks, on {name}", max(row), at_most=200)
        for name, row in rows.items()
    ]
    unit = f"Milliseconds to fetch the page, with {plan.stored:,} tasks stored"
    return Table("The console's task list", unit, ["first load of a process", *_VIEWS], rows, figures)
