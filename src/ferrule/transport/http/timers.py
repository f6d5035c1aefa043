"""Timers that cost almost nothing unless they fire."""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic


class Timers:
    """Timers with one delay. They fall due in the order set, so one timer of the loop serves them all."""

    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._due: OrderedDict[Callable[[], object], float] = OrderedDict()
        self._armed = False

    def set(self, callback: Callable[[], object]) -> None:
        """Call back after the delay, unless `clear` comes first."""
        self._due[callback] = monotonic() + self._delay
        if not self._armed:
            self._arm(self._delay)

    def clear(self, callback: Callable[[], object]) -> bool:
        """Return False if the timer has fired already."""
        return self._due.pop(callback, None) is not None

    def _arm(self, delay: float) -> None:
        # The timer outlives the request that armed it, and must not keep that request's context.
        asyncio.get_running_loop().call_later(delay, self._fire, context=contextvars.Context())
        self._armed = True

    def _fire(self) -> None:
        self._armed = False
        now = monotonic()
        while self._due:
            callback, due = next(iter(self._due.items()))
            if due > now:
                self._arm(max(due - now, self._delay / 10))
                return
            del self._due[callback]
            callback()
