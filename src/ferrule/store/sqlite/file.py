"""The default store: a SQLite file that the processes of one machine share."""

import asyncio
import contextlib
import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from ferrule.errors import StoreError
from ferrule.store.sqlite import schema, writer
from ferrule.store.sqlite.database import Transaction
from ferrule.store.sqlite.store import SqlStore

T = TypeVar("T")

# Closing any descriptor of a file drops all of the process's POSIX locks on it, SQLite's included.
# So no thread may connect to a file while another is still creating it.
_CREATING = threading.Lock()

_WRITER_PRAGMAS = (
    "synchronous = FULL",
    # On macOS a plain fsync leaves the data in the drive's cache.
    "fullfsync = ON",
    # Changes wait in memory for the commit, so that only the commit writes to the disk.
    "cache_spill = OFF",
    "temp_store = MEMORY",
    f"journal_size_limit = {8 * 1024 * 1024}",
)


class _Connections(NamedTuple):
    reading: sqlite3.Connection
    writing: sqlite3.Connection
    app: int
    store_id: str
    files: dict[str, os.stat_result]

    def check_files(self) -> None:
        """SQLite goes on writing to a file that was deleted, and what it writes there is lost."""
        for name, opened in self.files.items():
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(name), opened):
                    continue
            raise StoreError(
                f"The SQLite store's file {name} was deleted, moved or replaced while in use. "
                "Restart the server, which then uses the file that is there or makes a new one."
            )

    def close(self) -> None:
        """Close both connections."""
        self.reading.close()
        self.writing.close()


class _Open(NamedTuple):
    connections: _Connections
    writes: writer.Writer
    thread: ThreadPoolExecutor
    loop: asyncio.AbstractEventLoop


class SqliteStore(SqlStore):
    """Runtimes on one event loop may share an instance. It closes when each that opened it has closed it."""

    poll_seconds = 0.075

    def __init__(self, path: Path, app_name: str) -> None:
        super().__init__()
        self.path = path
        self._app_name = app_name
        self._open: _Open | None = None
        self._users = 0

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        if self._open is None:
            await self._connect(loop)
        if self._opened(self._open).loop is not loop:
            raise StoreError(
                "This store is open on another event loop. Give each server the store's URL instead."
            )
        self._users += 1

    async def _connect(self, loop: asyncio.AbstractEventLoop) -> None:
        thread = ThreadPoolExecutor(1, "ferrule-store")
        connecting = thread.submit(_open_file, self.path, self._app_name)
        try:
            connections = await asyncio.wrap_future(connecting)
            if self._open is None:
                writes = writer.Writer(
                    connections.writing,
                    connections.app,
                    thread,
                    self._wake_listeners,
                    connections.check_files,
                )
                self._open = _Open(connections, writes, thread, loop)
                self.id = connections.store_id
        finally:
            # It failed, was cancelled, or lost a race with another call.
            if self._open is None or self._open.thread is not thread:
                thread.submit(_discard, connecting)
                thread.shutdown(wait=False)

    async def close(self) -> None:
        if self._open is None:
            return
        self._users -= 1
        if self._users == 0:
            opened, self._open = self._open, None
            await asyncio.shield(_close(opened))

    async def ping(self) -> None:
        # A disk that is nearly full still takes a small write, so this is as large as any that was refused.
        writes = self._opened(self._open).writes
        size = writes.refused_bytes
        probe = "REPLACE INTO records VALUES (:app, 'ping', '', 0, randomblob(8 + :size))"
        await self._write(lambda db: db.run(probe, size=size).close())
        if size:
            writes.refused_bytes = 0
            await self.ping()

    def for_thread(self) -> "SqliteStore":
        return SqliteStore(self.path, self._app_name)

    def _read(self, query: Callable[[Transaction], T]) -> T:
        # In WAL mode a reader never waits for a writer, and a look-up costs far less than a hop to a thread.
        connections = self._opened(self._open).connections
        try:
            return query(Transaction(connections.reading, connections.app, time.time()))
        except sqlite3.Error as error:
            raise writer.explain(error) from error

    async def _write(self, change: Callable[[Transaction], T]) -> T:
        return await self._opened(self._open).writes.write(change)


def _discard(connecting: Future[_Connections]) -> None:
    if not connecting.cancelled() and connecting.exception() is None:
        connecting.result().close()


async def _close(opened: _Open) -> None:
    try:
        await opened.writes.finish()
    finally:
        closing = opened.thread.submit(opened.connections.close)
        opened.thread.shutdown(wait=False)
    await asyncio.wrap_future(closing)


def _open_file(path: Path, app_name: str) -> _Connections:
    try:
        file = _create(path)
        deadline = time.monotonic() + writer.LOCK_TIMEOUT
        while True:
            try:
                return _connect(file, app_name)
            except sqlite3.Error as error:
                # SQLite's own busy handler gives up at once when two processes both switch a new file to WAL.
                if not writer.is_locked(error) or time.monotonic() > deadline:
                    raise writer.explain(error) from error
                time.sleep(random.uniform(0.002, 0.02))
    except StoreError as error:
        raise type(error)(f"{error} The file is {path.absolute()}.") from error.__cause__


def _create(path: Path) -> Path:
    """Make the file private to the user. SQLite gives its -wal and -shm files the same mode."""
    try:
        if not path.is_absolute() and not path.parent.is_dir():
            raise StoreError(
                "The folder of the SQLite store does not exist. After sqlite:/// in MCP_STORE_URL, a path is "
                "relative: create the folder, or write an absolute path with four slashes, sqlite:////var/..."
            )
        file = Path(os.path.realpath(path))
        if not file.parent.exists():
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with _CREATING, contextlib.suppress(FileExistsError):
            os.close(os.open(file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except OSError as error:
        raise StoreError(
            f"The SQLite store cannot be created: {error.strerror}. "
            "Set MCP_STORE_URL to a file in a folder that this user can write, or to memory://."
        ) from error
    # SQLite would open it for reading, and fail only at the first write.
    if not os.access(file, os.W_OK):
        raise StoreError(f"The SQLite store {writer.READ_ONLY}.")
    return file


def _connect(file: Path, app_name: str) -> _Connections:
    with contextlib.ExitStack() as on_failure:

        def connection() -> sqlite3.Connection:
            made = sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False)
            on_failure.callback(made.close)
            return made

        writing = connection()
        schema.check_format(writing)
        for pragma in _WRITER_PRAGMAS:
            writing.execute(f"PRAGMA {pragma}").fetchall()
        if writing.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
            raise StoreError("The SQLite store needs a local disk. Set MCP_STORE_URL to a file on one.")
        app, store_id = schema.prepare(writing, app_name)
        reading = connection()
        reading.execute("PRAGMA temp_store = MEMORY")
        # Its first read is the one that can meet a lock.
        schema.check_format(reading)
        files = {name: os.stat(name) for name in (str(file), f"{file}-wal", f"{file}-shm")}
        on_failure.pop_all()
    return _Connections(reading, writing, app, store_id, files)
