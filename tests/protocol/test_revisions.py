"""What each revision before 2025-11-25 is sent. The expected fields are those of its published schema."""

import enum
from typing import Literal

import pytest
from mcp_types import ToolChoice
from pydantic import BaseModel, Field

from ferrule import App, Audio, Context, Link
from ferrule.protocol import revisions
from tests.support.wire import ASKABLE, text

OLDEST, MARCH, JUNE, NOVEMBER = VERSIONS = "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"
EXTRAS = {"title": "A title", "icons": ["https://example.com/a.png"], "meta": {"a/b": 1}, "description": "d"}


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Order(BaseModel):
    note: str = "none"
    gift: bool = False
    size: Size = Field(Size.SMALL, title="Size")


class Toppings(BaseModel):
    toppings: list[Literal["ham", "egg"]]


def make_app():
    app = App("old", title="Old", description="d", website_url="https://example.com")

    @app.tool(task="optional", read_only=True, **EXTRAS)
    def total() -> dict[str, int]:
        return {"total": 3}

    @app.tool
    def media():
        return [Link("note://a", name="a", description="A note"), Audio(b"OggS")]

    @app.prompt(**EXTRAS)
    def listen(kind: Literal["a", "b"] = "a"):
        return [Link("note://a"), Audio(b"OggS")]

    app.resource("note://a", name="a", **EXTRAS)(lambda: "a")

    @app.resource("note://day/{day}", **EXTRAS)
    def day(day: str) -> str:
        return day

    @app.tool
    async def count(ctx: Context) -> None:
        await ctx.progress(1, 2, "half")

    @app.tool
    async def order(ctx: Context, several: bool = False) -> None:
        await ctx.ask(Toppings if several else Order, "What?")

    @app.tool
    async def choose(ctx: Context) -> None:
        await ctx.sample("Hello", tool_choice=ToolChoice(mode="auto"))

    return app


@pytest.fixture(params=["auto", "legacy"])
def start(request, serve, connect):
    url = serve(make_app(), protocol_era=request.param)

    def start(version, capabilities=ASKABLE):
        wire = connect(url, version=version, capabilities=capabilities)
        wire.handshake = wire.initialize()
        return wire

    return start


def since(version, **fields):
    return {field for field, first in fields.items() if version >= first}


def test_the_handshake_and_the_lists_have_only_the_revisions_fields(start):
    for version in VERSIONS:
        wire = start(version)
        newer = since(version, title=JUNE, description=NOVEMBER, websiteUrl=NOVEMBER)
        assert set(wire.handshake["serverInfo"]) == {"name", "version"} | newer
        newer = since(version, completions=MARCH, tasks=NOVEMBER)
        assert set(wire.handshake["capabilities"]) == {"tools", "prompts", "resources", "logging"} | newer

        common = {"name", "description"} | since(version, title=JUNE, _meta=JUNE, icons=NOVEMBER)
        tool = wire.result("tools/list")["tools"][0]
        newer = since(version, annotations=MARCH, outputSchema=JUNE, execution=NOVEMBER)
        assert set(tool) == common | {"inputSchema"} | newer
        assert version != MARCH or tool["annotations"]["title"] == "A title"
        assert set(wire.result("prompts/list")["prompts"][0]) == common | {"arguments"}
        assert set(wire.result("resources/list")["resources"][0]) - {"mimeType"} == common | {"uri"}
        [template] = wire.result("resources/templates/list")["resourceTemplates"]
        assert set(template) - {"mimeType"} == common | {"uriTemplate"}


def test_results_keep_their_data_in_shapes_that_the_revision_has(start):
    for version in VERSIONS:
        wire = start(version)
        kinds = ["resource_link" if version >= JUNE else "text", "audio" if version >= MARCH else "resource"]
        link, audio = wire.call("media")["content"]
        assert [link["type"], audio["type"]] == kinds
        assert "note://a" in str(link)
        assert "T2dnUw==" in str(audio)
        said = wire.result("prompts/get", {"name": "listen"})["messages"]
        assert [message["content"]["type"] for message in said] == kinds
        total = wire.call("total")
        assert ("structuredContent" in total, "3" in text(total)) == (version >= JUNE, True)
        with wire.stream("tools/call", {"name": "count", "_meta": {"progressToken": 1}}) as stream:
            assert ("message" in next(stream)["params"]) == (version >= MARCH)


def test_a_result_that_is_only_structured_becomes_text():
    # As a server behind the proxy may send it.
    result = {"content": [], "structuredContent": {"total": 3}}
    assert revisions.result_for(MARCH, result) == {"content": [{"type": "text", "text": '{"total":3}'}]}
    assert revisions.result_for(JUNE, result) == result


def test_tasks_begin_in_november(start):
    wire = start(JUNE)
    assert "task" not in wire.result("tools/call", {"name": "total", "task": {}})
    for method in ("tasks/get", "tasks/result", "tasks/cancel", "tasks/list"):
        assert wire.error(method, {"taskId": "0" * 32})["code"] == -32601


def test_forms_begin_in_june_with_fewer_kinds_of_field(start):
    assert start(MARCH).call("order")["isError"]
    wire = start(JUNE)
    with wire.stream("tools/call", {"name": "order"}) as stream:
        question = next(stream)
        wire.send({"id": question["id"], "result": {"action": "cancel"}})
    assert set(question["params"]) == {"message", "requestedSchema"}
    fields = question["params"]["requestedSchema"]["properties"]
    assert [name for name, field in fields.items() if "default" in field] == ["gift"]
    assert fields["size"]["enum"] == ["s", "l"]
    assert "several choices" in text(wire.call("order", several=True))


def test_tool_choice_needs_sampling_tools(start):
    assert start(NOVEMBER).call("choose")["isError"]
    assert start(JUNE, {"sampling": {"tools": {}}}).call("choose")["isError"]
    wire = start(NOVEMBER, {"sampling": {"tools": {}}})
    with wire.stream("tools/call", {"name": "choose"}) as stream:
        question = next(stream)
        wire.send({"id": question["id"], "error": {"code": -1, "message": "no"}})
    assert question["params"]["toolChoice"] == {"mode": "auto"}


def test_a_2026_client_learns_that_tool_choice_needs_sampling_tools(serve, connect):
    response = connect(serve(make_app()), capabilities=ASKABLE).post("tools/call", {"name": "choose"})
    assert (response.status_code, response.json()["error"]["code"]) == (400, -32021)
    assert response.json()["error"]["data"] == {"requiredCapabilities": {"sampling": {"tools": {}}}}
