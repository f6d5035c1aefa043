"""Opens the store on first need, and keeps it from growing while it is open."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence

from ferrule.errors import StoreError
from ferrule.store.base import Store
from ferrule.store.sealed import SealedStore
from ferrule.store.wrappers import Version1Adapter

logger = logging.getLogger("ferrule.store")


class LazyStore:
    """Makes and opens the store when it is first asked for, then runs `chores` and sweeps every `interval`.

    `keys` seal what is stored. A store that is not `owned` is left open by `close`.
    """

    def __init__(
        self,
        make: Callable[[], Store],
        *,
        owned: bool,
        interval: float,
        chores: Callable[[Store], Awaitable[None]],
        keys: Sequence[str] = (),
    ) -> None:
        self._make = make
        self._keys = keys
        self.opened = False
        self._owned = owned
        self._interval = interval
        self._chores = chores
        self._opening: asyncio.Task[None] | None = None
        self._sweeping: asyncio.Task[None] | None = None

    @functools.cached_property
    def store(self) -> Store:
        """The store as it was made, which may not be open."""
        return self._make()

    @functools.cached_property
    def _sealed(self) -> SealedStore:
        store = self.store
        return SealedStore(store if store.interface_version > 1 else Version1Adapter(store), self._keys)

    async def get(self) -> SealedStore:
        """The open store, behind the layer that seals its values."""
        if not self.opened:
            # Callers share one try, so that a store that is down keeps none of them in a queue.
            if self._opening is None or self._opening.done():
                self._opening = asyncio.create_task(self._open())
                self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._opening)
        return self._sealed

    async def close(self) -> None:
        """Stop sweeping, and close the store if it is owned."""
        for task in (self._opening, self._sweeping):
            if task is not None:
                task.cancel()
                await asyncio.wait([task])
        if self._opening is not None and self._owned:
            await self.store.close()
        self.opened = False

    async def _open(self) -> None:
        await self._sealed.open()
        self.opened = True
        logger.info("Opened the %s with id %s.", type(self.store).__name__, self.store.id)
        self._sweeping = asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        # The first sweep comes early: a stdio server may never live a whole interval.
        await asyncio.sleep(min(1, self._interval))
        while True:
            try:
                await self._chores(self._sealed)
                while await self.store.sweep():
                    await asyncio.sleep(0.01)
            except StoreError as error:
                logger.warning("Expired records were not removed: %s", error)
            await asyncio.sleep(self._interval)
