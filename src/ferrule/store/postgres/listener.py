"""Events, read from their table. LISTEN would not pass a pooler, and NOTIFY makes commits take turns."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from ferrule.errors import StoreError
from ferrule.store.model import Event
from ferrule.store.postgres.database import Database

logger = logging.getLogger("ferrule.store")

# The pause between two reads doubles from the first to the second while nothing happens.
BUSY_SECONDS = 0.01
IDLE_SECONDS = 0.17
RETRY_SECONDS = 0.5


class Listener:
    """Delivers what `read` finds: at once when it is woken, and otherwise after a pause.

    It reads on the database's thread, so the server's own loop sleeps until there is an event.
    """

    def __init__(
        self, database: Database, read: Callable[..., Awaitable[Any]], deliver: Callable[[Event], None]
    ) -> None:
        self._database = database
        self._thread = database.loop
        self._home = asyncio.get_running_loop()
        self._read = read
        self._deliver = deliver
        self._seen: list[Any] = [None, None]
        self._down = self._left = False
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """Read now, because this process has just sent events."""
        if self._thread and self._thread is self._database.loop:
            self._thread.call_soon_threadsafe(self._woken.set)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Listen while entered, or until the store is closed."""
        await self._catch_up()
        if self._thread and self._thread is self._database.loop:
            contextvars.Context().run(asyncio.run_coroutine_threadsafe, self._follow(), self._thread)
        try:
            yield
        finally:
            self._left = True
            self.wake()

    async def _follow(self) -> None:
        loop, pause = asyncio.get_running_loop(), BUSY_SECONDS
        while not self._left and loop is self._database.loop:
            timer = loop.call_later(RETRY_SECONDS if self._down else pause, self._woken.set)
            await self._woken.wait()
            timer.cancel()
            self._woken.clear()
            found = not self._left and await self._catch_up()
            pause = BUSY_SECONDS if found else min(pause * 2, IDLE_SECONDS)

    async def _catch_up(self) -> bool:
        started = self._down or self._seen[0] is not None
        try:
            *self._seen, payloads = await self._read(*self._seen)
        except StoreError as error:
            if not (self._down or self._left):
                logger.warning("Events from other replicas have stopped; reconnecting. %s", error)
            self._down, self._seen = True, [None, None]
            return False
        if self._down:
            self._down = False
            logger.info("Events from other replicas have resumed.")
        if payloads is None and started:
            payloads = ["resync "]
        if payloads and not self._left:
            self._home.call_soon_threadsafe(self._deliver_all, payloads)
        return bool(payloads)

    def _deliver_all(self, payloads: list[str]) -> None:
        for payload in () if self._left else payloads:
            kind, _, key = payload.partition(" ")
            self._deliver(Event(kind, key))
