"""One client's topics, and the events that it has yet to be sent."""

import asyncio
import time
from collections.abc import Callable

from ferrule.catalog.resource import Subscriber
from ferrule.store import Event
from ferrule.store.events import EventBus

BACKLOG = 1000
STALL_SECONDS = 5


class Listener:
    __slots__ = ("_closed", "_events", "_on_drop", "_pending", "_since", "_waiter", "topics")

    def __init__(self, events: EventBus, on_drop: Callable[[], object]) -> None:
        self.topics: dict[Event, str] = {}
        """Each topic with what the client calls it: a list's name, a URI or a task id."""
        self._events = events
        self._on_drop = on_drop
        self._pending: list[Event] = []
        self._since = 0.0
        self._waiter: asyncio.Future[None] | None = None
        self._closed = False

    def add(self, topic: Event, name: str) -> None:
        """Receive a topic's events."""
        self.topics[topic] = name
        self._events.add(topic, self.push)

    def discard(self, topic: Event) -> None:
        """Undo `add`."""
        self.topics.pop(topic, None)
        self._events.discard(topic, self.push)

    def subscriber(self, topic: Event) -> Subscriber:
        """For a source that reports a resource's updates to this listener alone."""
        return Subscriber(self, lambda: self.push(topic), lambda: not self._closed and topic in self.topics)

    def push(self, event: Event) -> None:
        """Queue an event, or drop the subscriber if it has stopped reading."""
        if self._closed:
            return
        if not self._pending:
            self._since = time.monotonic()
        elif len(self._pending) >= BACKLOG + len(self.topics):
            if time.monotonic() - self._since > STALL_SECONDS:
                self.close()
                self._on_drop()
                return
            # A burst is not the client's fault, and one event for a topic says all that many would.
            self._pending = list(dict.fromkeys(self._pending))
        self._pending.append(event)
        self._wake()

    async def next(self) -> Event | None:
        """The oldest event on a topic that is still wanted. None once closed."""
        while not self._closed:
            while self._pending:
                self._since = time.monotonic()
                if (event := self._pending.pop(0)) in self.topics:
                    return event
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return None

    def close(self) -> None:
        """Receive no more, and end a `next` that waits."""
        self._closed = True
        self._pending.clear()
        for topic in self.topics:
            self._events.discard(topic, self.push)
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
