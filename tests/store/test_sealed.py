"""The layer that seals users' data, and the adapter for a store of interface version 1."""

import asyncio
from dataclasses import replace

import pytest

from ferrule.store import Store, Task, Unreadable, Unsupported, store_for
from ferrule.store.lazy import LazyStore
from ferrule.store.memory import MemoryStore
from ferrule.store.sealed import SealedStore
from ferrule.testing import StoreContract
from ferrule.testing.contract import events, journals, queue, records, tasks
from ferrule.testing.contract.base import claim_one, claimed_ids, create, listed, lock, move
from ferrule.testing.contract.waiting import park
from tests.support.old_store import OldStore
from tests.support.sqlite import opened

pytestmark = pytest.mark.anyio

OLD, NEW = "o" * 32, "n" * 32


class TestSealed(StoreContract):
    @pytest.fixture
    def make_store(self):
        inner = MemoryStore()
        return lambda: SealedStore(inner, [NEW, OLD])

    async def test_every_value_can_be_rewritten_and_nothing_else_changes(self, store):
        await super().test_every_value_can_be_rewritten_and_nothing_else_changes(store.inner)


class TestVersion1(records.Records, journals.Journals, tasks.Tasks, queue.Queue, events.Events):
    @pytest.fixture
    def make_store(self):
        inner = MemoryStore()
        return lambda: OldStore(inner)


@pytest.fixture
async def inner():
    store = store_for("memory://", "desk")
    await store.open()
    return store


async def fill(store, name="t"):
    await store.add("answers", name, "secret answer", None)
    await store.increment("rates", name, 3600)
    await store.append(await lock(store, f"run-{name}"), {"step": "secret entry"})
    await store.add_signal(name, "k", "secret signal", 3600)
    task = Task(name, "ann", "export", "secret request", detail="secret first")
    await store.create_task(task, {"step": "secret step"}, per_owner=999, total=999)
    await store.update_task(name, lambda task, _: replace(task, message="secret ✓", detail="secret detail"))


async def assert_filled(store, name="t"):
    task = await store.get_task(name)
    assert (task.request, task.message, task.detail) == ("secret request", "secret ✓", "secret detail")
    assert await store.journal(name) == {"step": "secret step"}
    assert await store.journal(f"run-{name}") == {"step": "secret entry"}
    assert await store.get("answers", name) == "secret answer"
    assert (await store.next_signal(name, 0)).value == "secret signal"


async def test_no_value_reaches_the_disk_in_the_clear(tmp_path):
    async with opened(tmp_path / "store.db") as inner:
        await fill(SealedStore(inner, [NEW]))
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"export" in stored
    assert b"secret" not in stored


async def test_clear_and_older_values_are_sealed_again_under_the_first_key(inner):
    await fill(inner, "clear")
    await fill(SealedStore(inner, [OLD]), "old")
    await fill(SealedStore(inner, ["lost" * 8]), "lost")
    both, newest = SealedStore(inner, [NEW, OLD]), SealedStore(inner, [NEW])
    await assert_filled(both, "clear")
    assert await both.reseal() == {"sealed": 14, "unreadable": 7}
    assert await both.reseal() == {"current": 14, "unreadable": 7}
    for name in ("clear", "old"):
        await assert_filled(newest, name)
        assert "secret" not in repr([await inner.get_task(name), await inner.journal(name)])
        assert await newest.increment("rates", name, 3600) == 2


async def test_sealing_again_undoes_no_write(tmp_path):
    async with opened(tmp_path / "store.db") as first, opened(tmp_path / "store.db") as second:
        server, command = SealedStore(first, [OLD, NEW]), SealedStore(second, [NEW, OLD])
        await create(server, "t")
        await server.add("answers", "k", "n0", None)
        resealing, count = asyncio.gather(*(command.reseal() for _ in range(3))), 0
        while not resealing.done():
            assert await server.swap("answers", "k", f"n{count}", f"n{count + 1}", None)
            await server.update_task("t", lambda task, _: replace(task, message=f"{task.message or ''}x"))
            count += 1
        await resealing
        assert (await server.get_task("t")).message == "x" * count


@pytest.mark.parametrize("keys", [[], [NEW]])
async def test_a_task_that_no_key_opens_fails_alone_and_is_kept(inner, keys, caplog):
    with_key, without = SealedStore(inner, [OLD]), SealedStore(inner, keys)
    for store, name in [(without, "a"), (with_key, "sealed"), (without, "b")]:
        await create(store, name)
        await create(store, f"late-{name}")
        await move(store, f"late-{name}", "input_required", 0)
    with pytest.raises(Unreadable, match="MCP_SECRET_KEYS"):
        await without.get_task("sealed")
    assert [task.id for task in await listed(without, limit=3)] == ["late-b", "b", "late-a"]
    assert await without.overdue_tasks(2) == ["late-a", "late-b"]
    assert await claimed_ids(without) == ["a", "b"]
    assert "Task sealed of tool 'export' cannot run here" in caplog.text
    now = inner.clock()
    inner.clock = lambda: now + 60
    assert await claimed_ids(with_key) == ["sealed"]


async def test_a_value_does_not_open_under_another_holder(inner):
    store = SealedStore(inner, [NEW])
    await store.add("answers", "k", "secret", None)
    await inner.add("other", "k", await inner.get("answers", "k"), None)
    with pytest.raises(Unreadable):
        await store.get("other", "k")


@pytest.mark.parametrize("keys", [[], [NEW]])
async def test_text_that_looks_sealed_comes_back_as_it_was(inner, keys):
    await SealedStore(inner, [NEW]).add("answers", "real", "secret", None)
    store = SealedStore(inner, keys)
    for text in (await inner.get("answers", "real"), '"ferrule-sealed:clear:x', '"ferrule-sealed:'):
        await store.add("answers", text, text, None)
        assert await store.get("answers", text) == text


async def test_a_version_1_store_is_sealed_and_refuses_only_new_features(inner):
    lazy = LazyStore(lambda: OldStore(inner), owned=True, interval=60, chores=Store.queue_stats, keys=[NEW])
    store = await lazy.get()
    await store.create_task(Task("t", "ann", "export", "secret"), {}, per_owner=1, total=1, parked=(9, 9))
    assert "secret" not in (await inner.get_task("t")).request
    assert (await store.queue_stats(), await store.unclaimed_tasks([], 0, 9)) == ((1, None, None, None), [])
    [claim] = await store.claim_tasks(["export"], 1, 0, caps={}, skip_owners=["bob"])
    assert await listed(store, tool=None, failed=False) == [claim.task]
    for new_feature in (
        park(store, "t", 10),
        park(store, "t", signals={"a": 0}, status="input_required"),
        store.claim_tasks(["export"], 1, 10, caps={"export": 1}),
        store.add_signal("a", "k", "1", 10),
        store.next_signal("a", 0),
        listed(store, failed=True),
        store.reseal(),
    ):
        with pytest.raises(Unsupported, match="OldStore does not support"):
            await new_feature
    assert (await claim_one(store)).task.status == "working"
    await lazy.close()
