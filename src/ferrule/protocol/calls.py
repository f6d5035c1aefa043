"""`tools/call`, `resources/read` and `prompts/get`: finds the entry, and hands the call to its driver."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mcp import MCPError
from mcp_types import METHOD_NOT_FOUND

from ferrule.catalog import Tool
from ferrule.protocol.request import ClientRequest
from ferrule.runs.access import Access, unknown
from ferrule.runs.call import Call
from ferrule.runs.drivers import CallDriver
from ferrule.runs.faults import resource_not_found
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Settings
from ferrule.store import Task

_FIRST_WITH_TASKS = "2025-11-25"


@dataclasses.dataclass
class Calls:
    access: Access
    settings: Settings
    driver: CallDriver
    tasks: TaskService

    async def call_tool(self, peer: ClientRequest) -> dict[str, Any]:
        return await self.driver.serve(await self._tool_call(peer), peer)

    def asks_for_2025_task(self, peer: ClientRequest) -> bool:
        return (
            peer.request.protocol_version == _FIRST_WITH_TASKS
            and isinstance(peer.params.get("task"), Mapping)
            and bool(self.access.summary.task_tools)
        )

    async def create_2025_task(self, peer: ClientRequest) -> Task:
        call = await self._tool_call(peer)
        if not isinstance(call.entry, Tool) or call.entry.task == "forbidden":
            raise MCPError(METHOD_NOT_FOUND, f"The tool {call.name!r} does not run as a task.")
        return await self.driver.start_task(call, call.entry)

    async def get_prompt(self, peer: ClientRequest) -> dict[str, Any]:
        name, caller = peer.params["name"], await peer.caller()
        if (prompt := self.access.prompt(name, caller)) is None:
            raise unknown("prompt", name)
        self.access.authorize(prompt, caller)
        call = Call(prompt, "prompts/get", name, peer.params.get("arguments") or {}, caller, peer)
        return await self.driver.serve(call, peer)

    async def read_resource(self, peer: ClientRequest) -> dict[str, Any]:
        uri, caller = peer.params["uri"], await peer.caller()
        if (found := self.access.resource(uri, caller)) is None:
            raise resource_not_found(uri, peer.modern)
        resource, values = found
        self.access.authorize(resource, caller)
        call = Call(resource, "resources/read", uri, values, caller, peer)
        result = await self.driver.serve(call, peer)
        if not peer.modern or "contents" not in result:
            return result
        personal = call.personal or resource.scopes or resource.visible is not None
        return {
            **result,
            "ttlMs": self.settings.cache_ttl_ms if resource.ttl_ms is None else resource.ttl_ms,
            "cacheScope": "private" if personal else resource.cache_scope or self.settings.cache_scope,
        }

    async def _tool_call(self, peer: ClientRequest) -> Call:
        params, caller = peer.params, await peer.caller()
        tool = await self.access.usable_tool(params["name"], caller)
        return Call(tool, "tools/call", tool.name, params.get("arguments") or {}, caller, peer)
