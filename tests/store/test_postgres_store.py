"""What is particular to PostgreSQL: PgQueuer's jobs, shared databases, odd text and cost at scale."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import asyncpg
import psycopg
import pytest

from ferrule.errors import StoreError
from ferrule.store import Event, LeaseLost, Task, store_for
from ferrule.store.postgres.jobs import Jobs
from ferrule.store.postgres.schema import schema_name
from ferrule.testing.contract.base import (
    BRIEF,
    claim_one,
    claimed_ids,
    create,
    eventually,
    listed,
    move,
    sweep_all,
)
from ferrule.testing.contract.waiting import park
from tests.support.postgres import cluster_or_skip

pytestmark = pytest.mark.anyio

FORMAT_1 = Path(__file__).parent / "postgres_format_1.sql"


@pytest.fixture(scope="module")
def postgres():
    with cluster_or_skip() as running:
        yield running


@pytest.fixture
def url(postgres):
    return postgres.database()


@pytest.fixture
async def opened(url):
    async with contextlib.AsyncExitStack() as stack:

        async def start(app_name="desk", url=url):
            store = store_for(url, app_name)
            stack.push_async_callback(store.close)
            await store.open()
            return store

        yield start


async def take_over(store, seconds):
    [claim] = await eventually(lambda: store.claim_tasks(["export"], 1, seconds))
    return claim


@pytest.mark.parametrize("late", ["completed", "input_required", "release", "renew"])
async def test_a_woken_worker_cannot_strand_a_task_whose_successor_dies(opened, late):
    frozen, successor, third = await opened(), await opened(), await opened()
    await create(frozen, "t")
    stale = (await claim_one(frozen, BRIEF)).lease
    await take_over(successor, BRIEF)

    if late == "release":
        await frozen.release(stale, delay=3600)
    elif late == "renew":
        assert await frozen.renew([stale], 3600) == [stale]
    else:
        with pytest.raises(LeaseLost):
            await move(frozen, "t", late, lease=stale)

    task = (await take_over(third, 3600)).task
    assert (task.status, task.attempts, task.crashes) == ("working", 3, 2)


async def test_a_takeover_between_the_read_and_the_write_refuses_the_write(opened, postgres, url):
    store = await opened()
    await create(store, "t")
    claim = await claim_one(store, 0)

    def finish_after_freezing(task, now):
        postgres.sql(f"UPDATE {store.schema}.tasks SET token = 'of a successor'", url)
        return replace(task, status="completed")

    with pytest.raises(LeaseLost):
        await store.update_task("t", finish_after_freezing, claim.lease)
    assert (await take_over(store, 3600)).task.status == "working"


async def test_claims_that_overlap_a_failure_and_its_retry_do_not_strand_the_task(opened, monkeypatch):
    store, worker = await opened(), await opened()
    home, apply = asyncio.get_running_loop(), store._jobs.apply

    def claim():
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(claimed_ids(worker), home))

    async def claim_before_the_job_ends(connection, reply):
        await claim()
        return await apply(connection, reply)

    async def claim_before_the_commit(connection, reply):
        result = await apply(connection, reply)
        await claim()
        return result

    await create(worker, "t")
    monkeypatch.setattr(store._jobs, "apply", claim_before_the_job_ends)
    await move(store, "t", "failed")
    await create(worker, "other")
    monkeypatch.setattr(store._jobs, "apply", claim_before_the_commit)
    await move(store, "t", "working")
    assert await claimed_ids(worker) == ["t"]


async def test_a_job_and_its_task_are_stored_together_or_not_at_all(opened, postgres, url):
    store = await opened()
    postgres.sql(f"ALTER TABLE {store.schema}.tasks ADD CHECK (id <> 'refused')", url)
    await create(store, "kept")
    with pytest.raises(StoreError):
        await create(store, "refused")
    jobs = f"SELECT entrypoint, convert_from(payload, 'UTF8') FROM {store.schema}.pgqueuer"
    assert postgres.sql(jobs, url) == "export|kept"


async def test_a_cancelled_task_loses_its_job_whether_or_not_a_worker_holds_it(opened, postgres, url):
    store = await opened()
    for name in ("held", "released", "queued", "kept"):
        await create(store, name)
    _, released = await store.claim_tasks(["export"], 2, 3600)
    await store.release(released.lease, 3600)
    await asyncio.gather(*(move(store, name, "cancelled") for name in ("held", "released", "queued")))
    assert postgres.sql(f"SELECT dedupe_key FROM {store.schema}.pgqueuer", url) == "kept"


async def test_a_bad_call_does_not_fail_those_that_share_its_commit(opened):
    store = await opened()
    calls = (create(store, name, owner=name) for name in ("a", "nul \0", "c"))
    first, bad, last = await asyncio.gather(*calls, return_exceptions=True)
    assert (first.id, type(bad), last.id) == ("a", StoreError, "c")
    assert await claimed_ids(store) == ["a", "c"]


async def test_concurrent_writes_share_commits_and_never_deadlock(opened, postgres, url):
    one, other, third = await opened(), await opened(), await opened()
    names = [str(number) for number in range(200)]
    await asyncio.gather(*(create(one, name) for name in names))
    assert int(postgres.sql(f"SELECT count(DISTINCT created_at) FROM {one.schema}.tasks", url)) < 10
    leases = [claim.lease for claim in await one.claim_tasks(["export"], 200, 3600)]
    await asyncio.gather(
        *(move(one, name, "completed") for name in names),
        *(move(other, name, "cancelled") for name in reversed(names)),
        *(third.renew(leases[::step], 3600) for step in (1, -1) * 3),
    )
    assert postgres.sql("SELECT sum(deadlocks) FROM pg_stat_database") == "0"
    assert await one.queue_stats() == (0, 0, 0, 0)


async def test_nothing_is_left_in_any_table_once_tasks_expire(opened, postgres, url):
    store = await opened()
    await create(store, "long", journal={f"step {n}": "x" for n in range(12_000)})
    await create(store, "retried", owner="bob")
    for claim in await store.claim_tasks(["export"], 2, 3600):
        await store.release(claim.lease)
        await move(store, claim.task.id, "completed", ttl=0)
    await store.sweep()
    assert int(postgres.sql(f"SELECT count(*) FROM {store.schema}.journals", url)) > 0, "not a bounded batch"
    postgres.sql(f"UPDATE {store.schema}.events SET sent_at = sent_at - interval '1 minute'", url)
    await sweep_all(store)

    tables = postgres.sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{store.schema}'", url).split()
    rows = postgres.sql(";".join(f"SELECT '{t}' FROM {store.schema}.{t}" for t in tables), url)
    assert {"pgqueuer_log", "pgqueuer_statistics"} <= set(tables)
    assert rows.split() == ["meta"]


async def test_an_idle_claim_writes_nothing(opened, postgres, url):
    store = await opened()
    await create(store, "held")
    await claim_one(store)
    await create(store, "for another replica", tool="import")
    next_writer = "SELECT pg_snapshot_xmax(pg_current_snapshot())"
    before = postgres.sql(next_writer)
    assert await claimed_ids(store) == []
    assert postgres.sql(next_writer) == before


async def test_pgqueuer_finds_its_schema_whole_and_mends_it(opened, postgres, url):
    schema = (await opened()).schema
    indexes = "SELECT indexdef FROM pg_indexes WHERE tablename = 'pgqueuer' ORDER BY 1"
    whole = postgres.sql(indexes, url)
    postgres.sql(
        f"DROP INDEX {schema}.pgqueuer_ep_ea_idx; DROP FUNCTION {schema}.fn_pgqueuer_changed CASCADE", url
    )
    await opened()
    assert postgres.sql(indexes, url) == whole
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        assert (await Jobs(schema).queries(connection).plan_upgrade()).statements == ()


async def test_an_uncommitted_writer_holds_up_no_other(opened, url):
    store = await opened()
    await create(store, "first")
    call = json.dumps([{"id": "held", "owner": "ann", "tool": "export", "request": "", "detail": ""}])
    async with await psycopg.AsyncConnection.connect(url) as frozen:
        await frozen.execute(f"SELECT {store.schema}.create_tasks(%s, 10000, 10000, NULL, NULL)", [call])
        await create(store, "second")
        claims = await store.claim_tasks(["export"], 5, 3600)
        assert await store.renew([claim.lease for claim in claims], 3600) == []
        for claim in claims:
            await move(store, claim.task.id, "completed", lease=claim.lease)
        await frozen.rollback()
    assert [claim.task.id for claim in claims] == ["first", "second"]


async def test_a_signal_wakes_more_tasks_than_one_transaction_takes(opened):
    store = await opened()
    names = [str(number) for number in range(1100)]
    await asyncio.gather(*(create(store, name) for name in names))
    await asyncio.gather(*(park(store, name, signals={"go": 0}) for name in names))
    await store.add_signal("go", "k", "1", 3600)
    await sweep_all(store)
    assert await store.queue_depth() == 1100


async def test_apps_share_a_database_and_see_nothing_of_each_other(opened, postgres, url):
    names = ["desk", "Desk", "de-sk", "de_sk", "'; DROP SCHEMA public; --", "сайт", "x" * 99, "x" * 100]
    first, *others = [await opened(name) for name in names]
    heard = []
    async with others[0].listen(heard.append):
        await create(first, "t")
        await first.add("keys", "k", "v", None)
        await others[0].publish(Event("own"))
        await eventually(lambda: asyncio.sleep(0, heard))
    assert heard == [Event("own")]
    for other in others:
        assert (await other.get("keys", "k"), await claimed_ids(other)) == (None, [])
    assert postgres.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", url) == "0"


async def test_replicas_that_start_together_migrate_once(opened, postgres, url):
    postgres.sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_isolation = serializable")
    stores = await asyncio.gather(*(opened() for _ in range(8)))
    assert {store.id for store in stores} == {postgres.sql(f"SELECT id FROM {stores[0].schema}.meta", url)}


async def test_a_role_that_cannot_create_schemas_is_told_which_one_it_needs(opened, postgres, url):
    postgres.sql("CREATE ROLE limited LOGIN PASSWORD 'p@ss/word'")
    limited = re.sub("//.*@", "//limited:p%40ss%2Fword@", url)
    with pytest.raises(StoreError, match="permission denied") as refusal:
        await opened(url=limited)
    schema = re.search(r"ferrule_desk_\w+", str(refusal.value))[0]
    postgres.sql(f"CREATE SCHEMA {schema} AUTHORIZATION limited", url)
    assert (await create(await opened(url=limited), "t")).status == "working"


def test_pgqueuers_variables_are_ignored(postgres, url, monkeypatch):
    for name in ("PGQUEUER_PREFIX", "PGQUEUER_SCHEMA", "QUEUE_TABLE", "CHANNEL", "FUNCTION"):
        monkeypatch.setenv(name, "not a name")
    monkeypatch.setenv("DURABILITY", "volatile")
    script = "s = store_for(sys.argv[1], 'desk')\nasync def main(): await s.open(); await s.close()"
    imports = "import asyncio, sys\nfrom ferrule.store import store_for"
    subprocess.run([sys.executable, "-c", f"{imports}\n{script}\nasyncio.run(main())", url], check=True)
    assert postgres.sql("SELECT relpersistence FROM pg_class WHERE relname = 'pgqueuer'", url) == "p"


@pytest.mark.parametrize("package", ["psycopg", "pgqueuer"])
def test_a_missing_extra_is_named(package):
    script = f"import sys; sys.modules['{package}'] = None; import ferrule.store as s; "
    script += "s.store_for('postgresql://127.0.0.1:1/db', 'desk')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.search(rf"SettingsError: .*{package}.*ferrule\[postgres\]", done.stderr)


async def test_a_newer_format_is_refused(opened, postgres, url):
    postgres.sql(f"UPDATE {(await opened()).schema}.meta SET format = 3", url)
    with pytest.raises(StoreError, match=r"format 3.*Upgrade Ferrule"):
        await opened()


async def test_data_in_format_1_is_carried_on(opened, postgres, url):
    postgres.sql(FORMAT_1.read_text("utf-8"), url)
    store = await opened()
    claims = await store.claim_tasks(["export"], 10, 3600)
    assert [(claim.task.id, claim.task.crashes, claim.journal) for claim in claims] == [
        ("abandoned", 1, {"step:hold": "41"}),
        ("queued", 0, {}),
    ]
    assert (await store.get_task("done")).detail == '{"result": 42}'
    assert await store.get("keys", "sealing") == "kept"
    assert (await create(store, "new")).status == "working"


async def test_a_replica_of_format_1_records_its_step_and_is_then_told_to_upgrade(opened, postgres, url):
    postgres.sql(FORMAT_1.read_text("utf-8"), url)
    schema = schema_name("desk")
    old = await asyncpg.connect(url)
    try:
        [(task_id, token, _)] = await old.fetch(f"SELECT * FROM {schema}.claim_tasks('{{export}}', 1, 3600)")
        for name, status, detail in [
            ("parked", "input_required", "{}"),
            ("errored", "completed", json.dumps({"result": {"text": "\0", "isError": True}})),
        ]:
            given = "$1, 'bob', 'export', '{}', NULL, '{}', NULL, '{}', '{}', 9, 9"
            await old.execute(f"SELECT {schema}.create_task({given})", name)
            change = f"{schema}.update_task(id, 0, NULL, job, $2, NULL, $3, 5e9, 1)"
            await old.execute(f"SELECT {change} FROM {schema}.tasks WHERE id = $1", name, status, detail)
        store = await opened()
        assert await old.fetchval(f"SELECT {schema}.append($1, $2, '{{last}}', '{{1}}')", task_id, token)
        for call in (
            "epoch()",
            "claim_tasks('{export}', 1, 1)",
            "renew('{}', '{}', 1)",
            "get_task('done', 1)",
        ):
            with pytest.raises(asyncpg.CannotConnectNowError, match="Upgrade this replica"):
                await old.fetch(f"SELECT * FROM {schema}.{call}")
    finally:
        await old.close()
    assert (await store.journal(task_id))["last"] == "1"
    assert (await store.queue_stats())[2:] == (1, 1)
    await move(store, "parked", "working")
    assert set(await claimed_ids(store)) == {"queued", "parked"}, "the old replica's lease still stands"


async def test_a_migrated_schema_is_like_a_new_one(opened, postgres, url):
    schema = (await opened()).schema
    stored = postgres.database()
    postgres.sql(FORMAT_1.read_text("utf-8"), stored)
    await opened(url=stored)
    definitions = f"""
        SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = '{schema}'::regnamespace
        AND prosrc NOT LIKE '%Upgrade this replica%' ORDER BY 1;
        SELECT indexdef FROM pg_indexes WHERE schemaname = '{schema}' ORDER BY 1;
        SELECT table_name, column_name, udt_name, is_nullable FROM information_schema.columns
        WHERE table_schema = '{schema}' ORDER BY 1, 2"""
    assert postgres.sql(definitions, url) == postgres.sql(definitions, stored)


async def test_text_that_postgresql_dislikes(opened):
    store = await opened()
    value = json.dumps("nul \0, half a pair \ud83d" * 10_000)
    long = "".join(map(str, range(10_000)))
    await store.create_task(
        Task("t", long, "export", value, detail=value), {long: value}, per_owner=1, total=1
    )
    task = (await claim_one(store)).task
    assert (task.request, task.detail, await store.journal("t")) == (value, value, {long: value})
    assert await store.add("codes", f"\0{long}", value, None) == value
    for odd in ("t\0", "t\ud83d"):
        assert (await store.get_task(odd), await store.journal(odd)) == (None, {})


async def test_turns_go_on_past_the_range_of_a_priority(opened, postgres, url):
    store = await opened()
    postgres.sql(f"SELECT setval('{store.schema}.claimed_turn', 2147483646)", url)
    for name in "abc":
        await create(store, name)
    assert sorted(await claimed_ids(store)) == ["a", "b", "c"]


async def test_the_rows_read_do_not_grow_with_60_000_tasks(opened, postgres, url):
    store = await opened()

    async def use(name):
        await create(store, name, "bob")
        [claim] = await store.claim_tasks(["export"], 1, 3600, skip_owners=["ann"])
        await store.claim_tasks(["export", "import"], 1, 3600)
        await store.claim_tasks(["export"], 1, 3600, caps={"export": 50})
        await store.append(claim.lease, {"hold": "1"})
        await store.renew([claim.lease], 3600)
        await park(store, name, 3600, {name: 0}, lease=claim.lease)
        await store.add_signal(name, "k", "1", 3600)
        await move(store, name, "failed")
        for filters in (
            {},
            {"owners": ["bob"]},
            {"tool": "import"},
            {"failed": True},
            {"status": "cancelled"},
        ):
            await listed(store, limit=1, **filters)
        await store.overdue_tasks(10), await store.queue_stats(), await store.sweep()
        await store.unclaimed_tasks(["export"], 1, 10)

    # The statistics, and the plans of the store's one session, are made for empty tables and then kept.
    setup = f"SET search_path = {store.schema}; SET synchronous_commit = off;"
    manual = "".join(
        f"ALTER TABLE {table} SET (autovacuum_enabled = off);" for table in ("tasks", "pgqueuer")
    )
    postgres.sql(f"{setup} {manual} VACUUM ANALYZE", url)
    await use("first")
    fill = f"""{setup}
        INSERT INTO pgqueuer (priority, status, entrypoint, payload, dedupe_key)
        SELECT -n, 'queued', 'export', convert_to(n::text, 'UTF8'), n FROM generate_series(1, 20000) n;
        INSERT INTO tasks (
            id, owner, owner_digest, tool, request, status, detail, expires_at, created_at, updated_at, turn,
            free_at, due_at
        ) SELECT n, 'ann', digest('ann'), 'export', '', (ARRAY['working', 'waiting', 'completed'])[kind], '',
            after(3600), n, n, CASE kind WHEN 1 THEN n END, CASE kind WHEN 1 THEN n END,
            CASE kind WHEN 2 THEN after(3600) END
        FROM generate_series(1, 60000) n, LATERAL (SELECT (n + 19999) / 20000 AS kind) AS k"""
    await asyncio.to_thread(postgres.sql, fill, url)
    await use("last")
    await store.close()

    # A session reports its figures as it ends.
    others = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'ferrule'"
    await eventually(lambda: asyncio.sleep(0, postgres.sql(others) == "0"))
    read = """SELECT indexrelname, idx_tup_read FROM pg_stat_user_indexes WHERE idx_tup_read > 0
        UNION ALL SELECT relname, seq_tup_read FROM pg_stat_user_tables"""
    rows = dict(line.split("|") for line in postgres.sql(read, url).split())
    assert int(rows["tasks_pkey"]) > 0
    assert {name: count for name, count in rows.items() if int(count) > 500} == {}
