"""Random histories of one task, on the lifecycle and a real store."""

import asyncio
import contextlib
import json

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ferrule.runs.clock import Clock
from ferrule.runs.outcomes import Suspended
from ferrule.runs.questions import Question
from ferrule.runs.task_record import TaskDetail
from ferrule.runs.tasks.lifecycle import Lifecycle
from ferrule.store import FINISHED, LeaseLost, Task, store_for

# The specification's diagram, written out apart from the table under test.
ALLOWED = {
    "working": {"working", "input_required", *FINISHED},
    "input_required": {"working", "input_required", *FINISHED},
}
LIFECYCLE = Lifecycle(retention=1000, input_timeout=1000, clock=Clock())


class OneTask(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.run = self.loop.run_until_complete
        self.store = store_for("memory://", "test")
        self.run(self.store.open())
        self.task = self.run(
            self.store.create_task(Task("id", "owner", "tool", "{}"), {}, per_owner=1, total=1)
        )
        self.leases = []
        self.holder = None
        self.issued = set()
        self.open = set()

    def teardown(self):
        self.run(self.store.close())
        self.loop.close()

    def update(self, change, lease=None):
        with contextlib.suppress(LeaseLost):
            self.run(self.store.update_task("id", change, lease))
        before, self.task = self.task, self.run(self.store.get_task("id"))
        if before.status in FINISHED or (lease is not None and lease != self.holder):
            assert self.task == before
        else:
            assert self.task.status in ALLOWED[before.status]
        if self.task.status != "working":
            self.holder = None
        return self.task != before

    @rule()
    def claim_after_the_lease_ran_out(self):
        claims = self.run(self.store.claim_tasks(["tool"], 1, -1))
        assert bool(claims) == (self.task.status == "working")
        for claim in claims:
            self.task, self.holder = claim.task, claim.lease
            self.leases.append(claim.lease)

    @precondition(lambda self: self.leases)
    @rule(data=st.data(), keys=st.sets(st.sampled_from(["a", "b", "a.2"]), min_size=1))
    def ask(self, data, keys):
        asking = Suspended([Question(key, {"method": "roots/list"}, key) for key in sorted(keys)])
        dialogue = TaskDetail.of(self.task).questions
        if self.update(lambda t, now: LIFECYCLE.park(t, now, asking, dialogue), self.lease(data)):
            self.open = set(json.loads(self.task.detail)["requests"])
            assert len(self.open) == len(keys)
            assert not self.open & self.issued
            self.issued |= self.open

    @precondition(lambda self: self.leases)
    @rule(data=st.data(), message=st.text(max_size=5))
    def work(self, data, message):
        changes = [
            lambda t, now: LIFECYCLE.progress(t, now, 1, None, message),
            lambda t, now: LIFECYCLE.complete(t, now, {"content": []}),
            lambda t, now: LIFECYCLE.fail(t, now, {"code": 1, "message": message}),
        ]
        self.update(data.draw(st.sampled_from(changes)), self.lease(data))

    @rule(data=st.data())
    def answer(self, data):
        keys = data.draw(st.sets(st.sampled_from(sorted({"unknown", *self.issued}))))
        waiting = self.task.status == "input_required"
        changed = self.update(lambda t, now: LIFECYCLE.answer(t, now, {key: {"roots": []} for key in keys}))
        assert changed == (waiting and bool(keys & self.open))
        if waiting:
            self.open -= keys
            assert self.task.status == ("input_required" if self.open else "working")

    @precondition(lambda self: self.issued)
    @rule(later=st.sampled_from([0, 2000]))
    def time_passes(self, later):
        due = later and self.task.status == "input_required"
        assert self.update(lambda t, now: LIFECYCLE.expire(t, now + later)) == bool(due)

    @precondition(lambda self: len(self.leases) > 2)
    @rule()
    def cancel(self):
        self.update(LIFECYCLE.cancel)
        assert self.task.status in FINISHED

    @invariant()
    def only_a_working_task_has_no_end(self):
        assert (self.task.expires_at is None) == (self.task.status == "working")

    def lease(self, data):
        return data.draw(st.sampled_from(self.leases[::-1]))


TestOneTask = OneTask.TestCase
TestOneTask.settings = settings(max_examples=150, stateful_step_count=25)
