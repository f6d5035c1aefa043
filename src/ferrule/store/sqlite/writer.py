"""Group commit: the changes that arrive during one flush to the disk share the next."""

import asyncio
import contextlib
import contextvars
import random
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

from ferrule.errors import StoreError, StoreUnavailable
from ferrule.store.sqlite import schema
from ferrule.store.sqlite.database import Transaction

T = TypeVar("T")

BATCH = 256
LOCK_TIMEOUT = 5.0

_DAMAGED = "is damaged, or is not a database. Restore it from a backup, or set MCP_STORE_URL to a new file"
READ_ONLY = "is read-only. Make the file and its folder writable, or set MCP_STORE_URL to another file"
_PROBLEMS = {
    sqlite3.SQLITE_FULL: "cannot grow, because its disk is full. Free some space",
    sqlite3.SQLITE_IOERR: "met a disk error. Check that its disk is not full, over quota or failing",
    sqlite3.SQLITE_READONLY: READ_ONLY,
    sqlite3.SQLITE_PERM: READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Set MCP_STORE_URL to a file in a writable folder",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


def is_locked(error: sqlite3.Error) -> bool:
    """Whether another process holds the file's lock."""
    return _code(error) in {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL}


def explain(error: sqlite3.Error) -> StoreError:
    """SQLite's error, in words that say what to do."""
    explained: StoreError
    if is_locked(error):
        explained = StoreUnavailable("The SQLite store is locked by another process. Try again.")
    else:
        explained = StoreError(f"The SQLite store {_PROBLEMS.get(_code(error), f'failed: {error}')}.")
    explained.__cause__ = error
    return explained


def _code(error: BaseException) -> int:
    # Errors of the Python module itself have no code. The high bits only refine the low ones.
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


@dataclass(slots=True)
class _Write:
    change: Callable[[Transaction], Any]
    outcome: asyncio.Future[Any]
    deadline: float
    result: Any = None
    error: BaseException | None = None
    size: int = 0

    def settle(self) -> None:
        """Give the caller the result or the error."""
        if self.outcome.done():
            return
        if self.error is None:
            self.outcome.set_result(self.result)
        elif isinstance(self.error, sqlite3.Error):
            self.outcome.set_exception(explain(self.error))
        else:
            self.outcome.set_exception(self.error)


class Writer:
    """Runs statements on the event loop, and commits in a thread.

    A statement takes microseconds but gives up the GIL, and a thread can wait 5 ms to win it back from a busy
    loop, all the while holding the file's lock. So the thread gets only the commit, which waits for the disk.
    The lock is tried and never waited for, and nothing is awaited between taking it and starting the commit:
    a handler that blocks the loop cannot hold up other processes.
    """

    def __init__(
        self,
        connection: sqlite3.Connection,
        app: int,
        thread: Executor,
        on_events: Callable[[], None],
        check_file: Callable[[], None],
    ) -> None:
        self.refused_bytes = 0
        """The size of the largest batch that the disk has refused."""
        self._check_file = check_file
        self._connection = connection
        self._app = app
        self._thread = thread
        self._on_events = on_events
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Write] = deque()
        self._idle = asyncio.Event()
        self._idle.set()

    async def write(self, change: Callable[[Transaction], T]) -> T:
        """Return the change's result once it is on the disk."""
        outcome: asyncio.Future[T] = self._loop.create_future()
        self._waiting.append(_Write(change, outcome, self._loop.time() + LOCK_TIMEOUT))
        if self._idle.is_set():
            self._idle.clear()
            # Callbacks and not a task: a loop that is ending cancels every task, and clean-up still writes.
            self._loop.call_soon(self._begin, context=contextvars.Context())
        return await outcome

    async def finish(self) -> None:
        """Wait until no write is left."""
        await self._idle.wait()

    def _begin(self, pause: float = 0.001) -> None:
        if not self._waiting:
            self._idle.set()
            return
        try:
            self._connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            self._refuse(error)
            self._loop.call_later(pause * random.uniform(1, 2), self._begin, min(pause * 1.2, 0.01))
        else:
            self._run([self._waiting.popleft() for _ in range(min(BATCH, len(self._waiting)))])

    def _refuse(self, error: sqlite3.Error) -> None:
        """Fail the writes that have waited too long for the lock, or all if waiting will not help."""
        hopeless = not is_locked(error)
        while self._waiting and (hopeless or self._waiting[0].deadline <= self._loop.time()):
            write = self._waiting.popleft()
            write.error = error
            write.settle()

    def _run(self, batch: list[_Write]) -> None:
        try:
            self._check_file()
            # A newer version may have migrated the file since it was opened.
            schema.check_format(self._connection)
            published = [self._apply(write) for write in batch if not write.outcome.cancelled()]
            commit = self._loop.run_in_executor(self._thread, self._commit)
        except Exception as error:
            self._end(batch, error, published=False)
        else:
            commit.add_done_callback(lambda done: self._end(batch, done.exception(), any(published)))

    def _commit(self) -> None:
        self._connection.commit()
        self._check_file()

    def _end(self, batch: list[_Write], error: BaseException | None, published: bool) -> None:
        if error is not None:
            with contextlib.suppress(sqlite3.Error):
                self._connection.rollback()
            if _code(error) in {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR}:
                self.refused_bytes = max(self.refused_bytes, sum(write.size for write in batch))
        elif published:
            self._on_events()
        for write in batch:
            # A failed commit replaces refusals too: they may rest on changes that are now undone.
            write.error = error or write.error
            write.settle()
        # After the callers that were just woken, so that their next writes join the batch.
        self._loop.call_soon(self._begin)

    def _apply(self, write: _Write) -> bool:
        transaction = Transaction(self._connection, self._app, time.time())
        self._connection.execute("SAVEPOINT change")
        try:
            write.result = write.change(transaction)
        except Exception as error:
            if not self._connection.in_transaction:
                raise  # SQLite has undone the whole batch.
            self._connection.execute("ROLLBACK TO change")
            write.error = error
        self._connection.execute("RELEASE change")
        write.size = transaction.size
        return transaction.published
