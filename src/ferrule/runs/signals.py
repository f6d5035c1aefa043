"""Signals: named values that are kept in the store, and wake the runs that wait for them."""

import dataclasses
import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from ferrule.runs.clock import Clock
from ferrule.runs.journal import digest
from ferrule.settings import Settings
from ferrule.store import Store


class Received(NamedTuple):
    """A stored signal."""

    number: int
    sent_at: float
    text: str
    """Its value, as JSON."""


def channel_of(name: str) -> str:
    """The name under which the store keeps an author's signals. Ferrule's own have other names."""
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"A signal's name is text that is not empty, not {name!r}.")
    return digest("signal", name.strip())


@functools.lru_cache(maxsize=1024)
def adapter_for(kind: Any) -> TypeAdapter[Any]:
    """What reads a signal's value as this type."""
    return TypeAdapter(kind)


@dataclasses.dataclass
class Signals:
    """Sends and reads signals, from any process."""

    settings: Settings
    clock: Clock
    store: Callable[[], Awaitable[Store]]

    async def send(self, channel: str, value: Any, key: str | None = None) -> bool:
        """Store a signal. False if it repeats one that is kept: it has that key or, with none, that value."""
        data = to_jsonable_python(value, by_alias=True, bytes_mode="base64", round_trip=True)
        text, settings = json.dumps(data, separators=(",", ":")), self.settings
        if len(text) > (limit := settings.max_request_bytes):
            raise ValueError(f"A signal's value is over {limit} bytes of JSON (MCP_MAX_REQUEST_BYTES).")
        return await (await self.store()).add_signal(
            channel,
            digest("value", data) if key is None else digest("key", str(key)),
            f"{self.clock.now()!r} {text}",
            settings.signal_retention_seconds,
            limit=settings.max_signals,
        )

    async def next(self, channel: str, after: int) -> Received | None:
        """The first signal whose number is above `after`."""
        if (signal := await (await self.store()).next_signal(channel, after)) is None:
            return None
        sent_at, _, text = signal.value.partition(" ")
        return Received(signal.number, float(sent_at), text)
