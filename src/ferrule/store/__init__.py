"""Where tasks, steps, answers, signals, keys and events are kept: one store, chosen by one URL."""

from ferrule.store.base import EventChannel, JournalStore, RecordStore, Store, TaskQueue
from ferrule.store.model import (
    FINISHED,
    MAX_SIGNALS,
    PARKED,
    Change,
    Claim,
    Event,
    Lease,
    LeaseLost,
    ParkedLimits,
    QueueStats,
    Signal,
    Status,
    Task,
    TooManySignals,
    TooManyTasks,
    Unreadable,
    Unsupported,
)
from ferrule.store.url import store_for

__all__ = [
    "FINISHED",
    "MAX_SIGNALS",
    "PARKED",
    "Change",
    "Claim",
    "Event",
    "EventChannel",
    "JournalStore",
    "Lease",
    "LeaseLost",
    "ParkedLimits",
    "QueueStats",
    "RecordStore",
    "Signal",
    "Status",
    "Store",
    "Task",
    "TaskQueue",
    "TooManySignals",
    "TooManyTasks",
    "Unreadable",
    "Unsupported",
    "store_for",
]
