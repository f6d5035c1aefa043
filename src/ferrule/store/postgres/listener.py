"""Events, read from their table. LISTEN would not pass a pooler, and NOTIFY makes commits take turns."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio

from ferrule.errors import StoreError
from ferrule.store.model import Event

logger = logging.getLogger("ferrule.store")

# The pause between two reads doubles from the first to the second while nothing happens.
BUSY_SECONDS = 0.01
IDLE_SECONDS = 0.15
RETRY_SECONDS = 0.5


class Listener:
    """Delivers what `read` finds: at once when it is woken, and otherwise after a pause."""

    def __init__(self, read: Callable[..., Awaitable[Any]], deliver: Callable[[Event], None]) -> None:
        self._read = read
        self._deliver = deliver
        self._seen: list[Any] = [None, None]
        self._down = False
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """Read now, because this process has just sent events."""
        self._woken.set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Listen while entered."""
        await self._catch_up()
        task = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    async def _follow(self) -> None:
        pause = BUSY_SECONDS
        while True:
            timer = asyncio.get_running_loop().call_later(RETRY_SECONDS if self._down else pause, self.wake)
            try:
                await self._woken.wait()
            finally:
                timer.cancel()
            self._woken.clear()
            pause = BUSY_SECONDS if await self._catch_up() else min(pause * 2, IDLE_SECONDS)

    async def _catch_up(self) -> bool:
        started = self._down or self._seen[0] is not None
        try:
            *self._seen, payloads = await self._read(*self._seen)
        except StoreError as error:
            if not self._down:
                logger.warning("Events from other replicas have stopped; reconnecting. %s", error)
            self._down, self._seen = True, [None, None]
            return False
        if self._down:
            self._down = False
            logger.info("Events from other replicas have resumed.")
        if payloads is None and started:
            self._deliver(Event("resync"))
        for payload in payloads or ():
            kind, _, key = payload.partition(" ")
            self._deliver(Event(kind, key))
        return bool(payloads)
