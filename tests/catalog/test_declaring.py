from __future__ import annotations

import functools
import subprocess
import sys
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import fastapi
import pytest
from mcp.server.mcpserver import Context as SdkContext
from pydantic import BaseModel, Field

from ferrule import Caller, Context, DefinitionError, Depends, Module
from tests.support.catalog import EMPTY, listed, taking
from tests.support.wire import text

if TYPE_CHECKING:
    from decimal import Decimal


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


class Adder:
    def method(self, a: int) -> int:
        """Add."""
        return a + 2

    async def __call__(self, a: int) -> int:
        """Add."""
        return a + 2


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@logged
async def decorated(a: int) -> int:
    """Add."""
    return a + 2


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (Adder().method, "method"),
        (Adder(), "Adder"),
        (functools.partial(add, 2), "add"),
        (functools.partial(add, b=2), "add"),
        (functools.partial(Adder()), "Adder"),
        (decorated, "decorated"),
    ],
)
def test_any_callable_is_a_tool(app, modern, fn, name):
    assert app.tool(fn) is fn
    tool = listed(modern, name)
    [parameter] = tool["inputSchema"]["properties"]
    assert tool["description"] == "Add."
    assert modern.call(name, **{parameter: "1"})["structuredContent"] == 3


def test_decorators_work_bare_or_called_and_return_the_function(app, modern):
    def plain() -> str:
        return "hi"

    for decorator in app.tool, app.tool(name="b"), app.tool("c"), app.prompt, app.prompt("b"), app.resource:
        assert decorator(plain) is plain
    assert [tool["name"] for tool in modern.result("tools/list")["tools"]] == ["plain", "b", "c"]
    assert [prompt["name"] for prompt in modern.result("prompts/list")["prompts"]] == ["plain", "b"]
    assert modern.result("resources/read", {"uri": "resource://plain"})["contents"][0]["text"] == "hi"


def test_a_tool_lists_what_it_declared(app, wire):
    app.tool(
        add,
        title="Sum",
        description="Mine.",
        read_only=True,
        annotations={"open_world_hint": False},
        icons=["https://example.com/sum.png"],
        meta={"team": "maths"},
    )
    assert (
        listed(wire, "add").items()
        >= {
            "title": "Sum",
            "description": "Mine.",
            "annotations": {"readOnlyHint": True, "openWorldHint": False},
            "icons": [{"src": "https://example.com/sum.png"}],
            "_meta": {"team": "maths"},
        }.items()
    )


def test_postponed_annotations_may_name_local_types(app, modern):
    class City(BaseModel):
        name: str

    @dataclass
    class Trip:
        to: City

    def fare():
        return 5

    def declare():
        @app.tool
        def book(trip: Trip, price: Annotated[int, Depends(fare)], ctx: Context) -> list[Trip]:
            return [trip] * (price - 4)

    declare()
    assert modern.call("book", trip={"to": {"name": "Oslo"}})["structuredContent"] == [
        {"to": {"name": "Oslo"}}
    ]


def test_a_blocking_function_runs_in_a_thread_unless_it_opts_out(app, modern):
    async def on_loop() -> int:
        return threading.get_ident()

    app.tool(on_loop)
    app.tool(lambda: threading.get_ident(), name="threaded")
    app.tool(lambda: threading.get_ident(), name="inline", thread=False)
    assert text(modern.call("on_loop")) == text(modern.call("inline")) != text(modern.call("threaded"))


def unresolved(fine: int, price: Decimal): ...
def unresolved_result() -> Decimal: ...
def opaque(fine: int, lock: Adder): ...
def opaque_result() -> Adder: ...
def positional(a, /): ...
def starred(*values): ...
def keywords(**values): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("fn", "options", "problem"),
    [
        (unresolved, {}, "tool 'unresolved': the annotation of parameter 'price' cannot be resolved"),
        (unresolved_result, {}, "the annotation of the return value cannot be resolved"),
        (opaque, {}, "parameter 'lock' has a type that JSON cannot carry"),
        (opaque_result, {}, "the return value has a type that JSON cannot carry"),
        (positional, {}, "'a' cannot be passed by name"),
        (starred, {}, "'values' cannot be passed by name"),
        (keywords, {}, "input_schema"),
        (generator, {}, "it is a generator"),
        (lambda: None, {}, "clients refuse that name"),
        (add, {"name": "two words"}, "clients refuse that name"),
        (add, {"name": "add\n"}, "clients refuse that name"),
        (add, {"name": "a" * 65}, "clients refuse that name"),
        (add, {"name": ""}, "clients refuse that name"),
        (add, {"scope": ["a"]}, "no option 'scope'"),
        (add, {"scopes": ['a"b']}, "not an OAuth scope"),
        (add, {"task": True}, "task is True"),
        (add, {"durable": True, "task": "forbidden"}, "durable=True needs tasks"),
        (add, {"ask_first": True}, "ask_first=True needs tasks"),
        (add, {"timeout": 0}, "timeout is 0"),
        (add, {"visible": Adder()}, "visible is not a plain function"),
        (add, {"annotations": {"readonly": True}}, "readonly is invalid"),
        (add, {"meta": {"a": object()}}, "_meta.a has type object"),
    ],
)
def test_a_mistake_fails_at_registration(app, fn, options, problem):
    with pytest.raises(DefinitionError, match=problem):
        app.tool(fn, **options)
    assert not app.catalog.tools


def test_a_duplicate_fails_at_registration(app):
    app.tool(add)
    with pytest.raises(DefinitionError, match="tool 'add': it is declared twice"):
        app.tool(add)


def test_a_typed_tool_imports_no_schema_validator_or_docstring_parser():
    script = """
import sys
from ferrule import Module
@Module().tool
def add(a: int) -> int:
    "Add."
print({"jsonschema", "docstring_parser"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("hint", "default", "fix"),
    [
        (Annotated[str, fastapi.Depends(str)], EMPTY, "ferrule.Depends"),
        (str, fastapi.Security(str), "ferrule.Depends"),
        (Annotated[str, fastapi.Header()], EMPTY, "ferrule.Context"),
        (SdkContext | None, None, "ferrule.Context"),
        (Caller, EMPTY, "ctx.caller"),
        (Caller | None, None, "ctx.caller"),
        (Annotated[str, Field(pattern="^(?!x)")], EMPTY, "look-around.*re.compile"),
    ],
)
def test_a_parameter_that_cannot_work_as_meant_is_refused_with_its_fix(hint, default, fix):
    with pytest.raises(DefinitionError, match=f"parameter 'value' .*{fix}"):
        taking(Module(), hint, default)


def test_an_unbound_method_and_an_untyped_context_are_refused():
    with pytest.raises(DefinitionError, match="not bound"):
        Module().tool(Adder.method)
    with pytest.raises(DefinitionError, match="ctx: Context"):
        Module().tool(lambda ctx: None, name="untyped")


class Till:
    class Sale(BaseModel):
        cents: int

    def ring(self, sale: Sale) -> Sale:
        return sale


def test_a_postponed_annotation_may_name_a_class_nested_beside_the_method(app, wire):
    app.tool(Till().ring)
    assert wire.call("ring", sale={"cents": "5"})["structuredContent"] == {"cents": 5}


def test_one_icon_needs_no_list(app, wire):
    app.tool(add, icons="https://example.com/add.png", scopes=None)
    assert listed(wire, "add")["icons"] == [{"src": "https://example.com/add.png"}]


@pytest.mark.parametrize("option", ["name", "meta", "mime_type"])
def test_an_option_that_would_break_the_whole_list_is_refused(option):
    with pytest.raises(DefinitionError, match=option):
        Module().resource("docs://one", **{option: 5})(lambda: "")
