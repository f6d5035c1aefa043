"""The times in a task's life that its journal lacks. They go into writes that the task makes anyway.

An entry is `[kind, time, subject, text]`:

- `ran`: a worker's turn ended. The subject is the attempt's number, and the text the time of its claim.
- `asked`, `answered`: the question's key, and its message or the answer.
- `waiting`: what the task was parked for.
- `retried`: nothing more.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.runs.task_record import TaskDetail

MAX_ENTRIES = 60
MAX_TEXT = 500


def extended(history: list[list[Any]], now: float, news: list[tuple[str, Any, Any]]) -> list[list[Any]]:
    """The history with these entries. The first entry stays, since it says when the work began."""
    entries = history + [[kind, round(now, 3), subject, text] for kind, subject, text in news]
    return entries[:1] + entries[1:][1 - MAX_ENTRIES :]


def parked(old: TaskDetail, new: TaskDetail) -> Iterator[tuple[str, Any, Any]]:
    """The entries for a task that parks."""
    for key, request in new.requests.items():
        if key not in old.requests:
            yield "asked", key, question_text(request)
    for what in dict.fromkeys(wait.what for wait in new.waits):
        yield "waiting", _cut(what), None


def answered(old: TaskDetail, responses: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The entries for the responses that a task takes."""
    for key in old.requests:
        if key in responses:
            yield "answered", key, _cut(json.dumps(responses[key], ensure_ascii=False))


def question_text(request: Mapping[str, Any]) -> str:
    """A question's message, or the method of a request that has none."""
    return _cut((request.get("params") or {}).get("message") or request["method"])


def _cut(text: object) -> str:
    whole = str(text)
    return whole[: MAX_TEXT - 1] + "…" if len(whole) > MAX_TEXT else whole
