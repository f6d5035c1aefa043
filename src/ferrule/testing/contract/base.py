"""Fixtures and shorthand for the contract's tests."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import pytest

from ferrule.store import Claim, Lease, Status, Store, Task

T = TypeVar("T")
MakeStore = Callable[[], Store]

BRIEF = 0.02
LONG = 3600.0


@pytest.mark.anyio
class Fixtures:
    """The stores that each test is given."""

    @pytest.fixture
    def anyio_backend(self) -> str:
        """Stores run on asyncio."""
        return "asyncio"

    @pytest.fixture
    async def store(self, make_store: MakeStore) -> AsyncIterator[Store]:
        """An open store with no data."""
        store = make_store()
        await store.open()
        yield store
        await store.close()

    @pytest.fixture
    async def other(self, make_store: MakeStore) -> AsyncIterator[Store]:
        """The same data, as a second process sees it."""
        store = make_store()
        await store.open()
        yield store
        await store.close()


class Version2(Fixtures):
    """Its tests are skipped for a store of interface version 1."""

    @pytest.fixture(autouse=True)
    def _needs_version_2(self, request: pytest.FixtureRequest, make_store: MakeStore) -> None:
        added = any(request.function.__name__ in vars(part) for part in Version2.__subclasses__())
        if added and make_store().interface_version < 2:
            pytest.skip("The store's interface_version is 1.")


async def eventually(check: Callable[[], Awaitable[T | None]]) -> T:
    """Repeat a check until it gives something true."""
    async with asyncio.timeout(30):
        while not (value := await check()):
            await asyncio.sleep(0.01)
    return value


async def let_brief_pass(store: Store) -> None:
    """Wait until `BRIEF` has passed on the store's own clock."""
    await store.add("clock", "tick", "x", BRIEF)
    async with asyncio.timeout(30):
        while await store.get("clock", "tick"):
            await asyncio.sleep(BRIEF)


async def sweep_all(store: Store) -> None:
    """Sweep until nothing is left."""
    async with asyncio.timeout(60):
        while await store.sweep():
            pass


async def race(store: Store, other: Store, call: Callable[[Store, int], Awaitable[T]]) -> list[T]:
    """Make 16 calls at once, half on each store."""
    return await asyncio.gather(*(call(each, n) for n, each in enumerate([store, other] * 8)))


async def create(
    store: Store,
    task_id: str,
    owner: str = "ann",
    tool: str = "export",
    journal: Mapping[str, str] | None = None,
    per_owner: int = 10_000,
    total: int = 10_000,
) -> Task:
    """Create a task."""
    task = Task(task_id, owner, tool, '{"arguments": {}}')
    return await store.create_task(task, journal or {}, per_owner=per_owner, total=total)


async def claim_one(store: Store, seconds: float = LONG) -> Claim:
    """Claim the one next task of the tool `export`."""
    [claim] = await store.claim_tasks(["export"], 1, seconds)
    return claim


async def claimed_ids(store: Store, limit: int = 100, tools: tuple[str, ...] = ("export",)) -> list[str]:
    """Claim tasks for a long time."""
    return [claim.task.id for claim in await store.claim_tasks(tools, limit, LONG)]


async def lock(store: Store, run_id: str = "run", seconds: float = LONG, ttl: float = LONG) -> Lease:
    """Lease a run that is free."""
    lease = await store.lock_run(run_id, seconds, ttl)
    assert lease is not None
    return lease


async def move(
    store: Store, task_id: str, status: Status, ttl: float = LONG, lease: Lease | None = None
) -> Task:
    """Give a task a status, and an expiry in `ttl`."""
    task = await store.update_task(
        task_id, lambda task, now: replace(task, status=status, expires_at=now + ttl), lease
    )
    assert task is not None
    return task


async def listed(store: Store, **filters: Any) -> list[Task]:
    """List tasks, with defaults for the filters."""
    return await store.list_tasks(**{"owners": None, "status": None, "before": None, "limit": 100, **filters})
