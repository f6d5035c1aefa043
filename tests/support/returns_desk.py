"""An app whose tasks do everything that the console can show."""

import asyncio
import os
from pathlib import Path

from pydantic import BaseModel

from ferrule import App, Context, Step


class Reason(BaseModel):
    reason: str


def make_app():
    app = App("returns-desk")
    app.broken, app.tries = True, []

    @app.on_startup
    def note_start():
        if path := os.environ.get("DESK_STARTED"):
            Path(path).touch()

    async def book_courier(order):
        app.tries.append(order)
        await asyncio.sleep(0.05)
        if app.tries.count(order) == 1:
            raise ConnectionError("The courier's API answered 503")
        return {"tracking": "JD0146", "day": "Friday"}

    def charge():
        if app.broken:
            raise RuntimeError("card 4242 <b>was refused</b>")
        return "paid"

    @app.tool(durable=True)
    async def take_back(order: str, ctx: Context) -> str:
        """Take an order back, and refund it once the parcel has arrived."""
        why = await ctx.ask(Reason, "Why is it coming back?")
        await ctx.step(Step("book courier", backoff=0.05), book_courier, order)
        parcel = await ctx.wait_for(f"returned:{order}")
        await ctx.step("refund", lambda: {"refunded": 129.0})
        return f"{why.reason}: {parcel['weight']} kg came back"

    @app.tool(durable=True)
    async def bill(ctx: Context, note: str = "") -> str:
        """Charge the customer's card."""
        await ctx.step("reserve", lambda: note)
        return await ctx.step("charge", charge)

    @app.tool(durable=True)
    async def remind(ctx: Context) -> None:
        """Send a reminder tomorrow."""
        await ctx.sleep(86_400)

    @app.tool
    async def greet(names: list[str], times: int, ctx: Context, loud: bool = False) -> str:
        """Greet people, after asking."""
        text = f"Hello {' and '.join(names)}. " * times if await ctx.confirm("Greet them?") else "No"
        return text.upper() if loud else text

    return app


app = make_app()
