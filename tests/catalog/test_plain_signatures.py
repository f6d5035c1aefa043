"""A tool with plain parameters is compiled at its first call. Its schema must not show it."""

from typing import Literal

import pytest

from ferrule import Module
from ferrule.catalog import arguments

HINTS = [
    str,
    int,
    float,
    bool,
    list[str],
    list[list[int]],
    int | str,
    str | int,
    str | None,
    list[float] | None,
]
HINTS += [Literal["a", "b"], Literal["b", "a"], Literal[1], Literal[True], Literal["a"] | None]


def listing(fn):
    module = Module()
    module.tool(fn, name="tool")
    return module.catalog.tools["tool"].listing(True)


@pytest.mark.parametrize("default", [None, "a", 1, 1.0, True, float("inf")])
def test_the_schema_is_the_one_that_pydantic_gives(default, monkeypatch):
    for hint in HINTS:

        def tool(first: hint, _second: hint = default):
            """Args:
            first: The first.
            """

        quick = listing(tool)
        with monkeypatch.context() as patch:
            patch.setattr(arguments, "_plain_schema", lambda parameters: None)
            assert repr(listing(tool)) == repr(quick)
