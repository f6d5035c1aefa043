"""Tasks for clients that have none: wait a while, then give the model a handle and tools to use it."""

import contextlib
import math
from typing import Annotated, Any

from mcp import MCPError
from mcp_types import INVALID_PARAMS, InputRequiredResult

from ferrule import audit
from ferrule.catalog import Depends, Module
from ferrule.errors import StoreUnavailable, ToolError
from ferrule.runs.context import Context, answerable
from ferrule.runs.faults import retryable, tool_error
from ferrule.runs.links import askable, open_questions
from ferrule.runs.outcomes import Rendered
from ferrule.runs.questions import RELAYED, YES_OR_NO, is_relayed
from ferrule.runs.task_record import TaskDetail
from ferrule.runs.tasks.service import TaskService
from ferrule.store import Task


def current_task_service() -> TaskService:
    """A dependency that each runtime overrides with its own."""
    raise LookupError("no runtime is serving this call")


def sleeps_past(task: Task, seconds: float) -> bool:
    """Whether only a time wakes the task, and that is further off than a wait of this length lasts."""
    return task.due_at is not None and not task.signals and task.due_at - task.updated_at > seconds


async def wait(
    ctx: Context, tasks: TaskService, task: Task, seconds: float, *, first: bool = False
) -> Rendered | InputRequiredResult:
    """The task's result or its questions, or else a handle once the time is up.

    The `first` wait ends early if the task sleeps past its end. With infinite `seconds` there is no handle.
    """
    changes = tasks.follow(task.id, ctx.caller, seconds - ctx.elapsed)
    reported = link = None
    # The task is safe whatever happens to this wait, so an outage must not cost the model its handle.
    with contextlib.suppress(StoreUnavailable):
        if responses := ctx.input_responses:
            answers = {
                key: r.model_dump(mode="json", by_alias=True, exclude_none=True)
                for key, r in responses.items()
            }
            await tasks.answer_from_client(task, answers, ctx.caller)
        async with contextlib.aclosing(changes):
            async for current in changes:
                task, detail = current, TaskDetail.of(current)
                requests = askable(task, answerable(ctx))
                link = (
                    None
                    if requests or math.isinf(seconds)
                    else tasks.links.of(task, ctx.headers, answerable(ctx))
                )
                if link is not None:
                    if await tasks.links.is_new(link) or first:
                        break
                elif task.status == "input_required":
                    if is_relayed(ctx.request_state) and not responses:
                        break
                    asking = {
                        "inputRequests": requests or detail.requests,
                        "requestState": f"{RELAYED} {task.id}",
                    }
                    return InputRequiredResult.model_validate(asking)
                if first and sleeps_past(task, seconds):
                    break
                if (progress := detail.progress) and (reported is None or progress.done > reported):
                    reported = progress.done
                    await ctx.progress(progress.done, progress.total, task.message)
    if task.status == "completed":
        return Rendered(tasks.result_for(task, ctx.client.protocol_version))
    if task.status == "failed":
        raise MCPError(**TaskDetail.of(task).error)
    if task.status == "cancelled":
        return Rendered(tool_error("The task was cancelled."))
    if math.isinf(seconds):
        raise retryable("This wait has ended, but the work goes on.")
    if link is not None:
        text = f"{link.text}\nDo not start it again."
        handle = {"task_id": task.id, "status": "input_required", "message": text, "url": link.url}
        content = [{"type": "text", "text": text}]
        return Rendered({"content": content, "structuredContent": handle, "_meta": link.meta()})
    text = (
        f"Still working{f' ({task.message})' if task.message else ''}. Do not start it again. "
        f'Call wait_for_task with task_id "{task.id}" to get the result, or cancel_task to stop it.'
    )
    handle = {"task_id": task.id, "status": "working", "message": text}
    return Rendered({"content": [{"type": "text", "text": text}], "structuredContent": handle})


async def _own(tasks: TaskService, ctx: Context, task_id: str) -> Task:
    try:
        return await tasks.get(task_id.strip().lower(), ctx.caller)
    except MCPError as error:
        if error.code != INVALID_PARAMS:
            raise
        raise ToolError(error.message) from None


async def _answer_via_model(
    ctx: Context, tasks: TaskService, task: Task, answer: dict[str, Any] | bool
) -> None:
    from jsonschema import Draft202012Validator, exceptions

    question = next((q for q in open_questions(task) if q.key not in askable(task, answerable(ctx))), None)
    if question is None or not question.via_model:
        raise ToolError("No question is open that you may answer. Call this again without `answer`.")
    schema = question.request["params"]["requestedSchema"]
    content = {"confirm": answer} if schema == YES_OR_NO and isinstance(answer, bool) else answer
    if problem := exceptions.best_match(Draft202012Validator(schema).iter_errors(content)):
        raise ToolError(f"The answer does not fit at {problem.json_path}: {problem.message[:500]}.")
    if await tasks.answer(task.id, {question.key: {"action": "accept", "content": content}}):
        audit.record("answered", ctx.caller, tool=task.tool, task_id=task.id, via="model")


async def wait_for_task(
    task_id: str,
    ctx: Context,
    tasks: Annotated[TaskService, Depends(current_task_service)],
    answer: dict[str, Any] | bool | None = None,
) -> Any:
    """Wait for a task that another tool started. Gives its result, or says that it is still working.

    Args:
        task_id: The id that the other tool gave.
        answer: Leave this out, unless the last result told you to give it.
    """
    task = await _own(tasks, ctx, task_id)
    if answer is not None and ctx.request_state is None:
        await _answer_via_model(ctx, tasks, task, answer)
    return await wait(ctx, tasks, task, tasks.wait_seconds(task.tool))


async def cancel_task(
    task_id: str, ctx: Context, tasks: Annotated[TaskService, Depends(current_task_service)]
) -> str:
    """Stop a task that another tool started.

    Args:
        task_id: The id that the other tool gave.
    """
    task = await _own(tasks, ctx, task_id)
    return f"The task is {(await tasks.cancel(task.id) or task).status}."


def add_waiting_tools(module: Module) -> None:
    """Declare the tools through which a model follows a task."""
    module.tool(wait_for_task, read_only=True, pinned=True, max_result_tokens=0)
    module.tool(cancel_task, idempotent=True, pinned=True, max_result_tokens=0)
