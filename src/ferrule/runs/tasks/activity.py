"""What workers tell operators: that they are alive, and how much they did in each minute.

A worker counts in memory and stores its figures with its heartbeat, so a task costs no further write.
"""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from ferrule.caller import ANONYMOUS
from ferrule.errors import StoreError
from ferrule.store import Store, Task

logger = logging.getLogger("ferrule.tasks")

MINUTES = 60
"""How far back the figures go."""
IDLE_SECONDS = 30
"""The time between the heartbeats of a worker that has nothing new to say."""

_BUSY_SECONDS = 2
_LAST_WRITE_SECONDS = 1
_WORKERS, _FIGURES = "workers", "worker-figures"
_PAGE = 500


@dataclasses.dataclass(slots=True)
class Figures:
    """One minute's work."""

    finished: int = 0
    failed: int = 0
    """Among those finished. A tool error counts."""
    started: int = 0
    waited: float = 0
    """The seconds that those started spent in the queue, in all."""


def tenant_of(owner: str) -> str | None:
    """The tenant in a task's `owner`."""
    return None if owner == ANONYMOUS else json.loads(owner)[2]


class Activity:
    """One worker's figures and heartbeat. `state` gives what else operators see of the worker."""

    def __init__(self, store: Callable[[], Awaitable[Store]], state: Callable[[], dict[str, Any]]) -> None:
        self._store = store
        self._state = state
        self._id = secrets.token_hex(4)
        self._minutes: defaultdict[int, defaultdict[str, Figures]] = defaultdict(lambda: defaultdict(Figures))
        """By minute and owner."""
        self._unwritten: set[int] = set()
        self._finished = 0
        self._announced = False

    def started(self, task: Task) -> None:
        """Count a claim. Only a task's first says how long the queue is."""
        if task.attempts == 1:
            figures = self._now(task)
            figures.started += 1
            figures.waited += max(time.time() - task.created_at, 0)

    def ended(self, task: Task) -> None:
        """Count a task that this worker has completed or failed."""
        figures = self._now(task)
        figures.finished += 1
        figures.failed += task.status == "failed" or task.errored
        self._finished += 1

    @contextlib.asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        """Send heartbeats during the block, and the last figures after it."""
        beating = asyncio.create_task(self._beat())
        try:
            yield
        finally:
            beating.cancel()
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                await self._write_figures()
                if self._announced:
                    await (await self._store()).take(_WORKERS, self._id)

    def _now(self, task: Task) -> Figures:
        self._unwritten.add(minute := int(time.time() // 60))
        return self._minutes[minute][task.owner]

    async def _beat(self) -> None:
        fixed = {"id": self._id, "host": socket.gethostname(), "pid": os.getpid(), "started_at": time.time()}
        said, said_at = None, 0.0
        while True:
            await asyncio.sleep(_BUSY_SECONDS)
            state, now = {**fixed, **self._state(), "finished": self._finished}, time.time()
            try:
                await self._write_figures()
                if state != said or now - said_at >= IDLE_SECONDS:
                    self._announced = True
                    await self._put(_WORKERS, self._id, {**state, "seen_at": now}, 3 * IDLE_SECONDS)
                    said, said_at = state, now
            except StoreError as error:
                logger.debug("The worker's heartbeat was not stored: %s", error)
                self._forget_before(now // 60 - MINUTES)

    async def _write_figures(self) -> None:
        for minute in sorted(self._unwritten):
            self._unwritten.discard(minute)
            tenants: defaultdict[str, Figures] = defaultdict(Figures)
            for owner, figures in self._minutes[minute].items():
                with contextlib.suppress(ValueError):
                    _add(tenants[tenant_of(owner) or ""], *dataclasses.astuple(figures))
            value = [minute, {tenant: dataclasses.astuple(each) for tenant, each in tenants.items()}]
            try:
                await self._put(_FIGURES, f"{minute}-{self._id}", value, 60 * (MINUTES + 1))
            except BaseException:
                self._unwritten.add(minute)
                raise
        self._forget_before(min([*self._unwritten, time.time() // 60]))

    def _forget_before(self, first: float) -> None:
        for minute in [minute for minute in self._minutes if minute < first]:
            del self._minutes[minute]
            self._unwritten.discard(minute)

    async def _put(self, space: str, key: str, value: object, ttl: float) -> None:
        store, text = await self._store(), json.dumps(value)
        # An older store cannot list records, so nobody could read these.
        if store.interface_version > 1 and (old := await store.add(space, key, text, ttl)) != text:
            await store.swap(space, key, old, text, ttl)


async def live_workers(store: Store) -> list[dict[str, Any]]:
    """The last heartbeat of each worker, oldest worker first."""
    return sorted([each async for each in _values(store, _WORKERS)], key=lambda each: each["started_at"])


async def recent_figures(store: Store, tenant: str | None) -> dict[int, Figures]:
    """All workers' figures by minute since the epoch, oldest first: one tenant's, or with None everyone's."""
    now = int(time.time() // 60)
    minutes = {minute: Figures() for minute in range(now - MINUTES + 1, now + 1)}
    async for minute, tenants in _values(store, _FIGURES):
        for name, numbers in tenants.items():
            if minute in minutes and tenant in (None, name):
                _add(minutes[minute], *numbers)
    return minutes


def _add(total: Figures, finished: int, failed: int, started: int, waited: float) -> None:
    total.finished += finished
    total.failed += failed
    total.started += started
    total.waited += waited


async def _values(store: Store, space: str) -> AsyncIterator[Any]:
    after = ""
    while store.interface_version > 1 and (page := await store.list_records(space, after, _PAGE)):
        after = page[-1][0]
        for _, text in page:
            yield json.loads(text)
