"""A cancel that PostgreSQL writes just after a worker has claimed the task."""

import threading

import pytest

from ferrule import App, Context
from ferrule.runs.tasks.lifecycle import Lifecycle
from tests.support.postgres import cluster_or_skip
from tests.support.wire import TASKS, eventually


@pytest.fixture
def store_url():
    with cluster_or_skip() as cluster:
        yield cluster.database()


def test_the_key_stays_taken_since_a_step_may_have_run(serve, connect, monkeypatch):
    app, paid, go, cancel = App("race"), [], threading.Event(), Lifecycle.cancel

    def pay():
        paid.append(None)
        go.wait(30)

    @app.tool(once_per=[], durable=True)
    async def refund(ctx: Context) -> None:
        await ctx.step("pay", pay)

    def cancel_once_the_step_runs(self, task, now):
        if not paid:
            serve(app)
            eventually(lambda: paid)
        return cancel(self, task, now)

    monkeypatch.setattr(Lifecycle, "cancel", cancel_once_the_step_runs)
    wire = connect(serve(app, run_tasks=False), capabilities=TASKS)
    try:
        wire.result("tasks/cancel", {"taskId": wire.call("refund")["taskId"]})
        assert wire.call("refund")["status"] == "cancelled"
    finally:
        go.set()
    assert len(paid) == 1
