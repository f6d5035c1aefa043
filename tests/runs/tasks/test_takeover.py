"""Real processes that are killed, frozen and stopped."""

import contextlib
import os
import sqlite3
import subprocess
import sys

import psutil
import pytest

from tests.support.ledger import APP
from tests.support.rounds import ended
from tests.support.wire import TASKS, eventually, text

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")


@pytest.fixture
def front(ledger, connect):
    """A replica that serves but runs nothing, so that a test decides where a task runs."""
    return connect(ledger.server(MCP_RUN_TASKS="false").url, capabilities=TASKS)


def test_after_a_kill_a_restart_skips_the_recorded_steps(ledger, connect):
    doomed = ledger.server()
    task_id = connect(doomed.url, capabilities=TASKS).call("export")["taskId"]
    ledger.wait_for("second started")
    doomed.kill()
    ledger.open_gate()
    assert ended(connect(ledger.server().url, capabilities=TASKS), task_id)["status"] == "completed"
    assert ledger.lines == ["first", "second started", "second started", "second", "third"]


def test_a_worker_that_froze_and_woke_changes_nothing(ledger, connect, store_url):
    frozen = ledger.server()
    stale = connect(frozen.url, capabilities=TASKS)
    task_id = stale.call("export")["taskId"]
    ledger.wait_for("second started")
    # Holding the write lock keeps the freeze out of a commit, which would block every other process.
    with contextlib.closing(sqlite3.connect(store_url.removeprefix("sqlite:///"), timeout=60)) as db:
        db.execute("BEGIN IMMEDIATE")
        process = psutil.Process(frozen.popen.pid)
        process.suspend()
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    ledger.open_gate()
    successor = ledger.server()
    task = ended(connect(successor.url, capabilities=TASKS), task_id)
    assert text(task["result"]) == str(successor.popen.pid)

    psutil.Process(frozen.popen.pid).resume()
    assert ended(stale, task_id) == task
    frozen.popen.terminate()
    frozen.popen.wait()
    assert ended(connect(successor.url, capabilities=TASKS), task_id) == task
    assert (ledger.lines.count("first"), ledger.lines.count("third")) == (1, 1)


@posix
def test_on_sigterm_a_running_step_finishes_and_the_rest_is_handed_over(ledger, front):
    leaving = ledger.server(MCP_LEASE_SECONDS="3600", MCP_SHUTDOWN_GRACE_SECONDS="60")
    in_step, between_steps = front.call("export")["taskId"], front.call("idle")["taskId"]
    ledger.wait_for("second started")
    ledger.wait_for("idle started")
    successor = ledger.server()
    leaving.popen.terminate()
    ledger.wait_for("idle started", times=2)
    assert "clean-up, cancelled=False" in ledger.lines
    ledger.open_gate()
    assert {text(ended(front, task)["result"]) for task in (in_step, between_steps)} == {
        str(successor.popen.pid)
    }
    assert ledger.lines.count("second started") == 1


@posix
def test_a_step_that_outlasts_the_grace_period_is_handed_over_too(ledger, front):
    leaving = ledger.server(MCP_LEASE_SECONDS="3600", MCP_SHUTDOWN_GRACE_SECONDS="0.2")
    task_id = front.call("export")["taskId"]
    ledger.wait_for("second started")
    leaving.popen.terminate()
    leaving.popen.wait()
    ledger.open_gate()
    ledger.server()
    assert ended(front, task_id)["status"] == "completed"


def test_a_cancel_from_another_process_interrupts_the_handler(ledger, front):
    ledger.server(MCP_LEASE_SECONDS="3600")
    task_id = front.call("idle")["taskId"]
    ledger.wait_for("idle started")
    front.result("tasks/cancel", {"taskId": task_id})
    ledger.wait_for("clean-up, cancelled=True")
    assert ended(front, task_id)["status"] == "cancelled"


def test_a_task_that_keeps_killing_its_worker_fails(ledger, front, store_url):
    env = {"LEDGER": str(ledger.path), "MCP_STORE_URL": store_url, "MCP_LEASE_SECONDS": "1"}
    task_id = front.call("poison")["taskId"]
    for attempt in (1, 2):
        subprocess.run(
            [sys.executable, "-m", "ferrule", "worker", APP], env={**os.environ, **env}, timeout=60
        )
        assert ledger.lines == ["poison"] * attempt
    ledger.server(MCP_TASK_MAX_ATTEMPTS="2")
    assert "MCP_TASK_MAX_ATTEMPTS" in ended(front, task_id)["error"]["message"]


def test_a_task_that_dies_beside_a_poisonous_one_is_spared(ledger, front, store_url):
    env = {"LEDGER": str(ledger.path), "MCP_STORE_URL": store_url, "MCP_LEASE_SECONDS": "1"}
    env = {**os.environ, **env, "MCP_TASK_MAX_ATTEMPTS": "4"}
    task_ids = [front.call(name)["taskId"] for name in ("poison", "bystander")]

    def statuses():
        return [front.result("tasks/get", {"taskId": task_id})["status"] for task_id in task_ids]

    def start_worker():
        """Wait until it dies, or has nothing left to do."""
        with subprocess.Popen([sys.executable, "-m", "ferrule", "worker", APP], env=env) as worker:
            try:
                eventually(lambda: worker.poll() is not None or "working" not in statuses())
            finally:
                worker.kill()

    for _ in range(10):
        if "working" in statuses():
            start_worker()
    assert statuses() == ["failed", "completed"]
