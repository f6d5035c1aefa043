"""The memory that one large result takes."""

import functools
import re
from pathlib import Path

from benchmarks import servers
from benchmarks.load import run
from benchmarks.plan import FERRULE, SDK_JSON, Figure, Table
from benchmarks.suites.calls import FEATURES
from benchmarks.wire import call, connect, expect, text

SIZE = 10_000_000


async def _growth(server, tool):
    async with connect(server.port) as connection:
        await connection.result(call(tool, {"size": 1}))
        # Makes the kernel forget the peak so far.
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")
        before = server.memory
        result = await connection.result(call(tool, {"size": SIZE}))
        expect("x" * SIZE in text(result), result)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
    return (peak * 1024 - before) / 1e6


def _measure(start, tool):
    with start() as server:
        return run(_growth(server, tool))


def result(plan):
    # A structured value is sent as text too, which is over the default limit.
    env = {**FEATURES, "MCP_MAX_RESULT_BYTES": str(3 * SIZE)}
    starts = {FERRULE: functools.partial(servers.ferrule, env)}
    if "sdk" in plan.peers:
        starts[SDK_JSON] = functools.partial(servers.peer, "sdk", FEATURES)
    tools = {"text": "large", "structured value": "large_value"}
    rows = {name: tuple(_measure(start, tool) for tool in tools.values()) for name, start in starts.items()}
    figures = [
        Figure(f"MB of memory for a {kind} of 10 MB", used, at_most=40)
        for kind, used in zip(tools, rows[FERRULE], strict=True)
    ]
    return Table("A large result", "MB that a new server grows by at its peak", list(tools), rows, figures)
