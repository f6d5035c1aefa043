"""Its arguments are msgspec's types, not pydantic's, so `search` is written again with those."""

from litestar_mcp import MCP
from msgspec import Struct

from benchmarks.apps.catalogue import charge, rates, tools


class Filter(Struct):
    tags: list[str]
    max_price: float


class Record(Struct):
    id: int
    title: str
    price: float
    tags: list[str]
    in_stock: bool


class Page(Struct):
    records: list[Record]


async def search(text: str, data: Filter, limit: int = 10) -> Page:
    """Find records."""
    return Page([Record(n, f"{text} {n}", data.max_price - n, data.tags, n % 2 == 0) for n in range(limit)])


async def price(amount: int) -> int:
    """Add the tax."""
    return amount + (await rates()).tax


async def pay(amount: int) -> int:
    """Charge an amount."""
    return await charge(amount)


server = MCP("bench")
for tool in [*tools(price, pay)[:-1], search]:
    server.tool()(tool)


def fastest():
    return server.app
