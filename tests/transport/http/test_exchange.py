"""The short ways to the SDK's router and back give the answers of the SDK's own transports."""

import copy
import json
import random
from typing import Annotated, Any

import pytest
from mcp import MCPError
from pydantic import Field

from ferrule import App, Context, Result, ToolError
from ferrule.transport.http.exchange import Exchange
from tests.support.http import request
from tests.support.wire import LEGACY, MODERN, TASKS, envelope, eventually

UPDATES = {"progressToken": "p", "io.modelcontextprotocol/logLevel": "debug"}
ODD = [None, True, 0, -1, 1.5, 10**30, "", "add", "é\u2028😀", [], [1], {}, {"a": None}]
HEADERS = ["mcp-protocol-version", "mcp-method", "mcp-name", "mcp-param-region", "accept"]
HEADER_TEXT = [
    None,
    "",
    "add",
    "tools/call",
    "=?base64?YWRk?=",
    "eu",
    "application/json",
    "text/*",
    "2030-01-01",
]


def shop():
    app = App("shop", version="1")

    @app.tool
    async def add(a: int, b: int) -> int:
        return a + b

    @app.tool
    async def parts(text: str) -> Result:
        return Result(text, {"none": None, "small": 1e-7, "large": 10**30}, meta={"ours": None})

    @app.tool
    async def same(value: Any) -> Any:
        return value

    @app.tool
    async def large() -> dict[str, Any]:
        return {"text": 'é"\n😀' * 70_000, "rows": [{"n": n} for n in range(600)], "none": None, "empty": []}

    @app.tool
    async def refuse(code: int) -> str:
        raise MCPError(code, "No", {"why": None}) if code else ToolError("No")

    @app.tool
    async def refuse_oddly(data: str) -> str:
        raise MCPError(7, "No\udc80", {"why": ValueError("too low") if data == "object" else b"\xff"})

    @app.tool
    async def talk(ctx: Context) -> list[str | None]:
        await ctx.progress(1)
        await ctx.progress(2, 2.5, "é\n")
        await ctx.log("warning", {"none": None})
        return [ctx.client.name, ctx.client.protocol_version, json.dumps(dict(ctx.client.capabilities))]

    @app.tool
    async def routed(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    @app.tool(task="required")
    async def later() -> None:
        pass

    @app.resource("shop://hours")
    async def hours() -> str:
        return "9 to 5"

    @app.prompt
    async def greet(name: str) -> str:
        return name

    return app


def requests():
    calls = [
        ("add", {"a": 1, "b": 2}),
        ("parts", {"text": "é\u2028😀"}),
        *(("refuse", {"code": code}) for code in (0, 7, -32600, -32601, -32602, -32603, -32021, -32700)),
        *(("same", {"value": value}) for value in ODD),
        ("refuse_oddly", {"data": "object"}),
        ("large", {}),
        ("talk", {}),
        ("routed", {"region": "eu"}),
        ("later", {}),
        ("missing", {}),
    ]
    asked = [
        *(("tools/call", {"name": name, "arguments": arguments}) for name, arguments in calls),
        ("tools/call", {"name": "talk", "_meta": UPDATES}),
        ("prompts/get", {"name": "greet", "arguments": {"name": "Ann"}}),
        ("resources/read", {"uri": "shop://hours"}),
        ("resources/read", {"uri": "shop://missing"}),
        ("tasks/get", {"taskId": "missing", "_meta": {"progressToken": 1}}),
        ("subscriptions/listen", {"notifications": {}}),
        *((method, {}) for method in ("ping", "server/discover", "tasks/list", "no/such", "notifications/x")),
    ]
    for version in (MODERN, LEGACY, "2025-03-26"):
        for method, params in asked:
            headers, body = request(method, params, version)
            if name := params.get("uri") or params.get("taskId"):
                headers["mcp-name"] = name
            if version == MODERN and method == "tasks/get":
                body["params"]["_meta"] |= envelope(TASKS)
            yield headers, body


def places(value):
    for key, part in value.items():
        yield value, key
        if isinstance(part, dict):
            yield from places(part)


def spoiled(chance, headers, body):
    headers, body = dict(headers), copy.deepcopy(body)
    if chance.random() < 0.3:
        headers[chance.choice(HEADERS)] = chance.choice(HEADER_TEXT)
    else:
        holder, key = chance.choice(list(places(body)))
        holder[key] = chance.choice(ODD)
        if chance.random() < 0.2:
            del holder[key]
    return {name: text for name, text in headers.items() if text is not None}, body


def answer(http, url, headers, body):
    response = http.post(url, headers=headers, json=body)
    # The length is left out: the two may write one number in different ways.
    kept = {name: text for name, text in response.headers.items() if name not in ("date", "content-length")}
    lines = (line.removeprefix(b"data: ") for line in response.content.splitlines())
    return response.status_code, kept, [json.loads(line) for line in lines if line.startswith(b"{")]


def the_long_way(monkeypatch):
    monkeypatch.setattr(Exchange, "_runner_for", lambda *_: None)
    monkeypatch.setattr("ferrule.protocol.server._is_wire_form", lambda *_: False)


def test_a_task_looks_the_same_either_way(serve, connect, monkeypatch):
    wire = connect(serve(shop()), capabilities=TASKS)

    def start():
        return wire.result("tools/call", {"name": "later", "_meta": {"ferrule/idempotencyKey": "k"}})

    task = {"taskId": start()["taskId"]}
    eventually(lambda: wire.result("tasks/get", task)["status"] == "completed")

    def answers():
        return start(), wire.result("tasks/get", task), wire.result("tasks/cancel", task)

    short = answers()
    the_long_way(monkeypatch)
    assert answers() == short


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_an_error_that_json_cannot_hold_keeps_its_id_and_code(serve, http, version):
    url = serve(shop())
    for data, sent in (("object", {"data": {"why": "too low"}}), ("bytes", {})):
        headers, body = request("tools/call", {"name": "refuse_oddly", "arguments": {"data": data}}, version)
        status, _, [response] = answer(http, url, headers, body)
        assert (status, response["id"]) == (200, body["id"])
        assert response["error"] == {"code": 7, "message": "No\ufffd", **sent}


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_good_and_spoiled_requests_get_the_answers_of_the_sdks_transports(serve, http, monkeypatch, seed):
    url, cases = serve(shop()), list(requests())
    if seed is not None:
        chance = random.Random(seed)
        cases = [spoiled(chance, *case) for case in cases * 3]
    choose, direct = Exchange._runner_for, []

    def counted(*arguments):
        direct.append(runner := choose(*arguments))
        return runner

    for case in cases:
        with monkeypatch.context() as ordinary:
            the_long_way(ordinary)
            expected = answer(http, url, *case)
        monkeypatch.setattr(Exchange, "_runner_for", counted)
        assert answer(http, url, *case) == expected, case
    assert len(list(filter(None, direct))) > len(cases) / 3
