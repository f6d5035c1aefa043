"""Finds the database transactions that a step may have written in, so that it is not recorded too early."""

from collections.abc import Iterable, Iterator
from typing import Any

_DEPTH = 2
_MAX_ATTRIBUTES = 100


def transactions_in(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[Any]:
    """The connections and sessions among the values, or held by them, as by a repository or a cursor."""
    for value in values:
        kind = type(value)
        if kind.__module__ == "builtins" or isinstance(value, type):
            continue
        if hasattr(kind, "commit") or hasattr(kind, "is_in_transaction"):
            yield value
        elif hasattr(kind, "fetchone") and hasattr(kind, "connection"):
            yield value.connection
        elif depth and len(attributes := getattr(value, "__dict__", {})) <= _MAX_ATTRIBUTES:
            yield from transactions_in(list(attributes.values()), depth - 1)


def is_open(connection: Any) -> bool:
    """Whether it has a transaction that can still be rolled back. True for one that cannot say."""
    try:
        # sqlite3 and SQLAlchemy; asyncpg; psycopg.
        for name in ("in_transaction", "is_in_transaction"):
            if (state := getattr(connection, name, None)) is not None:
                return bool(state() if callable(state) else state)
        return bool(connection.info.transaction_status)
    except Exception:
        return True
