"""Events by LISTEN, on a connection of their own that is checked and replaced."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

import anyio

from ferrule.errors import StoreError
from ferrule.store.model import Event
from ferrule.store.postgres.database import FAILURES, TIMEOUT_SECONDS, Database, explain

logger = logging.getLogger("ferrule.store")

CHECK_SECONDS = 3
RETRY_SECONDS = 0.5


class Listener:
    def __init__(self, database: Database, channel: str, deliver: Callable[[Event], None]) -> None:
        self._database = database
        self._channel = channel
        self._deliver = deliver
        self._tried = asyncio.Event()
        self._down = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._reconnect())
        try:
            await self._tried.wait()
            yield
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    async def _reconnect(self) -> None:
        while True:
            try:
                await self._listen()
            except (*FAILURES, StoreError) as error:
                if not self._down:
                    reason = error if isinstance(error, StoreError) else explain(error)
                    logger.warning("Events from other replicas have stopped; reconnecting. %s", reason)
                self._down = True
            finally:
                self._tried.set()
            await asyncio.sleep(RETRY_SECONDS)

    async def _listen(self) -> None:
        session = await self._database.connect()
        try:
            closed = asyncio.Event()
            session.add_termination_listener(lambda _: closed.set())
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await session.add_listener(self._channel, self._receive)
            self._tried.set()
            if self._down:
                self._down = False
                logger.info("Events from other replicas have resumed.")
                self._deliver(Event("resync"))
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(CHECK_SECONDS):
                        await closed.wait()
                # A connection that only listens never learns that its peer is gone.
                await session.execute("SELECT 1", timeout=TIMEOUT_SECONDS)
        finally:
            session.terminate()

    def _receive(self, _session: object, _pid: int, _channel: str, payload: object) -> None:
        kind, _, key = str(payload).partition(" ")
        self._deliver(Event(kind, key))
