"""Open listen streams: their memory, and the time for one event to reach them all."""

import asyncio
import contextlib
import time

from benchmarks import servers
from benchmarks.load import run
from benchmarks.plan import FERRULE, SDK, Figure, Table, compared
from benchmarks.suites.calls import FEATURES
from benchmarks.wire import Connection, call, connect, expect, request

LISTEN = request("subscriptions/listen", {"notifications": {"resourceSubscriptions": ["bench://news"]}})
_OPENING = 100


async def _hear(stream, method):
    message = await stream.message()
    expect(message.get("method") == method and "bench://news" in str(message["params"]), message)


async def _measure(server, count):
    streams = []

    async def open_streams(numbers):
        for _ in numbers:
            stream = stack.enter_context(contextlib.closing(await Connection.open(server.port)))
            stream.send(LISTEN)
            await _hear(stream, "notifications/subscriptions/acknowledged")
            streams.append(stream)

    async def fan_out():
        heard = asyncio.gather(*(_hear(stream, "notifications/resources/updated") for stream in streams))
        async with connect(server.port) as control:
            started = time.perf_counter()
            await asyncio.gather(control.result(call("touch")), heard)
            return time.perf_counter() - started

    with contextlib.ExitStack() as stack:
        # The first stream and event pay for imports and for opening the store.
        await open_streams(range(1))
        await fan_out()
        before, numbers = server.memory, iter(range(count - 1))
        await asyncio.gather(*(open_streams(numbers) for _ in range(_OPENING)))
        each = (server.memory - before) / (count - 1)
        return each / 1000, 1000 * await fan_out()


def listen(plan):
    def fresh(start):
        def measure(_):
            with start() as server:
                return run(_measure(server, plan.streams), 120)

        return measure

    measures = {FERRULE: fresh(lambda: servers.ferrule(FEATURES))}
    if "sdk" in plan.peers:
        measures[SDK] = fresh(lambda: servers.peer("sdk", factory="sdk_streams:default"))
    rows = plan.interleave(measures, warm=False)
    figures = [
        *compared("KB for a listen stream, against the SDK", rows, FERRULE, SDK, at_most=1.2),
        Figure(f"ms for an event to reach {plan.streams:,} streams", rows[FERRULE][1], at_most=1000),
    ]
    columns = ["KB a stream", "ms for an event to reach all"]
    return Table("Listen streams", f"{plan.streams:,} open in one process", columns, rows, figures)
