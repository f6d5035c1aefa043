"""Tasks for clients that have none: wait a while, then give the model a handle and tools to use it."""

import contextlib
import json
from typing import Annotated, Any, Protocol

from mcp import MCPError
from mcp_types import INVALID_PARAMS, InputRequiredResult

from ferrule.caller import Caller
from ferrule.catalog import Depends, Module
from ferrule.errors import StoreUnavailable, ToolError
from ferrule.runs.context import Context
from ferrule.runs.faults import tool_error
from ferrule.runs.runner import Rendered
from ferrule.runs.tasks.service import Tasks
from ferrule.store import Task

RELAYED = "ferrule:relayed"
"""The state of a round that passes a task's questions on. Left unanswered, it ends with the handle."""


class Desk(Protocol):
    """Tasks as a client may see them."""

    @property
    def tasks(self) -> Tasks: ...

    async def task(self, task_id: str, caller: Caller | None) -> Task:
        """The task, if it is the caller's and the caller may still use its tool."""

    def result_for(self, task: Task, version: str) -> dict[str, Any]: ...


def current_desk() -> Desk:
    """A dependency that each runtime overrides with its own."""
    raise LookupError("no runtime is serving this call")


async def wait(ctx: Context, desk: Desk, task: Task) -> Rendered | InputRequiredResult:
    """The task's result or its questions, or else a handle once the time is up."""
    tasks = desk.tasks
    changes = tasks.follow(task.id, ctx.caller, tasks.settings.task_wait_seconds - ctx.elapsed)
    reported = None
    # The task is safe whatever happens to this wait, so an outage must not cost the model its handle.
    with contextlib.suppress(StoreUnavailable):
        if responses := ctx.input_responses:
            heard = {
                key: r.model_dump(mode="json", by_alias=True, exclude_none=True)
                for key, r in responses.items()
            }
            await tasks.answer(task.id, heard)
        async with contextlib.aclosing(changes):
            async for current in changes:
                task, detail = current, json.loads(current.detail)
                if task.status == "input_required":
                    if ctx.request_state == RELAYED and not responses:
                        break
                    asking = {"inputRequests": detail["requests"], "requestState": RELAYED}
                    return InputRequiredResult.model_validate(asking)
                if (progress := detail.get("progress")) and (reported is None or progress["done"] > reported):
                    reported = progress["done"]
                    await ctx.progress(progress["done"], progress["total"], task.message)
    if task.status == "completed":
        return Rendered(desk.result_for(task, ctx.client.protocol_version))
    if task.status == "failed":
        raise MCPError(**json.loads(task.detail)["error"])
    if task.status == "cancelled":
        return Rendered(tool_error("The task was cancelled."))
    text = (
        f"Still working{f' ({task.message})' if task.message else ''}. Do not start it again. "
        f'Call wait_for_task with task_id "{task.id}" to get the result, or cancel_task to stop it.'
    )
    handle = {"task_id": task.id, "status": "working", "message": text}
    return Rendered({"content": [{"type": "text", "text": text}], "structuredContent": handle})


async def _own(desk: Desk, ctx: Context, task_id: str) -> Task:
    try:
        return await desk.task(task_id.strip().lower(), ctx.caller)
    except MCPError as error:
        if error.code != INVALID_PARAMS:
            raise
        raise ToolError(error.message) from None


async def wait_for_task(task_id: str, ctx: Context, desk: Annotated[Desk, Depends(current_desk)]) -> Any:
    """Wait for a task that another tool started. Gives its result, or says that it is still working.

    Args:
        task_id: The id that the other tool gave.
    """
    return await wait(ctx, desk, await _own(desk, ctx, task_id))


async def cancel_task(task_id: str, ctx: Context, desk: Annotated[Desk, Depends(current_desk)]) -> str:
    """Stop a task that another tool started.

    Args:
        task_id: The id that the other tool gave.
    """
    task = await _own(desk, ctx, task_id)
    return f"The task is {(await desk.tasks.cancel(task.id) or task).status}."


def add_waiting_tools(module: Module) -> None:
    module.tool(wait_for_task, annotations={"readOnlyHint": True})
    module.tool(cancel_task, annotations={"idempotentHint": True})
