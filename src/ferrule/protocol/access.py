"""Who a request is from, and what that caller may see and use."""

import functools
import json
import logging
from collections.abc import Iterator, Mapping
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from mcp import MCPError
from mcp_types import INVALID_PARAMS
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ferrule.caller import Caller
from ferrule.catalog import Catalog, Entry, Prompt, Resource, Tool
from ferrule.protocol.peer import RequestPeer
from ferrule.runs import faults
from ferrule.runs.tasks.service import Tasks
from ferrule.store import Task

if TYPE_CHECKING:
    from ferrule.auth.guard import Guard

logger = logging.getLogger("ferrule.protocol")

_NAME_IN_ERRORS = 100


class Survey:
    """What one revision of the catalogue holds, so that no request has to walk it."""

    def __init__(self, catalog: Catalog) -> None:
        self.revision = catalog.revision
        self.lists: dict[str, list[Entry]] = {
            "tools": list(catalog.tools.values()),
            "prompts": list(catalog.prompts.values()),
            "resources": list(catalog.resources.values()),
            "resourceTemplates": list(catalog.templates.values()),
        }
        self.entries = [entry for entries in self.lists.values() for entry in entries]
        self.filtered = {
            name: [e for e in entries if e.visible is not None] for name, entries in self.lists.items()
        }
        self.task_tools = {e.name: e for e in self.entries if isinstance(e, Tool) and e.task != "forbidden"}
        self.subscribable = any(isinstance(e, Resource) and e.subscribable for e in self.entries)
        self.asks = any(map(has_context, self.entries))

    @functools.cached_property
    def completes(self) -> bool:
        return any(isinstance(entry, Resource | Prompt) and entry.completes for entry in self.entries)


class Access:
    def __init__(self, catalog: Catalog, tasks: Tasks) -> None:
        self.catalog = catalog
        self.tasks = tasks
        self.guard: Guard | None = None
        self._survey: Survey | None = None

    @property
    def survey(self) -> Survey:
        if self._survey is None or self._survey.revision != self.catalog.revision:
            self._survey = Survey(self.catalog)
        return self._survey

    @property
    def protected(self) -> bool:
        return self.guard is not None and self.guard.protects

    async def caller(self, peer: RequestPeer) -> Caller | None:
        if self.guard is None:
            return None
        if (exchange := peer.exchange) is not None:
            return exchange.caller
        return await self.guard.identify(peer.meta)

    def tool(self, name: Any, caller: Caller | None) -> Tool | None:
        tool = self.catalog.tools.get(name) if isinstance(name, str) else None
        return tool if tool is not None and is_visible(tool, caller) else None

    def prompt(self, name: Any, caller: Caller | None) -> Prompt | None:
        prompt = self.catalog.prompts.get(name) if isinstance(name, str) else None
        return prompt if prompt is not None and is_visible(prompt, caller) else None

    def resource(self, uri: Any, caller: Caller | None) -> tuple[Resource, dict[str, Any]] | None:
        found = self.catalog.find_resource(uri) if isinstance(uri, str) else None
        return found if found is not None and is_visible(found[0], caller) else None

    def completable(self, ref: Any, caller: Caller | None) -> Prompt | Resource | None:
        if not isinstance(ref, Mapping):
            return None
        if ref.get("type") == "ref/prompt":
            return self.prompt(ref.get("name"), caller)
        uri = ref.get("uri")
        entry = (
            self.catalog.templates.get(uri) or self.catalog.resources.get(uri)
            if isinstance(uri, str)
            else None
        )
        return entry if entry is not None and is_visible(entry, caller) else None

    def authorize(self, entry: Entry, caller: Caller | None) -> None:
        if not entry.scopes or (caller is not None and entry.scopes.issubset(caller.scopes)):
            return
        needs = f"The {entry.kind} {entry.name!r} needs the scopes: {' '.join(sorted(entry.scopes))}."
        if not self.protected:
            needs += (
                " This server checks no tokens, so nobody has them: set AUTH_SERVER_URL or another verifier."
            )
        raise faults.forbidden(needs, entry.scopes)

    async def task(self, task_id: str, caller: Caller | None) -> Task:
        task = await self.tasks.get(task_id, caller)
        if tool := self.catalog.tools.get(task.tool):
            self.authorize(tool, caller)
        return task

    def may_see(self, task: Task, caller: Caller | None) -> bool:
        tool = self.catalog.tools.get(task.tool)
        return tool is None or tool.scopes.issubset(caller.scopes if caller else ())

    def result_for(self, task: Task, version: str) -> dict[str, Any]:
        """A completed task's result, in the shape of the client that asks for it."""
        result: dict[str, Any] = json.loads(task.detail)["result"]
        if version in MODERN_PROTOCOL_VERSIONS:
            return result
        if tool := self.catalog.tools.get(task.tool):
            return tool.for_2025(result)
        if isinstance(value := result.get("structuredContent", {}), dict):
            return result
        return {**result, "structuredContent": {"result": value}}

    def required_scopes(self, method: Any, params: Any, caller: Caller | None) -> frozenset[str]:
        if not isinstance(params, dict):
            return frozenset()
        if method == "tools/call":
            return tool.scopes if (tool := self.tool(params.get("name"), caller)) else frozenset()
        return frozenset().union(*(entry.scopes for entry in self._named(method, params, caller) if entry))

    def _named(self, method: Any, params: Mapping[str, Any], caller: Caller | None) -> Iterator[Entry | None]:
        uris: Any = []
        if method == "prompts/get":
            yield self.prompt(params.get("name"), caller)
        elif method == "completion/complete":
            yield self.completable(params.get("ref"), caller)
        elif method in ("resources/read", "resources/subscribe"):
            uris = [params.get("uri")]
        elif method == "subscriptions/listen" and isinstance(wanted := params.get("notifications"), Mapping):
            uris = wanted.get("resourceSubscriptions")
        for uri in uris[: self.tasks.settings.subscription_max_topics] if isinstance(uris, list) else ():
            if found := self.resource(uri, caller):
                yield found[0]


def has_context(entry: Entry) -> bool:
    return entry.handler.takes_context or bool(entry.middleware)


def is_visible(entry: Entry, caller: Caller | None) -> bool:
    try:
        shown: object = entry.visible is None or entry.visible(caller)
        # A coroutine is always true, and a lambda around an async function passes for a plain one.
        if isinstance(shown, CoroutineType):
            shown.close()
            raise TypeError("It returned a coroutine. It must decide without awaiting.")
        return bool(shown)
    except Exception:
        logger.exception("The %s %r is hidden, because its `visible` function failed", entry.kind, entry.name)
        return False


def unknown(kind: str, name: str) -> MCPError:
    return MCPError(INVALID_PARAMS, f"Unknown {kind}: {name[:_NAME_IN_ERRORS]!r}. See {kind}s/list.")
