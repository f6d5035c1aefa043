"""Keeps this process's leases alive, and makes every write under one check it."""

import asyncio
import logging
import math
import threading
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
    """Renews all the leases that this process holds, in one write.

    While something blocks the event loop a thread does it, until the loop has hung for `hang_seconds`.
    """

    def __init__(self, seconds: float, hang_seconds: float) -> None:
        self.seconds = seconds
        self._hang_seconds = hang_seconds
        self._standby: threading.Thread | None = None
        self._closed = threading.Event()
        self._held: dict[Lease, HeldLease] = {}
        self._renewing: asyncio.Task[None] | None = None

    def hold(self, store: Store, lease: Lease, since: float, patience: float = math.inf) -> HeldLease:
        """`since` is the wall-clock time before the lease was asked for: that clock counts a suspend too."""
        held = self._held[lease] = HeldLease(store, lease, self.seconds, since, patience)
        if self._renewing is None or self._renewing.done():
            self._renewing = asyncio.create_task(self._renew(store))
        if self._standby is None:
            loop = asyncio.get_running_loop()
            self._standby = threading.Thread(
                target=self._stand_by, args=(store, loop), name="ferrule-leases", daemon=True
            )
            self._standby.start()
        return held

    async def lock_run(self, store: Store, run_id: str, ttl: float) -> HeldLease:
        """Wait for a run's lease, and hold it."""
        delay = 0.005
        while True:
            now = time.time()
            if lease := await store.lock_run(run_id, self.seconds, ttl):
                return self.hold(store, lease, now, patience=self.seconds)
            await asyncio.sleep(delay := min(delay * 2, 0.25))

    def drop(self, held: HeldLease) -> None:
        """Stop renewing a lease."""
        self._held.pop(held.lease, None)

    async def close(self) -> None:
        """Stop renewing."""
        self._closed.set()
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

    def _stand_by(self, store: Store, loop: asyncio.AbstractEventLoop) -> None:
        while not self._closed.wait(self.seconds / 8):
            if not self._held:
                continue
            answered = threading.Event()
            try:
                loop.call_soon_threadsafe(answered.set)
            except RuntimeError:  # The loop has closed.
                return
            if not answered.wait(self.seconds / 8) and (other := store.for_thread()) is not None:
                asyncio.run(self._renew_while_blocked(other, answered))
            while not (answered.wait(1) or self._closed.is_set()):
                pass

    async def _renew_while_blocked(self, store: Store, answered: threading.Event) -> None:
        logger.warning("Something blocks the event loop. Put blocking calls in a plain `def`.")
        deadline, opened = time.monotonic() + self._hang_seconds, False
        try:
            while not (answered.is_set() or self._closed.is_set()):
                if time.monotonic() > deadline:
                    message = (
                        "The event loop has hung for %g s (MCP_HANG_SECONDS), so its tasks are given up."
                    )
                    logger.error(message, self._hang_seconds)
                    return
                batch, now = self._held.copy(), time.time()
                try:
                    if not opened:
                        await store.open()
                        opened = True
                    for lease in batch.keys() - set(await store.renew(batch.keys(), self.seconds)):
                        batch[lease].renewed_at = now
                except StoreError as error:
                    logger.warning("Could not renew %d leases: %s", len(batch), error)
                await asyncio.to_thread(answered.wait, self.seconds / 4)
        finally:
            await store.close()
