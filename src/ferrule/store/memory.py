"""A store that lasts as long as its process."""

import asyncio
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from ferrule.store.sqlite import schema
from ferrule.store.sqlite.database import Transaction
from ferrule.store.sqlite.store import SqlStore

T = TypeVar("T")


class MemoryStore(SqlStore):
    """The SQLite store's tables, in memory. Runtimes may share an instance: closing it keeps the data."""

    durable = False
    poll_seconds = None

    def __init__(self) -> None:
        super().__init__()
        self.clock: Callable[[], float] = time.time
        """The store's clock. A test may replace it to skip time."""
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    async def open(self) -> None:
        with self._lock:
            if self._connection is None:
                connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
                weakref.finalize(self, connection.close)
                connection.execute("PRAGMA temp_store = MEMORY")
                self._app, self.id = schema.prepare(connection, "")
                self._connection = connection

    async def close(self) -> None:
        pass

    async def ping(self) -> None:
        self._opened(self._connection)

    def for_thread(self) -> "MemoryStore":
        other = MemoryStore()
        vars(other).update(vars(self), clock=lambda: self.clock())
        return other

    def _read(self, query: Callable[[Transaction], T]) -> T:
        with self._lock:
            return query(Transaction(self._opened(self._connection), self._app, self.clock()))

    async def _write(self, change: Callable[[Transaction], T]) -> T:
        # Yield as the other stores do, so that a handler with many steps does not hold the loop.
        await asyncio.sleep(0)
        with self._lock, self._opened(self._connection) as connection:
            connection.execute("BEGIN")
            transaction = Transaction(connection, self._app, self.clock())
            result = change(transaction)
        if transaction.published:
            self._wake_listeners()
        return result
