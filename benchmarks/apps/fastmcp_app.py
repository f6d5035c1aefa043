import os

from fastmcp import Context, FastMCP
from fastmcp.dependencies import Depends
from mcp_types import InputRequiredResult

from benchmarks.apps.catalogue import FEATURES, Confirm, Rates, charge, noop, rates, tools

_RATES = Depends(rates)


async def price(amount: int, ctx: Context, known: Rates = _RATES) -> int:
    """Add the tax."""
    return amount + known.tax


async def pay(amount: int, ctx: Context) -> int:
    """Charge an amount."""
    return await charge(amount)


# Inlining schemas is a middleware that reworks each list.
server = FastMCP("bench", dereference_schemas=False)
for tool in tools(price, pay):
    server.tool(tool)

if FEATURES:
    FORM = {"message": "Go on?", "requestedSchema": Confirm.model_json_schema()}

    @server.tool
    async def confirm(ctx: Context) -> str | InputRequiredResult:
        if not ctx.input_responses:
            return InputRequiredResult(
                input_requests={"go": {"method": "elicitation/create", "params": FORM}}
            )
        return "done" if Confirm.model_validate(ctx.input_responses["go"].content).ok else "kept"


if redis := os.environ.get("BENCH_REDIS"):
    from fastmcp_tasks import TasksExtension

    server.add_extension(TasksExtension(url=redis, concurrency=100))
    server.tool(noop, task=True)


def fastest():
    return server.http_app(json_response=True, stateless_http=True)


if __name__ == "__main__":
    server.run(show_banner=False)
