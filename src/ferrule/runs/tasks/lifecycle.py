"""How a task's record may change. No I/O: the store applies these changes atomically."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal

from mcp_types import INTERNAL_ERROR

from ferrule.runs.dialogue import Asking, Dialogue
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


class MalformedAnswer(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Lifecycle:
    """Each method returns the changed task, or None if there is nothing to change."""

    retention: float
    input_timeout: float

    def progress(
        self, task: Task, now: float, done: float, total: float | None, message: str | None
    ) -> Task | None:
        counted = f"{done:.15g}" if total is None else f"{done:.15g}/{total:.15g}"
        detail = {**json.loads(task.detail), "progress": {"done": done, "total": total}}
        return self._move(task, now, "progress", message or counted, detail)

    def ask(self, task: Task, now: float, asking: Asking, dialogue: Dialogue) -> Task | None:
        dialogue = dataclasses.replace(dialogue)
        # A key is never used twice in a task, and an author's own key stays as it is where it can.
        used = set(json.loads(task.detail).get("keys", ()))
        suffix = ""
        while any(question.key + suffix in used for question in asking.questions):
            suffix += f".{dialogue.round + 1}"
        requests = dialogue.put(asking, suffix)
        detail = {"dialogue": dataclasses.asdict(dialogue), "requests": requests, "keys": [*used, *requests]}
        return self._move(task, now, "ask", "Waiting for an answer.", detail)

    def answer(self, task: Task, now: float, responses: Mapping[str, Any]) -> Task | None:
        if task.status != "input_required" or self.is_overdue(task, now):
            return self.expire(task, now)
        detail = json.loads(task.detail)
        dialogue = Dialogue(**detail["dialogue"])
        if malformed := dialogue.hear(responses):
            raise MalformedAnswer(", ".join(sorted(malformed)))
        if dialogue.open and len(dialogue.open) == len(detail["requests"]):
            return None
        detail["dialogue"] = dataclasses.asdict(dialogue)
        detail["requests"] = {key: detail["requests"][key] for key in dialogue.open}
        if dialogue.open:
            return self._move(task, now, "answer_some", task.message, detail)
        return self._move(task, now, "answer_all", None, detail)

    def complete(self, task: Task, now: float, result: Mapping[str, Any]) -> Task | None:
        return self._move(task, now, "complete", None, {"result": result})

    def fail(self, task: Task, now: float, error: Mapping[str, Any]) -> Task | None:
        return self._move(task, now, "fail", error["message"], {"error": error})

    def cancel(self, task: Task, now: float) -> Task | None:
        return self._move(task, now, "cancel", "Cancelled.", {})

    def expire(self, task: Task, now: float) -> Task | None:
        if not self.is_overdue(task, now):
            return None
        message = "No answer came in time (MCP_TASK_INPUT_TIMEOUT_SECONDS)."
        return self._move(
            task, now, "expire", message, {"error": {"code": INTERNAL_ERROR, "message": message}}
        )

    def is_overdue(self, task: Task, now: float) -> bool:
        return task.status == "input_required" and task.expires_at is not None and task.expires_at <= now

    def _move(
        self, task: Task, now: float, trigger: Trigger, message: str | None, detail: Mapping[str, Any]
    ) -> Task | None:
        status = TRANSITIONS.get((task.status, trigger))
        if status is None:
            return None
        lifetime = self.input_timeout if status == "input_required" else self.retention
        return dataclasses.replace(
            task,
            status=status,
            message=message and message[:MAX_MESSAGE].replace("\0", "").encode(errors="replace").decode(),
            detail=json.dumps(detail, separators=(",", ":")),
            expires_at=None if status == "working" else now + lifetime,
        )
