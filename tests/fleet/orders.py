"""Tools that wait and retry, for tests with real processes. Each effect is a line in the file LEDGER."""

import asyncio
import logging
import os
import sys
import time
from pathlib import Path

from ferrule import App, Context, Step

app = App("orders")


def note(line: str) -> float:
    with open(os.environ["LEDGER"], "a", encoding="utf-8") as ledger:
        ledger.write(line + "\n")
    return time.time()


def is_up() -> bool:
    return Path(os.environ["LEDGER"]).with_name("up").exists()


def mail(order: str) -> None:
    if not is_up():
        logging.getLogger("orders").error("The mail server is down")
        raise ConnectionError("503 from the mail server")
    note(f"mail {order}")


@app.tool(durable=True, once_per=["order"])
async def refund(order: str, ctx: Context, nap: float = 0) -> list[float]:
    weight = await ctx.wait_for(f"returned:{order}", float, timeout=3600)
    paid = await ctx.step("pay", note, f"pay {order}")
    await ctx.sleep(nap)
    await ctx.step("mail", mail, order)
    return [weight, time.time() - paid]


@app.tool(durable=True)
async def flaky(ctx: Context) -> None:
    def call() -> None:
        note(f"call {ctx.idempotency_key}")
        while not is_up():
            time.sleep(0.02)
        raise ConnectionError("503")

    await ctx.step(Step("call", attempts=3, backoff=0.01), call)


@app.tool(durable=True, concurrency=2)
async def capped(number: int) -> None:
    note("+")
    await asyncio.sleep(0.1)
    note("-")


@app.tool(durable=True)
async def block(seconds: float, ctx: Context) -> None:
    async def blocking() -> None:
        note("block")
        if not is_up():
            time.sleep(seconds)

    await ctx.step("block", blocking)


@app.tool(task="optional")
async def leave() -> None:
    async def branch() -> None:
        sys.exit(3)

    await asyncio.wait_for(asyncio.gather(branch()), 10)


if os.environ.get("WITHOUT"):
    app.remove_tool(os.environ["WITHOUT"])
