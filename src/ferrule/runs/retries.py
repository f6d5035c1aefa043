"""Steps that are tried again after a failure."""

import asyncio
import dataclasses
import json
import logging
import random
from collections.abc import Awaitable, Callable
from typing import Any

from ferrule.errors import DefinitionError, ToolError
from ferrule.runs import faults, step_values
from ferrule.runs.clock import Duration, seconds_of
from ferrule.runs.journal import Record, note_key
from ferrule.runs.outcomes import Wait
from ferrule.runs.steps import TryAgain
from ferrule.runs.waits import PendingWaits, WaitTimeout

logger = logging.getLogger("ferrule.runs")

MAX_ATTEMPTS = 1000

RetryOn = type[Exception] | tuple[type[Exception], ...] | list[type[Exception]] | Callable[[Exception], bool]


@dataclasses.dataclass(frozen=True)
class Step:
    """A step's name, with how it is retried. It stands where the name does in `ctx.step`.

    Args:
        attempts: How often the function is called at most, over crashes too.
        backoff: The first delay. Each later one is twice as long, and up to a quarter is added at random.
        timeout: For one attempt, which then counts as having raised `TimeoutError`.
        retry_on: Exception classes, or a function of the exception. By default, all but `ToolError`.
        max_backoff: Where the doubling ends. By default an hour, or `backoff` if that is longer.
    """

    name: str
    _: dataclasses.KW_ONLY
    attempts: int = 3
    backoff: Duration = 1
    timeout: Duration | None = None
    retry_on: RetryOn | None = None
    max_backoff: Duration | None = None

    def __post_init__(self) -> None:
        subject = f"step {self.name!r}"
        if not isinstance(self.attempts, int) or not 1 <= self.attempts <= MAX_ATTEMPTS:
            raise DefinitionError(subject, f"attempts is {self.attempts!r}", f"Give 1 to {MAX_ATTEMPTS}")
        for option in ("backoff", "timeout", "max_backoff"):
            if (value := getattr(self, option)) is not None and seconds_of(value, option) < 0:
                raise DefinitionError(subject, f"{option} is negative", "Give seconds or a timedelta")
        given = self.retry_on
        if isinstance(given, tuple | list):
            fits = all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in given)
        else:
            fits = given is None or callable(given)
        if not fits:
            raise DefinitionError(subject, f"retry_on is {given!r}", "Give exception classes or a function")

    def retries(self, error: Exception) -> bool:
        """Whether this exception is worth another attempt."""
        given = self.retry_on
        if given is None:
            final = faults.is_for_the_model(error) or isinstance(error, DefinitionError)
            return isinstance(error, TimeoutError) or not final
        if isinstance(given, type | tuple | list):
            return isinstance(error, given if isinstance(given, type) else tuple(given))
        return bool(given(error))

    def delay(self, failures: int) -> float:
        """The seconds between this many failures and the next attempt."""
        first = seconds_of(self.backoff, "backoff")
        longest = (
            max(first, 3600) if self.max_backoff is None else seconds_of(self.max_backoff, "max_backoff")
        )
        return min(first * 2.0 ** (failures - 1), longest) * random.uniform(1, 1.25)


class RetrySchedule:
    """Counts one step's attempts in the journal: a note when each starts, and one if it fails."""

    def __init__(self, step: Step, waits: PendingWaits) -> None:
        self._step = step
        self._waits = waits
        self._attempt = waits.attempt
        self._key = ""
        self._started = 0

    def replayed(self, record: Record) -> None:
        """Its attempts are over."""

    async def wait_until_due(self, key: str) -> None:
        """Return when the backoff after the last failure is over."""
        self._key = key
        while self._note(self._started + 1, "started") in self._attempt.run.journal:
            self._started += 1
        if (failure := self._last_failure()) and failure["until"] is not None:
            what = f"attempt {self._started + 1} of step {self._step.name!r}"
            await self._waits.wait(Wait(what, failure["until"]))

    async def call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """Make one attempt. Raise `TryAgain` if it failed and another is due."""
        step, attempt, clock = self._step, self._attempt, self._waits.clock
        failure = self._last_failure()
        if failure and (failure["until"] is None or self._started >= step.attempts):
            raise step_values.decode_error(failure["error"])
        if self._started >= step.attempts:
            raise ToolError(f"Step {step.name!r} was cut off in the last of its {step.attempts} attempts.")
        self._started += 1
        await attempt.write({self._note(self._started, "started"): json.dumps(clock.now())})
        try:
            return await self._within_timeout(function)
        except Exception as error:
            again = self._started < step.attempts and step.retries(error)
            delay = step.delay(self._started)
            failure = {
                "name": step.name,
                "at": clock.now(),
                "error": step_values.encode_error(error)[0],
                "text": faults.summary(attempt.mask.hide_in_error(error)),
                "until": clock.now() + delay if again else None,
            }
            await attempt.write({self._note(self._started, "failed"): json.dumps(attempt.mask.hide(failure))})
            if not again:
                raise
            logger.warning(
                "Step %r failed in attempt %d of %d, and is tried again in %.1f s: %r",
                *(step.name, self._started, step.attempts, delay, attempt.mask.hide_in_error(error)),
            )
            raise TryAgain from None

    async def _within_timeout(self, function: Callable[[], Awaitable[Any]]) -> Any:
        seconds = None if self._step.timeout is None else seconds_of(self._step.timeout, "timeout")
        try:
            async with asyncio.timeout(seconds) as limit:
                return await function()
        except TimeoutError:
            if not limit.expired():
                raise
            raise WaitTimeout(
                f"Step {self._step.name!r} did not finish within {seconds:g} seconds."
            ) from None

    def _note(self, number: int, event: str) -> str:
        return note_key(self._key, f"{self._attempt.run.retries}:{number}:{event}")

    def _last_failure(self) -> dict[str, Any] | None:
        note = self._attempt.run.journal.get(self._note(self._started, "failed"))
        return None if note is None else dict(json.loads(note))
