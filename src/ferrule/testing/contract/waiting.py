"""Parked tasks, and the times and signals that wake them. Needs interface version 2."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

import pytest

from ferrule.store import (
    PARKED,
    Event,
    Lease,
    ParkedLimits,
    Status,
    Store,
    Task,
    TooManySignals,
    TooManyTasks,
)
from ferrule.testing.contract.base import (
    BRIEF,
    LONG,
    Version2,
    claim_one,
    claimed_ids,
    create,
    let_brief_pass,
    listed,
    move,
    race,
    sweep_all,
)
from ferrule.testing.contract.events import Inbox


async def park(
    store: Store,
    task_id: str,
    seconds: float | None = None,
    signals: Mapping[str, int] | None = None,
    status: Status = "waiting",
    lease: Lease | None = None,
) -> Task:
    """Park a task for so many seconds, or until one of the signals."""

    def change(task: Task, now: float) -> Task:
        due_at = None if seconds is None else now + seconds
        parked = replace(task, status=status, due_at=due_at, signals=signals or {})
        return replace(parked, message="Parked.", detail='"kept"', expires_at=now + LONG)

    task = await store.update_task(task_id, change, lease)
    assert task is not None
    return task


class Waiting(Version2):
    """Tests of parking and waking."""

    async def test_a_parked_task_has_no_lease_and_is_not_claimed(self, store: Store, other: Store) -> None:
        await create(store, "t")
        lease = (await claim_one(store)).lease
        parked = await park(store, "t", LONG, {"a": 0, "b": 7}, lease=lease)
        assert (parked.status, parked.signals) == ("waiting", {"a": 0, "b": 7})
        assert parked.due_at == parked.updated_at + LONG
        assert [await other.get_task("t")] == await listed(other, status="waiting") == [parked]
        assert await store.renew([lease], LONG) == [lease]
        assert (await claimed_ids(other), await other.queue_depth()) == ([], 0)

    @pytest.mark.parametrize("status", sorted(PARKED))
    async def test_a_task_is_woken_when_it_is_due(self, store: Store, other: Store, status: Status) -> None:
        await create(store, "t", journal={"hold": "1"})
        await park(store, "t", BRIEF, {"a": 0}, status)
        await let_brief_pass(store)
        task, _, journal = await claim_one(other)
        assert (task.status, task.revision, task.detail, journal) == ("working", 2, '"kept"', {"hold": "1"})
        assert (task.message, task.expires_at, task.due_at, task.signals) == (None, None, None, {})

    async def test_a_sweep_wakes_due_tasks_when_no_worker_claims(self, store: Store) -> None:
        await create(store, "t")
        await park(store, "t", BRIEF)
        await let_brief_pass(store)
        await sweep_all(store)
        assert await store.queue_depth() == 1
        assert await claimed_ids(store) == ["t"]

    async def test_many_that_fall_due_together_all_run_once(self, store: Store, other: Store) -> None:
        ids = [f"t{n}" for n in range(600)]
        await asyncio.gather(*(create(store, task_id) for task_id in ids))
        await asyncio.gather(*(park(store, task_id, BRIEF * 10) for task_id in ids))
        claimed: list[str] = []
        async with asyncio.timeout(60):
            while len(claimed) < len(ids):
                for batch in await asyncio.gather(claimed_ids(store), claimed_ids(other)):
                    claimed += batch
        assert sorted(claimed) == sorted(ids)

    @pytest.mark.parametrize("status", sorted(PARKED))
    async def test_a_signal_wakes_all_that_wait_for_it(
        self, store: Store, other: Store, status: Status
    ) -> None:
        inbox = Inbox()
        for task_id, names in [("one", "a"), ("both", "ab"), ("not", "b")]:
            await create(store, task_id)
            await park(store, task_id, LONG, dict.fromkeys(names, 0), status)
        async with store.listen(inbox.deliver):
            assert await other.add_signal("a", "k", "1", LONG)
            heard = set(await inbox.all_from(other))
        assert heard >= {Event("signal", "a"), Event("work"), Event("task", "one"), Event("task", "both")}
        assert sorted(await claimed_ids(store)) == ["both", "one"]
        await other.add_signal("b", "k", "1", LONG)
        assert await claimed_ids(store) == ["not"]

    async def test_a_task_that_parks_too_late_is_woken_at_once(self, store: Store) -> None:
        await store.add_signal("a", "k", "1", LONG)
        signal = await store.next_signal("a", 0)
        assert signal is not None
        await create(store, "t")
        first = (await claim_one(store)).lease
        assert (await park(store, "t", signals={"a": 0}, lease=first)).status == "working"
        second = (await claim_one(store)).lease
        assert await store.renew([first, second], LONG) == [first]
        assert (await park(store, "t", -1, lease=second)).status == "working"
        third = (await claim_one(store)).lease
        assert (await park(store, "t", signals={"a": signal.number}, lease=third)).status == "waiting"

    async def test_no_wake_is_lost_when_parking_races_the_signal(self, store: Store, other: Store) -> None:
        async def signal_after(turns: int, name: str) -> None:
            for _ in range(turns):
                await asyncio.sleep(0)
            await other.add_signal(name, "k", "1", LONG)

        for n in range(40):
            await create(store, f"t{n}")
            await asyncio.gather(park(store, f"t{n}", signals={f"s{n}": 0}), signal_after(n // 2, f"s{n}"))
        assert len(await claimed_ids(store)) == 40

    async def test_a_task_that_stopped_waiting_is_not_woken(self, store: Store) -> None:
        for task_id in ("cancelled", "changed"):
            await create(store, task_id)
            await park(store, task_id, LONG, {"a": 0})
        cancelled = await move(store, "cancelled", "cancelled")
        changed = await park(store, "changed", signals={"b": 0})
        await store.add_signal("a", "k", "1", LONG)
        assert (cancelled.due_at, cancelled.signals) == (None, {})
        assert [await store.get_task("cancelled"), await store.get_task("changed")] == [cancelled, changed]

    async def test_signals_are_read_in_order_and_not_consumed(self, store: Store, other: Store) -> None:
        assert await store.next_signal("a", 0) is None
        for name, key in [("a", "z"), ("b", "z"), ("a", "y")]:
            assert await store.add_signal(name, key, f"{name}{key}", LONG)
        first = await other.next_signal("a", 0)
        assert first is not None
        second = await other.next_signal("a", first.number)
        assert second is not None
        assert (first.value, second.value, await store.next_signal("a", 0)) == ("az", "ay", first)
        assert await other.next_signal("a", second.number) is None

    async def test_of_racing_repeats_of_a_signal_one_is_stored(self, store: Store, other: Store) -> None:
        added = await race(store, other, lambda each, n: each.add_signal("a", "k", str(n), LONG))
        signal = await store.next_signal("a", 0)
        assert signal is not None
        assert (added.count(True), signal.value) == (1, str(added.index(True)))
        await create(store, "t")
        await park(store, "t", signals={"a": signal.number})
        assert not await store.add_signal("a", "k", "again", LONG)
        assert await claimed_ids(store) == []

    @pytest.mark.parametrize("swept", [False, True])
    async def test_a_signal_expires_and_its_number_is_not_used_again(self, store: Store, swept: bool) -> None:
        await store.add_signal("a", "k", "old", 1)
        old = await store.next_signal("a", 0)
        async with asyncio.timeout(30):
            while await store.next_signal("a", 0):
                await asyncio.sleep(BRIEF)
        if swept:
            await sweep_all(store)
        await create(store, "t")
        assert (await park(store, "t", signals={"a": 0})).status == "waiting"
        assert await store.add_signal("a", "k", "new", LONG)
        new = await store.next_signal("a", old.number if old else 0)
        assert new is not None
        assert new.value == "new"

    async def test_signals_have_a_limit(self, store: Store) -> None:
        await store.add_signal("a", "kept", "1", LONG, limit=2)
        await store.add_signal("b", "brief", "1", BRIEF, limit=2)
        with pytest.raises(TooManySignals):
            await store.add_signal("c", "k", "1", LONG, limit=2)
        assert not await store.add_signal("a", "kept", "1", LONG, limit=2)
        await let_brief_pass(store)
        await sweep_all(store)
        assert await store.add_signal("c", "k", "1", LONG, limit=2)

    async def test_parked_tasks_count_against_limits_of_their_own(self, store: Store) -> None:
        async def refusal(task_id: str, owner: str) -> str | None:
            task = Task(task_id, owner, "export", "{}")
            try:
                await store.create_task(task, {}, per_owner=1, total=2, parked=ParkedLimits(2, 3))
            except TooManyTasks as error:
                return error.limit
            return None

        assert [await refusal("a1", "ann"), await refusal("a2", "ann")] == [None, "caller"]
        await park(store, "a1", signals={"a": 0})
        assert await refusal("a2", "ann") is None
        await park(store, "a2", status="input_required")
        assert [await refusal("a3", "ann"), await refusal("b1", "bob")] == ["parked_caller", None]
        await park(store, "b1")
        assert await refusal("c1", "cy") == "parked_total"
        await store.add_signal("a", "k", "1", LONG)
        assert [await refusal("a3", "ann"), await refusal("c1", "cy")] == ["caller", None]
        assert await refusal("d1", "di") == "total"
