"""Opens the store on first need, and keeps it from growing while it is open."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable

from ferrule.errors import StoreError
from ferrule.store import Store

logger = logging.getLogger("ferrule.store")


class LazyStore:
    def __init__(
        self,
        make: Callable[[], Store],
        *,
        owned: bool,
        interval: float,
        chores: Callable[[Store], Awaitable[None]],
    ) -> None:
        self._make = make
        self.opened = False
        self._owned = owned
        self._interval = interval
        self._chores = chores
        self._opening: asyncio.Task[None] | None = None
        self._sweeping: asyncio.Task[None] | None = None

    @functools.cached_property
    def store(self) -> Store:
        return self._make()

    async def get(self) -> Store:
        if not self.opened:
            # Callers share one try, so that a store that is down keeps none of them in a queue.
            if self._opening is None or self._opening.done():
                self._opening = asyncio.create_task(self._open())
                self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._opening)
        return self.store

    async def close(self) -> None:
        for task in (self._opening, self._sweeping):
            if task is not None:
                task.cancel()
                await asyncio.wait([task])
        if self._opening is not None and self._owned:
            await self.store.close()
        self.opened = False

    async def _open(self) -> None:
        await self.store.open()
        self.opened = True
        logger.info("Opened the %s with id %s.", type(self.store).__name__, self.store.id)
        self._sweeping = asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        # The first sweep comes early: a stdio server may never live a whole interval.
        await asyncio.sleep(min(1, self._interval))
        while True:
            try:
                await self._chores(self.store)
                while await self.store.sweep():
                    await asyncio.sleep(0.01)
            except StoreError as error:
                logger.warning("Expired records were not removed: %s", error)
            await asyncio.sleep(self._interval)
