"""Runs and tasks that 0.1.0 (afc963c) stored go on to their end. Never rewrite format_1_runs.json."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from tests.support.format_1_app import make_app
from tests.support.rounds import NO, YES, retry, task_in
from tests.support.wire import ASKABLE, TASKS, text

STORED = json.loads(Path(__file__).with_name("format_1_runs.json").read_bytes())
CASES = pytest.mark.parametrize(
    ("tool", "result", "asked"),
    [("pool", "abcdef", 1), ("lambdas", "ab", 1), ("clock", "a", 1), ("questions", "a-", 4)],
)


@pytest.fixture
def effects():
    return []


@pytest.fixture
def url(serve, store_url, effects):
    with contextlib.closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database:
        database.executescript("\n".join(STORED["sql"]))
    return serve(make_app(effects))


def answers(requests, heard):
    heard += [request["params"]["message"] for request in requests.values()]
    return {
        key: NO if request["params"]["message"] == "Keep b?" else YES for key, request in requests.items()
    }


@CASES
def test_a_parked_task_finishes(url, connect, effects, tool, result, asked):
    wire, task_id, heard = connect(url, capabilities=ASKABLE | TASKS), STORED["tasks"][tool], []
    while "result" not in (task := task_in(wire, task_id, "input_required", "completed")):
        wire.result(
            "tasks/update", {"taskId": task_id, "inputResponses": answers(task["inputRequests"], heard)}
        )
    assert (text(task["result"]), effects, len(heard)) == (result, ["paid"], asked)


@CASES
def test_a_run_between_rounds_finishes(url, connect, effects, tool, result, asked):
    wire, reply, heard = connect(url, capabilities=ASKABLE), STORED["rounds"][tool], []
    while "requestState" in reply:
        reply = wire.result(
            "tools/call", retry(reply, *answers(reply["inputRequests"], heard).values(), name=tool)
        )
    assert (text(reply), effects, len(heard)) == (result, ["paid"], asked)
