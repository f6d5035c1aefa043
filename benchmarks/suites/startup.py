"""From spawning a stdio server to its first list of tools."""

import asyncio
import functools
import json
import sys
import time

import psutil

from benchmarks import peers, servers, work
from benchmarks.load import PATIENCE_SECONDS
from benchmarks.machine import SERVER_CORE, cpu_seconds, on_cores
from benchmarks.plan import FASTMCP, FERRULE, SDK, Figure, Table, compared
from benchmarks.wire import expect


async def _first_list(python, module, env):
    case = work.cases()["list"]
    with servers.scratch() as folder:
        started = time.perf_counter()
        with on_cores(SERVER_CORE):
            process = await asyncio.create_subprocess_exec(
                *(python, "-m", *module),
                cwd=folder,
                env=servers.environment(folder, env),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                limit=1 << 22,
            )
        try:
            process.stdin.write(case.request.body + b"\n")
            line = await asyncio.wait_for(process.stdout.readline(), PATIENCE_SECONDS)
            elapsed = time.perf_counter() - started
            expect(b'"result"' in line and len(json.loads(line)["result"]["tools"]) >= 50, line)
            memory = psutil.Process(process.pid).memory_info().rss
            return 1000 * elapsed, memory / 1e6, 1000 * cpu_seconds(process.pid)
        finally:
            if process.returncode is None:
                process.kill()
            await process.communicate()


def _measure(python, module, _seconds, env=None):
    return asyncio.run(_first_list(python, module, env))


def stdio(plan):
    app = "benchmarks.apps.ferrule_app"
    measures = {
        FERRULE: functools.partial(_measure, sys.executable, [app]),
        "Ferrule under `ferrule run`": functools.partial(_measure, sys.executable, ["ferrule", "run", app]),
    }
    for label, peer in ((SDK, "sdk"), (FASTMCP, "fastmcp")):
        if peer in plan.peers:
            measures[label] = functools.partial(_measure, peers.python(peer), [f"benchmarks.apps.{peer}_app"])
    rows = plan.interleave(measures, runs=3 * plan.runs)
    large = f"Ferrule with {plan.tools:,} tools"
    env = {"BENCH_TOOLS": str(plan.tools)}
    rows |= plan.interleave({large: functools.partial(_measure, sys.executable, [app], env=env)}, warm=False)
    figures = [
        *compared("ms to the first list on stdio, against the SDK", rows, FERRULE, SDK, at_most=1.1),
        *compared("MB of memory then, against the SDK", rows, FERRULE, SDK, 1, at_most=1.15),
        Figure(f"ms to the first list with {plan.tools:,} tools", rows[large][0], at_most=1970),
    ]
    return Table(
        "Start-up", "From spawn to the first `tools/list` on stdio", ["ms", "MB", "CPU ms"], rows, figures
    )
