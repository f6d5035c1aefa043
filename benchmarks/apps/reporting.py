"""Tasks that report progress, sleep and wait."""

import asyncio
import time

from ferrule import App, Context

app = App("bench")


@app.tool(task="required")
async def report(ctx: Context) -> str:
    await ctx.progress(1, 2)
    await ctx.step("work", asyncio.sleep, 0.02)
    await ctx.progress(2, 2)
    return "done"


@app.tool(task="required")
async def hook(name: str, ctx: Context) -> float:
    """Gives the seconds from the signal's sending to the handler's going on."""
    sent = await ctx.wait_for(name, float, timeout=86_400)
    return time.time() - sent


@app.tool(task="required")
async def nap(seconds: float, ctx: Context) -> str:
    await ctx.sleep(seconds)
    return "woke"


@app.tool
async def send(name: str) -> str:
    await app.signal(name, time.time())
    return "sent"
