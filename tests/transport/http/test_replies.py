import contextvars
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from ferrule import Context
from ferrule.transport.http import reply
from tests.support.http import raw_post, request
from tests.support.wire import ASKABLE, LEGACY, MODERN, eventually, messages, text

COUNT = {"name": "count", "_meta": {"progressToken": "p"}}
LISTEN = {"notifications": {"toolsListChanged": True}}
HOLDS = pytest.mark.parametrize("tool", ["hold", "hold_with_context"])


def open_stream(wire, method, params):
    headers, body = request(method, params, wire.version)
    return wire.http.stream("POST", wire.url, json=body, headers={**headers, **wire.headers})


def test_a_call_with_nothing_ahead_of_its_result_gets_json(client, desk):
    wire = client(desk.app)
    for params in ({"name": "echo", "arguments": {"text": "x"}}, {"name": "count"}):
        response = wire.post("tools/call", params)
        assert response.headers["content-type"] == "application/json"
        assert not response.json()["result"].get("isError")


def test_progress_comes_on_a_stream_ahead_of_the_result(client, desk):
    response = client(desk.app).post("tools/call", COUNT)
    *progress, last = messages(response)
    assert [message["params"]["progress"] for message in progress] == [1, 2]
    assert text(last["result"]) == "counted"
    assert response.headers["x-accel-buffering"] == "no"


def test_accept_decides_the_form(client, desk):
    wire = client(desk.app)
    add = {"name": "add", "arguments": {"a": 1, "b": 2}}
    for accept, params, form in [
        ("application/json", COUNT, "application/json"),
        ("Application/JSON; charset=utf-8", COUNT, "application/json"),
        ("*/*, text/event-stream;q=0", COUNT, "application/json"),
        ("*/*", add, "application/json"),
        ("", add, "application/json"),
        ("*/*", COUNT, "text/event-stream"),
        ("text/event-stream", add, "text/event-stream"),
        ("text/event-stream", {"name": "count"}, "text/event-stream"),
    ]:
        response = wire.post("tools/call", params, {"accept": accept})
        assert response.headers["content-type"] == form, accept
        assert text(list(messages(response))[-1]["result"]) in ("3", "counted")
    assert wire.post("tools/call", add, {"accept": "text/html"}).status_code == 406


def test_a_slow_call_that_may_report_progress_is_kept_alive_on_a_stream(client, desk, impatient):
    params = {"name": "hold_with_context", "_meta": {"progressToken": 1}}
    with open_stream(client(desk.app), "tools/call", params) as response:
        lines = filter(None, response.iter_lines())
        assert list(itertools.islice(lines, 3)) == [": keepalive"] * 3
        desk.release.set()
        assert sum("released" in line for line in lines) == 1


@HOLDS
@pytest.mark.parametrize("accept", ["application/json", "*/*", "application/json, text/event-stream"])
def test_any_other_slow_call_is_kept_alive_by_space_before_its_json(client, desk, impatient, tool, accept):
    with open_stream(client(desk.app, headers={"accept": accept}), "tools/call", {"name": tool}) as response:
        chunks = response.iter_bytes()
        assert (next(chunks) + next(chunks)).isspace()
        desk.release.set()
        assert response.headers["content-type"] == "application/json"
        assert text(json.loads(b"".join(chunks))["result"]) == "released"


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_a_question_can_follow_a_keepalive(serve, connect, desk, impatient, era):
    @desk.app.tool
    async def late(ctx: Context) -> bool:
        await anyio.sleep(0.4)
        return await ctx.confirm("Sure?")

    wire = connect(serve(desk.app, protocol_era=era), version=LEGACY, capabilities=ASKABLE)
    wire.initialize()
    with wire.stream("tools/call", {"name": "late"}) as stream:
        wire.send({"id": next(stream)["id"], "result": {"action": "accept", "content": {"confirm": True}}})
        assert text(next(stream)["result"]) == "true"


@pytest.mark.parametrize("meta", [{}, {"progressToken": 1}])
def test_a_missing_capability_gets_400_from_a_slow_call_too(serve, connect, desk, meta):
    @desk.app.tool
    async def late(ctx: Context) -> None:
        await anyio.sleep(1.2)
        await ctx.roots()

    response = connect(serve(desk.app)).post("tools/call", {"name": "late", "_meta": meta})
    assert (response.status_code, response.json()["error"]["code"]) == (400, -32021)


@HOLDS
@pytest.mark.parametrize("version", [MODERN, LEGACY])
@pytest.mark.parametrize("accept", ["application/json", "application/json, text/event-stream"])
def test_a_disconnect_cancels_the_call(serve, desk, tool, version, accept):
    headers, body = request("tools/call", {"name": tool}, version)
    with raw_post(serve(desk.app), {**headers, "accept": accept}, body):
        eventually(lambda: desk.entered)
    assert eventually(lambda: desk.cancelled)


def test_a_cancellation_with_no_session_touches_nobodys_call(serve, connect, desk):
    wire = connect(serve(desk.app), version=LEGACY)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(wire.call, "hold")
        eventually(lambda: desk.entered)
        assert wire.send({"method": "notifications/cancelled", "params": {"requestId": 1}}).status_code == 202
        desk.release.set()
        assert text(call.result()) == "released"


def test_equal_ids_on_concurrent_requests_never_meet(serve, http, desk):
    url = serve(desk.app)

    def echo(number):
        params = {"name": "echo", "arguments": {"text": str(number)}}
        headers, body = request("tools/call", params, (MODERN, LEGACY)[number % 2])
        return text(list(messages(http.post(url, json=body, headers=headers)))[-1]["result"])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, range(40))) == [str(number) for number in range(40)]


def test_a_listen_stream_gets_keepalives_and_needs_a_client_that_takes_one(serve, connect, desk, impatient):
    url = serve(desk.app, subscription_keepalive_seconds=0.02)
    wire = connect(url)
    wire.url = url
    with open_stream(wire, "subscriptions/listen", LISTEN) as response:
        comments = (line for line in response.iter_lines() if line.startswith(":"))
        assert list(itertools.islice(comments, 3)) == [": keepalive"] * 3
    assert wire.post("subscriptions/listen", LISTEN, {"accept": "application/json"}).status_code == 406


def test_past_the_limit_a_call_gets_503_until_a_slot_is_free(client, desk, impatient):
    wire = client(desk.app, max_concurrent_requests=1)
    with open_stream(wire, "tools/call", {"name": "hold"}) as held:
        refused = wire.post("tools/call", {"name": "count"}, {"accept": "application/json"})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert "MCP_MAX_CONCURRENT_REQUESTS" in refused.text
        assert wire.http.get(f"{wire.url}/health").status_code == 200
        desk.release.set()
        assert text(next(messages(held))["result"]) == "released"
    assert eventually(lambda: wire.post("tools/list").is_success)


def test_listen_streams_take_no_slot(serve, connect, desk):
    wire = connect(serve(desk.app, max_concurrent_requests=1))
    with wire.stream("subscriptions/listen", LISTEN) as stream:
        assert next(stream)["method"] == "notifications/subscriptions/acknowledged"
        assert text(wire.call("add", a=1, b=2)) == "3"


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_answers_take_no_slot(serve, connect, desk, era):
    url = serve(desk.app, protocol_era=era, max_concurrent_requests=1)
    wire = connect(url, version=LEGACY, capabilities=ASKABLE)
    wire.initialize()
    with wire.stream("tools/call", {"name": "confirm"}) as stream:
        answer = {"id": next(stream)["id"], "result": {"action": "accept", "content": {"confirm": True}}}
        assert wire.send(answer).status_code == 202
        assert text(next(stream)["result"]) == "yes"


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_a_reader_that_never_reads_loses_its_slot(serve, connect, desk, monkeypatch, version):
    monkeypatch.setattr(reply, "STALL_SECONDS", 0.2)

    @desk.app.tool
    async def chatter(ctx: Context) -> None:
        desk.entered.append(True)
        try:
            for done in itertools.count():
                await ctx.progress(done, message="x" * 500_000)
        finally:
            desk.cancelled.append(True)

    url = serve(desk.app, max_concurrent_requests=1)
    with raw_post(url, *request("tools/call", {"name": "chatter", "_meta": {"progressToken": 1}}, version)):
        eventually(lambda: desk.cancelled)
        wire = connect(url)
        assert eventually(lambda: wire.post("tools/list").is_success)


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_a_context_variable_does_not_reach_the_next_request_on_the_connection(serve, desk, version):
    tenant = contextvars.ContextVar("tenant", default="nobody")

    @desk.app.tool
    async def enter(name: str) -> str:
        before = tenant.get()
        tenant.set(name)
        await anyio.sleep(0)
        return f"{before}, then {tenant.get()}"

    headers, ann = request("tools/call", {"name": "enter", "arguments": {"name": "ann"}}, version)
    first = json.dumps(ann)
    fields = {**headers, "host": "localhost", "content-length": len(first), "connection": "close"}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    both = f"{first}POST /mcp HTTP/1.1\r\n{head}\r\n{first.replace('ann', 'bob')}"
    with (
        raw_post(serve(desk.app), headers, both.encode(), length=len(first)) as connection,
        connection.makefile() as replies,
    ):
        assert re.findall(r'"text":"(.*?)"', replies.read()) == ["nobody, then ann", "nobody, then bob"]
