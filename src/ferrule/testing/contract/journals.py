"""Leases on runs, and journals."""

import asyncio

import pytest

from ferrule.store import Lease, LeaseLost, Store
from ferrule.testing.contract.base import BRIEF, LONG, Fixtures, let_brief_pass, lock, race, sweep_all


class Journals(Fixtures):
    """Tests of leases and journals."""

    async def test_of_racing_locks_one_gets_the_run(self, store: Store, other: Store) -> None:
        leases = await race(store, other, lambda each, _: each.lock_run("run", LONG, LONG))
        assert [lease.id for lease in leases if lease] == ["run"]

    async def test_a_journal_keeps_its_order_and_first_values(self, store: Store, other: Store) -> None:
        assert await store.journal("run") == {}
        lease = await lock(store)
        await store.append(lease, {"z": "1", "a": "2"})
        await store.append(lease, {})
        await store.append(lease, {"m": "3", "z": "changed"})
        assert list((await other.journal("run")).items()) == [("z", "1"), ("a", "2"), ("m", "3")]
        assert await other.journal("another") == {}

    async def test_a_released_run_is_free_and_keeps_its_journal(self, store: Store, other: Store) -> None:
        first = await lock(store)
        await store.append(first, {"hold": "1"})
        await store.release(first)
        with pytest.raises(LeaseLost):
            await store.append(first, {"late": "2"})
        await lock(other)
        assert await other.journal("run") == {"hold": "1"}

    async def test_a_lease_that_was_taken_over_can_do_nothing(self, store: Store, other: Store) -> None:
        frozen = await lock(store, seconds=BRIEF)
        await let_brief_pass(store)
        current = await lock(other)
        with pytest.raises(LeaseLost):
            await store.append(frozen, {"late": "1"})
        assert await store.renew([frozen, current], LONG) == [frozen]
        await store.release(frozen)
        assert await store.lock_run("run", LONG, LONG) is None
        await other.append(current, {"hold": "2"})
        assert await store.journal("run") == {"hold": "2"}

    async def test_a_lease_that_ran_out_holds_until_it_is_taken(self, store: Store, other: Store) -> None:
        lease = await lock(store, seconds=BRIEF)
        await let_brief_pass(store)
        await store.append(lease, {"hold": "1"})
        assert await store.renew([lease], LONG) == []
        assert await other.lock_run("run", LONG, LONG) is None

    async def test_an_unknown_lease_is_lost(self, store: Store) -> None:
        unknown = Lease("nothing", (await lock(store)).token)
        assert await store.renew([], LONG) == []
        assert await store.renew([unknown], LONG) == [unknown]
        await store.release(unknown)
        with pytest.raises(LeaseLost):
            await store.append(unknown, {"hold": "1"})
        assert await store.journal("nothing") == {}

    async def test_a_run_is_kept_for_its_ttl_and_while_leased(self, store: Store) -> None:
        for run_id, ttl in [("expired", BRIEF), ("leased", BRIEF), ("kept", LONG)]:
            lease = await lock(store, run_id, ttl=ttl)
            await store.append(lease, {"hold": "1"})
            if run_id != "leased":
                await store.release(lease)
        await store.release(await lock(store, "kept", ttl=BRIEF))
        await let_brief_pass(store)
        await sweep_all(store)
        assert await store.journal("expired") == {}
        assert await store.journal("leased") == await store.journal("kept") == {"hold": "1"}

    async def test_a_cancelled_append_happens_whole_or_not_at_all(self, store: Store) -> None:
        lease = await lock(store)
        for turns in range(12):
            appending = asyncio.create_task(store.append(lease, {f"{turns}a": "1", f"{turns}b": "2"}))
            for _ in range(turns):
                await asyncio.sleep(0)
            appending.cancel()
            await asyncio.wait([appending])
        await store.append(lease, {"last": "3"})
        journal = await store.journal("run")
        assert "last" in journal
        assert [f"{n}a" in journal for n in range(12)] == [f"{n}b" in journal for n in range(12)]
