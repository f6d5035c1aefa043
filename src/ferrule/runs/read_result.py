"""The tool through which a model reads a result that was over its budget."""

from typing import Annotated, Any

from pydantic import Field
from pydantic_core import from_json

from ferrule.caller import owner_of
from ferrule.catalog import Depends, Module
from ferrule.errors import ToolError
from ferrule.runs import faults, paging
from ferrule.runs.budgets import META_KEY, page
from ferrule.runs.context import Context
from ferrule.runs.files import FileStore
from ferrule.runs.outcomes import Rendered
from ferrule.runs.tasks.service import TaskService
from ferrule.runs.tasks.waiting import current_task_service


async def read_result(
    handle: str,
    ctx: Context,
    tasks: Annotated[TaskService, Depends(current_task_service)],
    path: Annotated[str, Field(max_length=2000)] = "",
    offset: Annotated[int, Field(ge=0)] = 0,
    search: Annotated[str, Field(max_length=500)] = "",
) -> Any:
    """Read more of a result that was too long.

    Args:
        path: A part of a JSON result: /rows/3, /rows/10:20, or /rows/id,name for those fields of each row.
        offset: The item, character or match to start at.
        search: Show only the rows or lines that hold this text.
    """
    files, caller = FileStore(tasks.settings, tasks.store), ctx.caller
    kept = await files.find("result", handle.strip().lower())
    if kept is None or kept.owner != owner_of(caller):
        raise ToolError("There is no such result. It may have expired.")
    if not set(scopes := kept.details["scopes"]).issubset(caller.scopes if caller else ()):
        raise faults.forbidden(f"This result needs the scopes: {' '.join(scopes)}.", scopes)
    whole = from_json(b"".join([piece async for piece in files.read(kept.id, kept.size)]))
    # Models write / for the whole. As a pointer it is the empty key, to which a notice may lead.
    means_whole = path.strip() == "/" and not (isinstance(whole, dict) and "" in whole)
    value, pointer = paging.select(whole, "" if means_whole else path)
    budget = kept.details["budget"]
    if search.strip():
        value = paging.matches(value, search.strip(), pointer)
        most = " or more" if len(value) == paging.MAX_MATCHES else ""
        blocks, rest = page(kept.id, value, budget, f"{len(value):,}{most} matches.", pointer, offset, search)
    else:
        about = (
            f"{pointer or 'The result'} is {paging.shape_of(value, 1)[: budget // 8]}. From offset {offset}."
        )
        blocks, rest = page(kept.id, value, budget, about, pointer, offset)
    return Rendered({"content": blocks, "_meta": {META_KEY: {"handle": kept.id, "next": rest}}})


def add_reading_tool(module: Module) -> None:
    """Declare `read_result`."""
    module.tool(read_result, read_only=True, pinned=True, max_result_tokens=0)
