"""A task that reports progress and records a step."""

import asyncio

from ferrule import App, Context

app = App("bench")


@app.tool(task="required")
async def report(ctx: Context) -> str:
    await ctx.progress(1, 2)
    await ctx.step("work", asyncio.sleep, 0.02)
    await ctx.progress(2, 2)
    return "done"
