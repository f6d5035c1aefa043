"""Keeps this process's leases alive, and makes every write under one check it."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn, TypeVar

from ferrule.errors import StoreError
from ferrule.runs.outcomes import HandOver
from ferrule.store import Lease, LeaseLost, Store

logger = logging.getLogger("ferrule.runs")

T = TypeVar("T")


async def retrying(operation: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Try a store operation until it works, or for `seconds`."""
    deadline, delay, failed = time.monotonic() + seconds, 0.05, False
    while True:
        try:
            return await operation()
        except StoreError as error:
            if time.monotonic() > deadline:
                raise
            if not failed:
                logger.error("Work waits for the store, which will be tried again: %s", error)
            failed = True
            await asyncio.sleep(delay := min(delay * 2, 1))


class HeldLease:
    """One lease. Writes wait out a store that is down for `patience` seconds, since work is at stake."""

    def __init__(self, store: Store, lease: Lease, seconds: float, since: float, patience: float) -> None:
        self.store = store
        self.lease = lease
        self.on_lost: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        self.renewed_at = since
        self._seconds = seconds
        self._patience = patience

    async def confirm(self) -> None:
        """Before a step: a process that was frozen must not start what its successor has done."""
        while not 0 <= (now := time.time()) - self.renewed_at < self._seconds * 2 / 3:
            if await self.write(lambda: self.store.renew([self.lease], self._seconds)):
                await self._lose()
            self.renewed_at = now

    async def append(self, entries: Mapping[str, str]) -> None:
        """Add to the journal."""
        await self.write(lambda: self.store.append(self.lease, entries))

    async def write(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run a store operation, or raise `HandOver`."""
        try:
            return await retrying(operation, self._patience)
        except LeaseLost:
            await self._lose()
        except StoreError as error:
            raise HandOver(error) from None

    async def _lose(self) -> NoReturn:
        await self.on_lost()
        raise HandOver

    async def release(self, delay: float = 0) -> None:
        """Give the lease up. A task can be claimed again after `delay`."""
        try:
            await self.store.release(self.lease, delay)
        except StoreError as error:
            logger.warning("A lease was left to run out: %s", error)


class LeaseRenewer:
    """Renews all the leases that this process holds, in one write."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._held: dict[Lease, HeldLease] = {}
        self._renewing: asyncio.Task[None] | None = None

    def hold(self, store: Store, lease: Lease, since: float, patience: float = math.inf) -> HeldLease:
        """`since` is the wall-clock time before the lease was asked for: that clock counts a suspend too."""
        held = self._held[lease] = HeldLease(store, lease, self.seconds, since, patience)
        if self._renewing is None or self._renewing.done():
            self._renewing = asyncio.create_task(self._renew(store))
        return held

    def drop(self, held: HeldLease) -> None:
        """Stop renewing a lease."""
        self._held.pop(held.lease, None)

    async def close(self) -> None:
        """Stop renewing."""
        if self._renewing is not None:
            self._renewing.cancel()
            await asyncio.wait([self._renewing])

    async def _renew(self, store: Store) -> None:
        delay = self.seconds / 4
        while True:
            await asyncio.sleep(delay)
            if not self._held:
                return
            batch, now = dict(self._held), time.time()
            try:
                lost = await store.renew(batch.keys(), self.seconds)
            except StoreError as error:
                logger.warning("Could not renew %d leases: %s", len(batch), error)
                delay = self.seconds / 10
                continue
            delay = self.seconds / 4
            gone = [batch.pop(lease) for lease in lost]
            for held in batch.values():
                held.renewed_at = now
            await asyncio.gather(*(held.on_lost() for held in gone if self._held.pop(held.lease, None)))
