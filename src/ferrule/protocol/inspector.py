"""What a request refers to, and so what it needs, worked out before its handler runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mcp_types import LOG_LEVEL_META_KEY, PROTOCOL_VERSION_META_KEY

from ferrule.caller import Caller
from ferrule.catalog import Entry
from ferrule.protocol.methods import MethodInfo
from ferrule.runs.access import Access, has_context
from ferrule.runs.tasks.service import TaskService

Params = Mapping[str, Any]


@dataclasses.dataclass
class RequestInspector:
    """Reads parameters that the SDK has not checked yet, so any value may have any type."""

    access: Access
    tasks: TaskService
    max_topics: int
    extended: bool
    """Whether the app has extensions, which may send messages during any request."""

    @property
    def asks(self) -> bool:
        """Whether any handler can ask a question."""
        return self.access.summary.asks

    async def load(self, method: MethodInfo, params: Params) -> None:
        """Wait for the catalogue's loaders, but not once the entry that the request names is there."""
        catalog = self.access.catalog
        if not catalog.loaders:
            return
        name = str(self.access.named(params) if method.target == "tool" else params.get(method.name or ""))
        # A template that matches does not end the wait: a loader may bring a closer match.
        found = {
            "tool": lambda: name in catalog.tools,
            "prompt": lambda: name in catalog.prompts,
            "resource": lambda: catalog.resources.matches(name),
        }
        await catalog.load(until=found.get(method.target or ""))

    def may_emit(self, method: MethodInfo, params: Params) -> bool:
        """Whether a notification or a question may precede the result."""
        if method.emits == "always":
            return True
        meta = params.get("_meta")
        if isinstance(meta, dict) and PROTOCOL_VERSION_META_KEY in meta and not asks_for_updates(params):
            return False
        if self.extended or method.emits == "never":
            return self.extended
        if method.target != "tool":
            return self.asks
        tool = self.access.catalog.tools.get(str(self.access.named(params)))
        return tool is not None and (has_context(tool) or tool.durable)

    def entries(self, method: MethodInfo, params: Params, caller: Caller | None) -> list[Entry]:
        """The tools, prompts and resources that the request names, of those that the caller can see."""
        access, name = self.access, params.get(method.name or "")
        entry: Entry | None
        if method.target == "tool":
            entry = access.tool(access.named(params), caller)
        elif method.target == "prompt":
            entry = access.prompt(name, caller)
        elif method.target == "completion":
            entry = access.completable(name, caller)
        else:
            uris = self._named(method, params, "resource", "resourceSubscriptions")
            return [found[0] for uri in uris if (found := access.resource(uri, caller))]
        return [] if entry is None else [entry]

    async def required_scopes(
        self, method: MethodInfo, params: Params, caller: Caller | None
    ) -> frozenset[str]:
        """The scopes of all that the request names. For a task they are those of its tool."""
        if method.target is None:
            return frozenset()
        await self.load(method, params)
        entries = self.entries(method, params, caller)
        tools = self.access.summary.task_tools
        for task_id in self._named(method, params, "task", "taskIds") if tools else ():
            if (task := await self.tasks.find(task_id, caller)) and (tool := tools.get(task.tool)):
                entries.append(tool)
        return frozenset().union(*(entry.scopes for entry in entries))

    def _named(self, method: MethodInfo, params: Params, target: str, filter_key: str) -> list[str]:
        """The one URI or task id of a request for `target`, or those in a subscription's filter."""
        names: object = None
        if method.target == target:
            names = [params.get(method.name or "")]
        elif method.target == "subscription" and isinstance(wanted := params.get("notifications"), Mapping):
            names = wanted.get(filter_key)
        if not isinstance(names, list):
            return []
        return [name for name in names[: self.max_topics] if isinstance(name, str)]


def asks_for_updates(params: Params) -> bool:
    """Whether the request asks for progress or for log messages."""
    meta = params.get("_meta")
    return isinstance(meta, dict) and ("progressToken" in meta or LOG_LEVEL_META_KEY in meta)
