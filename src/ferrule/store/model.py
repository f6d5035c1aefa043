"""The values that pass through the store's interface, and the refusals that it raises."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ferrule.errors import StoreError

Status = Literal["working", "waiting", "input_required", "completed", "failed", "cancelled"]
PARKED: frozenset[Status] = frozenset({"waiting", "input_required"})
FINISHED: frozenset[Status] = frozenset({"completed", "failed", "cancelled"})

MAX_SIGNALS = 1_000_000


@dataclass(frozen=True, slots=True)
class Task:
    """A task's record. It is working (queued or leased), parked, or finished."""

    id: str
    owner: str
    tool: str
    request: str
    """What to run. It never changes."""
    status: Status = "working"
    message: str | None = None
    """Any valid Unicode text without NUL."""
    detail: str = "{}"
    """Open questions, answers and the outcome."""
    expires_at: float | None = None
    """A finished task is gone after this time, and one that waits for input is overdue."""

    # The store keeps the next five, and ignores what it is given for them.
    created_at: float = 0.0
    updated_at: float = 0.0
    revision: int = 0
    """Goes up by one with each `update_task` that changes the task, and when the task is woken."""
    attempts: int = 0
    """How often it was claimed."""
    crashes: int = 0
    """How often it was taken from a lease that had run out, since its journal last grew."""

    due_at: float | None = None
    """A parked task is woken at this time."""
    signals: Mapping[str, int] = field(default_factory=dict, hash=False)
    """A parked task is woken by a signal of one of these names whose number is higher than the one given."""
    errored: bool = False
    """Whether it completed with a result that is a tool error."""


Change = Callable[[Task, float], Task | None]
"""Takes a task and the time on the store's clock, and returns the changed task or None."""


def as_created(task: Task, now: float) -> Task:
    """The task as `create_task` stores it."""
    given = task.message, task.detail, task.expires_at
    return Task(task.id, task.owner, task.tool, task.request, "working", *given, now, now)


def as_updated(old: Task, new: Task, now: float) -> Task:
    """The task as `update_task` stores it, before any waking."""
    parked = new.status in PARKED
    return Task(
        old.id,
        old.owner,
        old.tool,
        old.request,
        created_at=old.created_at,
        attempts=old.attempts,
        status=new.status,
        message=new.message,
        detail=new.detail,
        expires_at=new.expires_at,
        updated_at=now,
        revision=old.revision + 1,
        crashes=0 if old.status in FINISHED and new.status not in FINISHED else old.crashes,
        due_at=new.due_at if parked else None,
        signals=dict(new.signals) if parked else {},
        errored=new.errored,
    )


class Lease(NamedTuple):
    """The right to write to one task or run. It holds until it is given up or taken over."""

    id: str
    token: str


class Claim(NamedTuple):
    """A task that a worker has leased."""

    task: Task
    lease: Lease
    journal: dict[str, str] | None
    """None if it is large. The worker then reads it, so that the other claims do not wait for it."""


class Signal(NamedTuple):
    """A stored signal. Numbers grow within a name, with gaps."""

    number: int
    value: str


class ParkedLimits(NamedTuple):
    """How many parked tasks an owner, and the app, may have before new tasks are refused."""

    per_owner: int
    total: int


class QueueStats(NamedTuple):
    """The queue's figures. None for one that the store does not keep."""

    depth: int
    """Working tasks with no lease."""
    oldest_wait: float | None = None
    """The longest time, in seconds, that a task has been free to claim. Zero if none is."""
    parked: int | None = None
    failed: int | None = None
    """Failed or errored tasks that have not expired."""


class Event(NamedTuple):
    """A hint that something changed. Both parts are short ASCII text with no white space.

    The store itself sends four kinds: `task` with the id when a task is changed or woken, `work` when a task
    is queued or a slot under a cap is freed, `signal` with the name of a new signal, and `resync` when events
    may have been missed.
    """

    kind: str
    key: str = ""


class LeaseLost(Exception):
    """Another worker holds the task or run now, or it was cancelled. Nothing was written."""


class TooManyTasks(Exception):
    """A task was refused. `limit` says which limit was reached."""

    def __init__(self, limit: Literal["caller", "total", "parked_caller", "parked_total"]) -> None:
        super().__init__(limit)
        self.limit = limit


class TooManySignals(Exception):
    """A signal was refused, because the store holds as many as it may."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"The store holds {limit} signals, its limit. Try again when some have expired.")


class Unsupported(Exception):
    """A custom store was asked for something that its version of the interface lacks."""

    def __init__(self, store: object, feature: str) -> None:
        super().__init__(
            f"{type(store).__name__} does not support {feature}. Use a built-in store, or implement "
            "version 2 of ferrule.store.Store and set interface_version = 2."
        )


class Unreadable(StoreError):
    """A stored value is sealed, and none of this process's keys opens it."""
