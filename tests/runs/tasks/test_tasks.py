import asyncio
import threading
from datetime import datetime
from pathlib import Path
from typing import Annotated

import pytest
from mcp import MCPError

from ferrule import App, Context, Depends, InputRequiredResult
from tests.support.rounds import NO, YES, accept, ended, prompts, retry, task_in
from tests.support.sqlite import opened
from tests.support.wire import ASKABLE, LEGACY, TASKS, eventually, text

CAPABLE = {**ASKABLE, **TASKS}


@pytest.fixture
def gate():
    return threading.Event()


@pytest.fixture
def done():
    return []


@pytest.fixture
def app(gate, done):
    app = App("tasks")

    async def slow(ctx: Context) -> list[int | None]:
        done.append("started")
        for n in range(1001):
            await ctx.progress(n, 1000)
        while not gate.is_set():
            await asyncio.sleep(0.01)
        return [1, None]

    async def asking(ctx: Context) -> bool:
        await ctx.step("before", done.append, "before")
        return await ctx.confirm("Sure?", key="sure")

    for handler in (slow, asking):
        app.tool(handler, task="optional")
        app.tool(handler, name=f"durable_{handler.__name__}", task="optional", durable=True)
    app.tool(lambda: 1 / 0, name="broken", task="required")
    app.tool(lambda: "plain", name="plain")
    return app


@pytest.fixture
def wire(app, serve, connect):
    return connect(serve(app), serve(app), capabilities=CAPABLE)


def test_a_task_reports_progress_and_keeps_its_result_whole(wire, gate):
    handle = wire.call("slow")
    assert (handle["resultType"], handle["status"]) == ("task", "working")
    eventually(
        lambda: wire.result("tasks/get", {"taskId": handle["taskId"]}).get("statusMessage") == "1000/1000"
    )
    gate.set()
    task = ended(wire, handle["taskId"])
    assert task["result"]["structuredContent"] == [1, None]
    age = datetime.fromisoformat(task["lastUpdatedAt"]) - datetime.fromisoformat(task["createdAt"])
    assert task["ttlMs"] == pytest.approx(86_400_000 + age.total_seconds() * 1000, abs=5)
    assert task["ttlMs"] >= handle["ttlMs"]

    wire.result("tasks/cancel", {"taskId": handle["taskId"]})
    wire.result("tasks/update", {"taskId": handle["taskId"], "inputResponses": {"x": 1}})
    assert ended(wire, handle["taskId"]) == task


@pytest.mark.anyio
async def test_a_thousand_progress_reports_cost_a_few_writes(wire, gate, store_url):
    task_id = wire.call("slow")["taskId"]
    eventually(lambda: wire.result("tasks/get", {"taskId": task_id}).get("statusMessage") == "1000/1000")
    gate.set()
    async with opened(store_url.removeprefix("sqlite:///"), "tasks") as store:
        task = await store.get_task(task_id)
    assert task.revision < 250


def test_the_three_policies(app, serve, connect, gate):
    gate.set()
    url = serve(app)
    with_tasks, without = connect(url, capabilities=TASKS), connect(url)
    assert text(with_tasks.call("plain")) == "plain"
    assert without.call("slow")["structuredContent"] == [1, None]
    assert without.error("tools/call", {"name": "broken"})["code"] == -32021
    assert without.error("tasks/get", {"taskId": "unknown"})["code"] == -32021
    assert with_tasks.error("tasks/get", {"taskId": "unknown"})["code"] == -32602
    assert with_tasks.call("slow", nonsense=1)["isError"]


def test_an_exception_completes_the_task_and_is_not_retried(wire, caplog):
    task = ended(wire, wire.call("broken")["taskId"])
    assert (task["status"], task["result"]["isError"]) == ("completed", True)
    assert caplog.text.count("Tool 'broken' failed") == 1


def test_a_parked_task_holds_no_worker_and_never_reuses_a_key(app, serve, connect, done):
    wire = connect(serve(app, task_concurrency=1), capabilities=CAPABLE)
    task_id = wire.call("asking")["taskId"]
    assert list(task_in(wire, task_id, "input_required")["inputRequests"]) == ["sure"]
    ended(wire, wire.call("broken")["taskId"])

    def update(responses):
        return wire.reply("tasks/update", {"taskId": task_id, "inputResponses": responses})

    update({"sure": accept(), "unknown": 5})
    (key,) = task_in(wire, task_id, "input_required")["inputRequests"]
    assert key != "sure"
    update({"sure": NO})
    update({key: YES})
    assert ended(wire, task_id)["result"]["structuredContent"] is True
    assert done == ["before"]


def test_a_handler_asks_first_and_becomes_a_task_once(app, wire, done):
    @app.tool(task="optional", ask_first=True)
    async def later(ctx: Context) -> list:
        await ctx.step("inline", lambda: done.append(ctx.task_id))
        answer = await ctx.confirm("Sure?")
        await ctx.become_task()
        return [answer, ctx.task_id]

    answer = retry(wire.call("later"), YES, name="later")
    (task_id,) = {wire.result("tools/call", answer)["taskId"] for _ in range(2)}
    assert ended(wire, task_id)["result"]["structuredContent"] == [True, task_id]
    assert done == [None]


def test_a_task_can_ask_only_to_be_called_again(app, wire):
    @app.tool(task="required")
    def polling(ctx: Context):
        return ctx.request_state or InputRequiredResult(request_state="second time")

    assert text(ended(wire, wire.call("polling")["taskId"])["result"]) == "second time"


def test_a_task_runs_like_a_call_but_stores_no_credential(app, wire, store_url):
    @app.middleware
    async def mark(ctx, call_next):
        return {**await call_next(ctx), "middleware": ctx.headers["x-shop"]}

    @app.tool(task="required")
    def look(ctx: Context, number: Annotated[int, Depends(lambda: 7)]) -> dict:
        return {"number": number, "baggage": ctx.trace.baggage, "client": ctx.client.name}

    headers = {
        "x-shop": "Oslo",
        "authorization": "Bearer hunter2",
        "x-api-key": "hunter2",
        "x-on": "Bearer hunter2",
    }
    handle = wire.result(
        "tools/call", {"name": "look", "_meta": {"baggage": "a=1", "secret": "hunter2"}}, headers
    )
    seen = ended(wire, handle["taskId"])["result"]["structuredContent"]
    assert seen == {"number": 7, "baggage": "a=1", "client": "test", "middleware": "Oslo"}
    stored = b"".join(
        path.read_bytes() for path in Path(store_url.removeprefix("sqlite:///")).parent.glob("store.db*")
    )
    assert b"Oslo" in stored
    assert b"hunter2" not in stored


@pytest.mark.parametrize("setting", ["max_tasks", "max_tasks_per_caller"])
def test_too_many_unfinished_tasks_are_refused(app, serve, connect, setting):
    wire = connect(serve(app, **{setting: 1}), capabilities=TASKS)
    first = wire.call("slow")["taskId"]
    assert f"(MCP_{setting.upper()})" in wire.error("tools/call", {"name": "slow"})["message"]
    wire.result("tasks/cancel", {"taskId": first})
    assert wire.call("slow")["taskId"] != first


def test_a_result_over_the_limit_says_so(app, serve, connect, gate):
    gate.set()
    wire = connect(serve(app, max_result_bytes=20), capabilities=TASKS)
    assert "MCP_MAX_RESULT_BYTES" in text(ended(wire, wire.call("slow")["taskId"])["result"])


def test_only_finished_and_unanswered_tasks_expire(app, serve, connect):
    wire = connect(serve(app, task_retention_seconds=2, task_input_timeout_seconds=0.1), capabilities=CAPABLE)
    working, unanswered = wire.call("slow")["taskId"], wire.call("asking")["taskId"]
    assert "MCP_TASK_INPUT_TIMEOUT_SECONDS" in ended(wire, unanswered)["error"]["message"]
    eventually(lambda: "error" in wire.reply("tasks/get", {"taskId": unanswered}))
    assert wire.result("tasks/get", {"taskId": working})["status"] == "working"


def test_an_app_with_no_task_tool_has_no_tasks_and_no_store(serve, connect, tmp_path):
    app = App("plain")
    app.tool(lambda: 1, name="one")
    wire = connect(serve(app), capabilities=TASKS)
    assert wire.result("server/discover")["capabilities"] == {"tools": {}}
    assert wire.error("tasks/get", {"taskId": "0" * 32})["code"] == -32601
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", ["2026-07-28", LEGACY])
def test_a_client_with_no_tasks_gets_a_handle_and_waits_again(app, serve, connect, gate, done, version):
    wire = connect(*(serve(app, task_wait_seconds=0.2) for _ in range(2)), version=version)
    task_id = wire.call("durable_slow")["structuredContent"]["task_id"]
    assert task_id in text(wire.call("wait_for_task", task_id=task_id))
    gate.set()
    expected = {"result": [1, None]} if version == LEGACY else [1, None]
    eventually(lambda: wire.call("wait_for_task", task_id=task_id)["structuredContent"] == expected)
    assert done == ["started"]

    gate.clear()
    task_id = wire.call("durable_slow")["structuredContent"]["task_id"]
    assert "cancelled" in text(wire.call("cancel_task", task_id=task_id))
    assert wire.call("wait_for_task", task_id=task_id)["isError"]
    assert wire.call("wait_for_task", task_id="0" * 32)["isError"]


def test_an_awaited_task_passes_its_questions_on(app, serve, connect, done):
    urls = serve(app), serve(app)
    modern, legacy = (
        connect(*urls, capabilities=ASKABLE),
        connect(*urls, capabilities=ASKABLE, version=LEGACY),
    )
    asked = modern.call("durable_asking")
    assert prompts(asked) == ["Sure?"]
    assert text(modern.result("tools/call", retry(asked, YES, name="durable_asking"))) == "true"

    legacy.initialize()
    with legacy.stream("tools/call", {"name": "durable_asking"}) as stream:
        legacy.send({"id": next(stream)["id"], "result": NO})
        assert next(stream)["result"]["structuredContent"] == {"result": False}
    assert done == ["before", "before"]


@pytest.fixture(params=["auto", "legacy"])
def old(request, app, serve, connect):
    wire = connect(serve(app, protocol_era=request.param), version=LEGACY, capabilities=ASKABLE)
    assert wire.initialize()["capabilities"]["tasks"]["requests"] == {"tools": {"call": {}}}
    return wire


def start(wire, tool):
    return {"taskId": wire.result("tools/call", {"name": tool, "task": {}})["task"]["taskId"]}


def test_a_2025_task_asks_through_its_result_request(old):
    task = start(old, "asking")
    with old.stream("tasks/result", task) as stream:
        question = next(stream)
        assert question["params"]["_meta"]["io.modelcontextprotocol/related-task"] == task
        old.send({"id": question["id"], "result": YES})
        result = next(stream)["result"]
    assert result["structuredContent"] == {"result": True}
    assert result["_meta"]["io.modelcontextprotocol/related-task"] == task
    assert {"status": "completed", "pollInterval": 1000}.items() <= old.result("tasks/get", task).items()


def test_2025_policies_failures_and_cancels(old):
    assert old.error("tools/call", {"name": "plain", "task": {}})["code"] == -32601
    assert old.error("tools/call", {"name": "broken"})["code"] == -32601
    broken = start(old, "broken")
    assert old.result("tasks/result", broken)["isError"]
    assert old.result("tasks/get", broken)["status"] == "failed"
    slow = start(old, "slow")
    assert old.result("tasks/cancel", slow)["status"] == "cancelled"
    assert old.error("tasks/cancel", slow)["code"] == -32602


def test_an_anonymous_client_lists_only_the_tasks_of_its_session(app, serve, connect):
    url = serve(app, protocol_era="legacy", run_tasks=False)
    mine, other = connect(url, version=LEGACY), connect(url, version=LEGACY)
    mine.initialize()
    other.initialize()
    made = [start(mine, "slow")["taskId"] for _ in range(52)]
    first = mine.result("tasks/list")
    second = mine.result("tasks/list", {"cursor": first["nextCursor"]})
    assert [task["taskId"] for task in first["tasks"] + second["tasks"]] == made[::-1]
    assert other.result("tasks/list") == {"tasks": []}
    assert mine.error("tasks/list", {"cursor": "nonsense"})["code"] == -32602


def test_a_2025_result_request_hears_of_a_cancel_while_its_question_is_open(old):
    task = start(old, "asking")
    with old.stream("tasks/result", task) as stream:
        assert next(stream)["method"] == "elicitation/create"
        old.result("tasks/cancel", task)
        assert "cancelled" in next(message for message in stream if "error" in message)["error"]["message"]


def test_an_awaited_task_gives_its_handle_in_time_though_a_question_is_open(app, serve, connect):
    wire = connect(serve(app, task_wait_seconds=2), version=LEGACY, capabilities=ASKABLE)
    wire.initialize()
    task_id = wire.call("durable_asking")["structuredContent"]["task_id"]
    with wire.stream("tools/call", {"name": "wait_for_task", "arguments": {"task_id": task_id}}) as stream:
        wire.send({"id": next(stream)["id"], "result": YES})
    eventually(lambda: text(wire.call("wait_for_task", task_id=task_id)) == "true")


def test_an_awaited_task_that_cannot_sample_names_the_capability(app, serve, connect):
    @app.tool(durable=True)
    async def sampling(ctx: Context) -> None:
        await ctx.sample("Hello")

    assert connect(serve(app)).error("tools/call", {"name": "sampling"})["code"] == -32021


def test_a_protocol_error_fails_the_task_whatever_its_data(app, wire):
    @app.tool(task="required")
    def odd() -> None:
        raise MCPError(-32050, "Odd.", {"lock": threading.Lock()})

    assert ended(wire, wire.call("odd")["taskId"])["error"]["code"] == -32050
