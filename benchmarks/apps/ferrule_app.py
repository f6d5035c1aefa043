from typing import Annotated

from benchmarks.apps.catalogue import FEATURES, Confirm, Rates, charge, large, large_value, noop, rates, tools
from ferrule import App, Context, Depends


async def price(amount: int, ctx: Context, known: Annotated[Rates, Depends(rates)]) -> int:
    """Add the tax."""
    return amount + known.tax


async def pay(amount: int, ctx: Context) -> int:
    """Charge an amount."""
    return await ctx.step("charge", charge, amount)


app = App("bench")
for tool in tools(price, pay):
    app.tool(tool)

if FEATURES:
    app.tool(large)
    app.tool(large_value)
    app.tool(noop, task="optional")

    @app.tool
    async def confirm(ctx: Context) -> str:
        return "done" if (await ctx.ask(Confirm, "Go on?")).ok else "kept"

    @app.resource("bench://news", subscribable=True)
    async def news() -> str:
        return "none"

    @app.tool
    async def touch() -> str:
        await app.resource_updated("bench://news")
        return "sent"


if __name__ == "__main__":
    app.run()
