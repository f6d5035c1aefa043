from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve

from benchmarks.apps.catalogue import FEATURES, Confirm, charge, large, large_value, rates, tools


async def price(amount: int, ctx: Context) -> int:
    """Add the tax."""
    # A plain call is the cheapest way for the SDK to get a dependency.
    return amount + (await rates()).tax


async def pay(amount: int, ctx: Context) -> int:
    """Charge an amount."""
    return await charge(amount)


server = MCPServer("bench", log_level="WARNING")
for tool in tools(price, pay):
    server.add_tool(tool)

if FEATURES:
    server.add_tool(large, structured_output=False)
    server.add_tool(large_value)

    async def question() -> Elicit[Confirm]:
        return Elicit("Go on?", Confirm)

    @server.tool()
    async def confirm(answer: Annotated[Confirm, Resolve(question)]) -> str:
        return "done" if answer.ok else "kept"


def default():
    return server.streamable_http_app()


def fastest():
    return server.streamable_http_app(json_response=True, stateless_http=True)


if __name__ == "__main__":
    server.run()
