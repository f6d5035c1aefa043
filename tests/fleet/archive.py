"""An app whose task records as much as it is told to."""

from ferrule import App, Context

app = App("archive")


def fetch(word: str, size: int, number: int) -> str:
    print("step ran", number, flush=True)
    return word * size


@app.tool(task="required")
async def collect(word: str, ctx: Context, size: int = 1, steps: int = 1, ask: bool = False) -> str:
    parts = [await ctx.step("fetch", fetch, word, size, number) for number in range(steps)]
    if ask:
        await ctx.confirm("Go on?")
    return f"{word} {sum(map(len, parts))}"
