"""How a task's record may change. No I/O: the store applies these changes atomically."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from mcp_types import INTERNAL_ERROR

from ferrule.runs.clock import Clock
from ferrule.runs.outcomes import Cause, Suspended, Wait
from ferrule.runs.questions import QuestionLog
from ferrule.runs.task_record import Progress, TaskDetail, timestamp
from ferrule.runs.tasks import history
from ferrule.store import FINISHED, PARKED, Status, Task

Trigger = Literal[
    "progress", "ask", "wait", "answer_some", "answer_all", "complete", "fail", "cancel", "expire", "retry"
]

# What is not in this table changes nothing.
TRANSITIONS: Mapping[tuple[Status, Trigger], Status] = {
    ("working", "progress"): "working",
    ("working", "answer_some"): "working",
    ("working", "ask"): "input_required",
    ("working", "wait"): "waiting",
    ("working", "complete"): "completed",
    ("working", "fail"): "failed",
    ("working", "cancel"): "cancelled",
    ("waiting", "cancel"): "cancelled",
    ("input_required", "answer_some"): "input_required",
    ("input_required", "answer_all"): "working",
    ("input_required", "cancel"): "cancelled",
    ("input_required", "expire"): "failed",
    ("completed", "retry"): "working",
    ("failed", "retry"): "working",
}

MAX_MESSAGE = 2000


@dataclasses.dataclass
class Lifecycle:
    """Each method returns the changed task, or None if there is nothing to change."""

    retention: float
    input_timeout: float
    clock: Clock
    claimed_at: float | None = None
    """Set in the copy that a worker uses for one attempt."""

    def progress(
        self, task: Task, now: float, done: float, total: float | None, message: str | None
    ) -> Task | None:
        """Note how far the work is."""
        counted = f"{done:.15g}" if total is None else f"{done:.15g}/{total:.15g}"
        detail = dataclasses.replace(TaskDetail.of(task), progress=Progress(done, total))
        return self._move(task, now, "progress", message or counted, detail)

    def park(self, task: Task, now: float, suspended: Suspended, questions: QuestionLog) -> Task | None:
        """Park the task until its questions are answered, or a time or signal that it waits for comes."""
        detail = dataclasses.replace(TaskDetail.of(task), questions=copy.deepcopy(questions))
        held, detail.held = detail.held, {}
        detail.waits, asked = suspended.waits, [question.id for question in suspended.questions]
        if suspended.waits and not asked:
            detail.questions.open, detail.requests = {}, {}
            return self.reschedule(self._move(task, now, "wait", _waiting(suspended.waits), detail), now)
        # A task that was woken by something else leaves its questions as they are, for whoever is answering.
        still_open = {known["id"] for known in questions.open.values()} if detail.requests else set()
        if not (asked and all(asked)) or set(asked) != still_open:
            # A key is never used twice in a task, and an author's own key stays as it is where it can.
            suffix = ""
            while any(question.key + suffix in detail.keys for question in suspended.questions):
                suffix += f".{questions.round + 1}"
            detail.requests = detail.questions.start_round(suspended.questions, suspended.state, suffix)
            detail.keys += detail.requests
        parked = self.reschedule(self._move(task, now, "ask", "Waiting for an answer.", detail), now)
        return (parked and held and self.answer(parked, now, held)) or parked

    def reschedule(self, task: Task | None, now: float) -> Task | None:
        """Tell the store when to wake a parked task. Its clock may differ from the one that waits go by."""
        if task is None or task.status not in PARKED:
            return None
        waits = TaskDetail.of(task).waits
        until = min((wait.until for wait in waits if wait.until is not None), default=None)
        return dataclasses.replace(
            task,
            due_at=None if until is None else now + until - self.clock.now(),
            signals={wait.channel: wait.after for wait in waits if wait.channel is not None},
        )

    def answer(self, task: Task, now: float, responses: Mapping[str, Any]) -> Task | None:
        """Take responses. With the last one, the task goes back to work."""
        detail = TaskDetail.of(task)
        if task.status == "working":
            unanswered = detail.requests.keys() - detail.held.keys()
            new = {key: responses[key] for key in unanswered & responses.keys()}
            detail.held |= new
            return self._move(task, now, "answer_some", task.message, detail) if new else None
        if task.status != "input_required" or self.is_overdue(task, now):
            return self.expire(task, now)
        detail.questions.receive(responses)
        still_open = detail.questions.open
        if still_open and len(still_open) == len(detail.requests):
            return None
        detail.requests = {key: detail.requests[key] for key in still_open}
        if still_open:
            return self._move(task, now, "answer_some", task.message, detail, responses)
        return self._move(task, now, "answer_all", None, detail, responses)

    def complete(
        self, task: Task, now: float, result: dict[str, Any], cause: Cause | None = None
    ) -> Task | None:
        """End with a result, which may be a tool error."""
        detail = _kept(task, cause)
        detail.result = result
        return self._move(task, now, "complete", None, detail)

    def fail(self, task: Task, now: float, error: dict[str, Any], cause: Cause | None = None) -> Task | None:
        """End with a JSON-RPC error."""
        detail = dataclasses.replace(_kept(task, cause or Cause()), error=error)
        return self._move(task, now, "fail", error["message"], detail)

    def retry(self, task: Task, now: float) -> Task | None:
        """Put a task that failed or was declined back to work. It keeps its records and its other answers."""
        if not can_retry(task):
            return None
        detail = TaskDetail.of(task)
        detail.questions.forget(detail.cause and detail.cause.question)
        fresh = TaskDetail(detail.questions, keys=detail.keys, retries=detail.retries + 1)
        fresh.took_steps = detail.cause is None or detail.cause.took_steps
        return self._move(task, now, "retry", None, fresh)

    def forget(self, task: Task, now: float) -> Task | None:
        """Let a finished task expire now."""
        return dataclasses.replace(task, expires_at=now - 1) if task.status in FINISHED else None

    def cancel(self, task: Task, now: float) -> Task | None:
        """End at the wish of a client or an operator."""
        return self._move(task, now, "cancel", "Cancelled.", TaskDetail(cancelled_idle=task.status in PARKED))

    def expire(self, task: Task, now: float) -> Task | None:
        """Fail the task if it has waited too long for an answer."""
        if not self.is_overdue(task, now):
            return None
        message = "No answer came in time (MCP_TASK_INPUT_TIMEOUT_SECONDS)."
        error = {"code": INTERNAL_ERROR, "message": message}
        return self._move(
            task, now, "expire", message, dataclasses.replace(_kept(task, Cause()), error=error)
        )

    def is_overdue(self, task: Task, now: float) -> bool:
        """Whether the time for an answer has run out."""
        return task.status == "input_required" and task.expires_at is not None and task.expires_at <= now

    def _move(
        self,
        task: Task,
        now: float,
        trigger: Trigger,
        message: str | None,
        detail: TaskDetail,
        responses: Mapping[str, Any] | None = None,
    ) -> Task | None:
        status = TRANSITIONS.get((task.status, trigger))
        if status is None:
            return None
        old, news = TaskDetail.of(task), list[tuple[str, Any, Any]]()
        if self.claimed_at is not None and task.status == "working" and status != "working":
            news.append(("ran", task.attempts, round(self.claimed_at, 3)))
        if trigger in ("ask", "wait"):
            news += history.parked(old, detail)
        elif trigger == "retry":
            news.append(("retried", None, None))
        elif responses:
            news += history.answered(old, responses)
        detail.history = history.extended(old.history, now, news)
        lifetime = self.input_timeout if status == "input_required" else self.retention
        return dataclasses.replace(
            task,
            status=status,
            message=message and message[:MAX_MESSAGE].replace("\0", "").encode(errors="replace").decode(),
            detail=detail.dump(),
            expires_at=None if status in ("working", "waiting") else now + lifetime,
            errored=bool(detail.result.get("isError")),
        )


def can_retry(task: Task) -> bool:
    """Whether the task has ended without its work done, and can go on from its records."""
    cause = TaskDetail.of(task).cause if task.status in FINISHED else None
    return task.status == "failed" or task.errored if cause is None else cause.resumable


def _kept(task: Task, cause: Cause | None) -> TaskDetail:
    """What a finished task keeps: nothing if its work is done, and otherwise what a retry needs."""
    if cause is None:
        return TaskDetail()
    detail = TaskDetail.of(task)
    return TaskDetail(detail.questions, keys=detail.keys, cause=cause, retries=detail.retries)


def _waiting(waits: list[Wait]) -> str:
    """A client sees this, and a signal's name may be a secret."""
    until = min((wait.until for wait in waits if wait.until is not None), default=None)
    if any(wait.approval for wait in waits):
        return "Waiting for approval."
    what = "Waiting for an event" if any(wait.channel for wait in waits) else "Waiting"
    return f"{what}." if until is None else f"{what} until {timestamp(until)}."
