"""Signals: named values that are kept in the store, and wake the runs that wait for them."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Awaitable, Callable, Collection
from datetime import timedelta
from typing import Any, NamedTuple

from pydantic import Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json, to_jsonable_python

from ferrule.errors import DefinitionError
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


_cached_adapter: Callable[[Any], TypeAdapter[Any]] = functools.lru_cache(maxsize=1024)(TypeAdapter)


def signal_adapter(kind: Any) -> TypeAdapter[Any]:
    """What reads a signal's value as this type."""
    if isinstance(kind, int | float | timedelta):
        raise DefinitionError("ctx.wait_for", "a time stands where the type does", "Write timeout=")
    # Other hints, such as `Annotated` ones, need not be hashable.
    return _cached_adapter(kind) if isinstance(kind, type) else TypeAdapter(kind)


def read_value(adapter: TypeAdapter[Any], text: str) -> Any:
    """A signal's value as a type, or `ValidationError`.

    Where the type cannot take the value as it is, a whole number counts as its digits, and text that holds a
    JSON object or array, such as a webhook's body, as that.
    """
    try:
        return adapter.validate_json(text, by_name=True)
    except ValidationError:
        sent = json.loads(text)
        if type(sent) is int:
            with contextlib.suppress(ValidationError):
                return adapter.validate_json(to_json(str(sent)))
        if not isinstance(sent, str) or not _holds_container(body := sent.removeprefix("\ufeff")):
            raise
    return adapter.validate_json(body, by_name=True)


def _holds_container(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(from_json(text), dict | list)
    return False


def _as_json(value: Any) -> Any:
    """The value in the form that `read_value` turns back into it. What has no such form is refused."""
    try:
        data = to_jsonable_python(value, by_alias=False, round_trip=True)
    except UnicodeDecodeError:
        raise ValueError("A signal's value holds bytes that are not UTF-8. Send them as base64.") from None
    if _holds_secret(signal_adapter(Any).dump_python(value, round_trip=True)):
        raise ValueError(
            "A signal's value holds a secret, and operators can read signals. "
            "Leave it out, or send its get_secret_value()."
        )
    return data


def _holds_secret(value: Any) -> bool:
    if isinstance(value, Collection) and not isinstance(value, str | bytes | bytearray):
        return any(map(_holds_secret, value.values() if isinstance(value, dict) else value))
    return isinstance(value, SecretStr | SecretBytes | Secret)


@dataclasses.dataclass
class Signals:
    """Sends and reads signals, from any process."""

    settings: Settings
    clock: Clock
    store: Callable[[], Awaitable[Store]]

    async def send(self, channel: str, value: Any, key: str | None = None) -> bool:
        """Store a signal. False if it repeats one that is kept: it has that key or, with none, that value."""
        data = _as_json(value)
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
