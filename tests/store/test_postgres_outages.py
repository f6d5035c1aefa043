"""The store while its database is down, silent or wrongly named, and afterwards."""

import asyncio
import logging
import traceback

import psutil
import pytest

from ferrule.errors import SettingsError, StoreError, StoreUnavailable
from ferrule.store import Event, store_for
from ferrule.testing.contract.base import claim_one, claimed_ids, create, move
from tests.support.postgres import PASSWORD, cluster_or_skip

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def cluster():
    with cluster_or_skip() as running:
        yield running


@pytest.fixture
def postgres(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    yield cluster
    cluster.thaw()
    if not cluster.running:
        cluster.start()
    assert not [record for record in caplog.get_records("call") if PASSWORD in record.getMessage()]


@pytest.fixture
async def store(postgres, request):
    store = store_for(postgres.url, request.node.name)
    await store.open()
    yield store
    await store.close()


async def test_work_and_events_go_on_after_a_crash(postgres, store):
    await create(store, "running")
    claim = await claim_one(store)
    await store.append(claim.lease, {"hold": "1"})
    await create(store, "queued")
    heard = asyncio.Queue()
    async with store.listen(heard.put_nowait):
        postgres.crash()
        for call in (store.ping(), claimed_ids(store), create(store, "refused")):
            with pytest.raises(StoreUnavailable, match="PostgreSQL"):
                await call
        await asyncio.to_thread(postgres.start)

        assert await heard.get() == Event("resync")
        assert await claimed_ids(store) == ["queued"]
        assert await store.journal("running") == {"hold": "1"}
        await move(store, "running", "completed", lease=claim.lease)
        assert await heard.get() == Event("task", "running")


async def test_opening_and_listening_may_begin_while_the_database_is_down(postgres, store):
    late = store_for(postgres.url, "late")
    postgres.crash()
    with pytest.raises(StoreUnavailable, match="refused"):
        await late.open()
    heard = asyncio.Queue()
    async with store.listen(heard.put_nowait):
        await asyncio.to_thread(postgres.start)
        assert await heard.get() == Event("resync")
    await late.open()
    assert await late.add("keys", "k", "v", None) == "v"
    await late.close()


async def test_calls_to_a_silent_database_give_up(postgres, store):
    closing = store_for(postgres.url, "closing")
    await closing.open()
    await asyncio.gather(*(store.ping() for _ in range(4)))
    postgres.freeze()
    *errors, closed = await asyncio.gather(
        *(store.ping() for _ in range(30)),
        *(store.get_task(str(n)) for n in range(5000)),
        closing.close(),
        return_exceptions=True,
    )
    assert ({type(error) for error in errors}, closed) == ({StoreUnavailable}, None)
    postgres.thaw()
    assert (await create(store, "t")).status == "working"


async def test_connections_that_die_silently_are_replaced(postgres, store):
    heard = asyncio.Queue()
    await asyncio.gather(*(store.ping() for _ in range(8)))
    async with store.listen(heard.put_nowait):
        ours = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        pids = postgres.sql(f"SELECT pid FROM pg_stat_activity WHERE {ours}").split()
        backends = [psutil.Process(int(pid)) for pid in pids]
        try:
            for backend in backends:
                backend.suspend()
            with pytest.raises(StoreUnavailable, match="did not answer"):
                await store.ping()
            await asyncio.gather(*(store.ping() for _ in range(8)))
            assert await heard.get() == Event("resync")
            await store.publish(Event("after"))
            assert await heard.get() == Event("after")
        finally:
            for backend in backends:
                backend.resume()


async def test_a_demoted_server_is_left_for_one_that_takes_writes(postgres):
    url = postgres.database()
    name = url.rpartition("/")[2]
    store = store_for(url, "desk")
    await store.open()
    await store.close()
    postgres.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    await store.open()
    postgres.sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")
    with pytest.raises(StoreUnavailable, match="read-only"):
        await create(store, "t")
    assert (await create(store, "t")).status == "working"
    await store.close()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://ferrule:hunter2@{at}/postgres", "password authentication failed"),
        ("postgresql://ferrule@{at}/postgres?password=hunter2", "password authentication failed"),
        ("postgresql://ferrule:{password}@{at}/absent", '"absent" does not exist'),
        ("postgresql://ferrule:{password}@{at}/postgres?sslmode=require", "SSL"),
        ("postgresql://ferrule:{password}@{at}/postgres?sslmode=hunter2", "a value for sslmode"),
        ("postgresql://ferrule:{password}@{at}/postgres?keepalives=hunter2", "a value for keepalives"),
        ("postgresql://ferrule:{password}@{at}/postgres?connect_timeout=hunter2", "for connect_timeout"),
        ("postgresql://ferrule:{password}@{at}/postgres?channel_binding=require", "channel binding required"),
        ("postgresql://ferrule:{password}@{at}/postgres?ssl=true", "SSL was required"),
        ("postgresql://ferrule:hunter2@{at}/postgres?sslmode=verify-full", "SSL was required"),
        ("postgresql://ferrule:hunter2@{at}/postgres?sslmode=require&sslrootcert=/absent", "sslrootcert in"),
        ("postgresql://ferrule:hunter2@{at}/postgres?sslmod=require", "option 'sslmod'"),
        ("postgresql://ferrule:a@hunter2@{at}/postgres", "percent-encoded"),
        ("postgresql://ferrule:hunter2/a@{at}/postgres", "percent-encoded"),
        ("postgresql://ferrule:hunter2#a@{at}/postgres", "percent-encoded"),
        ("postgresql://ferrule:hunter2?a@{at}/postgres", "percent-encoded"),
        ("postgresql://ferrule:[hunter2@{at}/postgres", "percent-encoded"),
        ("postgresql://ferrule:hunter2@127.0.0.1:99999/postgres", "not a valid PostgreSQL URL"),
    ],
)
async def test_a_bad_url_gives_its_cause_and_not_its_password(postgres, url, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises((StoreError, SettingsError), match=cause) as caught:
        store = store_for(url.format(at=f"127.0.0.1:{postgres.port}", password=PASSWORD), "desk")
        try:
            await store.open()
        finally:
            await store.close()
    shown = "".join(traceback.format_exception(caught.value))
    assert "hunter2" not in shown
    assert PASSWORD not in shown


async def test_no_repr_has_the_password(store):
    parts = [store, *vars(store).values()]
    assert PASSWORD not in repr([(part, getattr(part, "__dict__", None)) for part in parts])
