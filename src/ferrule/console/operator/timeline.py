"""A task's journal and history, as one list of events in time. No I/O."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.console.operator.visit import as_text, stamp
from ferrule.runs import step_values
from ferrule.runs.journal import Record, note_key, read_records
from ferrule.runs.task_record import TaskDetail
from ferrule.runs.tasks.history import question_text
from ferrule.store import FINISHED, PARKED, Task

# The names of the steps that Ferrule itself takes.
_WAIT = re.compile(r"wait for (a sleep|the signal ['\"].*)")
_APPROVAL = re.compile(r"approval [0-9a-f]{8}")
_ANSWERS = {"decline": "Declined", "cancel": "Dismissed"}


@dataclasses.dataclass
class Event:
    """One row of the timeline."""

    kind: str
    title: str
    start: float
    end: float | None
    """None while it goes on."""
    state: str = "completed"
    """The task status whose colour it takes."""
    note: str = ""
    value: str = ""


def events_of(task: Task, journal: Mapping[str, str]) -> list[Event]:
    """In the order in which they began."""
    detail = TaskDetail.of(task)
    events = [
        *_attempts(task, detail),
        *_steps_and_waits(task, detail, journal),
        *_failed_attempts(journal),
        *_questions(task, detail),
        *_approvals(task, detail, journal),
    ]
    cause = detail.cause
    if cause and cause.step and not any(e.title == cause.step and e.state == "failed" for e in events):
        # The step that ends a task has no record, so that a retry runs it again.
        start = max((event.end or event.start for event in events if event.kind != "Attempt"), default=0)
        start = max([start, *(event.start for event in events)])
        events.append(
            Event("Step", cause.step, start, task.updated_at, "failed", value=as_text(cause.exception or ""))
        )
    for event in events:
        if event.end is None and task.status in FINISHED:
            event.end, event.state, event.note = task.updated_at, "cancelled", "The task ended first"
    return sorted(events, key=lambda event: (round(event.start, 3), event.kind not in ("Queue", "Attempt")))


def _attempts(task: Task, detail: TaskDetail) -> Iterator[Event]:
    seen = 0
    for kind, at, number, claimed_at in detail.history:
        if kind == "retried":
            yield Event("Retry", "Queued again", at, at, "cancelled")
        elif kind == "ran":
            if number == 1:
                yield Event("Queue", "Waited for a worker", task.created_at, claimed_at, "cancelled")
            yield Event("Attempt", f"Attempt {number} on a worker", claimed_at, at, "working")
            seen = number
    if task.status == "working" and not task.attempts:
        yield Event("Queue", "Waiting for a worker", task.created_at, None, "waiting")
    elif task.status == "working" and task.attempts > seen:
        since = detail.history[-1][1] if detail.history else task.created_at
        yield Event("Attempt", f"Attempt {task.attempts} on a worker", since, None, "working")


def _questions(task: Task, detail: TaskDetail) -> list[Event]:
    asked: dict[str, Event] = {}
    for kind, at, key, text in detail.history:
        if kind == "asked":
            asked[key] = Event("Question", text, at, None, "input_required", "No answer yet")
        elif kind == "answered" and (event := asked.get(key)):
            event.end, event.state, event.note, event.value = at, "completed", "Answered", text
            match _parsed(text):
                case {"action": "accept", **rest}:
                    event.value = as_text(rest.get("content") or "")
                case {"action": str(action)}:
                    event.state, event.note, event.value = "cancelled", _ANSWERS.get(action, action), ""
    # An open question may be older than the history.
    for key in detail.requests.keys() - asked.keys():
        message = question_text(detail.requests[key])
        asked[key] = Event("Question", message, task.updated_at, None, "input_required", "No answer yet")
    return list(asked.values())


def _steps_and_waits(task: Task, detail: TaskDetail, journal: Mapping[str, str]) -> Iterator[Event]:
    parked: defaultdict[str, list[float]] = defaultdict(list)
    for kind, at, what, _ in detail.history:
        if kind == "waiting":
            parked[what].append(at)
    last_try = {step: at for (step, _), at in _tries(journal).items()}
    earlier = 0.0
    for record in read_records(journal):
        end = record.ended_at or task.created_at
        start = last_try.get(record.key, end - record.seconds)
        # Times are rounded to milliseconds, which must not put a step before the one that it followed.
        earlier = start = earlier if 0 < earlier - start < 0.0025 else start
        event = Event("Step", record.name, start, end)
        event.value = _value(record)
        if _APPROVAL.fullmatch(record.name):
            continue
        if named := _WAIT.fullmatch(record.name):
            # A wait's record covers only the attempt in which it ended.
            what = named[1]
            event.kind, event.title = "Wait", f"Waited for {what}"
            event.start = min([event.start, *parked[what]])
            parked[what] = [at for at in parked[what] if at > end]
            match step_values.plain(record.value):
                case [int(), str(sent)]:
                    event.value = as_text(_parsed(sent))
        if record.error or record.cut_off:
            if record.key in last_try and not record.cut_off:
                continue  # Each of its attempts has a row.
            event.state = "failed"
        yield event
    for wait in detail.waits if task.status in PARKED else ():
        if not wait.approval:
            since, note = min(parked[wait.what], default=task.updated_at), ""
            if wait.until is not None:
                note = f"Until {stamp(wait.until)}"
            yield Event("Wait", f"Waiting for {wait.what}", since, None, "waiting", note)


def _tries(journal: Mapping[str, str]) -> dict[tuple[str, str], float]:
    """When each attempt of a retried step began, by the step's key and the stem of the attempt's notes."""
    stems = (key.removesuffix(":started") for key in journal if key.endswith(":started"))
    return {
        (stem.removeprefix("note:").rsplit(":", 2)[0], stem): json.loads(journal[f"{stem}:started"])
        for stem in stems
    }


def _failed_attempts(journal: Mapping[str, str]) -> Iterator[Event]:
    for (_, stem), started in _tries(journal).items():
        if failure := json.loads(journal.get(f"{stem}:failed", "null")):
            note = f"Try {stem.rpartition(':')[2]} failed"
            yield Event(
                "Step", failure["name"], started, failure["at"], "failed", note, as_text(failure["text"])
            )


def _approvals(task: Task, detail: TaskDetail, journal: Mapping[str, str]) -> Iterator[Event]:
    awaited = {wait.approval for wait in detail.waits}
    for asked in (json.loads(text) for key, text in journal.items() if key.endswith(":asked")):
        event = Event("Approval", asked["message"], asked["at"], None, "waiting", f"Needs {asked['scope']}")
        if decision := json.loads(journal.get(note_key(asked["id"], "decided"), "null")):
            verb, event.state = ("Approved", "completed") if decision["approved"] else ("Refused", "failed")
            event.end, event.note, event.value = (
                decision["at"],
                f"{verb} by {decision['by']}",
                decision["comment"],
            )
        elif task.status in PARKED and asked["id"] not in awaited:
            event.end, event.state, event.note = event.start, "cancelled", "Nobody decided"
        yield event


def _value(record: Record) -> str:
    if record.cut_off:
        return "The handler stopped waiting for it."
    if record.arguments is None:
        return "It raised an exception." if record.error else as_text(json.loads(record.value)[0])
    if record.error:
        error = step_values.decode_error(record.error)
        return as_text(f"{record.error['types'][0][1]}: {error}")
    return "" if record.value is None else as_text(step_values.plain(record.value))


def _parsed(text: str) -> Any:
    """None for an answer that was cut."""
    try:
        return json.loads(text)
    except ValueError:
        return None
