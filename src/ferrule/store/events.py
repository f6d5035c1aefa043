"""Fans the store's events out to the listeners in this process that asked for them."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from ferrule.errors import StoreError
from ferrule.store.base import EventChannel
from ferrule.store.model import Event

logger = logging.getLogger("ferrule.subscriptions")

Deliver = Callable[[Event], object]


def resource_event(uri: str) -> Event:
    """A digest, because a URI can be longer than a notification channel takes."""
    return Event("resource", hashlib.sha256(uri.encode(errors="surrogatepass")).hexdigest()[:32])


class EventBus:
    """Listens to the store once for the whole process, and calls the listeners of each topic."""

    def __init__(self, store: Callable[[], Awaitable[EventChannel]]) -> None:
        self._store = store
        self._topics: dict[Event, set[Deliver]] = {}
        self._connected: asyncio.Future[None] | None = None
        self._listening: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        """From here on no event is missed. The store is listened to only once somebody needs it."""
        if self._connected is None:
            self._connected = asyncio.get_running_loop().create_future()
            self._listening = asyncio.create_task(self._listen(self._connected))
        await asyncio.shield(self._connected)

    async def close(self) -> None:
        """Stop listening to the store."""
        if self._listening is not None:
            self._listening.cancel()
            await asyncio.wait([self._listening])

    def add(self, topic: Event, deliver: Deliver) -> None:
        """Call `deliver` for each event equal to `topic`, and whenever one may have been missed."""
        self._topics.setdefault(topic, set()).add(deliver)

    def discard(self, topic: Event, deliver: Deliver) -> None:
        """Undo `add`."""
        listeners = self._topics.get(topic, set())
        listeners.discard(deliver)
        if not listeners:
            self._topics.pop(topic, None)

    @contextlib.asynccontextmanager
    async def watch(self, *topics: Event) -> AsyncIterator[asyncio.Event]:
        """A flag that is set whenever one of the topics may have changed."""
        await self.connect()
        changed = asyncio.Event()

        def deliver(_: Event) -> None:
            changed.set()

        for topic in topics:
            self.add(topic, deliver)
        try:
            yield changed
        finally:
            for topic in topics:
                self.discard(topic, deliver)

    async def publish(self, event: Event) -> None:
        """An event is a hint, so failing to send one never fails the work that caused it."""
        try:
            await (await self._store()).publish(event)
        except StoreError as error:
            logger.warning("Other replicas were not told of a %s event: %s", event.kind, error)
            self.deliver(event)

    def deliver(self, event: Event) -> None:
        """Call the listeners in this process only."""
        for topic in list(self._topics) if event.kind == "resync" else [event]:
            for deliver in list(self._topics.get(topic, ())):
                deliver(topic)

    async def _listen(self, connected: asyncio.Future[None]) -> None:
        try:
            async with (await self._store()).listen(self.deliver):
                connected.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            self._connected = None
            if connected.done():
                raise
            connected.set_exception(error)
            connected.exception()
        finally:
            connected.cancel()
