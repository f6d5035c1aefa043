"""A run: one call over all its attempts, and what it has recorded."""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Mapping
from typing import Any, Protocol

from ferrule.runs.dialogue import Dialogue

STEP = "step:"


class Keeper(Protocol):
    """Writes a journal to the store. Its methods raise `Stop` when the run must not go on."""

    async def confirm(self) -> None: ...

    async def append(self, entries: Mapping[str, str]) -> None: ...


@dataclasses.dataclass(slots=True)
class Run:
    """One call over all its attempts."""

    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))
    steps: dict[str, str] = dataclasses.field(default_factory=dict)
    dialogue: Dialogue = dataclasses.field(default_factory=Dialogue)
    keeper: Keeper | None = None
    """None while only this process knows of the run: nobody else could resume it."""
    trace: dict[str, str] = dataclasses.field(default_factory=dict)
    """The trace that its first round belonged to."""


def steps_in(journal: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in journal.items() if key.startswith(STEP)}


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
