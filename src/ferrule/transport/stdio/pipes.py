"""Moves bytes between the event loop and two descriptors.

Threads do the reading and writing, because an event loop can watch neither a file nor a Windows pipe.
They are daemons, so that a blocked one never keeps the process alive.
"""

import asyncio
import contextlib
import os
import queue
import select
import sys
import threading
import time
from collections.abc import Callable

MAX_UNSENT_BYTES = 16 * 1024 * 1024
_CHUNK = 64 * 1024
_CHUNKS_AHEAD = 16


class Pipes:
    """`on_hangup` is called from a thread when nobody reads the output any more."""

    def __init__(self, source: int, sink: int, on_hangup: Callable[[], None]) -> None:
        self._source = source
        self._sink = sink
        self._on_hangup = on_hangup
        self._loop = asyncio.get_running_loop()
        self._incoming = asyncio.Queue[bytes]()
        self._read_ahead = threading.Semaphore(_CHUNKS_AHEAD)
        self._outgoing = queue.SimpleQueue[bytes]()
        self._unsent = 0
        self._progress = asyncio.Event()
        self.hung_up = False
        self.had_input = False
        """Whether any input has arrived."""
        if sys.platform != "win32":
            os.set_blocking(source, True)
            os.set_blocking(sink, True)
        threading.Thread(target=self._read, name="ferrule-stdin", daemon=True).start()
        threading.Thread(target=self._write, name="ferrule-stdout", daemon=True).start()

    async def read(self) -> bytes:
        """The next bytes, or none at the end of the input."""
        chunk = await self._incoming.get()
        self._read_ahead.release()
        return chunk

    def write(self, data: bytes) -> None:
        """Queue bytes for the output."""
        self._unsent += len(data)
        self._outgoing.put(data)

    async def drain(self, down_to: int = MAX_UNSENT_BYTES) -> None:
        """Wait until no more than `down_to` bytes are unsent."""
        while self._unsent > down_to:
            self._progress.clear()
            await self._progress.wait()

    def _sent(self, size: int) -> None:
        self._unsent -= size
        self._progress.set()

    def _tell_loop(self, callback: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while self._read_ahead.acquire() and (chunk := os.read(self._source, _CHUNK)):
                self.had_input = True
                self._tell_loop(self._incoming.put_nowait, chunk)
        self._tell_loop(self._incoming.put_nowait, b"")
        if self.had_input:
            self._watch_for_hangup()

    def _watch_for_hangup(self) -> None:
        """A client that has finished writing waits for its replies. A dead one has closed our output too."""
        if sys.platform == "win32":
            # Windows tells only a writer that a pipe is broken. JSON allows space before a message.
            while not self.hung_up:
                time.sleep(2)
                self._tell_loop(self.write, b" ")
        else:
            watcher = select.poll()
            watcher.register(self._sink, select.POLLHUP)
            if any(events & (select.POLLHUP | select.POLLERR) for _, events in watcher.poll()):
                self._hang_up()

    def _write(self) -> None:
        while True:
            batch = [self._outgoing.get()]
            while not self._outgoing.empty():
                batch.append(self._outgoing.get())
            data = b"".join(batch)
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(self._sink, rest) :]
            except OSError:
                self._hang_up()
            self._tell_loop(self._sent, len(data))

    def _hang_up(self) -> None:
        self.hung_up = True
        self._on_hangup()
