"""Creating, changing and finding tasks."""

import asyncio
from dataclasses import replace

import pytest

from ferrule.store import FINISHED, Status, Store, Task, TooManyTasks
from ferrule.testing.contract.base import (
    BRIEF,
    Fixtures,
    create,
    let_brief_pass,
    listed,
    move,
    race,
    sweep_all,
)


class Tasks(Fixtures):
    """Tests of tasks' records."""

    async def test_a_task_is_stored_with_its_journal(self, store: Store, other: Store) -> None:
        given = Task("t", '["", "ann", null]', "export", '{"a": 1}', message="café 😀", detail='{"b": 2}')
        ignored = replace(given, created_at=1, updated_at=2, revision=3, attempts=4, crashes=5)
        created = await store.create_task(ignored, {"z": "1", "a": "2"}, per_owner=1, total=1)
        assert created == replace(given, created_at=created.created_at, updated_at=created.created_at)
        assert created.created_at > 1e9
        assert await other.get_task("t") == created
        assert list((await other.journal("t")).items()) == [("z", "1"), ("a", "2")]

    async def test_an_unknown_task_is_none(self, store: Store) -> None:
        assert await store.get_task("nothing") is None
        assert await store.update_task("nothing", lambda task, _: task) is None

    async def test_creating_an_id_again_changes_nothing_even_at_the_limit(self, store: Store) -> None:
        first = await create(store, "t", journal={"hold": "1"})
        assert await create(store, "t", "bob", journal={"extra": "2"}, per_owner=1, total=1) == first
        assert await store.journal("t") == {"hold": "1"}
        assert await store.queue_depth() == 1

    async def test_racing_creations_of_an_id_make_one_task(self, store: Store, other: Store) -> None:
        created = await race(store, other, lambda each, n: create(each, "t", f"owner{n}"))
        assert len(set(created)) == 1
        assert await store.queue_depth() == 1

    async def test_limits_count_unfinished_tasks(self, store: Store) -> None:
        await create(store, "a1")
        await create(store, "a2")
        await move(store, "a2", "input_required")
        with pytest.raises(TooManyTasks) as refusal:
            await create(store, "a3", journal={"hold": "1"}, per_owner=2)
        assert refusal.value.limit == "caller"
        assert (await store.get_task("a3"), await store.journal("a3")) == (None, {})
        await create(store, "b1", "bob", per_owner=2, total=3)
        with pytest.raises(TooManyTasks) as refusal:
            await create(store, "b2", "bob", per_owner=2, total=3)
        assert refusal.value.limit == "total"
        await move(store, "a2", "cancelled")
        await create(store, "a3", per_owner=2, total=3)

    @pytest.mark.parametrize("limit", ["caller", "total"])
    async def test_racing_creations_keep_to_a_limit(self, store: Store, other: Store, limit: str) -> None:
        async def admitted(each: Store, n: int) -> bool:
            try:
                if limit == "caller":
                    await create(each, f"t{n}", per_owner=5)
                else:
                    await create(each, f"t{n}", f"owner{n}", total=5)
            except TooManyTasks:
                return False
            return True

        assert sum(await race(store, other, admitted)) == 5

    async def test_an_update_stores_four_fields_and_counts(self, store: Store, other: Store) -> None:
        created = await create(store, "t")
        wanted = replace(
            created, status="input_required", message="½ done", detail="[]", expires_at=4e9 + 0.5
        )
        updated = await store.update_task(
            "t", lambda *_: replace(wanted, owner="bob", tool="x", request="", revision=7, attempts=7)
        )
        assert updated is not None
        assert updated == replace(wanted, revision=1, updated_at=updated.updated_at)
        assert updated.updated_at >= created.updated_at
        assert await other.get_task("t") == updated

    async def test_a_change_that_returns_none_or_raises_changes_nothing(self, store: Store) -> None:
        def refuse(task: Task, now: float) -> Task:
            raise LookupError("from the change")

        created = await create(store, "t")
        assert await store.update_task("t", lambda *_: None) == created
        failure, neighbour = await asyncio.gather(
            store.update_task("t", refuse), create(store, "neighbour"), return_exceptions=True
        )
        assert isinstance(failure, LookupError)
        assert await store.get_task("t") == created
        assert await store.get_task("neighbour") == neighbour

    async def test_racing_updates_all_count(self, store: Store, other: Store) -> None:
        def add_mark(task: Task, now: float) -> Task:
            return replace(task, message=(task.message or "") + "x")

        await create(store, "t")
        updates = await race(store, other, lambda each, _: each.update_task("t", add_mark))
        task = await store.get_task("t")
        assert task is not None
        assert (task.message, task.revision) == ("x" * len(updates), len(updates))

    @pytest.mark.parametrize("status", sorted(FINISHED))
    async def test_a_finished_task_expires_with_its_journal(self, store: Store, status: Status) -> None:
        for task_id in ("gone", "kept"):
            await create(store, task_id, journal={"hold": "1"})
        await move(store, "gone", status, BRIEF)
        kept = await move(store, "kept", status)
        await let_brief_pass(store)
        assert await store.get_task("gone") is None
        assert await store.update_task("gone", lambda task, _: task) is None
        assert await listed(store) == [kept]
        await sweep_all(store)
        assert [await store.journal("gone"), await store.journal("kept")] == [{}, {"hold": "1"}]

    async def test_an_unfinished_task_never_expires_but_may_be_overdue(self, store: Store) -> None:
        for task_id in ("working", "late", "later", "waiting"):
            await create(store, task_id)
        await move(store, "working", "working", BRIEF)
        await move(store, "late", "input_required", BRIEF)
        await move(store, "later", "input_required", BRIEF)
        await move(store, "waiting", "input_required")
        await let_brief_pass(store)
        await sweep_all(store)
        assert len(await listed(store)) == 4
        assert sorted(await store.overdue_tasks(10)) == ["late", "later"]
        assert len(await store.overdue_tasks(1)) == 1

    async def test_tasks_are_listed_newest_first_in_pages(self, store: Store) -> None:
        created = await asyncio.gather(*(create(store, f"t{n}", f"owner{n % 3}") for n in range(10)))
        created.sort(key=lambda task: (task.created_at, task.id), reverse=True)
        for owners in (None, ["owner0", "owner1"]):
            seen = page = await listed(store, owners=owners, limit=3)
            while page:
                assert len(page) <= 3
                page = await listed(store, owners=owners, limit=3, before=(page[-1].created_at, page[-1].id))
                seen = seen + page
            assert seen == [task for task in created if owners is None or task.owner in owners]

    async def test_listing_filters_by_owner_and_status(self, store: Store) -> None:
        await create(store, "a1")
        await create(store, "a2")
        bobs = await create(store, "b1", "bob")
        done = await move(store, "a1", "completed")
        assert await listed(store, owners=["bob"]) == [bobs]
        assert await listed(store, status="completed") == [done]
        assert await listed(store, owners=["bob"], status="completed") == []
        assert await listed(store, owners=[]) == []
