import asyncio
from collections import Counter

from benchmarks.apps.catalogue import Confirm, noop, tools
from benchmarks.apps.ferrule_app import pay, price
from ferrule import App, Context, Next

app = App("soak")
handlers = Counter()
for tool in tools(price, pay)[-42:]:
    app.tool(tool)
app.tool(noop, task="optional")


@app.middleware
async def count(ctx: Context, call_next: Next):
    handlers["running"] += 1
    try:
        return await call_next(ctx)
    finally:
        handlers["running"] -= 1


@app.tool
async def others_running() -> int:
    return handlers["running"] - 1


@app.tool(task="optional")
async def confirm(ctx: Context) -> str:
    await ctx.step("before", noop, "x" * 200)
    return await ctx.step("after", noop, "done") if (await ctx.ask(Confirm, "Go on?")).ok else "kept"


@app.tool(task="optional")
async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "waited"


@app.tool
async def large(size: int) -> str:
    return "x" * size


@app.tool(scopes=["admin"])
async def forbidden() -> str:
    return "reached"


@app.tool
async def broken() -> str:
    raise RuntimeError("broken on purpose")


@app.resource("bench://news", subscribable=True)
async def news() -> str:
    return "none"


@app.tool
async def touch() -> str:
    await app.resource_updated("bench://news")
    return "sent"
