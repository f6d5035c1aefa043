import asyncio

import pytest

from ferrule import App, Context
from ferrule.runs import subscriptions as listener
from tests.support.rounds import YES, task_in
from tests.support.wire import ASKABLE, LEGACY, TASKS, eventually, messages

SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


@pytest.fixture
def app():
    app = App("listen", list_changed=True)
    app.resource("note://fixed", name="fixed")(lambda: "")

    @app.resource("note://{name}", subscribable=True)
    def note(name: str) -> str:
        return name

    @app.tool
    def touch(name: str) -> None:
        app.resource_updated(f"note://{name}")

    @app.tool(task="optional")
    async def sure(ctx: Context) -> bool:
        return await ctx.confirm("Sure?", key="sure")

    return app


def listen(wire, **wanted):
    return wire.stream("subscriptions/listen", {"notifications": wanted})


def test_only_what_was_accepted_follows_the_acknowledgement(app, serve, connect):
    here, there = connect(serve(app)), connect(serve(app))
    with listen(
        here, promptsListChanged=True, resourceSubscriptions=["note://a", "note://fixed", "x://y"]
    ) as stream:
        ack = next(stream)
        assert ack["method"] == "notifications/subscriptions/acknowledged"
        assert ack["params"]["notifications"] == {
            "promptsListChanged": True,
            "resourceSubscriptions": ["note://a"],
        }
        meta = {SUBSCRIPTION: 1}
        app.tool(lambda: 1, name="unwanted")
        there.call("touch", name="b")
        there.call("touch", name="a")
        assert next(stream)["params"] == {"uri": "note://a", "_meta": meta}
        app.prompt(lambda: "", name="wanted")
        assert next(stream) == {
            "jsonrpc": "2.0",
            "method": "notifications/prompts/list_changed",
            "params": {"_meta": meta},
        }


def test_an_update_crosses_processes_and_can_come_from_a_script(ledger, connect, store_url):
    here, there = connect(ledger.server().url), connect(ledger.server().url)
    with listen(here, resourceSubscriptions=["ledger://all"]) as stream:
        next(stream)
        there.call("touch")
        assert next(stream)["params"]["uri"] == "ledger://all"
        asyncio.run(App("ledger", store_url=store_url).resource_updated("ledger://all"))
        assert next(stream)["params"]["uri"] == "ledger://all"


def test_a_task_is_sent_whole_on_subscribing_and_on_each_change(app, serve, connect):
    here, there = (connect(serve(app), capabilities={**ASKABLE, **TASKS}) for _ in range(2))
    task_id = there.call("sure")["taskId"]
    task_in(there, task_id, "input_required")
    with listen(here, taskIds=[task_id, "0" * 32]) as stream:
        assert next(stream)["params"]["notifications"] == {"taskIds": [task_id]}
        current = next(stream)
        assert (current["method"], list(current["params"]["inputRequests"])) == (
            "notifications/tasks",
            ["sure"],
        )
        there.result("tasks/update", {"taskId": task_id, "inputResponses": {"sure": YES}})
        final = next(message["params"] for message in stream if message["params"]["status"] == "completed")
    assert final.pop("_meta") == {SUBSCRIPTION: 1}
    assert final.items() <= there.result("tasks/get", {"taskId": task_id}).items()
    assert final["result"]["structuredContent"] is True


def test_refusals(app, serve, connect):
    wire = connect(serve(app, subscription_max_streams=1, subscription_max_topics=1))

    def refusal(**wanted):
        return wire.error("subscriptions/listen", {"notifications": wanted})

    assert refusal(taskIds=["a"])["code"] == -32021
    assert refusal(taskIds="a")["code"] == -32602
    assert "MAX_TOPICS" in refusal(resourceSubscriptions=["note://a", "note://b"])["message"]
    with listen(wire, toolsListChanged=True) as stream:
        next(stream)
        assert "MCP_SUBSCRIPTION_MAX_STREAMS" in refusal()["message"]
    eventually(lambda: "result" in wire.reply("subscriptions/listen", {"notifications": {}}))


def test_a_stream_on_which_nothing_can_come_ends_at_once(serve, connect):
    app = App("fixed")
    app.tool(lambda: 1, name="one")
    with listen(connect(serve(app)), toolsListChanged=True) as stream:
        ack, end = stream
    assert ack["params"]["notifications"] == {}
    assert end["result"]["_meta"][SUBSCRIPTION] == 1


def test_a_session_is_notified_in_the_2025_shapes(app, serve, connect):
    url = serve(app, protocol_era="legacy")
    wire = connect(url, version=LEGACY, capabilities=ASKABLE)
    assert wire.initialize()["capabilities"]["resources"] == {"listChanged": True, "subscribe": True}
    with wire.http.stream("GET", url, headers=wire.headers) as response:
        stream = messages(response)
        for name in "ab":
            wire.result("resources/subscribe", {"uri": f"note://{name}"})
        wire.result("resources/unsubscribe", {"uri": "note://a"})
        for name in "ab":
            connect(serve(app)).call("touch", name=name)
        assert next(stream)["params"] == {"uri": "note://b"}
        task_id = wire.result("tools/call", {"name": "sure", "task": {}})["task"]["taskId"]
        status = next(stream)
        assert status["method"] == "notifications/tasks/status"
        assert (status["params"]["taskId"], status["params"]["status"]) == (task_id, "input_required")
        app.remove_tool("touch")
        assert next(stream)["method"] == "notifications/tools/list_changed"


def test_a_2025_client_with_no_session_is_promised_no_notifications(app, serve, connect):
    wire = connect(serve(app), version=LEGACY)
    assert wire.initialize()["capabilities"]["resources"] == {}
    assert wire.error("resources/subscribe", {"uri": "note://a"})["code"] == -32601


def test_a_listener_that_never_reads_is_dropped(app, serve, connect, monkeypatch, caplog):
    monkeypatch.setattr(listener, "STALL_SECONDS", 0.2)
    uri = "note://" + "n" * 4000

    @app.tool
    async def flood() -> None:
        for _ in range(2000):
            await app.resource_updated(uri)
            await asyncio.sleep(0)

    wire = connect(serve(app, store_url="memory://", subscription_max_streams=1))
    with listen(wire, resourceSubscriptions=[uri]) as stream:
        next(stream)
        eventually(lambda: wire.call("flood") and "reads too slowly" in caplog.text)
        assert "result" in wire.reply("subscriptions/listen", {"notifications": {}})
