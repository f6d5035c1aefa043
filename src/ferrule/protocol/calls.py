"""`tools/call`, `resources/read` and `prompts/get`: finds the entry, and hands the call to its driver."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mcp import MCPError
from mcp_types import METHOD_NOT_FOUND

from ferrule import audit
from ferrule.catalog import Tool
from ferrule.protocol.methods import FIRST_WITH_TASKS
from ferrule.protocol.request import ClientRequest
from ferrule.runs.access import Access, unknown
from ferrule.runs.call import Call
from ferrule.runs.drivers import CallDriver
from ferrule.runs.faults import resource_not_found
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Settings
from ferrule.store import Task


@dataclasses.dataclass
class Calls:
    """The handlers that run an author's code."""

    access: Access
    settings: Settings
    driver: CallDriver
    tasks: TaskService

    async def call_tool(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `tools/call`."""
        return await self.driver.serve(await self._tool_call(request), request)

    def asks_for_2025_task(self, request: ClientRequest) -> bool:
        """Whether a 2025-11-25 client sent `params.task` to a server that has tasks."""
        return (
            request.version == FIRST_WITH_TASKS
            and isinstance(request.params.get("task"), Mapping)
            and bool(self.access.summary.task_tools)
        )

    async def create_2025_task(self, request: ClientRequest) -> Task:
        """Store the call as a task."""
        call = await self._tool_call(request)
        if not isinstance(call.entry, Tool) or call.entry.task == "forbidden":
            raise MCPError(METHOD_NOT_FOUND, f"The tool {call.name!r} does not run as a task.")
        return await self.driver.start_task(call, call.entry)

    async def get_prompt(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `prompts/get`."""
        name, caller = request.params["name"], request.caller
        if (prompt := self.access.prompt(name, caller)) is None:
            raise unknown("prompt", name)
        self.access.authorize(prompt, caller)
        call = _audited(
            Call(prompt, "prompts/get", name, request.params.get("arguments") or {}, caller, request)
        )
        return await self.driver.serve(call, request)

    async def read_resource(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `resources/read`."""
        uri, caller = request.params["uri"], request.caller
        if (found := self.access.resource(uri, caller)) is None:
            raise resource_not_found(uri, request.modern)
        resource, values = found
        self.access.authorize(resource, caller)
        call = _audited(Call(resource, "resources/read", uri, values, caller, request))
        result = await self.driver.serve(call, request)
        if not request.modern or "contents" not in result:
            return result
        personal = call.personal or resource.scopes or resource.visible is not None
        return {
            **result,
            "ttlMs": self.settings.cache_ttl_ms if resource.ttl_ms is None else resource.ttl_ms,
            "cacheScope": "private" if personal else resource.cache_scope or self.settings.cache_scope,
        }

    async def _tool_call(self, request: ClientRequest) -> Call:
        params, caller = request.params, request.caller
        tool, arguments = await self.access.called(params, caller)
        return _audited(Call(tool, "tools/call", tool.name, arguments, caller, request))


def _audited(call: Call) -> Call:
    # The entry's name, since the values in a resource's URI are arguments.
    if call.caller is not None:
        audit.record("called", call.caller, method=call.method, name=call.entry.name)
    return call
