"""A run: one call over all its attempts, and what it has recorded."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from pydantic_core import to_json

from ferrule.runs.questions import QuestionLog

FORMAT = 2

_STEP = "step:"
_NOTE = "note:"
_sorted = json.JSONEncoder(sort_keys=True).encode


class JournalWriter(Protocol):
    """Writes a journal to the store. Its methods raise `Stop` when the run must not go on."""

    async def confirm(self) -> None:
        """Return only if this process still holds the run."""

    async def append(self, entries: Mapping[str, str]) -> None:
        """Return once the entries are durable."""


class Record(NamedTuple):
    """How one step ended, and what tells it from the others."""

    key: str
    name: str
    order: int
    """Records go back to the handler in this order."""
    arguments: Mapping[str, str] | None = None
    """A digest for each argument. None in format 1, where the key holds one digest of them all."""
    changed: tuple[str, ...] = ()
    """Captured variables that the step itself changed. They are its state, not its arguments."""
    fingerprint: str = ""
    """A digest of the attributes of arguments that cannot be compared."""
    in_handler: bool = False
    """Whether the handler's own asyncio task took the step, and not one of its branches."""
    alone: bool = False
    """Whether nothing else was under way beside it."""
    lead_time: float = 0
    """Seconds that its branch spent outside steps before it."""
    seconds: float = 0
    ended_at: float | None = None
    value: Any = None
    error: Any = None
    cut_off: bool = False
    """The handler gave up waiting for it, and went on."""
    uncommitted: bool = False
    """It left a transaction open, so this only holds its place. A revision has its value."""
    pending: bool = False
    """It has failed and will be tried again, so this only says what it is. It has no place in the order."""
    held_token: bool = False
    """Its value has a placeholder where the function returned the caller's provider token."""

    def entry(self, *, revision: bool = False) -> dict[str, str]:
        """The journal entry. The first value under a key stays, so a later one goes in as a `revision`."""
        fields = {
            name: part for (name, default), part in zip(_DEFAULTS, self, strict=True) if part is not default
        }
        del fields["key"]
        return {note_key(self.key, "revision") if revision else self.key: _compact(fields)}


_DEFAULTS = [(name, Record._field_defaults.get(name)) for name in Record._fields]


@dataclass(slots=True)
class Run:
    """One call over all its attempts."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    journal: dict[str, str] = field(default_factory=dict)
    questions: QuestionLog = field(default_factory=QuestionLog)
    writer: JournalWriter | None = None
    """None while only this process knows of the run: nobody else could resume it."""
    trace: dict[str, str] = field(default_factory=dict)
    """The trace that its first round belonged to."""
    format: int = FORMAT
    """The format in which it began."""
    retries: int = 0
    """How often it was taken up again after it had failed. Attempts and deadlines start afresh each time."""
    took_steps: bool = False
    """Whether it had taken a step before it was taken up again. One that raised leaves no record."""


def step_key(identity: str, turn: int) -> str:
    """The journal key of a step."""
    return f"{_STEP}{identity}:{turn}"


def note_key(step: str, label: str) -> str:
    """The journal key of a further fact about a step."""
    return f"{_NOTE}{step}:{label}"


def step_entries(journal: Mapping[str, str]) -> dict[str, str]:
    """The part of a stored journal that steps wrote."""
    return {key: value for key, value in journal.items() if key.startswith((_STEP, _NOTE))}


def read_records(journal: Mapping[str, str]) -> list[Record]:
    """The latest version of each record, in order."""
    records = []
    for index, key in enumerate(key for key in journal if key.startswith(_STEP)):
        fields = json.loads(journal.get(note_key(key, "revision")) or journal[key])
        if "order" not in fields:
            # Format 1. The value stays JSON text, which only the step's return annotation can read.
            fields = {
                "order": index,
                "in_handler": not fields["branch"],
                "value": fields["result"],
                **{name: fields[name] for name in ("name", "error", "cut_off")},
            }
        records.append(Record(key, **fields))
    return sorted(records, key=lambda record: record.order)


def pending_key(step: str, retries: int) -> str:
    """The journal key under which a step that will be tried again is described."""
    return note_key(step, f"{retries}:pending")


def read_pending(run: Run, order: int) -> list[Record]:
    """The steps that are between two attempts."""
    suffix = pending_key("", run.retries).removeprefix(_NOTE)
    keys = {key: key.removeprefix(_NOTE).removesuffix(suffix) for key in run.journal if key.endswith(suffix)}
    return [
        Record(step, **json.loads(run.journal[key]))._replace(order=order)
        for key, step in keys.items()
        if step not in run.journal
    ]


def _compact(fields: dict[str, Any]) -> str:
    try:
        return to_json(fields, ensure_ascii=True).decode()
    except ValueError:  # Half a surrogate pair, or a very deep value. The slower `json` takes both.
        return json.dumps(fields, separators=(",", ":"))


def digest(*parts: Any) -> str:
    """128 bits that stand for JSON values."""
    return hashlib.sha256(_sorted(parts).encode()).hexdigest()[:32]
