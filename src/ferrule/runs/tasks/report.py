"""A task as an operator wants to see it."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ferrule.runs.journal import steps_in
from ferrule.runs.replay import Record
from ferrule.store import Task


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def describe(task: Task, journal: Mapping[str, str]) -> dict[str, Any]:
    request, detail = json.loads(task.request), json.loads(task.detail)
    steps = [Record.load(entry) for entry in steps_in(journal).values()]
    return {
        "id": task.id,
        "tool": task.tool,
        "caller": request["caller"] and request["caller"]["subject"],
        "arguments": request["arguments"],
        "status": task.status,
        "message": task.message,
        "progress": detail.get("progress"),
        "created_at": timestamp(task.created_at),
        "updated_at": timestamp(task.updated_at),
        "attempts": task.attempts,
        "steps": [_step(step) for step in steps],
        "questions": detail.get("requests", {}),
        "outcome": {key: detail[key] for key in ("result", "error") if key in detail} or None,
    }


def _step(step: Record) -> dict[str, Any]:
    shown = {"name": step.name, "result": json.loads(step.result)[0]}
    if step.cut_off:
        return {**shown, "raised": "TimeoutError"}
    return {**shown, "raised": step.error["types"][0][1]} if step.error else shown
