"""A server whose tools take the types that are costliest to refuse. It caps its own memory and CPU time."""

import sys
from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel
from typing_extensions import TypeAliasType

from ferrule import App

app = App("costly")


def even(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


class Batch(BaseModel):
    names: list[str] = []
    days: list[date] = []
    evens: list[Annotated[int, AfterValidator(even)]] = []
    counts: dict[str, int] = {}


class Custom(BaseModel):
    names: list[str]

    def __init__(self, **fields):
        super().__init__(**fields)


class All(BaseModel):
    op: Literal["all"] = "all"
    of: "list[All | Some | int]"


class Some(BaseModel):
    op: Literal["some"] = "some"
    of: "list[All | Some | int]"


Value = TypeAliasType("Value", "bool | int | date | datetime | list[Value] | dict[str, Value]")


def option(name):
    return {"properties": {"of": {"items": {"$ref": "#/$defs/node"}}}, "required": [name], "type": "object"}


NODE = {"anyOf": [option("a"), option("b"), {"type": "integer"}]}
SCHEMA = {"type": "object", "properties": {"tree": {"$ref": "#/$defs/node"}}, "$defs": {"node": NODE}}


@app.tool
def take(
    names: list[str] | None = None,
    batch: Batch | None = None,
    custom: Custom | None = None,
    tree: All | Some | None = None,
) -> str:
    return f"took {type(names or batch or custom or tree).__name__}"


@app.tool
def store(value: Value) -> str:
    return "stored"


@app.tool(input_schema=SCHEMA)
def by_schema(tree=None) -> str:
    return "took it"


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    app.run()
