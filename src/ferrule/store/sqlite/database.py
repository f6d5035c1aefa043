"""How statements reach the tables, whether those are in a file or in memory."""

import secrets
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ferrule.store.model import Lease, LeaseLost

T = TypeVar("T")

HELD = "app = :app AND id = :id AND token = :token"


class Transaction:
    """Runs statements for one app at one moment. Each may use the parameters `:app` and `:now`."""

    __slots__ = ("_app", "_connection", "now", "published", "size")

    def __init__(self, connection: sqlite3.Connection, app: int, now: float) -> None:
        self._connection = connection
        self._app = app
        self.now = now
        self.published = False
        self.size = 0
        """The length of all the text that it was given."""

    def run(self, sql: str, /, **parameters: object) -> sqlite3.Cursor:
        """Run one statement."""
        for value in parameters.values():
            if isinstance(value, str):
                self.size += len(value)
        return self._connection.execute(sql, {"app": self._app, "now": self.now, **parameters})

    def rows(self, sql: str, /, **parameters: object) -> list[Any]:
        """All the rows."""
        return self.run(sql, **parameters).fetchall()

    def column(self, sql: str, /, **parameters: object) -> list[Any]:
        """The first column of each row."""
        return [row[0] for row in self.run(sql, **parameters)]

    def value(self, sql: str, /, **parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.run(sql, **parameters).fetchall()
        return rows[0][0] if rows else None

    def publish(self, kind: str, key: str = "") -> None:
        """Send an event when this commits."""
        self.run("INSERT INTO events (app, kind, key) VALUES (:app, :kind, :key)", kind=kind, key=key)
        self.published = True

    def check_lease(self, lease: Lease) -> None:
        """Raise `LeaseLost` unless the lease holds."""
        if not self.value(f"SELECT 1 FROM jobs WHERE {HELD}", id=lease.id, token=lease.token):
            raise LeaseLost(lease.id)

    def read_journal(self, job_id: str) -> dict[str, str]:
        """The entries of a task or a run, in the order written."""
        sql = "SELECT key, value FROM journal WHERE app = :app AND id = :id ORDER BY number"
        return dict(self.rows(sql, id=job_id))

    def write_journal(self, job_id: str, entries: Mapping[str, str]) -> None:
        """Add the entries whose keys are new."""
        sql = "INSERT INTO journal VALUES (NULL, :app, :id, :key, :value) ON CONFLICT DO NOTHING"
        for key, value in entries.items():
            self.run(sql, id=job_id, key=key, value=value)


class Database(ABC):
    """A way to read and write the tables."""

    @abstractmethod
    def _read(self, query: Callable[[Transaction], T]) -> T:
        """Run a query on what is committed, without waiting for a writer."""

    @abstractmethod
    async def _write(self, change: Callable[[Transaction], T]) -> T:
        """Commit all of a change or none of it, and wake the listeners if it published events."""


def new_lease(job_id: str) -> Lease:
    """A lease with a token that nobody else has."""
    return Lease(job_id, secrets.token_hex(12))
