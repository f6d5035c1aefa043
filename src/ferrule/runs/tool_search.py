"""The two tools that stand in for a catalogue that is too long to list."""

import itertools
from typing import Annotated, Any

from pydantic import Field

from ferrule.catalog import Depends, Module, Result
from ferrule.catalog.cost import compact_size
from ferrule.errors import ToolError
from ferrule.runs.access import is_visible
from ferrule.runs.budgets import BYTES_PER_TOKEN
from ferrule.runs.context import Context
from ferrule.runs.tasks.service import TaskService
from ferrule.runs.tasks.waiting import current_task_service

_NOT_FOR_THE_MODEL = ("icons", "_meta")
_LEFT_OUT = "search_by_name_for_the_schemas_of"


async def search_tools(
    query: Annotated[str, Field(max_length=10_000)],
    ctx: Context,
    tasks: Annotated[TaskService, Depends(current_task_service)],
    limit: Annotated[int, Field(ge=1, le=100)] = 5,
) -> Result:
    """Find tools for a job. This server has many more than it lists. Run one with call_tool.

    Args:
        query: What you want to do, in a few words, or a tool's name.
    """
    access, caller = tasks.access, ctx.caller
    assert access.search is not None
    await access.catalog.load()
    ranked = await access.search.rank(access.summary.searchable, query)
    found = itertools.islice((tool for tool in ranked if is_visible(tool, caller)), limit)
    listings = (access.listing(tool, modern=True) for tool in found)
    tools = [{key: part for key, part in each.items() if key not in _NOT_FOR_THE_MODEL} for each in listings]
    if budget := tasks.settings.max_result_tokens * BYTES_PER_TOKEN:
        # A schema that is cut is of no use, so the best match is whole even if it is over the budget.
        sizes = itertools.accumulate(compact_size(tool) + 1 for tool in tools)
        room = budget - compact_size([_LEFT_OUT, "tools", *(tool["name"] for tool in tools)]) - 4
        if (fitting := max(sum(size <= room for size in sizes), 1)) < len(tools):
            return Result(
                structured={"tools": tools[:fitting], _LEFT_OUT: [t["name"] for t in tools[fitting:]]}
            )
    return Result(structured={"tools": tools})


async def call_tool(name: str, arguments: dict[str, Any] | None = None) -> None:
    """Run a tool that search_tools found.

    Args:
        arguments: As that tool's inputSchema describes them.
    """
    # `Access.called` has put the named tool in this one's place, if the caller has such a tool.
    raise ToolError(f"Unknown tool: {name[:100]!r}. Find one with search_tools.")


def add_search_tools(module: Module) -> None:
    """Declare them. A runtime that searches lists them."""
    module.tool(search_tools, listed=False, read_only=True, max_result_tokens=0)
    module.tool(call_tool, listed=False)
