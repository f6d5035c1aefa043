import functools
from typing import Annotated, TypeVar

import pytest
from pydantic import AliasChoices, Field
from typing_extensions import TypeAliasType

from ferrule import Context, Depends, Image
from tests.support.catalog import giving, listed
from tests.support.wire import text

T = TypeVar("T")


def look_up(region: str, item: str, count: int = 1) -> str:
    """Look an item up."""
    return f"{region} {item} {count}"


def passing_through(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@functools.wraps(look_up)
def supplying(item, count=1):
    return look_up("north", item, count)


class Shop:
    @passing_through
    def find(self, region: str, item: str, count: int = 1) -> str:
        """Look an item up."""
        return look_up(region, item, count)

    north = functools.partialmethod(find, "north")


BY_POSITION = functools.update_wrapper(functools.partial(look_up, "north"), look_up)
BY_KEYWORD = functools.update_wrapper(functools.partial(look_up, region="north"), look_up)


@pytest.mark.parametrize(
    "fn",
    [
        BY_POSITION,
        BY_KEYWORD,
        passing_through(BY_POSITION),
        passing_through(BY_KEYWORD),
        functools.partial(passing_through(look_up), "north"),
        functools.partial(functools.lru_cache(look_up), "north"),
        functools.partial(Shop().find, "north"),
        Shop().north,
        supplying,
    ],
)
def test_what_a_partial_or_a_wrapper_supplies_is_hidden(app, wire, fn):
    app.tool(fn, name="find")
    tool = listed(wire, "find")
    assert tool["description"] == "Look an item up."
    assert tool["inputSchema"]["properties"] == {
        "item": {"type": "string"},
        "count": {"type": "integer", "default": 1},
    }
    assert text(wire.call("find", item="kettle")) == "north kettle 1"
    assert "region: unknown name" in text(wire.call("find", item="kettle", region="south"))


User = TypeAliasType("User", Annotated[str, Depends(lambda: "ada")])
Injected = TypeAliasType("Injected", Annotated[T, Depends(lambda: "db")], type_params=(T,))
Ctx = TypeAliasType("Ctx", Context)
Item = TypeAliasType("Item", Annotated[str, "What to find."])


def test_a_type_alias_means_what_it_stands_for(app, wire):
    @app.tool
    def find(item: Item, user: User, db: Injected[str], ctx: Ctx, again: User | None = None) -> str:
        return f"{item} {user} {db} {ctx.name} {again}"

    properties = listed(wire, "find")["inputSchema"]["properties"]
    assert properties == {"item": {"type": "string", "description": "What to find."}}
    assert text(wire.call("find", item="kettle")) == "kettle ada db find ada"


def test_an_alias_of_content_is_content(app, wire):
    giving(app, TypeAliasType("Pictures", list[Image]), [Image(b"GIF8")])
    assert wire.call("give")["content"][0]["type"] == "image"


def test_a_parameter_with_several_names_takes_each_and_keeps_its_description(app, wire):
    @app.tool
    def since(start: Annotated[int, Field(validation_alias=AliasChoices("from", "since"))]) -> str:
        """Count on.

        Args:
            start: The first.
        """
        return str(start)

    assert listed(wire, "since")["inputSchema"]["properties"]["from"]["description"] == "The first."
    assert [text(wire.call("since", **{name: 1})) for name in ("from", "since")] == ["1", "1"]
