"""Handing tasks to workers."""

import pytest

from ferrule.store import Claim, LeaseLost, Status, Store
from ferrule.testing.contract.base import (
    BRIEF,
    LONG,
    Fixtures,
    claim_one,
    claimed_ids,
    create,
    eventually,
    let_brief_pass,
    move,
    race,
)


async def _claim_when_free(store: Store, seconds: float = LONG) -> Claim:
    [claim] = await eventually(lambda: store.claim_tasks(["export"], 1, seconds))
    return claim


class Queue(Fixtures):
    """Tests of claims."""

    async def test_a_claim_has_the_task_and_its_journal(self, store: Store, other: Store) -> None:
        await create(store, "t", journal={"hold": "1"})
        assert await store.queue_depth() == 1
        task, lease, journal = await claim_one(other)
        assert (task.id, lease.id, journal) == ("t", "t", {"hold": "1"})
        assert (task.attempts, task.crashes, task.revision) == (1, 0, 0)
        assert await store.get_task("t") == task
        assert await store.queue_depth() == 0
        assert await claimed_ids(store) == []

    async def test_claims_keep_to_their_tools_and_limit_oldest_first(self, store: Store) -> None:
        for task_id, tool in [("z", "export"), ("y", "report"), ("x", "export"), ("w", "export")]:
            await create(store, task_id, tool=tool)
        assert await claimed_ids(store, tools=()) == []
        assert await claimed_ids(store, 0) == []
        assert sorted(await claimed_ids(store, 2)) == ["x", "z"]
        assert await claimed_ids(store, 1, ("export", "report")) == ["y"]
        assert await claimed_ids(store) == ["w"]

    async def test_racing_workers_never_share_a_task(self, store: Store, other: Store) -> None:
        for n in range(40):
            await create(store, f"t{n}", f"owner{n % 4}")
        claimed = [
            each for ids in await race(store, other, lambda each, _: claimed_ids(each, 3)) for each in ids
        ]
        claimed += await claimed_ids(store)
        assert sorted(claimed) == sorted(f"t{n}" for n in range(40))

    async def test_a_long_queue_does_not_hold_up_other_owners(self, store: Store) -> None:
        for n in range(30):
            await create(store, f"ann{n}")
        await claimed_ids(store, 5)
        for n in range(10):
            await create(store, f"bob{n}", "bob")
        await create(store, "cy0", "cy")
        one_by_one = [(await claim_one(store)).task.id for _ in range(6)]
        assert {"ann5", "bob0", "cy0"} <= set(one_by_one)
        batch = [task_id[:3] for task_id in await claimed_ids(store, 8)]
        assert min(batch.count("ann"), batch.count("bob")) >= 3

    async def test_a_task_whose_lease_ran_out_is_taken_over(self, store: Store, other: Store) -> None:
        await create(store, "t")
        frozen = await claim_one(store, BRIEF)
        await store.append(frozen.lease, {"hold": "1"})
        task, lease, journal = await _claim_when_free(other)
        assert (task.attempts, task.crashes, journal) == (2, 1, {"hold": "1"})
        with pytest.raises(LeaseLost):
            await store.append(frozen.lease, {"late": "2"})
        with pytest.raises(LeaseLost):
            await move(store, "t", "failed", lease=frozen.lease)
        assert await store.renew([frozen.lease, lease], LONG) == [frozen.lease]
        await store.release(frozen.lease)
        assert await claimed_ids(store) == []
        assert (await move(other, "t", "completed", lease=lease)).revision == 1

    async def test_crashes_count_since_the_journal_last_grew(self, store: Store) -> None:
        await create(store, "t")
        claims = [await _claim_when_free(store, BRIEF) for _ in range(3)]
        await store.append(claims[-1].lease, {"hold": "1"})
        claims.append(await _claim_when_free(store))
        await store.release(claims[-1].lease)
        claims.append(await claim_one(store))
        assert [claim.task.crashes for claim in claims] == [0, 1, 2, 1, 1]
        assert [claim.task.attempts for claim in claims] == [1, 2, 3, 4, 5]

    async def test_a_renewed_lease_keeps_its_task(self, store: Store, other: Store) -> None:
        await create(store, "t")
        lease = (await claim_one(store, BRIEF)).lease
        await let_brief_pass(store)
        assert await store.renew([lease], LONG) == []
        assert await claimed_ids(other) == []
        await move(store, "t", "working", lease=lease)
        await store.append(lease, {"hold": "1"})
        assert await claimed_ids(other) == []

    async def test_a_released_task_waits_out_its_delay(self, store: Store) -> None:
        await create(store, "t")
        await store.release((await claim_one(store)).lease, BRIEF)
        task, lease, _ = await _claim_when_free(store)
        assert task.crashes == 0
        await store.release(lease, LONG)
        assert await claimed_ids(store) == []
        assert await store.queue_depth() == 1
        assert await store.renew([lease], BRIEF) == [lease]

    @pytest.mark.parametrize("status", ["input_required", "completed", "failed", "cancelled"])
    async def test_leaving_working_ends_the_lease(self, store: Store, other: Store, status: Status) -> None:
        await create(store, "running")
        lease = (await claim_one(store, BRIEF)).lease
        await create(store, "queued")
        await move(other, "running", status)
        await move(other, "queued", status)
        assert await store.renew([lease], BRIEF) == [lease]
        with pytest.raises(LeaseLost):
            await store.append(lease, {"late": "1"})
        with pytest.raises(LeaseLost):
            await move(store, "running", "working", lease=lease)
        await store.release(lease)
        await let_brief_pass(store)
        assert (await claimed_ids(store), await store.queue_depth()) == ([], 0)

    async def test_a_resumed_task_is_queued_again(self, store: Store, other: Store) -> None:
        await create(store, "t")
        first = await claim_one(store)
        await store.append(first.lease, {"hold": "1"})
        await move(store, "t", "input_required", lease=first.lease)
        await move(other, "t", "working")
        assert await store.renew([first.lease], LONG) == [first.lease]
        task, _, journal = await claim_one(other)
        assert (task.attempts, task.crashes, journal) == (2, 0, {"hold": "1"})
