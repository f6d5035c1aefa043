"""The store's four interfaces, and `Store`, which joins them.

A store belongs to one app name, and any number of processes may share it. Each method is atomic, and
durable once it returns. A method that is cancelled either happened whole or not at all. Values are
opaque ASCII text, usually JSON. Times are seconds since the epoch on the store's own clock. A store that
cannot do its work raises `StoreError`, or `StoreUnavailable` where a retry may help.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from typing import ClassVar

from ferrule.store.model import (
    MAX_SIGNALS,
    Change,
    Claim,
    Event,
    Lease,
    ParkedLimits,
    QueueStats,
    Signal,
    Status,
    Task,
    Unsupported,
)

Rewrite = Callable[[str, str], str | None]
"""Takes a value's holder (a record's space, a task's or run's id, a signal's name) and the value."""


class RecordStore(ABC):
    """Small values under a space and a key, both ASCII.

    An expired record is absent. A `ttl` is in seconds, and None means for ever.
    """

    @abstractmethod
    async def get(self, space: str, key: str) -> str | None:
        """The record's value, or None."""

    @abstractmethod
    async def add(self, space: str, key: str, value: str, ttl: float | None) -> str:
        """Store the value unless the key has one. Return the value that the key has now."""

    @abstractmethod
    async def swap(self, space: str, key: str, old: str, new: str, ttl: float | None) -> bool:
        """Replace the value and its expiry, only if the value is `old`."""

    @abstractmethod
    async def take(self, space: str, key: str) -> str | None:
        """Delete the record and return its value. Of racing calls, one gets it."""

    @abstractmethod
    async def increment(self, space: str, key: str, ttl: float) -> int:
        """Add one to a counter and return it. A new counter starts at 1 and lasts `ttl`.

        Counters need not survive a crash of the machine.
        """

    @abstractmethod
    async def count(self, space: str) -> int:
        """How many records the space holds."""

    async def list_records(self, space: str, after: str, limit: int) -> list[tuple[str, str]]:
        """Up to `limit` values, each after its cursor. Pass the last cursor as `after`, and at first ""."""
        raise Unsupported(self, "listing records")


class JournalStore(ABC):
    """What a task or a run has recorded, and the leases that guard it.

    A run is a call that takes several round trips. Runs and tasks have distinct ids. The first value written
    under a key stays.
    """

    @abstractmethod
    async def lock_run(self, run_id: str, seconds: float, ttl: float) -> Lease | None:
        """Lease a run, creating it if need be. None if it has a lease that has not run out.

        On success, the run and its journal are kept for at least `ttl` from now, and while leased.
        """

    @abstractmethod
    async def journal(self, run_or_task_id: str) -> dict[str, str]:
        """The entries in the order written. Empty if the id is unknown."""

    @abstractmethod
    async def append(self, lease: Lease, entries: Mapping[str, str]) -> None:
        """Add to the journal and reset a task's `crashes`, or raise `LeaseLost`."""

    @abstractmethod
    async def renew(self, leases: Collection[Lease], seconds: float) -> list[Lease]:
        """Extend leases on tasks and runs to `seconds` from now. Return those that are lost."""

    @abstractmethod
    async def release(self, lease: Lease, delay: float = 0) -> None:
        """Give a lease up, if it still holds. A task can be claimed again after `delay`."""


class TaskQueue(ABC):
    """Tasks, their queue, and the signals that wake them.

    A finished task past its `expires_at` is absent. An unfinished one is never deleted.

    A parked task is woken when a signal that it waits for is stored, by the first `claim_tasks` or `sweep`
    after its `due_at`, or as it parks if either has already happened. Waking makes it working, queues it,
    and clears its `message`, `expires_at`, `due_at` and `signals`.
    """

    @abstractmethod
    async def create_task(
        self,
        task: Task,
        journal: Mapping[str, str],
        *,
        per_owner: int,
        total: int,
        parked: ParkedLimits | None = None,
    ) -> Task:
        """Store and queue a working task. If the id exists, return that task and change nothing.

        Raise `TooManyTasks` if the owner, or the app, has reached a limit. Parked tasks count against
        `parked` if it is given, and otherwise with the working ones against `per_owner` and `total`.
        """

    @abstractmethod
    async def get_task(self, task_id: str) -> Task | None:
        """The task, or None."""

    @abstractmethod
    async def update_task(self, task_id: str, change: Change, lease: Lease | None = None) -> Task | None:
        """Apply `change(task, now)`, and return the task as it then stands. None if it is absent.

        `change` is pure: it may be called more than once, in any thread, and returns None to change
        nothing. Its `status`, `message`, `detail`, `expires_at` and `errored` are stored, and `due_at` and
        `signals` if it parks. With a `lease` that is lost, raise `LeaseLost`. Leaving `working` ends any
        lease; entering it queues the task. A finished task that is reopened has no `crashes`.
        """

    @abstractmethod
    async def claim_tasks(
        self,
        tools: Collection[str],
        limit: int,
        seconds: float,
        *,
        caps: Mapping[str, int] | None = None,
        skip_owners: Collection[str] = (),
    ) -> list[Claim]:
        """Lease up to `limit` working tasks of these tools that have no lease, or one that ran out.

        Owners take turns, so a caller with a long queue does not hold up the next. One owner's tasks
        go oldest first. No more tasks of a tool than its number in `caps` are leased at once, by all
        processes together. No task of `skip_owners` is taken. The cost does not grow with the number of
        queued, parked or finished tasks.
        """

    @abstractmethod
    async def list_tasks(
        self,
        *,
        owners: Collection[str] | None,
        status: Status | None,
        before: tuple[float, str] | None,
        limit: int,
        tool: str | None = None,
        failed: bool = False,
        since: float | None = None,
    ) -> list[Task]:
        """Newest first by `(created_at, id)`, starting below `before`. None for a filter means all.

        `failed` keeps only the tasks that are failed or errored, and `since` those created then or later.
        For an upper bound on the time, give `before=(time, "")`.
        """

    @abstractmethod
    async def overdue_tasks(self, limit: int) -> list[str]:
        """Ids of tasks that wait for input past their `expires_at`."""

    @abstractmethod
    async def queue_depth(self) -> int:
        """How many tasks are working and have no lease."""

    async def queue_stats(self) -> QueueStats:
        """The figures that are reported as metrics."""
        return QueueStats(await self.queue_depth())

    async def unclaimed_tasks(self, known_tools: Collection[str], seconds: float, limit: int) -> list[str]:
        """Ids of tasks of other tools than these, that have been free to claim for over `seconds`."""
        return []

    async def add_signal(
        self, name: str, key: str, value: str, ttl: float, *, limit: int = MAX_SIGNALS
    ) -> bool:
        """Store a signal for `ttl`, and wake the tasks that wait for it.

        Return False and change nothing if a signal with this name and key is stored. Both are short ASCII
        text with no white space. Raise `TooManySignals` if the app has `limit` signals that are not swept.
        """
        raise Unsupported(self, "signals")

    async def next_signal(self, name: str, after: int) -> Signal | None:
        """The first signal of this name whose number is above `after`. Reading does not consume it."""
        raise Unsupported(self, "signals")


class EventChannel(ABC):
    """Hints between the processes that share a store."""

    @abstractmethod
    async def publish(self, event: Event) -> None:
        """Send an event to every listener."""

    @abstractmethod
    def listen(self, deliver: Callable[[Event], None]) -> AbstractAsyncContextManager[None]:
        """While entered, call `deliver` on the event loop for each event from any process, this one too.

        Every event published after entry is delivered once, or else a `resync` is. `deliver` does not
        block or raise. Listening outlasts an outage of the store.
        """


class Store(RecordStore, JournalStore, TaskQueue, EventChannel):
    """Everything that an app keeps. Subclass it for a store of your own."""

    durable: ClassVar[bool] = True
    """Whether the data outlives this process."""

    interface_version: ClassVar[int] = 1
    """Set it to 2 once all of the interface is implemented.

    Version 1 needs only the abstract methods, and is never given a keyword-only argument that has a default,
    the status `waiting`, or a task's `due_at` and `signals`.
    """

    id: str
    """Set by `open`: random, made with the data, and so equal wherever the same data is seen."""

    @abstractmethod
    async def open(self) -> None:
        """Connect, and create or migrate the data. After a failure it may be called again."""

    @abstractmethod
    async def close(self) -> None:
        """Finish the writes under way, and disconnect."""

    @abstractmethod
    async def ping(self) -> None:
        """Raise unless the store answers and can be written."""

    @abstractmethod
    async def sweep(self) -> int:
        """Delete a bounded batch of what has expired, journals included. Zero means that nothing was left."""

    async def rewrite_values(self, rewrite: Rewrite) -> None:
        """Replace each stored value by what `rewrite` returns for it, unless that is None.

        The values are those of records, journal entries and signals, and a task's `request`, `message` and
        `detail`. A record that is only digits may be a counter, and is left out. Nothing else changes. Other
        processes go on working, and no write of theirs is undone.
        """
        raise Unsupported(self, "sealing its values again")

    def for_thread(self) -> "Store | None":
        """An unopened store on the same data, for another thread's event loop. None if there can be none."""
        return None
