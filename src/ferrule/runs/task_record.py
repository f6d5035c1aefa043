"""The two parts of a task that the store keeps as text: the call that it stands for, and its detail."""

import dataclasses
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from starlette.datastructures import Headers

from ferrule.caller import Caller, dump_caller, load_caller
from ferrule.runs import step_values
from ferrule.runs.call import Call, ClientInfo, Trace
from ferrule.runs.journal import FORMAT, Record, Run, note_key, read_records
from ferrule.runs.outcomes import Cause, Wait
from ferrule.runs.questions import QuestionLog
from ferrule.store import PARKED, Task

CREDENTIAL_HEADER = re.compile(
    r"auth|cookie|token|key|secret|session|pass|signature|jwt|assertion|credential|oidc"
)
"""Found in the lower-case name of a header that may hold a credential."""

_SIGNAL_WAIT = re.compile(r"wait for the signal ['\"]")
_BEARER = re.compile(r"(?i:\b(bearer|basic) )|\beyJ[\w-]+\.")
_compact = json.JSONEncoder(separators=(",", ":")).encode


@dataclasses.dataclass(frozen=True)
class StoredCall:
    """What a worker needs in order to run a task."""

    format: int
    run_id: str
    arguments: Mapping[str, Any]
    caller: Caller | None
    client: ClientInfo
    modern: bool
    answerable: Mapping[str, Any]
    headers: Mapping[str, str]
    trace: Trace
    origin: dict[str, str]
    """The span that created the task."""
    keyed_arguments: str | None
    """For a call with a key, the digest of the arguments that a repeat must have."""


def dump_call(call: Call, run: Run, origin: Mapping[str, str], keyed_arguments: str | None) -> str:
    """The text for `Task.request`. Headers that look like credentials stay out."""
    requester, caller = call.requester, call.caller
    client = requester.client
    stored = {
        "format": run.format,
        "run": run.id,
        "arguments": call.own_arguments(),
        "caller": caller and dump_caller(caller),
        "client": [client.protocol_version, client.name, client.version, client.capabilities],
        "modern": requester.modern,
        "answerable": requester.answerable,
        "headers": {
            name: value
            for name, value in requester.headers.items()
            if not CREDENTIAL_HEADER.search(name) and not _BEARER.search(value)
        },
        "trace": requester.trace.headers(),
        "origin": origin,
        "keyed_arguments": keyed_arguments,
    }
    return _compact(stored)


def load_call(text: str) -> StoredCall:
    """Read `Task.request`."""
    stored = json.loads(text)
    if stored["format"] > FORMAT:
        raise ValueError("it was stored by a newer version of Ferrule")
    caller = stored["caller"]
    return StoredCall(
        format=stored["format"],
        run_id=stored["run"],
        arguments=stored["arguments"],
        caller=caller and load_caller(caller),
        client=ClientInfo(*stored["client"]),
        modern=stored["modern"],
        answerable=stored["answerable"],
        headers=Headers(stored["headers"]),
        trace=Trace(**stored["trace"]),
        origin=stored["origin"],
        keyed_arguments=stored.get("keyed_arguments"),
    )


class Progress(NamedTuple):
    """What a handler last reported."""

    done: float
    total: float | None


@dataclasses.dataclass(slots=True)
class TaskDetail:
    """What changes in a task, beside its status."""

    questions: QuestionLog = dataclasses.field(default_factory=QuestionLog)
    requests: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The open questions, by their key on the wire."""
    held: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Responses that came while something else had woken it. They count if it parks on them again."""
    keys: list[str] = dataclasses.field(default_factory=list)
    """Every key that a question has had."""
    progress: Progress | None = None
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: dict[str, Any] = dataclasses.field(default_factory=dict)
    waits: list[Wait] = dataclasses.field(default_factory=list)
    """What it was last parked for, beside answers."""
    cause: Cause | None = None
    cancelled_idle: bool = False
    """Whether it was parked when it was cancelled."""
    retries: int = 0
    took_steps: bool = False
    """Whether it had taken a step before its last retry."""
    history: list[list[Any]] = dataclasses.field(default_factory=list)
    """For operators. See `tasks.history`."""

    @classmethod
    def of(cls, task: Task) -> "TaskDetail":
        """Read `Task.detail`."""
        if task.detail == "{}":
            return cls()
        stored = json.loads(task.detail)
        questions, progress = QuestionLog(**stored.pop("dialogue", {})), stored.pop("progress", None)
        waits, cause = [Wait(*wait) for wait in stored.pop("waits", ())], stored.pop("cause", None)
        return cls(
            questions,
            progress=progress and Progress(**progress),
            waits=waits,
            cause=cause and Cause(*cause),
            **stored,
        )

    def dump(self) -> str:
        """The text for `Task.detail`."""
        stored = {name: getattr(self, name) for name in self.__dataclass_fields__}
        stored["dialogue"] = stored.pop("questions").round and dataclasses.asdict(self.questions)
        stored["progress"] = self.progress and self.progress._asdict()
        return _compact({name: part for name, part in stored.items() if part})


def timestamp(seconds: float) -> str:
    """A time in ISO 8601, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def describe(task: Task, journal: Mapping[str, str]) -> dict[str, Any]:
    """A task as an operator wants to see it."""
    call, detail = load_call(task.request), TaskDetail.of(task)
    outcome, cause = {"result": detail.result, "error": detail.error}, detail.cause
    return {
        "id": task.id,
        "tool": task.tool,
        "caller": call.caller and call.caller.subject,
        "arguments": call.arguments,
        "status": task.status,
        "message": task.message,
        "progress": detail.progress and detail.progress._asdict(),
        "created_at": timestamp(task.created_at),
        "updated_at": timestamp(task.updated_at),
        "attempts": task.attempts,
        "steps": [_describe_step(record) for record in read_records(journal)],
        "failed_attempts": _failed_attempts(journal),
        "approvals": _approvals(journal),
        "questions": detail.requests if task.status == "input_required" else {},
        "waits": [
            {"for": wait.what, "until": wait.until and timestamp(wait.until)}
            for wait in (detail.waits if task.status in PARKED else ())
        ],
        "failure": {"step": cause.step, "exception": cause.exception} if cause and cause.exception else None,
        "retries": detail.retries,
        "outcome": {key: part for key, part in outcome.items() if part} or None,
    }


def _failed_attempts(journal: Mapping[str, str]) -> list[dict[str, Any]]:
    failures = [json.loads(text) for key, text in journal.items() if key.endswith(":failed")]
    return [
        {"step": failure["name"], "at": timestamp(failure["at"]), "exception": failure["text"]}
        for failure in failures
    ]


def _approvals(journal: Mapping[str, str]) -> list[dict[str, Any]]:
    approvals = [json.loads(text) for key, text in journal.items() if key.endswith(":asked")]
    for approval in approvals:
        decision = json.loads(journal.get(note_key(approval["id"], "decided"), "null"))
        approval["at"] = timestamp(approval["at"])
        approval["decision"] = decision and {**decision, "at": timestamp(decision["at"])}
    return approvals


def _describe_step(record: Record) -> dict[str, Any]:
    value = json.loads(record.value)[0] if record.arguments is None else step_values.plain(record.value)
    match value:
        case [int(), str(sent)] if _SIGNAL_WAIT.match(record.name):
            value = json.loads(sent)
    shown = {"name": record.name, "result": value}
    if record.cut_off:
        return {**shown, "raised": "TimeoutError"}
    return {**shown, "raised": record.error["types"][0][1]} if record.error else shown
