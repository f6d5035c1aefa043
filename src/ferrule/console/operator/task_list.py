"""The list of tasks, with its filters and the charts above it."""

import dataclasses
import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, cast

from starlette.responses import Response

from ferrule.caller import ANONYMOUS, Caller, owner_of
from ferrule.console.operator.visit import OperatorVisit, result_text
from ferrule.runs.task_record import TaskDetail, load_call
from ferrule.runs.tasks.activity import Figures, recent_figures
from ferrule.store import Status, Store, Task

ROWS = 50
MAX_SEARCHED = 1000
"""How many tasks one page looks through, for a filter that the store has no index for."""

STATUSES = {
    "working": "Working",
    "waiting": "Waiting",
    "input_required": "Needs an answer",
    "completed": "Completed",
    "failed": "Failed",
    "cancelled": "Cancelled",
}
_BATCH = 250
_FILTERS = ("status", "tool", "caller", "owner", "from", "to")

Cursor = tuple[float, str]


@dataclasses.dataclass
class _Query:
    status: str
    tool: str
    caller: str
    owner: str
    since: float | None
    before: Cursor | None

    @classmethod
    def of(cls, typed: Mapping[str, str], cursor: str) -> "_Query":
        """Raises `ValueError`, in words for the operator."""
        if (status := typed["status"].lower()) and status not in STATUSES:
            raise ValueError("Choose a status from the list.")
        since, until = _time(typed["from"]), _time(typed["to"])
        # The form takes whole minutes, and the last one counts.
        before = None if until is None else (until + 60, "")
        if cursor:
            at, _, task_id = cursor.partition("_")
            if not (cursor.isascii() and cursor.isprintable() and at.replace(".", "", 1).isdecimal()):
                raise ValueError("The link to this page is damaged.")
            before = float(at), task_id
        return cls(status, typed["tool"], typed["caller"].casefold(), typed["owner"], since, before)


async def page(visit: OperatorVisit) -> Response:
    """Newest first."""
    given, store = visit.request.query_params, await visit.console.tasks.store()
    typed = {name: given.get(name, "").strip() for name in _FILTERS}
    paging, tasks = dict(typed), list[Task]()
    older = problem = None
    try:
        query = _Query.of(typed, given.get("before", ""))
    except ValueError as error:
        problem = str(error)
    else:
        tasks, older = await _find(visit, store, query)
        stopped_short = older and len(tasks) < ROWS and query.caller and not query.owner
        if stopped_short and (owner := await _owner_named(visit, store, typed["caller"])):
            paging["owner"] = query.owner = owner
            tasks, older = await _find(visit, store, query)
    minutes = await recent_figures(store, visit.tenant)
    known_tools = visit.console.tasks.access.summary.task_tools if visit.tenant is None else ()
    return visit.show(
        "tasks",
        422 if problem else 200,
        problem=problem,
        typed=typed,
        one_caller=bool(paging["owner"]),
        statuses=STATUSES,
        tools=sorted({*known_tools, *(task.tool for task in tasks)})[:500],
        rows=[row_of(task) for task in tasks],
        older=older and visit.url(**paging, before=f"{older[0]!r}_{older[1]}"),
        newest=given.get("before") and visit.url(**typed),
        searched=MAX_SEARCHED if older and len(tasks) < ROWS else None,
        charts=_charts(minutes),
    )


def row_of(task: Task) -> dict[str, Any]:
    """What a list shows of a task."""
    status, label, message = task.status, STATUSES[task.status], task.message
    if task.errored:
        detail = TaskDetail.of(task)
        status, label = "failed", "Declined" if detail.cause and detail.cause.declined else "Failed"
        message = (detail.cause and detail.cause.exception) or result_text(detail.result)
    elif task.status == "working" and not task.attempts:
        label = "Queued"
    names = _caller_names(task)
    return {"task": task, "status": status, "label": label, "message": message, "caller": names[-1]}


async def _find(visit: OperatorVisit, store: Store, query: _Query) -> tuple[list[Task], Cursor | None]:
    """A page of tasks, and where the next one starts."""
    failed = query.status == "failed" and store.interface_version > 1
    indexed = not query.caller and visit.tenant is None
    found: list[Task] = []
    before, limit = query.before, ROWS + 1 if indexed else _BATCH
    for _ in range(MAX_SEARCHED // _BATCH):
        batch = await store.list_tasks(
            owners=[query.owner] if query.owner else None,
            status=None if failed else cast(Status, query.status) or None,
            before=before,
            limit=limit,
            tool=query.tool or None,
            failed=failed,
            since=query.since,
        )
        found += (task for task in batch if visit.may_see(task) and _is_from(task, query.caller))
        if len(found) > ROWS:
            return found[:ROWS], (found[ROWS - 1].created_at, found[ROWS - 1].id)
        if len(batch) < limit:
            return found, None
        before = batch[-1].created_at, batch[-1].id
    last = batch[-1]
    # The id of another tenant's task stays out of the link.
    return found, before if visit.may_see(last) else (math.nextafter(last.created_at, math.inf), "")


async def _owner_named(visit: OperatorVisit, store: Store, name: str) -> str | None:
    """The owner of tasks who has this whole subject or address, if just one is found.

    An owner is also an issuer and a tenant. Those of the newest tasks, and of the name's sign-ins, are tried.
    """
    newest = await store.list_tasks(owners=None, status=None, before=None, limit=ROWS)
    callers = [caller for task in newest if (caller := load_call(task.request).caller)]
    people = {(name, visit.tenant), *((name, caller.tenant) for caller in callers)}
    if visit.sign_ins is not None:
        people |= {(each.subject, each.tenant) for each in await visit.sign_ins.list(name)}
    owners = {ANONYMOUS} if name.lower() == ANONYMOUS else set()
    for issuer in {caller.issuer for caller in callers}:
        owners |= {owner_of(Caller(subject, issuer, tenant)) for subject, tenant in people}
    found = [
        owner
        for owner in owners
        if any(map(visit.may_see, await store.list_tasks(owners=[owner], status=None, before=None, limit=1)))
    ]
    return found[0] if len(found) == 1 else None


def _is_from(task: Task, part: str) -> bool:
    return not part or any(part in name.casefold() for name in _caller_names(task))


def _caller_names(task: Task) -> list[str]:
    """The subject, and then the address if there is one."""
    if (caller := json.loads(task.request).get("caller")) is None:
        return ["anonymous"]
    email = caller["claims"].get("email")
    return [caller["subject"], email] if email and isinstance(email, str) else [caller["subject"]]


def _time(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text) if text else None
    except ValueError:
        raise ValueError("Enter a time as year-month-day, then hours:minutes.") from None
    return None if moment is None else (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _charts(minutes: Mapping[int, Figures]) -> list[dict[str, Any]]:
    figures = minutes.values()
    finished, failed = [each.finished for each in figures], [each.failed for each in figures]
    waits = [each.waited / max(each.started, 1) for each in figures]
    mean_wait = sum(each.waited for each in figures) / max(sum(each.started for each in figures), 1)
    return [
        {
            "kind": kind,
            "title": title,
            "total": total,
            "peak": max(bars),
            "bars": dict(zip(minutes, bars, strict=True)),
        }
        for kind, title, total, bars in (
            ("finished", "Finished", sum(finished), finished),
            ("failed", "Failed", sum(failed), failed),
            ("wait", "Queue wait", mean_wait, waits),
        )
    ]
