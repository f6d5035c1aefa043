"""The time by which waits end. The test client has a clock that skips."""

import asyncio
import contextlib
import math
import time
from datetime import timedelta

Duration = float | timedelta

MAX_SECONDS = 100 * 365 * 86_400


class Clock:
    """The real time."""

    settle_seconds: float = 1
    """How long the branches of a handler must have been without a step before one that waits parks them."""

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    async def idle(self, changed: asyncio.Event, until: float) -> None:
        """Wait in a run that has nothing else to do."""
        await wait_until_set(changed, until - self.now())


async def wait_until_set(event: asyncio.Event, seconds: float) -> bool:
    """Whether the event is set within this time, which may be infinite."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if math.isinf(seconds) else seconds):
            await event.wait()
    return event.is_set()


def seconds_of(duration: Duration, subject: str) -> float:
    """A number of seconds or a `timedelta`, as seconds."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or not abs(seconds) <= MAX_SECONDS:
        raise ValueError(f"{subject} takes seconds or a timedelta, up to 100 years, not {duration!r}.")
    return float(seconds)
