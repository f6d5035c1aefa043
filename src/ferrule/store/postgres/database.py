"""Connections on a thread of their own, with a deadline on every use and errors that never show the URL.

The thread has its own event loop. A handler that blocks the server's loop therefore keeps no transaction
open, and psycopg gets the selector loop that it needs on Windows. Nothing is kept in a session (no prepared
statement, setting, lock or LISTEN), so a pooler in transaction mode needs no setting.
"""

import asyncio
import contextlib
import contextvars
import re
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from ferrule.errors import StoreError, StoreUnavailable
from ferrule.store.postgres.url import BAD_URL, connection_options

POOL_SIZE = 8
TIMEOUT_SECONDS = 5
# A transfer over this size gets more time, as if the link were slow, and only two run at once.
LARGE_BYTES = 256_000
_SLOWEST_BYTES_PER_SECOND = 500_000

Connection = psycopg.AsyncConnection[tuple[Any, ...]]
T = TypeVar("T")

# The timeout frees the locks of a process that freezes. The rest keeps PgQueuer's statements on the indexes
# that give the queue's order, while the statistics still describe a queue that was short.
_BEGIN = """BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 3000;
SET LOCAL jit = off; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_sort = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off"""
# SQLSTATE prefixes: connection lost, deadlock, too many connections, lock timeout, shutting down or starting,
# frozen in a transaction, and read-only, as the old primary is during a failover.
_PASSING = ("08", "40", "53300", "55P03", "57", "25P03", "25006")
# A failure to connect has no SQLSTATE.
_LASTING = re.compile("authentic|certificate|channel binding|does not exist|support SSL|password|pg_hba")
_CLOSED = "The PostgreSQL store is closed."


class Database:
    """A small pool. A use that has begun runs to its end even if its caller is cancelled."""

    def __init__(self, url: str) -> None:
        options = connection_options(url)
        self._connect: Callable[[], Awaitable[Connection]] = lambda: psycopg.AsyncConnection.connect(
            **options, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.AsyncRawCursor
        )
        self.loop: asyncio.AbstractEventLoop | None = None
        """The thread's loop, while the store is open."""
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._read_committed: bool | None = None

    def open(self) -> None:
        """Start the thread. Connections are made as they are needed."""
        if self.loop is None:
            self.loop = asyncio.SelectorEventLoop()
            self._slots, self._large = asyncio.Semaphore(POOL_SIZE), asyncio.Semaphore(2)
            threading.Thread(target=_run, args=[self.loop], name="ferrule-postgres", daemon=True).start()

    async def close(self) -> None:
        """Give the uses under way a second, then disconnect."""
        loop, self.loop = self.loop, None
        if loop is not None:
            closing = asyncio.run_coroutine_threadsafe(self._close(), loop)
            closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
            await asyncio.shield(asyncio.wrap_future(closing))

    async def use(
        self,
        work: Callable[[Connection], Awaitable[T]],
        *,
        transaction: bool = False,
        size: int = 0,
        seconds: float = TIMEOUT_SECONDS,
    ) -> T:
        """Run `work` on the thread. `size` is about how many bytes it sends or reads."""
        if self.loop is None:
            raise StoreUnavailable(_CLOSED)
        use = self._use(work, transaction, size, seconds + size / _SLOWEST_BYTES_PER_SECOND)
        if asyncio.get_running_loop() is self.loop:
            return await use
        running = contextvars.Context().run(asyncio.run_coroutine_threadsafe, use, self.loop)
        return await asyncio.shield(asyncio.wrap_future(running))

    async def _use(
        self, work: Callable[[Connection], Awaitable[T]], transaction: bool, size: int, seconds: float
    ) -> T:
        try:
            async with self._large if size > LARGE_BYTES else contextlib.nullcontext():
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self._slots.acquire()
                try:
                    with contextlib.suppress(psycopg.errors.DeadlockDetected):
                        return await self._attempt(work, transaction, seconds)
                    return await self._attempt(work, transaction, seconds)
                finally:
                    self._slots.release()
        except (psycopg.Error, TimeoutError, UnicodeEncodeError) as error:
            raise _explain(error) from None
        except asyncio.CancelledError:
            raise StoreUnavailable(_CLOSED) from None

    async def _attempt(
        self, work: Callable[[Connection], Awaitable[T]], transaction: bool, seconds: float
    ) -> T:
        connection = await self._take()
        loop = asyncio.get_running_loop()
        # Cancelling would make psycopg wait for the server once more, so the socket is shut instead.
        deadline = loop.call_later(seconds, _disconnect, connection)
        self._busy.add(connection)
        try:
            if self._read_committed is None:
                level = await (await connection.execute("SHOW transaction_isolation")).fetchone()
                self._read_committed = level == ("read committed",)
            # The functions rely on each statement seeing what was committed before it.
            if not transaction and self._read_committed:
                return await work(connection)
            await connection.execute(_BEGIN)
            result = await work(connection)
            # PgQueuer hides the error of a dequeue that lost a race, and COMMIT would then roll back.
            if connection.pgconn.transaction_status == TransactionStatus.INERROR:
                raise psycopg.errors.DeadlockDetected("the transaction lost a race")
            await connection.execute("COMMIT")
            return result
        except psycopg.Error as error:
            if connection.broken or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                # After a failover, each of the others would otherwise have to fail in its turn.
                await connection.close()
                await self._close_idle()
            raise TimeoutError if loop.time() >= deadline.when() else error from None
        finally:
            deadline.cancel()
            self._busy.discard(connection)
            if connection.pgconn.transaction_status == TransactionStatus.IDLE:
                self._idle.append(connection)
            else:
                await connection.close()

    async def _take(self) -> Connection:
        while self._idle:
            connection = self._idle.pop()
            try:
                # A server that has closed the connection has sent a notice, and then the end of the stream.
                connection.pgconn.consume_input()
                connection.pgconn.consume_input()
                return connection
            except psycopg.Error:
                await connection.close()
        return await self._connect()

    async def _close_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _close(self) -> None:
        if uses := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(uses, timeout=1)
            for connection in self._busy:
                _disconnect(connection)
            await asyncio.sleep(0.01)
            for use in uses:
                use.cancel()
            await asyncio.wait(uses)
        await self._close_idle()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


def _disconnect(connection: Connection) -> None:
    with (
        contextlib.suppress(OSError, psycopg.Error),
        socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)


def _explain(error: Exception) -> StoreError:
    if isinstance(error, TimeoutError | psycopg.errors.ConnectionTimeout):
        return StoreUnavailable("PostgreSQL did not answer in time.")
    if isinstance(error, UnicodeEncodeError):
        return StoreError("PostgreSQL cannot store text that is not valid Unicode.")
    # Only the first line: the rest quotes rows.
    text = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
    if state := getattr(error, "sqlstate", None):
        return (StoreUnavailable if state.startswith(_PASSING) else StoreError)(f"PostgreSQL: {text}.")
    if option := re.search(r'(?:invalid (?=\w+ value:)|connection option "|bad value for )(\w+)', text):
        # Not the value, which could be a piece of the password.
        return StoreError(f"MCP_STORE_URL has a value for {option[1]} that libpq does not take.")
    if re.search(r"invalid .*value|bad value", text):
        return StoreError(BAD_URL)
    lasting = _LASTING.search(text) or not isinstance(error, psycopg.OperationalError)
    return (StoreError if lasting else StoreUnavailable)(f"PostgreSQL: {text}.")
