"""The file itself: where it is, who can read it, its format, and what happens when it cannot be used."""

import asyncio
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule.errors import StoreError, StoreUnavailable
from ferrule.store import Event, Task, TooManyTasks, store_for
from ferrule.store.sqlite import schema, writer
from ferrule.testing.contract.base import claimed_ids, create, eventually, listed, lock
from tests.support.sqlite import opened, outsider

pytestmark = pytest.mark.anyio
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(writer, "LOCK_TIMEOUT", 0.05)


async def refusal(path):
    with pytest.raises(StoreError) as refused:
        await store_for(f"sqlite:///{path}", "desk").open()
    assert not isinstance(refused.value, StoreUnavailable)
    assert str(Path(path)) in str(refused.value)
    return str(refused.value)


@pytest.mark.skipif(sys.platform != "linux", reason="the state folder is XDG_STATE_HOME on Linux")
async def test_the_default_file_is_private_and_in_the_state_folder():
    async with opened(None) as store:
        await store.add("keys", "k", "secret", None)
        folder = Path(os.environ["XDG_STATE_HOME"], "ferrule")
        modes = {file.suffix: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}
    assert modes == {".db": 0o600, ".db-wal": 0o600, ".db-shm": 0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


async def test_folders_are_made_for_an_absolute_path(tmp_path):
    async with opened(tmp_path / "my files" / "é" / "store.db"):
        assert (tmp_path / "my files" / "é" / "store.db").exists()


async def test_an_absolute_path_that_lacks_a_slash_is_not_made_under_the_working_folder(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert "four slashes" in await refusal("var/lib/store.db")
    assert list(tmp_path.iterdir()) == []
    async with opened("store.db"):
        assert (tmp_path / "store.db").exists()


async def test_apps_that_share_a_file_do_not_see_each_other(path):
    heard = []
    async with opened(path, "desk") as desk, opened(path, "Desk") as other, other.listen(heard.append):
        await desk.add("keys", "k", "desk's", None)
        await create(desk, "t", journal={"hold": "1"})
        lease = await lock(desk)
        assert other.id != desk.id
        assert (await other.get("keys", "k"), await other.count("keys")) == (None, 0)
        assert (await other.get_task("t"), await other.journal("t"), await listed(other)) == (None, {}, [])
        assert (await claimed_ids(other), await other.queue_depth()) == ([], 0)
        assert await other.renew([lease], 10) == [lease]
        await lock(other)
        assert (await create(other, "t", "bob", total=1)).owner == "bob"
    assert heard == [Event("work")]


async def test_a_format_1_file_opens_whole(path):
    with outsider(path) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text(encoding="utf-8"))
    async with opened(path) as store:
        assert store.id == f"{1:032x}"
        assert await store.get("keys", "sealing") == "kept"
        assert list((await store.journal("run")).items()) == [("hold", "1"), ("charge", "2")]
        done = await store.get_task("done")
        times = done.created_at, done.updated_at
        assert done == Task(
            "done", "ann", "export", '{"n":1}', "completed", "Done ✓", '{"rows":3}', 5e9, *times, 1, 1, 0
        )
        assert await store.overdue_tasks(10) == ["waiting"]
        with pytest.raises(TooManyTasks):
            await create(store, "fourth", per_owner=3)
        claims = await store.claim_tasks(["export"], 10, 10)
        assert [(task.id, task.crashes, journal) for task, _, journal in claims] == [
            ("crashed", 1, {"hold": "crashed"}),
            ("queued", 0, {"hold": "queued"}),
        ]


async def test_a_migrated_file_has_the_same_tables_as_a_new_one(path, tmp_path):
    with outsider(path) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text(encoding="utf-8"))
    layouts = []
    for file in (path, tmp_path / "new.db"):
        async with opened(file):
            with outsider(file) as database:
                rows = database.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")
                layouts.append({" ".join(sql.split()) for (sql,) in rows})
    assert layouts[0] == layouts[1]


async def test_a_migration_runs_once_and_a_failed_one_changes_nothing(path, monkeypatch):
    async with opened(path) as store:
        await store.add("keys", "k", "a", None)
    current, step = schema.MIGRATIONS, "UPDATE records SET value = value || '+'"
    monkeypatch.setattr(schema, "MIGRATIONS", (*current, (step, "DROP TABLE missing")))
    assert "missing" in await refusal(path)
    monkeypatch.setattr(schema, "MIGRATIONS", (*current, (step,)))
    async with opened(path), opened(path) as store:
        assert await store.get("keys", "k") == "a+"


async def test_a_newer_format_is_refused_and_left_untouched(path):
    async with opened(path):
        pass
    with outsider(path) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    assert "format 99, newer" in await refusal(path)
    assert path.read_bytes() == before


async def test_a_file_that_a_newer_version_migrates_is_written_no_more(path):
    async with opened(path) as store:
        with outsider(path) as database:
            database.execute("PRAGMA user_version = 99")
        for attempt in (store.ping(), store.add("keys", "k", "x", None)):
            with pytest.raises(StoreError, match="newer"):
                await attempt
        assert await store.get("keys", "k") is None


async def test_another_programs_database_is_left_untouched(path):
    with outsider(path) as database:
        database.execute("CREATE TABLE orders (id)")
    before = path.read_bytes()
    assert "another program" in await refusal(path)
    assert path.read_bytes() == before


async def test_a_file_that_is_no_database_is_left_untouched(path):
    path.write_text("notes\n" * 100)
    assert "damaged" in await refusal(path)
    assert path.read_text() == "notes\n" * 100


async def test_a_damaged_table_is_reported_by_reads_and_writes(path):
    async with opened(path) as store:
        await store.add("keys", "k", "x", None)
    with outsider(path) as database:
        [(page,)] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'records'")
        [(size,)] = database.execute("PRAGMA page_size")
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    async with opened(path) as store:
        for attempt in (store.get("keys", "k"), store.add("keys", "new", "x", None)):
            with pytest.raises(StoreError, match="damaged"):
                await attempt


async def test_a_path_that_cannot_be_a_file_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    assert "MCP_STORE_URL" in await refusal(tmp_path / "file" / "store.db")
    assert "MCP_STORE_URL" in await refusal(tmp_path)


async def test_a_read_only_database_refuses_writes_and_keeps_its_data(path):
    async with opened(path) as store:
        await store.add("keys", "k", "kept", None)
    # Permissions do not bind root. A higher write version in the header makes it read-only for anyone.
    with path.open("r+b") as file:
        file.seek(18)
        file.write(b"\x03")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="read-only"):
        async with opened(path) as store:
            await store.add("keys", "new", "x", None)
    assert path.read_bytes() == before


@posix
async def test_a_full_disk_refuses_writes_until_there_is_room(path):
    code = f"""
import asyncio, resource
from ferrule.errors import StoreError
from ferrule.store import store_for

async def main():
    store = store_for("sqlite:///{path}", "desk")
    await store.open()
    await store.add("keys", "before", "kept", None)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, usual[1]))
    try:
        await store.add("keys", "refused", "x" * 2_000_000, None)
    except StoreError as error:
        for _ in range(2):
            assert "full" in str(*await asyncio.gather(store.ping(), return_exceptions=True))
        print(error, await store.get("keys", "before"))
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    await store.ping()
    await store.add("keys", "after", "x" * 2_000_000, None)
    await store.close()

asyncio.run(main())
"""
    printed = subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "full" in printed
    assert printed.endswith("kept\n")
    async with opened(path) as store:
        assert [bool(await store.get("keys", key)) for key in ("before", "refused", "after")] == [
            True,
            False,
            True,
        ]


@posix
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
@pytest.mark.parametrize("replaced", [False, True])
async def test_a_file_that_is_gone_acknowledges_no_write(path, suffix, replaced):
    async with opened(path) as store:
        await create(store, "before")
        file = Path(f"{path}{suffix}")
        file.rename(f"{path}.moved")
        if replaced:
            file.touch()
        for attempt in (create(store, "lost"), store.ping()):
            with pytest.raises(StoreError, match="deleted, moved or replaced"):
                await attempt
        os.replace(f"{path}.moved", file)
        await store.ping()
        assert [task.id for task in await listed(store)] == ["before"]


async def test_while_another_process_writes_reads_go_on_and_writes_wait(path):
    async with opened(path) as store:
        await create(store, "t")
        with outsider(path) as database:
            database.execute("BEGIN IMMEDIATE")
            adding = asyncio.create_task(store.add("keys", "k", "x", None))
            async with opened(path) as second:
                assert (await second.get_task("t")).id == (await store.get_task("t")).id
            assert await claimed_ids(store, tools=("idle",)) == []
            assert await store.sweep() == 0
            assert not adding.done()
        assert await adding == "x"


async def test_a_lock_that_lasts_is_reported_and_nothing_is_written(path, impatient):
    async with opened(path) as store:
        with outsider(path) as database:
            database.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreUnavailable, match="locked"):
                await store.add("keys", "k", "refused", None)
        assert await store.add("keys", "k", "later", None) == "later"


async def test_opening_may_be_tried_again_after_a_lock(path, impatient):
    store = store_for(f"sqlite:///{path}", "desk")
    with outsider(path) as database:
        database.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreUnavailable, match="locked"):
            await store.open()
    await store.open()
    assert await store.add("keys", "k", "x", None) == "x"
    await store.close()


async def test_closing_finishes_waiting_writes_and_refuses_later_ones(path):
    async with opened(path) as store:
        adding = [asyncio.create_task(store.add("keys", str(n), "x", None)) for n in range(600)]
        await asyncio.sleep(0)
    assert await asyncio.gather(*adding) == ["x"] * 600
    with pytest.raises(StoreUnavailable, match="not open"):
        await store.add("keys", "late", "x", None)
    assert [file.name for file in path.parent.iterdir()] == ["store.db"]


async def test_a_shared_instance_stays_open_for_its_last_user(path):
    store = store_for(f"sqlite:///{path}", "desk")
    await asyncio.gather(store.open(), store.open())
    with pytest.raises(StoreError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, store.open())
    await store.close()
    assert await store.add("keys", "k", "x", None) == "x"
    await store.close()

    async def let_go():
        return not Path(f"{path}-wal").exists()

    await eventually(let_go)


async def test_a_write_that_fails_midway_spares_the_rest_of_its_batch(path):
    async with opened(path) as store:
        good, bad = await asyncio.gather(
            create(store, "good"), create(store, "bad", journal={"k": "\ud83d"}), return_exceptions=True
        )
        assert isinstance(bad, UnicodeError)
        assert await listed(store) == [good]
