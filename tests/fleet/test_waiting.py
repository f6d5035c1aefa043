"""Waits, retries and caps in real processes, on SQLite and PostgreSQL."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.ledger import Ledger
from tests.support.postgres import cluster_or_skip
from tests.support.rounds import ended
from tests.support.wire import TASKS, eventually, text

APP = Path(__file__).with_name("orders.py")
both_stores = pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(scope="module")
def cluster():
    with cluster_or_skip() as running:
        yield running


@pytest.fixture
def store_url(request, tmp_path):
    if getattr(request, "param", "sqlite") == "postgres":
        return request.getfixturevalue("cluster").database()
    return f"sqlite:///{tmp_path / 'store.db'}"


class Orders(Ledger):
    def __init__(self, folder, spawn, connect, store_url):
        super().__init__(folder, spawn)
        self._connect = connect
        self._env = {"LEDGER": str(self.path), "MCP_STORE_URL": store_url, "MCP_LEASE_SECONDS": "1"}

    def server(self, **env):
        process = self._spawn(APP, **self._env, **env)
        return process, self._connect(process.url, capabilities=TASKS)

    def run(self, *args):
        done = subprocess.run(
            [sys.executable, *map(str, args)], env=os.environ | self._env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ferrule(self, *args):
        split = 2 if args[0] == "tasks" else 1
        return self.run("-m", "ferrule", *args[:split], APP, *args[split:])

    def bring_up(self):
        self.path.with_name("up").touch()


@pytest.fixture
def orders(tmp_path, spawn, connect, store_url):
    return Orders(tmp_path, spawn, connect, store_url)


def parked(wire, task_id, message):
    eventually(lambda: message in wire.result("tasks/get", {"taskId": task_id}).get("statusMessage", ""))


@both_stores
def test_waits_outlast_a_kill_and_an_operator_retries_from_the_failed_step(orders):
    first, wire = orders.server()
    a, b = (wire.call("refund", order=order, nap=2)["taskId"] for order in "AB")
    parked(wire, b, "Waiting for an event")
    assert "the signal 'returned:B', until 20" in orders.ferrule("tasks", "show", b)
    orders.run("-c", "from tests.fleet.orders import app; app.signal('returned:B', 2)")
    parked(wire, b, "Waiting until")
    until = wire.result("tasks/get", {"taskId": b})["statusMessage"]
    first.kill()
    assert "is stored" in orders.ferrule("signal", "returned:A", "1.5")

    second, wire = orders.server()
    assert wire.result("tasks/get", {"taskId": b}).get("statusMessage") in (until, None)
    assert all(ended(wire, task)["result"]["isError"] for task in (a, b))
    assert f"orders [task {a}]: The mail server is down" in second.log
    listed = json.loads(orders.ferrule("tasks", "list", "--status", "failed", "--tool", "refund", "--json"))
    assert {row["id"] for row in listed} == {a, b}
    assert "Step 'mail' raised\n  ConnectionError: 503 from" in orders.ferrule("tasks", "show", a)

    orders.bring_up()
    assert orders.ferrule("tasks", "retry", "--tool", "refund").count("is queued again") == 2
    results = [ended(wire, task)["result"]["structuredContent"] for task in (a, b)]
    assert [weight for weight, _ in results] == [1.5, 2]
    assert all(slept >= 2 for _, slept in results)
    assert wire.call("refund", order="A", nap=2)["taskId"] == a
    assert sorted(orders.lines) == ["mail A", "mail B", "pay A", "pay B"]


def test_attempts_are_counted_across_a_crash(orders):
    first, wire = orders.server()
    task = wire.call("flaky")["taskId"]
    eventually(lambda: orders.lines)
    first.kill()
    orders.bring_up()
    assert ended(orders.server()[1], task)["result"]["isError"]
    assert orders.lines == orders.lines[:1] * 3


@both_stores
def test_a_cap_holds_across_the_fleet_and_blocking_costs_no_lease(orders):
    wires = [orders.server()[1] for _ in range(2)]
    for task in [wires[number % 2].call("capped", number=number)["taskId"] for number in range(10)]:
        ended(wires[0], task)
    assert max(itertools.accumulate(1 if line == "+" else -1 for line in orders.lines)) == 2

    task = wires[0].call("block", seconds=3)["taskId"]
    assert ended(wires[0], task)["status"] == "completed"
    assert orders.lines.count("block") == 1


def test_a_loop_that_hangs_gives_its_tasks_up(orders):
    hung, wire = orders.server(MCP_HANG_SECONDS="1")
    task = orders.server(MCP_RUN_TASKS="false")[1].call("block", seconds=600)["taskId"]
    orders.wait_for("block")
    time.sleep(0.1)
    orders.bring_up()
    _, wire = orders.server()
    assert ended(wire, task)["status"] == "completed"
    assert "MCP_HANG_SECONDS" in hung.log


def test_a_task_whose_tool_is_gone_fails_and_others_can_be_cancelled_in_bulk(orders):
    _, wire = orders.server(MCP_RUN_TASKS="false")
    gone, kept = wire.call("flaky")["taskId"], wire.call("refund", order="A")["taskId"]
    orders.server(WITHOUT="flaky", MCP_TASK_ORPHAN_SECONDS="0.2")
    assert "No server has the tool 'flaky'" in ended(wire, gone)["error"]["message"]
    assert orders.ferrule("tasks", "cancel", "--all") == f"Task {kept} is cancelled.\n"


def test_an_exit_in_a_branch_ends_only_its_call(orders, connect):
    process, wire = orders.server()
    assert "internal error" in text(connect(process.url).call("leave"))
    assert "internal error" in text(ended(wire, wire.call("leave")["taskId"])["result"])
    assert process.healthy()
