"""Caps, skipped owners, and what an operator needs. Needs interface version 2."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any

import pytest

from ferrule.store import Claim, Event, Store
from ferrule.testing.contract.base import (
    BRIEF,
    LONG,
    Version2,
    claim_one,
    create,
    eventually,
    let_brief_pass,
    listed,
    lock,
    move,
    race,
)
from ferrule.testing.contract.events import Inbox


async def _claim(store: Store, limit: int = 100, seconds: float = LONG, **options: Any) -> list[Claim]:
    return await store.claim_tasks(["export", "report"], limit, seconds, **options)


def _ids(claims: list[Claim]) -> list[str]:
    return sorted(claim.task.id for claim in claims)


class Operating(Version2):
    """Tests of limits on claims, of retries, and of finding and counting tasks."""

    async def test_the_live_records_of_a_space_are_listed_in_pages(self, store: Store) -> None:
        for key in ("", "a", "b"):
            await store.add("grants", key, f"value {key}", LONG)
        await store.add("grants", "old", "expired", BRIEF)
        await store.add("other", "c", "elsewhere", None)
        await let_brief_pass(store)
        first = await store.list_records("grants", "", 1)
        rest = await store.list_records("grants", first[0][0], 10)
        assert len(first) == 1
        assert sorted(value for _, value in first + rest) == ["value ", "value a", "value b"]

    async def test_racing_workers_keep_to_a_cap(self, store: Store, other: Store) -> None:
        for n in range(30):
            await create(store, f"t{n}", f"owner{n % 5}")
        batches = await race(store, other, lambda each, _: _claim(each, 2, caps={"export": 3}))
        batches.append(await _claim(store, caps={"export": 3}))
        assert sum(map(len, batches)) == 3

    async def test_a_capped_backlog_hides_no_other_tool(self, store: Store) -> None:
        await asyncio.gather(*(create(store, f"t{n}") for n in range(50)))
        await create(store, "other", tool="report")
        assert len(await _claim(store, 1, caps={"export": 1})) == 1
        assert _ids(await _claim(store, 1, caps={"export": 1})) == ["other"]

    @pytest.mark.parametrize("end", ["completed", "waiting", "cancelled", "release"])
    async def test_a_freed_slot_is_announced_and_taken(self, store: Store, other: Store, end: Any) -> None:
        inbox = Inbox()
        for task_id in ("first", "second"):
            await create(store, task_id)
        [(_, lease, _)] = await _claim(store, caps={"export": 1})
        async with other.listen(inbox.deliver):
            if end == "release":
                await store.release(lease, LONG)
            else:
                await move(store, "first", end, lease=None if end == "cancelled" else lease)
            assert Event("work") in await inbox.all_from(store)
        assert _ids(await _claim(other, caps={"export": 1})) == ["second"]

    async def test_a_dead_workers_slot_is_given_to_one_task(self, store: Store, other: Store) -> None:
        for task_id, owner in [("a", "ann"), ("b", "bob")]:
            await create(store, task_id, owner)
        [frozen] = await _claim(store, seconds=BRIEF, caps={"export": 1})
        [current] = await eventually(lambda: _claim(other, caps={"export": 1}))
        assert await store.renew([frozen.lease, current.lease], LONG) == [frozen.lease]
        await move(other, current.task.id, "completed", lease=current.lease)
        [last] = await _claim(other, caps={"export": 1})
        assert {claim.task.id: claim.task.crashes for claim in (current, last)} == {"a": 1, "b": 0}

    async def test_skipped_owners_hide_nobody_and_keep_their_tasks(self, store: Store) -> None:
        await asyncio.gather(*(create(store, f"ann{n}") for n in range(300)))
        assert await _claim(store, skip_owners=["ann"]) == []
        for n in range(4):
            await create(store, f"bob{n}", "bob", "report" if n % 2 else "export")
        assert _ids(await _claim(store, 3, skip_owners=["ann", "cy"])) == ["bob0", "bob1", "bob2"]
        assert _ids(await _claim(store, skip_owners=["ann"])) == ["bob3"]
        assert [claim.task.attempts for claim in await _claim(store, 1000)] == [1] * 300

    async def test_skipping_keeps_to_caps_and_takes_over_lapsed_leases(self, store: Store) -> None:
        for task_id, tool in [("bob0", "export"), ("bob1", "export"), ("bob2", "report")]:
            await create(store, task_id, "bob", tool)
        await create(store, "ann0", tool="report")
        options: Any = {"caps": {"export": 1}, "skip_owners": ["ann"]}
        assert _ids(await _claim(store, 1, **options)) == ["bob0"]
        assert _ids(await _claim(store, 1, BRIEF, **options)) == ["bob2"]
        assert _ids(await eventually(lambda: _claim(store, **options))) == ["bob2"]

    async def test_a_finished_task_can_be_run_again(self, store: Store) -> None:
        await create(store, "t", journal={"hold": "1"})
        await claim_one(store, BRIEF)
        assert (await eventually(lambda: _claim(store)))[0].task.crashes == 1
        await move(store, "t", "failed")
        assert (await move(store, "t", "working")).crashes == 0
        task, _, journal = await claim_one(store)
        assert (task.attempts, task.crashes, journal) == (3, 0, {"hold": "1"})

    async def test_listing_filters_by_tool_and_failure(self, store: Store) -> None:
        for task_id, tool in [("done", "export"), ("errored", "report"), ("failed", "export")]:
            await create(store, task_id, tool=tool)
        done, failed = await move(store, "done", "completed"), await move(store, "failed", "failed")
        errored = await store.update_task(
            "errored", lambda t, _: replace(t, status="completed", errored=True)
        )
        assert errored is not None
        assert errored.errored
        for owners in (None, ["ann"]):
            assert await listed(store, owners=owners, failed=True) == [failed, errored]
            assert await listed(store, owners=owners, tool="export") == [failed, done]
            assert await listed(store, owners=owners, tool="report", failed=True, limit=1) == [errored]
            assert await listed(store, owners=owners, status="completed", failed=True) == [errored]

    async def test_listing_filters_by_time(self, store: Store) -> None:
        tasks = []
        for task_id in ("early", "middle", "late"):
            tasks.append(await create(store, task_id))
            await let_brief_pass(store)
        _, middle, late = tasks
        filters: list[dict[str, Any]] = [{}, {"owners": ["ann"]}, {"tool": "export", "status": "working"}]
        for each in filters:
            assert await listed(store, since=middle.created_at, **each) == [late, middle]
            assert await listed(store, since=middle.created_at, before=(late.created_at, ""), **each) == [
                middle
            ]

    async def test_tasks_of_a_tool_that_is_gone_are_found(self, store: Store) -> None:
        for task_id, tool in [
            ("queued", "gone"),
            ("lapsed", "old"),
            ("running", "busy"),
            ("known", "export"),
        ]:
            await create(store, task_id, tool=tool)
        await create(store, "parked", tool="gone")
        await move(store, "parked", "waiting")
        await store.claim_tasks(["old"], 1, 0)
        await store.claim_tasks(["busy"], 1, LONG)
        await let_brief_pass(store)
        assert sorted(await store.unclaimed_tasks(["export"], BRIEF / 2, 10)) == ["lapsed", "queued"]
        assert len(await store.unclaimed_tasks([], 0, 1)) == 1
        assert await store.unclaimed_tasks([], LONG, 10) == []

    async def test_the_queue_is_counted(self, store: Store) -> None:
        assert await store.queue_stats() == (0, 0, 0, 0)
        for task_id in ("running", "failed", "expired", "waiting", "input_required", "queued"):
            await create(store, task_id)
        await claim_one(store)
        await move(store, "failed", "failed")
        await move(store, "expired", "failed", 0)
        await move(store, "waiting", "waiting")
        await move(store, "input_required", "input_required")
        await let_brief_pass(store)
        depth, oldest_wait, parked, failed = await store.queue_stats()
        assert (depth, parked, failed) == (1, 2, 1)
        assert oldest_wait is not None
        assert BRIEF <= oldest_wait < LONG
        await claim_one(store)
        assert await store.queue_stats() == (0, 0, 2, 1)

    async def test_every_value_can_be_rewritten_and_nothing_else_changes(self, store: Store) -> None:
        await store.add("space", "k", "record", None)
        await store.increment("rates", "k", LONG)
        await store.append(await lock(store), {f"step{n}": "entry" for n in range(1200)})
        await store.add_signal("name", "k", "signal", LONG)
        await create(store, "t", journal={"same": "left"})
        task = await store.update_task("t", lambda task, _: replace(task, message="half"))
        assert task is not None
        await store.rewrite_values(lambda holder, value: None if value == "left" else f"{holder}:{value}")
        assert (await store.get("space", "k"), await store.increment("rates", "k", LONG)) == (
            "space:record",
            2,
        )
        assert await store.journal("run") == {f"step{n}": "run:entry" for n in range(1200)}
        assert await store.journal("t") == {"same": "left"}
        signal = await store.next_signal("name", 0)
        assert signal is not None
        assert signal.value == "name:signal"
        rewritten = replace(task, request=f"t:{task.request}", message="t:half", detail="t:{}")
        assert await store.get_task("t") == rewritten

    async def test_leases_can_be_renewed_from_another_thread(self, store: Store) -> None:
        await create(store, "t")
        lease = (await claim_one(store, BRIEF)).lease

        async def renew(twin: Store) -> None:
            async with contextlib.AsyncExitStack() as stack:
                await twin.open()
                stack.push_async_callback(twin.close)
                assert await twin.renew([lease], LONG) == []

        if (twin := store.for_thread()) is None:
            pytest.skip("The store has no copy for another thread.")
        await asyncio.to_thread(asyncio.run, renew(twin))
        await let_brief_pass(store)
        assert await _claim(store) == []
