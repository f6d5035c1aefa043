"""`Module.from_server`, before real servers of both eras."""

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
from pathlib import Path

import psutil
import pytest
from mcp.server import MCPServer

from ferrule import App, Caller, DefinitionError, Module
from ferrule.sources.mcp import held
from ferrule.testing import AsyncClient, Client
from tests.sources import upstream as upstream_app
from tests.support.ports import steady_port
from tests.support.servers import in_thread
from tests.support.wire import ASKABLE, LEGACY, TASKS, eventually, text

ERAS = ["modern", "legacy"]
ADA, BOB = Caller("ada"), Caller("bob")
NAME = {"action": "accept", "content": {"name": "Ada"}}
YES = {"action": "accept", "content": {"confirm": True}}


class Upstream:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._ledger = folder, stack, folder / "ledger"
        self._ledger.touch()

    @property
    def did(self):
        return self._ledger.read_text().splitlines()

    def serving(self, era, port=0):
        settings = {"protocol_era": era, "store_url": f"sqlite:///{self._folder / 'upstream.db'}"}
        settings["shutdown_grace_seconds"] = 0.1
        return in_thread(lambda port: upstream_app.make(self._ledger).replica(port=port, **settings), port)

    def over_http(self, era, **options):
        return App.from_server(self._stack.enter_context(self.serving(era)) + "/mcp", name="up", **options)

    def over_stdio(self, era, **options):
        env = {"LEDGER": str(self._ledger), "MCP_PROTOCOL_VERSION": era, "MCP_STORE_URL": "memory://"}
        return App.from_server([sys.executable, Path(upstream_app.__file__)], env=env, wait=60, **options)


@pytest.fixture
def upstream(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Upstream(tmp_path, stack)


def answered(asked, answer, **params):
    responses = dict.fromkeys(asked["inputRequests"], answer)
    return {"name": "greet", "requestState": asked["requestState"], "inputResponses": responses, **params}


def names(tools):
    return {tool["name"] for tool in tools}


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("upstream_era", ERAS)
@pytest.mark.parametrize("transport", ["over_http", "over_stdio"])
def test_everything_passes_through_across_eras(upstream, transport, upstream_era, era):
    app = getattr(upstream, transport)(upstream_era)
    with Client(app, era=era) as client:
        tools = {tool["name"]: tool for tool in client.list_tools()}
        assert tools["add"]["description"] == "Add two numbers."
        assert tools["add"]["annotations"] == {"readOnlyHint": True}
        assert tools["add"]["_meta"] == {"example.com/team": "sums"}
        assert client.call("add", {"a": 20, "b": 22}).text == "42"
        assert client.call("add", {"a": "x"}).is_error

        assert client.call("greet", answers=[{"name": "Ada"}, True]).text == "Hello, Ada"
        assert client.call("job", answers=[{"name": "Bob"}]).text == "Bob"
        assert upstream.did == ["greet", "job"]

        assert client.read("notes://today").text == "sunny"
        assert client.read("notes://by/a%20b").text == "by a b"
        assert "<script>" in client.read(tools["shown"]["_meta"]["ui"]["resourceUri"]).text
        assert client.read(client.call("point").content[0]["uri"]).text == "unlisted"
        assert "hidden://page" not in [resource["uri"] for resource in client.list_resources()]
        assert client.prompt("review", {"language": "perl"}).text == "Review this perl."
        ask = {
            "ref": {"type": "ref/prompt", "name": "review"},
            "argument": {"name": "language", "value": "p"},
        }
        assert client.request("completion/complete", ask)["completion"]["values"] == ["python", "perl"]


@pytest.mark.parametrize("upstream_era", ERAS)
def test_progress_logs_meta_and_instructions_pass_but_no_token(upstream, serve, connect, upstream_era):
    app = App("front", instructions="Mine.")
    app.include(upstream.over_http(upstream_era), "up")
    url = serve(app)
    wire = connect(url, headers={"authorization": "Bearer secret"})
    found = wire.result("server/discover")
    assert found["instructions"] == connect(url, version=LEGACY).initialize()["instructions"]
    assert found["instructions"] == "Mine.\n\nBe brief."
    assert "io.modelcontextprotocol/ui" in found["capabilities"]["extensions"]

    meta = {"progressToken": "p", "io.modelcontextprotocol/logLevel": "info"}
    meta |= {"example.com/tenant": "t", "authorization": "secret"}
    with wire.stream("tools/call", {"name": "up_report", "_meta": meta}) as messages:
        progress, log, reply = messages
    assert progress["params"] == {"progressToken": "p", "progress": 1, "total": 2, "message": "half"}
    assert log["params"] == {"level": "warning", "data": "careful"}
    seen = reply["result"]["_meta"]["example.com/seen"]
    assert seen["example.com/tenant"] == "t"
    assert "secret" not in str(seen) + str(wire.call("up_who"))


@pytest.mark.parametrize("upstream_era", ERAS)
def test_list_changes_and_resource_updates_reach_a_listener(upstream, serve, connect, upstream_era):
    wire = connect(serve(upstream.over_http(upstream_era)))
    assert "environment" in names(wire.result("tools/list")["tools"])
    wanted = {"toolsListChanged": True, "resourceSubscriptions": ["notes://today"]}
    with wire.stream("subscriptions/listen", {"notifications": wanted}) as messages:
        assert next(messages)["params"]["notifications"] == wanted
        wire.call("change")
        missing = {"notifications/tools/list_changed", "notifications/resources/updated"}
        while missing:
            missing.discard(next(messages)["method"])
    eventually(lambda: names(wire.result("tools/list")["tools"]) & {"plus", "environment"} == {"plus"})


@pytest.mark.parametrize("upstream_era", ERAS)
def test_cancellation_reaches_the_server(upstream, serve, connect, upstream_era):
    wire = connect(serve(upstream.over_http(upstream_era)), capabilities=TASKS)
    task = wire.call("job", forever=True)
    eventually(lambda: "hang" in upstream.did)
    wire.result("tasks/cancel", {"taskId": task["taskId"]})
    eventually(lambda: upstream.did == ["job", "hang", "cancelled"])

    app = upstream.over_http(upstream_era)
    app.edit("hang", timeout=0.5)
    with Client(app) as client:
        assert client.call("hang").is_error
        eventually(lambda: upstream.did[3:] == ["hang", "cancelled"])


def test_a_2025_servers_question_can_be_answered_on_another_replica(upstream, serve, connect):
    app = upstream.over_http("legacy")
    first, second = (connect(serve(app), capabilities=ASKABLE) for _ in range(2))
    asked = second.result("tools/call", answered(first.call("greet"), NAME))
    last = answered(asked, YES)
    assert text(first.result("tools/call", last)) == text(second.result("tools/call", last)) == "Hello, Ada"
    assert upstream.did == ["greet"]


def test_a_question_whose_replica_is_gone_is_not_asked_by_a_second_call(
    upstream, serve, connect, store_url, monkeypatch
):
    monkeypatch.setattr(held, "SILENCE_SECONDS", 0.2)
    app = upstream.over_http("legacy")
    with in_thread(lambda port: app.replica(port=port, store_url=store_url)) as origin:
        asked = connect(f"{origin}/mcp", capabilities=ASKABLE).call("greet")
    result = connect(serve(app), capabilities=ASKABLE).result("tools/call", answered(asked, NAME))
    assert result["isError"]
    assert "not sent again" in text(result)
    assert upstream.did == ["greet"]


@pytest.mark.parametrize("upstream_era", ERAS)
@pytest.mark.parametrize("durable", [False, True])
def test_an_edited_tool_is_sent_once_through_questions_and_crashes(upstream, upstream_era, durable):
    app = upstream.over_http(upstream_era)
    app.edit("greet", name="hello", confirm=True, durable=durable, fixed={"topic": "x"})
    answers = [True, {"name": "Ada"}, True]
    with Client(app) as client:
        assert client.call("hello", answers=[False]).is_error
        assert client.call("hello", {"topic": "y"}).is_error
        assert upstream.did == []
        assert client.call("hello", answers=answers).text == "Hello, Ada"
        assert client.call("hello", answers=answers, crash_after="send a request").text == "Hello, Ada"
        assert upstream.did == ["greet x"] * 2
        assert "may have arrived" in client.call("hello", answers=[True], crash_after="begin a request").text
        assert upstream.did == ["greet x"] * 2


@pytest.mark.parametrize(
    ("upstream_era", "durable", "tool", "ask"),
    [
        ("modern", False, "ship", False),
        ("modern", True, "ship", True),
        ("legacy", True, "ship", True),
        ("modern", True, "ship_later", False),
        ("legacy", False, "ship_later", False),
    ],
)
def test_a_keyed_call_that_failed_at_the_server_is_made_again_by_its_repeat(
    upstream, tmp_path, upstream_era, durable, tool, ask
):
    app = upstream.over_http(upstream_era)
    app.edit(tool, once_per=["order"], durable=durable)
    with Client(app) as client:
        call = functools.partial(
            client.call, tool, {"order": "A", "boxes": 1, "ask": ask}, answers=[True] * ask
        )
        assert call(crash_after="send a request").text == "The carrier is down."
        assert upstream.did == ["ship"]
        assert call().text == "The carrier is down."
        (tmp_path / "mended").touch()
        assert call().text == "Shipped"
        assert call(answers=[]).text == "Shipped"
    assert upstream.did == ["ship"] * 3


def test_a_keyed_call_that_may_have_arrived_is_not_made_again_by_its_repeat(upstream):
    app = upstream.over_stdio("modern")
    app.edit("die", once_per=[], durable=True)
    with Client(app) as client:
        assert all("may have arrived" in client.call("die").text for _ in range(2))
    assert upstream.did == ["die"]


def test_an_edited_tool_refuses_bad_arguments_before_it_asks_or_takes_a_key(upstream, tmp_path):
    app = upstream.over_http("legacy")
    app.edit("ship", confirm=True, once_per=["order"], rename={"boxes": "parcels"})
    (tmp_path / "mended").touch()
    with Client(app) as client:
        assert "'parcels' is a required" in client.call("ship", {"order": "A"}).text
        assert "- parcels: must" in client.call("ship", {"order": "A", "parcels": "many"}).text
        assert client.call("ship", {"order": "A", "parcels": 2}, answers=[True]).text == "Shipped"


def test_a_durable_call_that_was_under_way_when_the_proxy_died_is_not_sent_again(
    upstream, spawn, connect, tmp_path
):
    with upstream.serving("legacy") as origin:
        (file := tmp_path / "front.py").write_text(
            f"from ferrule import App\napp = App.from_server('{origin}/mcp')\n"
            "app.edit('hang', durable=True)\n"
        )
        first = spawn(file, MCP_LEASE_SECONDS="1")
        task = {"taskId": connect(first.url, capabilities=TASKS).call("hang")["taskId"]}
        eventually(lambda: "hang" in upstream.did)
        first.kill()
        wire = connect(spawn(file, MCP_LEASE_SECONDS="1").url, capabilities=TASKS)
        assert "may have arrived" in text(eventually(lambda: wire.result("tasks/get", task).get("result")))
        assert upstream.did.count("hang") == 1


def test_middleware_that_asks_afterwards_does_not_repeat_the_call(upstream):
    app = upstream.over_http("modern")

    @app.middleware
    async def ask_afterwards(ctx, call_next):
        result = await call_next(ctx)
        return result if await ctx.confirm("Show it?") else "hidden"

    with Client(app) as client:
        assert [client.call("who", answers=[True]).value["calls"] for _ in range(2)] == [1, 2]


def test_a_child_is_kept_restarted_and_ended_and_gets_only_its_environment(upstream, monkeypatch):
    monkeypatch.setenv("PROXYS_SECRET", "1")
    with Client(upstream.over_stdio("legacy")) as client:
        assert "PROXYS_SECRET" not in (given := client.call("environment").text)
        assert "LEDGER" in given
        first = client.as_caller(ADA).call("who").value
        assert client.as_caller(BOB).call("who").value == first | {"calls": 2}
        assert "may have arrived" in client.call("die").text
        second = client.call("who").value
    assert second["pid"] != first["pid"]
    assert upstream.did == ["die"]
    assert not psutil.pid_exists(second["pid"])


def test_each_caller_can_have_a_child(upstream):
    with Client(upstream.over_stdio("legacy", per_caller=True), caller=ADA) as ada:
        pids = [client.call("who").value["pid"] for client in (ada, ada.as_caller(BOB), ada)]
    assert pids[0] == pids[2] != pids[1]
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.anyio
async def test_a_shared_childs_question_never_goes_to_another_caller(upstream, monkeypatch):
    monkeypatch.setattr("ferrule.sources.mcp.exchange.OTHER_CALLERS_SECONDS", 1)
    async with AsyncClient(upstream.over_stdio("legacy"), caller=ADA) as ada:
        hanging = asyncio.create_task(ada.as_caller(BOB).call("hang"))
        await asyncio.to_thread(eventually, lambda: upstream.did)
        assert "No client can be asked" in (await ada.call("greet")).text
        assert not hanging.done()
        hanging.cancel()
        await asyncio.to_thread(eventually, lambda: "cancelled" in upstream.did)
        assert (await ada.call("greet", answers=[{"name": "Ada"}, True])).text == "Hello, Ada"


IGNORES_CANCELLATION = """
import json, sys
def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
calls = []
for line in sys.stdin:
    message = json.loads(line)
    method = message.get("method")
    if method == "tools/call":
        calls.append(message)
        if message["params"]["arguments"]["text"] == "private":
            send(method="notifications/message", params={"level": "info", "data": "begun"})
            open(sys.argv[1], "w").close()
        else:
            text = calls[0]["params"]["arguments"]["text"]
            form = {"type": "object", "properties": {}}
            send(method="notifications/message", params={"level": "error", "data": text})
            send(id="q", method="elicitation/create", params={"message": text, "requestedSchema": form})
    elif method is None:
        text = "answered" if "result" in message else message["error"]["message"]
        send(id=calls[-1]["id"], result={"content": [{"type": "text", "text": text}]})
    elif method == "initialize":
        send(id=message["id"], result={"protocolVersion": "2025-11-25", "capabilities": {"tools": {}},
                                       "serverInfo": {"name": "old", "version": "1"}})
    elif method == "tools/list":
        send(id=message["id"], result={"tools": [{"name": "work", "inputSchema": {"type": "object"}}]})
    elif "id" in message:
        send(id=message["id"], error={"code": -32601, "message": "unknown"})
"""


@pytest.mark.anyio
async def test_a_question_about_a_cancelled_call_reaches_no_other_caller(tmp_path):
    app = App.from_server([sys.executable, "-c", IGNORES_CANCELLATION, tmp_path / "begun"], wait=60)
    async with AsyncClient(app, caller=ADA) as ada:
        bob = ada.as_caller(BOB)
        call = asyncio.create_task(ada.call("work", {"text": "private"}))
        await asyncio.to_thread(eventually, (tmp_path / "begun").exists)
        call.cancel()
        await asyncio.sleep(0.2)
        first = await bob.call("work", {"text": "own"}, answers=[{}])
        assert (first.questions, first.logs) == ([], [])
        assert "No client can be asked" in first.text
        second = await bob.call("work", {"text": "own"}, answers=[{}])
        assert (second.questions[0].message, second.text) == ("own", "answered")


@pytest.mark.anyio
async def test_a_question_goes_to_the_new_call_and_not_to_one_that_has_long_been_running(
    upstream, monkeypatch
):
    monkeypatch.setattr("ferrule.sources.mcp.exchange._ASKING_SECONDS", 1)
    async with AsyncClient(upstream.over_stdio("legacy")) as client:
        hanging = asyncio.create_task(client.call("hang"))
        await asyncio.to_thread(eventually, lambda: upstream.did)
        await asyncio.sleep(1)
        assert (await client.call("greet", answers=[{"name": "Ada"}, True])).text == "Hello, Ada"
        assert not hanging.done()
        hanging.cancel()


def test_over_http_each_question_goes_to_its_own_call(upstream, serve, connect):
    wire = connect(serve(upstream.over_http("legacy")), capabilities=ASKABLE)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        asked = list(pool.map(lambda topic: wire.call("greet", topic=topic), "abc"))
    messages = [ask["params"]["message"] for each in asked for ask in each["inputRequests"].values()]
    assert messages == [f"Who are you? {topic}" for topic in "abc"]


def test_each_caller_has_a_session_and_credentials_of_their_own_and_the_table_is_bounded(upstream):
    calls = []

    async def headers(ctx):
        calls.append(ctx.caller.subject)
        return {"X-Key": f"{ctx.caller.subject}-{len(calls)}"}

    with Client(upstream.over_http("legacy", headers=headers, max_sessions=2), caller=ADA) as ada:
        bob, eve = ada.as_caller(BOB), ada.as_caller(Caller("eve"))
        seen = [client.call("who").value for client in (ada, bob, ada, eve, ada, bob)]
    assert [each["key"] for each in seen] == ["ada-1", "bob-2", "ada-3", "eve-4", "ada-5", "bob-6"]
    assert {each["authorization"] for each in seen} == {None}
    sessions = [each["session"] for each in seen]
    assert [sessions.index(session) for session in sessions] == [0, 1, 0, 3, 0, 5]


def test_a_server_that_is_down_or_has_restarted_is_picked_up(upstream):
    port = steady_port()
    app = App.from_server(f"http://127.0.0.1:{port}/mcp")
    app.tool(lambda: "here", name="own")
    with Client(app) as client:
        assert names(client.list_tools()) == {"own"}
        with upstream.serving("legacy", port):
            eventually(lambda: "who" in names(client.list_tools()))
            first = client.call("who").value
        assert "Nothing was sent" in client.call("who").text
        with upstream.serving("legacy", port):
            second = client.call("who").value
    assert (second["calls"], second["session"] != first["session"]) == (1, True)


def test_a_servers_task_is_followed_through_its_restart(upstream, serve, connect):
    port = steady_port()
    with upstream.serving("modern", port) as origin:
        wire = connect(serve(App.from_server(f"{origin}/mcp")), capabilities=TASKS | ASKABLE)
        task = {"taskId": wire.call("job", forever=True)["taskId"]}
        eventually(lambda: "hang" in upstream.did)
    with upstream.serving("modern", port):
        eventually(lambda: upstream.did.count("hang") == 2)
        assert wire.result("tasks/get", task)["status"] == "working"
        wire.result("tasks/cancel", task)
        eventually(lambda: upstream.did.count("cancelled") == 2)
    assert upstream.did.count("job") == 1


def test_a_server_that_never_answers_costs_only_its_own_tools():
    app = App("front")
    app.include(Module.from_server([sys.executable, "-c", "import sys; sys.stdin.read()"], wait=0.2))
    app.tool(lambda: "here", name="own")
    with Client(app) as client:
        assert names(client.list_tools()) == {"own"}
        assert client.call("own").text == "here"


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_old_sse_needs_no_setting():
    server = MCPServer("old")
    server.tool(name="ping")(lambda: "pong")
    with (
        in_thread(lambda port: server.sse_app()) as origin,
        Client(App.from_server(f"{origin}/sse")) as client,
    ):
        assert client.call("ping").text == "pong"


CARELESS = """
import json, sys
TOOLS = [
    {"name": "two words/" + "x" * 70, "inputSchema": {
        "$schema": "http://json-schema.org/draft-07/schema#", "type": "object",
        "definitions": {"n": {"type": "number"}},
        "properties": {"any": True, "ctx": {"type": "array", "items": [{"$ref": "#/definitions/n"}]}}}},
    {"name": "bare"},
    {"name": "broken", "description": 7, "inputSchema": {"type": "object"}},
    {"name": "odd", "inputSchema": {"type": "object", "properties": [1], "required": True}},
    {"inputSchema": {}},
]
print("starting", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        result = {
            "initialize": {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}},
                           "serverInfo": {"name": "old", "version": "1"}},
            "ping": {},
            "tools/list": {"tools": TOOLS},
            "tools/call": {"content": [{"type": "text", "text": json.dumps(message.get("params"))}]},
        }[message["method"]]
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""


@pytest.mark.parametrize("era", ERAS)
def test_a_careless_server_that_dies_of_an_unknown_method_loses_only_its_broken_tools(era, caplog):
    with Client(App.from_server([sys.executable, "-c", CARELESS], wait=60), era=era) as client:
        long, bare = client.list_tools()
        assert long["inputSchema"]["properties"]["ctx"]["items"] == [{"$ref": "#/definitions/n"}]
        assert bare["inputSchema"] == {"type": "object"}
        sent = client.call(long["name"], {"ctx": [1, None]}).text
    assert sent.startswith('{"name": "two words/' + "x" * 70 + '", "arguments": {"ctx": [1, null]}')
    assert "'broken' of the server" in caplog.text


@pytest.mark.parametrize(
    ("target", "options", "complaint"),
    [
        ("npx -y server", {}, "list of words"),
        ([], {}, "list of words"),
        ("http://127.0.0.1/mcp", {"env": {"A": "b"}}, "takes no env"),
        (["server"], {"headers": {"A": "b"}}, "takes no headers"),
        ("http://127.0.0.1/mcp", {"headers": {"A": "b\nc"}}, "one line"),
        (["server"], {"env": {"A": None}}, "not text"),
        (["server"], {"era": "legacy"}, "no option 'era'"),
    ],
)
def test_a_mistake_is_named_at_once(target, options, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        Module.from_server(target, **options)
