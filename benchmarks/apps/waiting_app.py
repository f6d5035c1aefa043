"""Tools that sleep, wait and take many steps."""

import asyncio
import time

from ferrule import App, Context

app = App("waiting")
woken = []


async def now() -> float:
    return time.time()


async def same(number: int) -> int:
    return number


@app.tool(task="required")
async def sleep_until(moment: float, ctx: Context) -> None:
    await ctx.sleep(moment - time.time())
    woken.append(await ctx.step("wake", now) - moment)


@app.tool(task="required")
async def listen(name: str, ctx: Context) -> float:
    sent_at = await ctx.wait_for(name, float)
    return await ctx.step("wake", now) - sent_at


@app.tool
async def send(name: str) -> None:
    await app.signal(name, time.time())


@app.tool
async def wakes() -> list[float]:
    return [len(woken), max(woken, default=0)]


@app.tool(task="required")
async def steps(count: int, ctx: Context) -> int:
    """Takes them side by side, and after a sleep replays them."""
    total = sum(await asyncio.gather(*(ctx.step("same", same, number) for number in range(count))))
    await ctx.sleep(0.6)
    return total
