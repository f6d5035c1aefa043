"""How the cost of steps grows with their number."""

import asyncio
import functools
import time

from benchmarks.plan import Figure, Table
from benchmarks.wire import expect
from ferrule import App, Context
from ferrule.testing import Client

app = App("steps")


async def same(number: int) -> int:
    return number


@app.tool
async def take(count: int, together: bool, ctx: Context) -> int:
    steps = (ctx.step("same", same, number) for number in range(count))
    values = await asyncio.gather(*steps) if together else [await step for step in steps]
    return sum(values) if await ctx.confirm("Go on?") else 0


def _cost(client, count, together, seconds):
    started = time.process_time()
    reply = client.call("take", {"count": count, "together": together}, answers=[True])
    expect(reply.value == sum(range(count)), reply)
    return (1000 * (time.process_time() - started),)


def scaling(plan):
    counts, ways = (plan.stored // 100, plan.stored // 10), {"In a loop": False, "Under gather": True}
    with Client(app) as client:
        costs = plan.interleave(
            {(way, n): functools.partial(_cost, client, n, ways[way]) for way in ways for n in counts}
        )
    rows = {way: tuple(costs[way, count][0] for count in counts) for way in ways}
    figures = [
        Figure(f"CPU ms of {counts[1]:,} steps {way.lower()}, against {counts[0]:,}", many, few, at_most=12)
        for way, (few, many) in rows.items()
    ]
    unit = "Milliseconds of CPU time to take the steps, ask a question and replay them, in memory"
    return Table("Steps", unit, [f"{count:,} steps" for count in counts], rows, figures)
