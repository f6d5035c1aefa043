"""How a task's record may change. No I/O: the store applies these changes atomically."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from mcp_types import INTERNAL_ERROR

from ferrule.runs.outcomes import Suspended
from ferrule.runs.questions import QuestionLog
from ferrule.runs.tasks.record import Progress, TaskDetail
from ferrule.store import Status, Task

Trigger = Literal["progress", "ask", "answer_some", "answer_all", "complete", "fail", "cancel", "expire"]

# What is not in this table changes nothing, so a finished task never changes.
TRANSITIONS: Mapping[tuple[Status, Trigger], Status] = {
    ("working", "progress"): "working",
    ("working", "ask"): "input_required",
    ("working", "complete"): "completed",
    ("working", "fail"): "failed",
    ("working", "cancel"): "cancelled",
    ("input_required", "answer_some"): "input_required",
    ("input_required", "answer_all"): "working",
    ("input_required", "cancel"): "cancelled",
    ("input_required", "expire"): "failed",
}

MAX_MESSAGE = 2000


@dataclasses.dataclass(frozen=True)
class Lifecycle:
    """Each method returns the changed task, or None if there is nothing to change."""

    retention: float
    input_timeout: float

    def progress(
        self, task: Task, now: float, done: float, total: float | None, message: str | None
    ) -> Task | None:
        """Note how far the work is."""
        counted = f"{done:.15g}" if total is None else f"{done:.15g}/{total:.15g}"
        detail = dataclasses.replace(TaskDetail.of(task), progress=Progress(done, total))
        return self._move(task, now, "progress", message or counted, detail)

    def ask(self, task: Task, now: float, suspended: Suspended, questions: QuestionLog) -> Task | None:
        """Park the task until its questions are answered."""
        detail = dataclasses.replace(TaskDetail.of(task), questions=copy.deepcopy(questions))
        # A key is never used twice in a task, and an author's own key stays as it is where it can.
        suffix = ""
        while any(question.key + suffix in detail.keys for question in suspended.questions):
            suffix += f".{questions.round + 1}"
        detail.requests = detail.questions.start_round(suspended.questions, suspended.state, suffix)
        detail.keys += detail.requests
        return self._move(task, now, "ask", "Waiting for an answer.", detail)

    def answer(self, task: Task, now: float, responses: Mapping[str, Any]) -> Task | None:
        """Take responses. With the last one, the task goes back to work."""
        if task.status != "input_required" or self.is_overdue(task, now):
            return self.expire(task, now)
        detail = TaskDetail.of(task)
        detail.questions.receive(responses)
        unanswered = detail.questions.open
        if unanswered and len(unanswered) == len(detail.requests):
            return None
        detail.requests = {key: detail.requests[key] for key in unanswered}
        if unanswered:
            return self._move(task, now, "answer_some", task.message, detail)
        return self._move(task, now, "answer_all", None, detail)

    def complete(self, task: Task, now: float, result: dict[str, Any]) -> Task | None:
        """End with a result, which may be a tool error."""
        return self._move(task, now, "complete", None, TaskDetail(result=result))

    def fail(self, task: Task, now: float, error: dict[str, Any]) -> Task | None:
        """End with a JSON-RPC error."""
        return self._move(task, now, "fail", error["message"], TaskDetail(error=error))

    def cancel(self, task: Task, now: float) -> Task | None:
        """End at the wish of a client or an operator."""
        return self._move(task, now, "cancel", "Cancelled.", TaskDetail())

    def expire(self, task: Task, now: float) -> Task | None:
        """Fail the task if it has waited too long for an answer."""
        if not self.is_overdue(task, now):
            return None
        message = "No answer came in time (MCP_TASK_INPUT_TIMEOUT_SECONDS)."
        error = {"code": INTERNAL_ERROR, "message": message}
        return self._move(task, now, "expire", message, TaskDetail(error=error))

    def is_overdue(self, task: Task, now: float) -> bool:
        """Whether the time for an answer has run out."""
        return task.status == "input_required" and task.expires_at is not None and task.expires_at <= now

    def _move(
        self, task: Task, now: float, trigger: Trigger, message: str | None, detail: TaskDetail
    ) -> Task | None:
        status = TRANSITIONS.get((task.status, trigger))
        if status is None:
            return None
        lifetime = self.input_timeout if status == "input_required" else self.retention
        return dataclasses.replace(
            task,
            status=status,
            message=message and message[:MAX_MESSAGE].replace("\0", "").encode(errors="replace").decode(),
            detail=detail.dump(),
            expires_at=None if status == "working" else now + lifetime,
        )
