"""Hears of a shutdown early, under a server that Ferrule did not start.

An ASGI server ends the lifespan only after every connection has closed, and a stream never closes itself.
"""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def on_exit_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Call back on the loop when the server gets SIGTERM or SIGINT. Its own handlers still run."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    theirs = {int(number): handler for number, handler in handlers.items() if callable(handler)}

    def restore() -> None:
        for number, handler in theirs.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, handler)

    def ours(number: int, frame: FrameType | None) -> None:
        restore()
        if not loop.is_closed():
            loop.call_soon_threadsafe(callback)
        theirs[number](number, frame)

    for number in theirs:
        signal.signal(number, ours)
    try:
        yield
    finally:
        restore()
