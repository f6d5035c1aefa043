"""Why a handler is stopped, and how an attempt ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from mcp import MCPError

from ferrule.runs import faults
from ferrule.runs.questions import Question


class Stop(BaseException):
    """Raised in a handler that must go no further. `except Exception` lets it pass.

    When there are several reasons to stop, the one with the highest `rank` counts.
    """

    rank: ClassVar[int] = 0


class Pause(Stop):
    """The handler waits for something. It runs again from its top once that has come."""

    rank = 1


class Detach(Stop):
    """The call goes on as a task."""

    rank = 1


class Restart(Stop):
    """The handler runs again from its top at once, because its branches blocked each other's records."""

    rank = 1


class HandOver(Stop):
    """The run is stored, and goes on in another request or worker. `error` is what a client is told."""

    rank = 2

    def __init__(self, error: Exception | None = None) -> None:
        super().__init__(error)
        self.error = error


class Cancel(Stop):
    """The run is over for good: it was cancelled, or it ran out of time."""

    rank = 3


class Fault(Stop):
    """The call fails with `error` whatever the handler catches, since going on could repeat or lose work."""

    rank = 4

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Crash(Stop):
    """Stands in for the death of the process, in tests: nothing more is written or released."""

    rank = 5


class Cause(NamedTuple):
    """Why a run ended without its work done: it failed, or it was declined."""

    exception: str | None = None
    """For operators only, since it may hold secrets."""
    step: str | None = None
    """The step that raised it."""
    declined: bool = False
    question: str | None = None
    """The id of the question that was declined."""
    took_steps: bool = True
    resumable: bool = True
    """Whether the run can go on from its records."""


class Wait(NamedTuple):
    """A time or a signal that a run waits for, whichever comes first."""

    what: str
    """In words, for people."""
    until: float | None
    channel: str | None = None
    after: int = 0
    """The number of the last signal that the run has had on this channel."""
    approval: str | None = None
    """The id of the approval that the signal decides."""


@dataclass(slots=True)
class Completed:
    """There is a result, which may be a tool error."""

    result: dict[str, Any]
    cause: Cause | None = None


@dataclass(slots=True)
class Failed:
    """There is a JSON-RPC error."""

    error: MCPError
    cause: Cause | None = None


@dataclass(slots=True)
class Suspended:
    """The run waits. With no questions and no waits, the handler asked only to be called again."""

    questions: list[Question] = field(default_factory=list)
    state: str | None = None
    """The `request_state` of an `InputRequiredResult`."""
    waits: list[Wait] = field(default_factory=list)


@dataclass(slots=True)
class Detached:
    """The run is to go on as a task."""


@dataclass(slots=True)
class Abandoned:
    """This process gave the run up."""

    reason: Stop


Outcome = Completed | Failed | Suspended | Detached | Abandoned


def result_of(outcome: Outcome) -> dict[str, Any]:
    """The result of a run that has ended in this request, or raise what its client is told."""
    if isinstance(outcome, Completed):
        return outcome.result
    if isinstance(outcome, Failed):
        raise outcome.error
    reason = outcome.reason if isinstance(outcome, Abandoned) else None
    if isinstance(reason, HandOver):
        raise reason.error or faults.retryable("Another replica took this call over. Send the request again.")
    raise faults.retryable("The replica crashed. Send the request again.")


@dataclass(frozen=True, slots=True)
class Rendered:
    """A handler's value that is a wire result already."""

    result: Mapping[str, Any]
