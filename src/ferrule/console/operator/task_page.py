"""One task: what it has done, and what an operator can do with it."""

import asyncio
import json
import time

from starlette.datastructures import QueryParams
from starlette.responses import Response

from ferrule import audit
from ferrule.console.operator.task_list import row_of
from ferrule.console.operator.timeline import events_of
from ferrule.console.operator.visit import OperatorVisit, result_text
from ferrule.runs.approvals import name_of
from ferrule.runs.task_record import TaskDetail, load_call
from ferrule.runs.tasks.lifecycle import can_retry
from ferrule.store import FINISHED, PARKED, Task, TooManySignals

MAX_EVENTS = 200
"""The rows of the timeline on one page."""

_DONE = {
    "retry": "The task is queued again.",
    "cancel": "The task is cancelled.",
    "signal": "The signal is sent.",
}


async def page(visit: OperatorVisit) -> Response:
    """Show the task, or act on it."""
    task_id, store = visit.request.path_params["task"].strip().lower(), await visit.console.tasks.store()
    task = await store.get_task(task_id) if task_id.isascii() and task_id.isalnum() else None
    if task is None or not visit.may_see(task):
        raise visit.stop(404, "There is no such task", "It may have expired, or be in another store.")
    form, problem, query = QueryParams(), None, visit.request.query_params
    if visit.request.method == "POST":
        form = await visit.form()
        if (problem := await _act(visit, task, form)) is None:
            return visit.pages.redirect(visit.url("tasks", task.id, done=form["action"]))

    call, detail = load_call(task.request), TaskDetail.of(task)
    events = await asyncio.to_thread(events_of, task, await store.journal(task.id))
    skipped = int(text) if (text := query.get("earlier", "")[:9]).isdecimal() else 0
    last = max(len(events) - skipped, 0)
    ended = task.updated_at if task.status in FINISHED else time.time()
    began = min([task.created_at, *(event.start for event in events)])
    return visit.show(
        "task",
        409 if problem else 200,
        row=row_of(task),
        task=task,
        caller_name=name_of(call.caller),
        call=call,
        detail=detail,
        result=result_text(detail.result),
        events=events[max(last - MAX_EVENTS, 0) : last],
        earlier=last > MAX_EVENTS and visit.url("tasks", task.id, earlier=skipped + MAX_EVENTS),
        later=skipped and visit.url("tasks", task.id, earlier=max(skipped - MAX_EVENTS, 0)),
        began=began,
        ended=ended,
        finished=task.status in FINISHED,
        retryable=_is_retryable(task),
        awaited=_awaited_signals(task),
        typed=form.get("value", ""),
        problem=problem,
        done=None if problem else _DONE.get(query.get("done", "")),
    )


async def _act(visit: OperatorVisit, task: Task, form: QueryParams) -> str | None:
    """Do what the form asks, or say why not."""
    tasks, event = visit.console.tasks, form.get("action")
    if event == "retry":
        if not _is_retryable(task) or await tasks.retry(task.id) is None:
            return "Only a task that has failed can be retried."
        audit.record("retried", visit.person, tool=task.tool, task_id=task.id)
    elif event == "cancel":
        after = None if task.status in FINISHED else await tasks.cancel(task.id)
        if after is None or after.status != "cancelled":
            return "The task had already ended."
        audit.record("cancelled", visit.person, tool=task.tool, task_id=task.id)
    elif event == "signal":
        return await _signal(visit, task, form)
    else:
        return "Choose an action."
    return None


async def _signal(visit: OperatorVisit, task: Task, form: QueryParams) -> str | None:
    if visit.tenant is not None:
        return "A signal reaches the tasks of every tenant, so an operator of one tenant cannot send it."
    if (channel := form.get("channel", "")) not in _awaited_signals(task):
        return "The task does not wait for that signal now. Nothing was sent."
    text = form.get("value", "").replace("\r\n", "\n").strip().removeprefix("\ufeff")
    try:
        value = json.loads(text or "null")
    except (ValueError, RecursionError) as error:
        if text.startswith(("{", "[", '"')):
            return f"The value is not JSON: {error}. Nothing was sent."
        value = text
    try:
        # The page's key makes one signal of a form that is posted twice.
        if await visit.console.signals.send(channel, value, form.get("key")):
            audit.record("signalled", visit.person, tool=task.tool, task_id=task.id)
    except (ValueError, TooManySignals) as error:
        return str(error)
    return None


def _is_retryable(task: Task) -> bool:
    return (task.status == "failed" or task.errored) and can_retry(task)


def _awaited_signals(task: Task) -> dict[str, str]:
    """By channel. An approval is a signal too, but only its own page may send it."""
    waits = TaskDetail.of(task).waits if task.status in PARKED else ()
    return {wait.channel: wait.what for wait in waits if wait.channel and not wait.approval}
