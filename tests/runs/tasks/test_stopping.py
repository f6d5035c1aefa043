"""What a handler and its dependencies see when a run stops before its end."""

import asyncio
import threading
from typing import Annotated

import pytest

from ferrule import App, Context, Depends
from tests.support.rounds import YES, ended, retry
from tests.support.servers import in_thread
from tests.support.wire import ASKABLE, TASKS, eventually


@pytest.fixture
def app():
    return App("stopping")


@pytest.fixture
def table():
    return []


@pytest.fixture
def transaction(table):
    async def begin():
        rows = []
        yield rows
        await asyncio.sleep(0.01)
        table.extend(rows)

    return Annotated[list, Depends(begin)]


@pytest.mark.parametrize("in_step", [True, False])
def test_a_hand_over_commits_only_what_will_not_run_again(
    app, serve, connect, store_url, table, transaction, in_step
):
    waiting, gate = threading.Event(), threading.Event()

    @app.tool(task="required")
    async def save(ctx: Context, rows: transaction) -> None:
        if in_step:
            await ctx.step("insert", rows.append, "row")
        else:
            rows.append("row")
        waiting.set()
        while not gate.is_set():
            await asyncio.sleep(0.01)

    with in_thread(lambda port: app.replica(store_url=store_url)) as origin:
        task_id = connect(f"{origin}/mcp", capabilities=TASKS).call("save")["taskId"]
        eventually(waiting.is_set)
    gate.set()
    assert ended(connect(serve(app), capabilities=TASKS), task_id)["status"] == "completed"
    assert table == ["row"]


def test_a_pause_in_a_task_group_commits(app, serve, connect, table, transaction):
    @app.tool
    async def save(ctx: Context, rows: transaction) -> None:
        await ctx.step("insert", rows.append, "row")
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.confirm("A?"))
            group.create_task(ctx.confirm("B?"))

    wire = connect(serve(app), capabilities=ASKABLE)
    assert not wire.result("tools/call", retry(wire.call("save"), YES, YES, name="save")).get("isError")
    assert table == ["row"]


def test_a_commit_that_fails_at_a_pause_fails_the_call(app, serve, connect, caplog):
    def begin():
        yield
        raise OSError("disk full")

    @app.tool
    async def save(ctx: Context, unit: Annotated[None, Depends(begin)]) -> None:
        await ctx.confirm("Sure?")

    assert connect(serve(app), capabilities=ASKABLE).call("save")["isError"]
    assert "disk full" in caplog.text


def test_a_cancel_that_a_write_meets_first_is_a_cancel_and_clean_up_can_take_a_step(
    app, serve, connect, table, transaction
):
    seen = []

    @app.tool(task="required")
    async def export(ctx: Context, rows: transaction) -> None:
        try:
            for page in range(100_000):
                await ctx.step("page", rows.append, page)
                seen[:] = ["running"]
        except asyncio.CancelledError:
            await ctx.step("undo", seen.append, f"undone, cancelled={ctx.cancelled}")
            raise

    serve(app)
    elsewhere = connect(serve(app, run_tasks=False), capabilities=TASKS)
    task_id = elsewhere.call("export")["taskId"]
    eventually(lambda: seen)
    elsewhere.result("tasks/cancel", {"taskId": task_id})
    eventually(lambda: "undone, cancelled=True" in seen)
    assert table == []


def test_a_backlog_drains_with_no_help_from_the_poll(app, serve, connect, monkeypatch):
    monkeypatch.setattr("ferrule.runs.tasks.worker._POLL_SECONDS", 3600)
    app.tool(lambda: None, name="nothing", task="required")
    wire = connect(serve(app, run_tasks=False), capabilities=TASKS)
    last = [wire.call("nothing")["taskId"] for _ in range(30)][-1]
    serve(app, task_concurrency=3, lease_seconds=3600)
    assert ended(wire, last)["status"] == "completed"


def test_progress_does_not_go_back_while_steps_are_replayed(app, serve, connect, store_url):
    replaying = threading.Event()

    @app.tool(task="required")
    async def count(ctx: Context) -> None:
        for done in (1, 2):
            await ctx.step("count", int, done)
            await ctx.progress(done, 3)
            if replaying.is_set():
                await asyncio.sleep(0.05)
                # Writes are in order, so any progress is stored once this one is.
                await app.resource_updated("any://uri")
                replaying.clear()
                break
        await asyncio.Event().wait()

    with in_thread(lambda port: app.replica(store_url=store_url)) as origin:
        wire = connect(f"{origin}/mcp", capabilities=TASKS)
        task = {"taskId": wire.call("count")["taskId"]}
        eventually(lambda: wire.result("tasks/get", task).get("statusMessage") == "2/3")
    replaying.set()
    wire = connect(serve(app), capabilities=TASKS)
    eventually(lambda: not replaying.is_set())
    assert wire.result("tasks/get", task)["statusMessage"] == "2/3"
