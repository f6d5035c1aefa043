"""A server for the proxy to stand before. It notes in a file each piece of work that it does."""

import asyncio
import os
from pathlib import Path

from pydantic import BaseModel

from ferrule import App, Context, Link, Result, ToolError


class Name(BaseModel):
    name: str


def make(ledger):
    app = App("upstream", instructions="Be brief.", list_changed=True)
    counted = []

    def note(line):
        with open(ledger, "a") as file:
            file.write(f"{line}\n")

    @app.tool(read_only=True, meta={"example.com/team": "sums"})
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @app.tool
    async def greet(ctx: Context, topic: str = "") -> str:
        await ctx.step("arrive", note, f"greet {topic}".strip())
        user = await ctx.ask(Name, f"Who are you? {topic}".strip())
        return f"Hello, {user.name}" if await ctx.confirm("Sure?") else "No"

    @app.tool
    async def report(ctx: Context):
        await ctx.progress(1, 2, "half")
        await ctx.log("warning", "careful")
        return Result("done", meta={"example.com/seen": ctx.params["_meta"]})

    @app.tool
    def who(ctx: Context) -> dict[str, str | int | None]:
        counted.append(1)
        return {
            "pid": os.getpid(),
            "calls": len(counted),
            "session": ctx.headers.get("mcp-session-id"),
            "key": ctx.headers.get("x-key"),
            "authorization": ctx.headers.get("authorization"),
        }

    @app.tool
    def environment() -> list[str]:
        return sorted(os.environ)

    async def ship(order: str, boxes: int, ctx: Context, ask: bool = False) -> str:
        if ask:
            await ctx.confirm("Ship it?")
        note("ship")
        if not Path(ledger).with_name("mended").exists():
            raise ToolError("The carrier is down.")
        return "Shipped"

    app.tool(ship)
    app.tool(ship, name="ship_later", task="required")

    @app.tool
    def die():
        note("die")
        os._exit(1)

    @app.tool
    async def hang():
        note("hang")
        try:
            await asyncio.Event().wait()
        finally:
            note("cancelled")

    @app.tool(task="required")
    async def job(ctx: Context, forever: bool = False) -> str:
        await ctx.step("arrive", note, "job")
        if forever:
            await hang()
        return (await ctx.ask(Name, "Whose job?")).name

    @app.tool
    async def change():
        app.tool(add, name="plus")
        app.remove_tool("environment")
        await app.resource_updated("notes://today")

    @app.tool
    def point():
        return Link("hidden://page", "page")

    @app.resource("hidden://page")
    def page() -> str:
        return "unlisted"

    app.catalog.resources["hidden://page"].listed = False

    @app.tool(view=Path(__file__).parents[1] / "catalog" / "host.html")
    def shown() -> str:
        return "shown"

    @app.resource("notes://today", subscribable=True)
    def today() -> str:
        return "sunny"

    @app.resource("notes://by/{author}")
    def by(author: str) -> str:
        return f"by {author}"

    @app.prompt
    def review(language: str):
        return f"Review this {language}."

    @app.completion(review, "language")
    def languages(value):
        return [name for name in ("python", "perl", "rust") if name.startswith(value)]

    return app


if __name__ == "__main__":
    make(os.environ["LEDGER"]).run()
