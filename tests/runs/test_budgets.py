"""Results that are over their budget, and `read_result`."""

import json
import random

import pytest
from mcp import Client as OfficialClient
from pydantic import BaseModel

from ferrule import App, Caller, Image, Result, ToolError
from ferrule.runs import paging
from ferrule.testing import Client, RequestError
from tests.support.wire import eventually

TOKENS = 500


class Row(BaseModel):
    id: int
    name: str


class Report(BaseModel):
    rows: list[Row]
    total: int


@pytest.fixture
def app():
    app = App("budgets", max_result_tokens=TOKENS)

    @app.tool
    def report(count: int) -> Report:
        return Report(rows=[Row(id=n, name=f"Zoë {n}") for n in range(count)], total=count)

    @app.tool(durable=True, scopes=["logs"])
    def log() -> list:
        return ["".join(f"line {n} é\n" for n in range(2000)), Image(b"\x89PNG")]

    @app.tool(max_result_tokens=0)
    def everything() -> list[int]:
        return list(range(5000))

    return app


def read(client, handle, **arguments):
    """The part, and the arguments that read on."""
    reply = client.call("read_result", {"handle": handle, **arguments})
    assert len(reply.text.encode()) <= TOKENS * 3 + 1, reply.text
    return reply.content[1]["text"], reply.raw["_meta"]["ferrule/result"]["next"]


def read_on(client, rest):
    while rest:
        part, more = read(client, **rest[0])
        rest = more + rest[1:]
        yield part


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_the_first_part_is_valid_and_marked_and_the_pages_give_the_rest(app, era):
    with Client(app, era=era, replicas=2) as client:
        assert client.call("report", {"count": 2}).value["total"] == 2
        assert len(client.call("everything").value) == 5000
        reply = client.call("report", {"count": 1000})
        notice, first = (block["text"] for block in reply.content)
        kept = reply.raw["_meta"]["ferrule/result"]
        assert len(reply.text.encode()) <= TOKENS * 3 + 1
        assert all(part in notice for part in ("PARTIAL", kept["handle"], "rows: [1,000 x {id: number"))
        assert "structuredContent" not in reply.raw
        assert json.loads(first)["total"] == 1000
        rows = json.loads(first)["rows"]
        rows += [row for part in read_on(client, kept["next"]) for row in json.loads(part)]
        assert rows == [{"id": n, "name": f"Zoë {n}"} for n in range(1000)]

        for path, expected in {
            "/rows/7/name": "Zoë 7",
            "rows[-1].id": "999",
            "$.rows[1:3].id": "[1,2]",
        }.items():
            assert read(client, f" {kept['handle'].upper()} ", path=path) == (expected, [])
        found, _ = read(client, kept["handle"], search="ZOË 777")
        assert json.loads(found) == {"/rows/777": {"id": 777, "name": "Zoë 777"}}
        first, rest = read(client, kept["handle"], search="zoë 9")
        assert sum(len(json.loads(part)) for part in (first, *read_on(client, rest))) == 111
        assert "no 'cols'" in client.call("read_result", {"handle": kept["handle"], "path": "/cols"}).text


def test_a_tasks_long_text_is_its_owners_alone_and_expires(app):
    ann = Caller("ann", scopes=frozenset({"logs"}))
    with Client(app, caller=ann, file_retention_seconds=3) as client:
        reply = client.call("log")
        kept = reply.raw["_meta"]["ferrule/result"]
        handle = {"handle": kept["handle"]}
        assert reply.content[2]["type"] == "image"
        whole = reply.content[1]["text"] + "".join(read_on(client, kept["next"]))
        assert whole.splitlines() == [f"line {n} é" for n in range(2000)]
        assert list(json.loads(read(client, kept["handle"], search="LINE 1234")[0]).values()) == [
            "line 1234 é"
        ]
        for other in (None, Caller("bob", scopes=ann.scopes)):
            assert "no such result" in client.as_caller(other).call("read_result", handle).text
        with pytest.raises(RequestError, match="logs"):
            client.as_caller(Caller("ann")).call("read_result", handle)
        eventually(lambda: "no such result" in client.call("read_result", handle).text)


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_finds_no_schema_broken(app, serve, mode):
    async with OfficialClient(serve(app), mode=mode) as client:
        schemas = {tool.name: tool.output_schema for tool in (await client.list_tools()).tools}
        assert not (await client.call_tool("report", {"count": 1000})).is_error
    assert schemas["everything"]
    assert schemas["report"] is None


@pytest.mark.parametrize("durable", [False, True])
def test_a_long_error_is_kept_too_and_stays_an_error(app, durable):
    output = "".join(f"error {n}\n" for n in range(2000))

    @app.tool(durable=durable)
    def build() -> None:
        raise ToolError(output)

    with Client(app) as client:
        reply = client.call("build")
        assert reply.is_error
        rest = read_on(client, reply.raw["_meta"]["ferrule/result"]["next"])
        assert reply.content[1]["text"] + "".join(rest) == output


def test_a_notice_with_many_ways_to_read_on_fits_a_small_budget():
    app, long = App("deep", max_result_tokens=200), "x" * 9000
    app.tool(lambda: {"a": [{"b": [{"c": long}] * 3, "z": long}] * 3, "t": long}, name="deep")
    with Client(app) as client:
        reply = client.call("deep")
    assert len(reply.raw["_meta"]["ferrule/result"]["next"]) == 5
    assert len(reply.text.encode()) <= 200 * 3 + 1


@pytest.mark.parametrize(
    ("texts", "start"),
    [
        ([json.dumps(list(range(2000))), "Link: </2>"], '{"text":"Link: </2>","data":[0,1,'),
        (list(map(str, range(2000))), "[0,1,"),
    ],
    ids=["with a note", "a block for each item"],
)
def test_text_that_repeats_the_structured_value_is_not_paged_a_second_time(texts, start):
    app = App("pages", max_result_tokens=TOKENS)
    app.tool(lambda: Result(texts, list(range(2000))), name="numbers")
    with Client(app) as client:
        reply = client.call("numbers")
    assert reply.content[1]["text"].startswith(start)
    assert len(reply.raw["_meta"]["ferrule/result"]["next"]) == 1


def test_one_tool_can_have_a_budget_and_a_result_that_cannot_be_kept_says_so():
    app = App("one")
    app.tool(lambda: Result("A summary", list(range(5000))), name="numbers", max_result_tokens=TOKENS)
    with Client(app, max_kept_bytes_per_caller=256 * 1024) as client:
        assert "read_result" in [tool["name"] for tool in client.list_tools()]
        assert '{"text":"A summary","data":[0,1,' in client.call("numbers").text
        assert "only this part can be shown" in client.call("numbers").text


@pytest.mark.parametrize("seed", range(60))
def test_the_pages_of_any_value_hold_every_leaf_once(seed):
    chance = random.Random(seed)

    def value(depth):
        kind, count = chance.random(), chance.choice([0, 1, 3, 12])
        if not depth or kind < 0.3:
            return chance.choice(
                [None, 1.5, "x", "".join(chance.choices('é"\n😀a', k=chance.choice([9, 900])))]
            )
        items = [value(depth - 1) for _ in range(count)]
        return items if kind < 0.65 else {f"{n}/~,{'k' * n}": item for n, item in enumerate(items)}

    def leaves(item):
        if isinstance(item, list | dict):
            return [
                leaf for each in (item.values() if isinstance(item, dict) else item) for leaf in leaves(each)
            ]
        return list(item) if isinstance(item, str) else [repr(item)]

    whole, room = value(3), chance.choice([150, 400, 3000])
    seen, rest = [], [paging.Rest("", 0)]
    while rest:
        path, offset = rest.pop()
        part, more = paging.part_of(paging.select(whole, path)[0], room, path, offset)
        assert paging.size_of(part) <= room + 80
        assert paging.Rest(path, offset) not in more
        seen, rest = seen + leaves(part), rest + more
    assert sorted(seen) == sorted(leaves(whole))


@pytest.fixture
def echo():
    """`echo(text)` has a tool return that text, and gives a function that reads the kept result."""
    app = App("echo", max_result_tokens=300)

    @app.tool
    def say(text: str):
        return text

    with Client(app) as client:

        def kept(text):
            handle = client.call("say", {"text": text}).raw["_meta"]["ferrule/result"]["handle"]
            return lambda **arguments: client.call("read_result", {"handle": handle, **arguments})

        yield kept


@pytest.mark.parametrize("item", ["12345678901234567890.12", "1e400", '{"a": 1, "a": 2}'])
def test_json_text_that_parsing_would_change_is_kept_as_it_was(echo, item):
    assert echo(f'[{item}, "{"x" * 2000}"]')().content[1]["text"].startswith(f"[{item}, ")


def test_a_selection_invents_no_fields(echo):
    read = echo('[{"id": 1.50, "a,b": 7}, ' + '{"id": 2, "city": "Ulm"}, ' * 99 + "{}]")
    assert read(path="/0:2/id, city").content[1]["text"] == '[{"id":1.5},{"id":2,"city":"Ulm"}]'
    assert read(path="/0:2/a,b").content[1]["text"] == "[7,null]"
    assert "no 'town'" in read(path="/id,town").text
    assert "only one list" in read(path="/id,city/id,city").text


def test_the_rest_under_an_empty_key_can_be_read(app):
    app.tool(lambda: {"": list(range(1000))}, name="grouped")
    with Client(app) as client:
        reply = client.call("grouped")
        numbers = json.loads(reply.content[1]["text"])[""]
        while following := reply.raw["_meta"]["ferrule/result"]["next"]:
            reply = client.call("read_result", *following)
            numbers += json.loads(reply.content[1]["text"])
    assert numbers == list(range(1000))
