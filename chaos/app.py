"""The app that the replicas serve. Every execution of a step gives a new value, so a repeat shows."""

import asyncio
import os
import secrets

from pydantic import BaseModel

from chaos.ledger import Ledger
from chaos.unfenced import unfenced_store
from ferrule import App, Context

ledger = Ledger(os.environ["CHAOS_LEDGER"])
unfenced_url = os.environ.get("CHAOS_UNFENCED_STORE_URL")
app = App("chaos", store=unfenced_store(unfenced_url, "chaos") if unfenced_url else None)


class Approval(BaseModel):
    code: str


async def work(order: str, name: str, seconds: float) -> str:
    ledger.note("started", order, name)
    await asyncio.sleep(seconds)
    return secrets.token_hex(8)


async def step(ctx: Context, order: str, name: str, seconds: float) -> str:
    value = await ctx.step(name, work, order, name, seconds)
    ledger.note("recorded", order, name, value)
    return value


async def ask(ctx: Context, order: str, name: str) -> str:
    # Every question reads the same, so nothing but its key keeps an old answer from fitting.
    code = (await ctx.ask(Approval, "Go on?")).code
    ledger.note("answered", order, name, code)
    return code


@app.tool(task="required")
async def ship(order: str, seconds: float, ctx: Context) -> dict[str, str]:
    """A task of four steps."""
    values = {}
    for done, name in enumerate(["pick", "pack", "label", "send"]):
        await ctx.progress(done, 4)
        values[name] = await step(ctx, order, name, seconds)
    return values


@app.tool(task="required")
async def approve(order: str, seconds: float, ctx: Context) -> dict[str, str]:
    """A task of three steps that waits for two answers."""
    return {
        "draft": await step(ctx, order, "draft", seconds),
        "question 1": await ask(ctx, order, "question 1"),
        "sign": await step(ctx, order, "sign", seconds),
        "question 2": await ask(ctx, order, "question 2"),
        "file": await step(ctx, order, "file", seconds),
    }


@app.tool
async def refund(order: str, seconds: float, ctx: Context) -> dict[str, str]:
    """A plain call with a confirmation in the middle."""
    return {
        "hold": await step(ctx, order, "hold", seconds),
        "question 1": await ask(ctx, order, "question 1"),
        "settle": await step(ctx, order, "settle", seconds),
        "notify": await step(ctx, order, "notify", seconds),
    }


@app.tool(task="required", once_per=["order"])
async def restock(order: str, seconds: float, ctx: Context) -> dict[str, str]:
    """A task that is called twice, sleeps, and waits for a signal."""
    values = {"order": await step(ctx, order, "order", seconds)}
    await ctx.sleep(1)
    values["question 1"] = await ctx.wait_for(f"arrived:{order}", str)
    ledger.note("answered", order, "question 1", values["question 1"])
    return {**values, "shelve": await step(ctx, order, "shelve", seconds)}


@app.tool(once_per=["order"])
async def charge(order: str, seconds: float, ctx: Context) -> dict[str, str]:
    """A plain call that is sent twice at once, and again after every failure."""
    return {name: await step(ctx, order, name, seconds) for name in ("reserve", "capture")}


@app.tool
async def arrive(order: str, code: str) -> None:
    """A webhook. Its second delivery has another value, which must never be used."""
    await app.signal(f"arrived:{order}", code, key=order)
