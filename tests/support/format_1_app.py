"""Handlers whose runs 0.1.0 stored in tests/runs/format_1_runs.json. Do not change their steps."""

import asyncio
import time

from pydantic import BaseModel

from ferrule import App, Context


class Hold(BaseModel):
    item: str


def make_app(effects):
    app = App(
        "formats", secret_keys=["k" * 32], request_state_ttl_seconds=1e10, task_input_timeout_seconds=1e10
    )

    async def hold(item, delay=0, at=None) -> Hold:
        await asyncio.sleep(delay)
        effects.append(item)
        return Hold(item=item)

    async def finish(ctx, held):
        if await ctx.confirm("Pay?"):
            await ctx.step("pay", effects.append, "paid")
        return "".join(each.item for each in held)

    @app.tool(task="optional")
    async def pool(ctx: Context) -> str:
        items, held = iter("abcdef"), {}

        async def worker():
            for item in items:
                held[item] = await ctx.step("hold", hold, item, 0.05 if item == "a" else 0)

        await asyncio.gather(worker(), worker())
        return await finish(ctx, [held[item] for item in "abcdef"])

    @app.tool(task="optional")
    async def lambdas(ctx: Context) -> str:
        async def one(item, delay):
            await ctx.step("wait", asyncio.sleep, delay)
            return Hold(**await ctx.step("hold", lambda: effects.append(item) or {"item": item}))

        return await finish(ctx, await asyncio.gather(one("a", 0.1), one("b", 0)))

    @app.tool(task="optional")
    async def clock(ctx: Context) -> str:
        return await finish(ctx, [await ctx.step("hold", hold, "a", at=time.time())])

    @app.tool(task="optional")
    async def questions(ctx: Context) -> str:
        async def one(item):
            held = await ctx.step("hold", hold, item)
            return held if await ctx.confirm(f"Keep {item}?") else Hold(item="-")

        *held, _ = await asyncio.gather(one("a"), one("b"), ctx.confirm("Wrap?"))
        return await finish(ctx, held)

    return app
