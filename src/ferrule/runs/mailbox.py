"""Hands a value from one replica to another, through the store."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Awaitable, Callable
from typing import Any

from ferrule.store import Event, Store
from ferrule.store.events import EventBus

_SPACE = "mailbox"
_KEPT_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Mailbox:
    """A key is short ASCII text with no white space, which nobody else can guess."""

    store: Callable[[], Awaitable[Store]]
    events: EventBus

    async def put(self, key: str, value: Any) -> None:
        """Leave a JSON value, unless one is there."""
        await (await self.store()).add(_SPACE, key, json.dumps(value), _KEPT_SECONDS)
        await self.events.publish(Event(_SPACE, key))

    async def take(self, key: str, seconds: float) -> Any:
        """Remove the value and return it, or None if none comes in time."""
        deadline = asyncio.get_running_loop().time() + seconds
        async with self.events.watch(Event(_SPACE, key)) as changed:
            while (text := await (await self.store()).take(_SPACE, key)) is None:
                if asyncio.get_running_loop().time() >= deadline:
                    return None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await changed.wait()
                changed.clear()
        return json.loads(text)
