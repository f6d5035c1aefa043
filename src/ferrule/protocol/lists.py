"""What the server says that it has: capabilities, lists and completions."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from mcp import MCPError
from mcp_types import INVALID_PARAMS
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ferrule.caller import Caller
from ferrule.catalog import UI_EXTENSION, Entry, Resource, clean_text
from ferrule.errors import ToolError
from ferrule.protocol.methods import METHODS, MethodInfo
from ferrule.protocol.request import ClientRequest
from ferrule.runs import faults
from ferrule.runs.access import Access, is_visible
from ferrule.runs.faults import TASKS_EXTENSION
from ferrule.runs.journal import digest
from ferrule.settings import Settings


@dataclasses.dataclass
class Lists:
    """The handlers that describe the catalogue."""

    access: Access
    settings: Settings
    instructions: str | None
    changing: bool
    """Whether entries come and go while serving. If not, no client keeps a stream open to hear of it."""
    extensions: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings of the app's extensions, by identifier."""
    extension_resources: bool = False
    """Whether an extension serves resources."""
    personalized: bool = False
    """Whether an extension may change a list for each request."""

    def capabilities(self, *, modern: bool, notified: bool) -> dict[str, Any]:
        """`notified` is false for a 2025 client with no session, which no notification can reach."""
        summary = self.access.summary
        lists = summary.lists
        present: dict[str, object] = {
            **lists,
            "resources": lists["resources"] or lists["resourceTemplates"] or self.extension_resources,
        }
        capabilities: dict[str, Any] = {
            kind: {"listChanged": True} if self.changing and notified else {}
            for kind in ("tools", "prompts", "resources")
            if present[kind] or self.changing
        }
        if summary.subscribable and notified:
            capabilities["resources"]["subscribe"] = True
        if summary.completes:
            capabilities["completions"] = {}
        if summary.asks:
            capabilities["logging"] = {}
        extensions: dict[str, Any] = {}
        if summary.task_tools and modern:
            extensions[TASKS_EXTENSION] = {}
        elif summary.task_tools:
            capabilities["tasks"] = {"cancel": {}, "requests": {"tools": {"call": {}}}}
            # With neither a token nor a session, nothing says whose tasks to list.
            if notified or self.access.protected:
                capabilities["tasks"]["list"] = {}
        if self.access.catalog.has_views:
            extensions[UI_EXTENSION] = {}
        extensions.update(self.extensions)
        return {**capabilities, "extensions": extensions} if extensions else capabilities

    async def discover(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `server/discover`."""
        return {
            "supportedVersions": list(MODERN_PROTOCOL_VERSIONS),
            "capabilities": self.capabilities(modern=True, notified=True),
            "instructions": self.access.catalog.instructions(self.instructions),
            **self._hints(personal=False),
        }

    def cache_key(self, method: MethodInfo, caller: Caller | None) -> Hashable | None:
        """Equal for two requests that get the same list. None if the list must be made each time."""
        if (name := method.cacheable) is None or self.personalized:
            return None
        summary = self.access.summary
        shown = bytes([is_visible(entry, caller) for entry in summary.filtered[name]])
        return name, summary.revision, shown

    async def page(self, request: ClientRequest) -> dict[str, Any]:
        """Handle any of the four lists."""
        name, caller = METHODS[request.context.method].cacheable or "", request.caller
        summary = self.access.summary
        entries = [entry for entry in summary.lists[name] if is_visible(entry, caller)]
        start = 0
        if cursor := request.params.get("cursor"):
            # The cursor names an entry, so it means the same on every replica and after other changes.
            start = next((index + 1 for index, entry in enumerate(entries) if _cursor(entry) == cursor), 0)
            if not start:
                raise MCPError(INVALID_PARAMS, "Invalid cursor. List again from the start.")
        end = start + self.settings.page_size
        result: dict[str, Any] = {
            name: [self.access.listing(entry, modern=request.modern) for entry in entries[start:end]]
        }
        if end < len(entries):
            result["nextCursor"] = _cursor(entries[end - 1])
        return {**result, **self._hints(personal=bool(summary.filtered[name]))} if request.modern else result

    async def complete(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `completion/complete`."""
        params, caller = request.params, request.caller
        if (entry := self.access.completable(params["ref"], caller)) is None:
            raise MCPError(INVALID_PARAMS, "Unknown prompt or resource template.")
        self.access.authorize(entry, caller)
        argument, known = params["argument"], (params.get("context") or {}).get("arguments") or {}
        try:
            return {"completion": await entry.complete(argument["name"], argument["value"], known, caller)}
        except ToolError as error:
            raise MCPError(INVALID_PARAMS, clean_text(str(error))) from None
        except (Exception, SystemExit) as error:
            raise faults.internal(f"Completion for {entry.name!r}", error) from None

    def _hints(self, *, personal: bool) -> Mapping[str, Any]:
        return {
            "ttlMs": self.settings.cache_ttl_ms,
            "cacheScope": "private" if personal or self.personalized else self.settings.cache_scope,
        }


def _cursor(entry: Entry) -> str:
    return digest(entry.kind, entry.uri if isinstance(entry, Resource) else entry.name)
