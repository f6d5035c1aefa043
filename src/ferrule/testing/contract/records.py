"""Opening, and small values with an expiry."""

import asyncio

from ferrule.store import Store
from ferrule.testing.contract.base import BRIEF, LONG, Fixtures, MakeStore, let_brief_pass, race, sweep_all


class Records(Fixtures):
    """Tests of opening and of records."""

    async def test_stores_opened_at_once_agree_on_an_id(self, make_store: MakeStore) -> None:
        stores = [make_store() for _ in range(4)]
        await asyncio.gather(*(store.open() for store in stores))
        ids = {store.id for store in stores}
        for store in stores:
            await store.ping()
            await store.close()
        assert len(ids) == 1
        assert all(ids)

    async def test_data_outlasts_closing(self, make_store: MakeStore) -> None:
        first = make_store()
        await first.open()
        await first.add("keys", "k", "kept", None)
        first_id = first.id
        await first.close()
        second = make_store()
        await second.open()
        found = (second.id, await second.get("keys", "k"))
        await second.close()
        assert found == (first_id, "kept")

    async def test_the_first_value_added_stays(self, store: Store, other: Store) -> None:
        assert await store.get("keys", "k") is None
        assert await store.add("keys", "k", "first", None) == "first"
        assert await other.add("keys", "k", "second", LONG) == "first"
        assert await other.get("keys", "k") == "first"

    async def test_spaces_and_keys_are_exact(self, store: Store) -> None:
        names = [
            ("a", "b"),
            ("a", "B"),
            ("a", "b "),
            ("ab", ""),
            ("a", "%"),
            ("a", "1"),
            ("a", "01"),
            ("'", '"'),
        ]
        for n, (space, key) in enumerate(names):
            await store.add(space, key, f"0{n}", None)
        assert [await store.get(*name) for name in names] == [f"0{n}" for n in range(len(names))]
        assert await store.count("a") == 6

    async def test_empty_and_large_values_come_back_whole(self, store: Store, other: Store) -> None:
        for key, value in [("empty", ""), ("large", "\\x'\"" * 500_000)]:
            await store.add("keys", key, value, None)
            assert await other.add("keys", key, "later", None) == value
            assert await other.take("keys", key) == value

    async def test_an_expired_record_is_absent(self, store: Store) -> None:
        for key in "abcd":
            await store.add("keys", key, "old", BRIEF)
        await let_brief_pass(store)
        assert await store.count("keys") == 0
        assert await store.get("keys", "a") is None
        assert await store.take("keys", "b") is None
        assert not await store.swap("keys", "c", "old", "new", LONG)
        assert await store.add("keys", "d", "new", None) == "new"
        assert await store.get("keys", "d") == "new"

    async def test_swap_needs_the_old_value_and_replaces_the_expiry(self, store: Store) -> None:
        assert not await store.swap("keys", "k", "old", "new", None)
        await store.add("keys", "k", "old", None)
        assert not await store.swap("keys", "k", "wrong", "new", None)
        assert await store.swap("keys", "k", "old", "new", LONG)
        assert await store.get("keys", "k") == "new"
        assert await store.swap("keys", "k", "new", "last", BRIEF)
        await let_brief_pass(store)
        assert await store.get("keys", "k") is None

    async def test_of_racing_writers_one_wins(self, store: Store, other: Store) -> None:
        [added] = set(await race(store, other, lambda each, n: each.add("keys", "k", str(n), None)))
        swapped = await race(store, other, lambda each, n: each.swap("keys", "k", added, f"by {n}", None))
        assert swapped.count(True) == 1
        taken = await race(store, other, lambda each, _: each.take("keys", "k"))
        assert [value for value in taken if value] == [f"by {swapped.index(True)}"]

    async def test_racing_increments_each_get_a_number(self, store: Store, other: Store) -> None:
        counts = await race(store, other, lambda each, _: each.increment("rates", "ann", LONG))
        assert sorted(counts) == list(range(1, len(counts) + 1))

    async def test_a_counter_keeps_its_first_expiry_and_then_starts_again(self, store: Store) -> None:
        await store.increment("rates", "long", LONG)
        await store.increment("rates", "long", BRIEF)
        await store.increment("rates", "brief", BRIEF)
        await let_brief_pass(store)
        assert await store.increment("rates", "long", LONG) == 3
        assert await store.increment("rates", "brief", LONG) == 1

    async def test_sweeping_deletes_only_expired_records(self, store: Store) -> None:
        assert await store.sweep() == 0
        for key, ttl in [("brief", BRIEF), ("long", LONG), ("for ever", None)]:
            await store.add("keys", key, "x", ttl)
        await let_brief_pass(store)
        await sweep_all(store)
        assert [await store.get("keys", key) for key in ("brief", "long", "for ever")] == [None, "x", "x"]
