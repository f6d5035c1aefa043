import json

import pytest

from ferrule import App, Context
from tests.support import cli_shop
from tests.support.wire import ASKABLE, TASKS, eventually

SHOP = cli_shop.__file__


@pytest.fixture(autouse=True)
def _same_store(monkeypatch, store_url):
    monkeypatch.setenv("MCP_STORE_URL", store_url)


@pytest.fixture
def wire(serve, connect):
    return connect(serve(cli_shop.app), capabilities={**TASKS, **ASKABLE})


def begin(wire, tool, status, **arguments):
    task_id = wire.call(tool, **arguments)["taskId"]
    eventually(lambda: wire.result("tasks/get", {"taskId": task_id})["status"] == status)
    return task_id


def test_tasks_are_listed_newest_first(ferrule, wire):
    assert ferrule("tasks", "list", SHOP).stdout == "No tasks.\n"
    done, waiting = begin(wire, "prove", "completed", until="."), begin(wire, "bake", "input_required")

    lines = ferrule("tasks", "list", SHOP).stdout.splitlines()[1:]
    assert [line.split()[:3] for line in lines] == [
        [waiting, "bake", "input_required"],
        [done, "prove", "completed"],
    ]
    filtered = ferrule("tasks", "list", SHOP, "--status", "Input-Required", "--json")
    assert [task["id"] for task in json.loads(filtered.stdout)] == [waiting]
    cut = ferrule("tasks", "list", SHOP, "--limit", 1)
    assert done not in cut.stdout
    assert "There are more" in cut.stderr


def test_a_task_shows_its_steps_attempts_and_open_question(ferrule, wire):
    task_id = begin(wire, "bake", "input_required")
    text = ferrule("tasks", "show", SHOP, f" {task_id.upper()} ").stdout
    assert 'knead -> "rye"' in text
    assert "Attempts   1" in text
    assert "Queued" not in text
    assert "Waiting for\n  Into the oven? [confirm]" in text
    report = json.loads(ferrule("tasks", "show", SHOP, task_id, "--json").stdout)
    assert report["steps"] == [{"name": "knead", "result": "rye"}]


def test_the_list_says_what_a_task_waits_for_or_why_it_failed(ferrule, serve, connect):
    app = App(cli_shop.app.name)

    @app.tool(durable=True)
    async def ship(ctx: Context) -> None:
        await ctx.wait_for("packed", dict)
        await ctx.step("post", lambda: 1 / 0)

    wire = connect(serve(app), capabilities=TASKS)
    task_id = wire.call("ship")["taskId"]
    eventually(lambda: "Waiting for the signal 'packed'" in ferrule("tasks", "list", SHOP).stdout)
    ferrule("signal", SHOP, "packed", '{"kg": 2}')
    eventually(lambda: "post: ZeroDivisionError" in ferrule("tasks", "list", SHOP).stdout)
    assert """'packed' -> {"kg": 2}""" in ferrule("tasks", "show", SHOP, task_id).stdout


def test_text_from_a_task_stays_text(ferrule, wire):
    text = ferrule("tasks", "show", SHOP, begin(wire, "shout", "input_required"), color=True).stdout
    assert "[bold red]x[/nope] \\x1b]0;title" in text
    assert not any(control in text for control in ("\x1b]", "\x1b[2J", "\x07", "\x9b"))


def test_cancelling_reaches_the_server_but_not_a_finished_task(ferrule, wire):
    running = begin(wire, "prove", "working", until="never")
    done = begin(wire, "prove", "completed", until=".")
    ferrule("tasks", "cancel", SHOP, running)
    assert wire.result("tasks/get", {"taskId": running})["status"] == "cancelled"
    assert "had already completed" in ferrule("tasks", "cancel", SHOP, done, code=1).stderr
    assert "Result\n  risen" in ferrule("tasks", "show", SHOP, done).stdout
    assert "cancelled" in ferrule("tasks", "watch", SHOP, running, code=1).stdout


@pytest.mark.parametrize("action", ["show", "watch", "cancel"])
def test_an_unknown_id_is_explained(ferrule, action):
    assert "There is no task 'abc'" in ferrule("tasks", action, SHOP, "abc", code=1).stderr


def test_a_store_in_memory_is_explained(ferrule, monkeypatch):
    monkeypatch.setenv("MCP_STORE_URL", "memory://")
    assert "in memory" in ferrule("tasks", "list", SHOP, code=1).stderr


def test_watching_runs_nothing_and_a_worker_does(start, serve, connect, ferrule):
    wire = connect(serve(cli_shop.app, run_tasks=False), capabilities=TASKS)
    task_id = wire.call("prove", until=".")["taskId"]
    watcher = start("tasks", "watch", SHOP, task_id, "--json")
    eventually(lambda: watcher.stdout)
    assert json.loads(ferrule("tasks", "show", SHOP, task_id, "--json").stdout)["attempts"] == 0
    assert "Queued: no worker" in ferrule("tasks", "list", SHOP).stdout

    start("worker", SHOP)

    assert watcher.popen.wait() == 0
    changes = [json.loads(line) for line in watcher.stdout.splitlines()]
    assert (changes[0]["status"], changes[-1]["status"], changes[-1]["attempts"]) == (
        "working",
        "completed",
        1,
    )


def test_watching_all_shows_unfinished_and_new_tasks(start, wire):
    done, waiting = begin(wire, "prove", "completed", until="."), begin(wire, "bake", "input_required")
    watcher = start("tasks", "watch", SHOP)
    eventually(lambda: f"{waiting}  bake  input_required" in watcher.stdout)
    new = wire.call("prove", until="never")["taskId"]
    eventually(lambda: f"{new}  prove  working  3/10 Rising" in watcher.stdout)
    assert done not in watcher.stdout
    assert watcher.stdout.count(waiting) == 1
