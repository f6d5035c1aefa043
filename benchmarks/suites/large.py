"""The memory that one large result takes."""

import functools
import re
from pathlib import Path

from benchmarks import servers
from benchmarks.load import run
from benchmarks.plan import FERRULE, SDK_JSON, Figure, Table
from benchmarks.suites.calls import FEATURES
from benchmarks.wire import LEGACY, MODERN, call, connect, expect, text

SIZE = 10_000_000


async def _growth(server, version):
    async with connect(server.port) as connection:
        await connection.result(call("large", {"size": 1}, version=version))
        # Makes the kernel forget the peak so far.
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")
        before = server.memory
        result = await connection.result(call("large", {"size": SIZE}, version=version))
        expect(text(result) == "x" * SIZE, result)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
    return (peak * 1024 - before) / 1e6


def _measure(start, version):
    with start() as server:
        return run(_growth(server, version))


def result(plan):
    starts = {FERRULE: functools.partial(servers.ferrule, FEATURES)}
    if "sdk" in plan.peers:
        starts[SDK_JSON] = functools.partial(servers.peer, "sdk", FEATURES)
    eras = {"2026": MODERN, "2025": LEGACY}
    rows = {name: tuple(_measure(start, era) for era in eras.values()) for name, start in starts.items()}
    figures = [Figure("MB of memory for a result of 10 MB", max(rows[FERRULE]), at_most=40)]
    return Table("A large result", "MB that a new server grows by at its peak", list(eras), rows, figures)
