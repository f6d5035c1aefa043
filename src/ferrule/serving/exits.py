"""What ends a process: a signal, or a deadline when something is stuck, but never a handler."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger("ferrule.serving")

_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
_LOG_SECONDS = 0.5


@contextlib.contextmanager
def on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGTERM, SIGHUP or Ctrl+C. A second Ctrl+C ends the process at once."""
    interrupted = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if number == signal.SIGINT:
            if interrupted:
                os._exit(128 + number)
            interrupted = True
        stop()

    # Only the main thread may handle signals.
    numbers = _STOPPING if threading.current_thread() is threading.main_thread() else []
    # A terminal that closes. nohup, or a handler of the app's own, has the last word.
    if numbers and sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        numbers = [*numbers, signal.SIGHUP]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Deadline:
    """Ends the process from a thread, so that it works when the event loop is blocked."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None

    def set(self, seconds: float, status: int, reason: str) -> None:
        """Log `reason` and exit with `status` in `seconds`. It replaces any earlier deadline."""
        self.clear()
        self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _exit, (status, reason))
        self._timer.daemon = True
        self._timer.start()

    def clear(self) -> None:
        """Cancel the deadline."""
        if self._timer is not None:
            self._timer.cancel()


def abandon_threads_at_exit(seconds: float, status: int) -> None:
    """Python waits for every thread before it exits, and a stuck handler's would never end."""
    # `atexit` functions run only after that wait. An executor's idle thread is ended just before it.
    executor = ThreadPoolExecutor(1, "ferrule-exit")
    idle = executor.submit(threading.current_thread).result()

    def watch() -> None:
        idle.join()
        executor.shutdown()  # Also keeps the executor from being collected, which would end its thread early.
        time.sleep(seconds)
        main = threading.main_thread()
        if stuck := [thread.name for thread in threading.enumerate() if not thread.daemon and thread != main]:
            _exit(status, f"these threads have not ended: {', '.join(stuck)}")

    threading.Thread(target=watch, name="ferrule-exit", daemon=True).start()


def _exit(status: int, reason: str) -> None:
    def log() -> None:
        logger.warning("Exiting now: %s.", reason)
        sys.stdout.flush()

    # Standard error may be a full pipe that nobody reads.
    writer = threading.Thread(target=log, daemon=True)
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread once it is exiting.
        writer.start()
        writer.join(_LOG_SECONDS)
    os._exit(status)


def run_past_exits(run: Callable[[asyncio.Future[T]], T], main: asyncio.Future[T]) -> T:
    """Run an event loop until `main` is done, even if another task calls `sys.exit`.

    asyncio stops the loop for that, after it has passed the exception on to whatever awaits the task.
    """
    while True:
        try:
            return run(main)
        except (SystemExit, KeyboardInterrupt):
            if main.done():
                return main.result()
