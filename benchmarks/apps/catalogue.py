"""The functions that every framework serves."""

import os

from pydantic import BaseModel

FEATURES = "BENCH_FEATURES" in os.environ
"""Whether to serve a task, a question and a subscription too."""


class Filter(BaseModel):
    tags: list[str]
    max_price: float


class Record(BaseModel):
    id: int
    title: str
    price: float
    tags: list[str]
    in_stock: bool


class Page(BaseModel):
    records: list[Record]


class Confirm(BaseModel):
    ok: bool


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def search(text: str, data: Filter, limit: int = 10) -> Page:
    """Find records."""
    return Page(
        records=[
            Record(id=n, title=f"{text} {n}", price=data.max_price - n, tags=data.tags, in_stock=n % 2 == 0)
            for n in range(limit)
        ]
    )


class Rates:
    """Stands for a pool or a client, which a server makes once."""

    tax = 2


RATES = Rates()


async def rates() -> Rates:
    return RATES


async def charge(amount: int) -> int:
    return amount + RATES.tax


async def large(size: int) -> str:
    """Return this much text."""
    return "x" * size


async def large_value(size: int) -> dict[str, str]:
    """Return a structured value with this much text."""
    return {"text": "x" * size}


async def noop(token: str) -> str:
    """Return the argument."""
    return token


def _filler(number):
    async def look_up(key: str, limit: int = 10, exact: bool = False) -> Record:
        return Record(id=number, title=key, price=limit, tags=[], in_stock=exact)

    look_up.__name__ = look_up.__qualname__ = f"look_up_{number}"
    look_up.__doc__ = f"Look a record up in collection {number}."
    return look_up


def tools(*own):
    """The measured tools come last, where a linear search would show. `own` use a framework's context."""
    measured = [*own, add, search]
    return [*map(_filler, range(int(os.environ.get("BENCH_TOOLS", 50)) - len(measured))), *measured]
