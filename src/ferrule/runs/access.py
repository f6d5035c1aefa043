"""What a caller may see and use of the catalogue."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from mcp import MCPError
from mcp_types import INVALID_PARAMS
from pydantic_core import from_json

from ferrule import audit
from ferrule.caller import Caller
from ferrule.catalog import Catalog, Entry, Prompt, Resource, Tool
from ferrule.catalog.arguments import is_protocol_key
from ferrule.runs import faults

if TYPE_CHECKING:
    from ferrule.catalog.search import ToolSearch

logger = logging.getLogger("ferrule.runs")

SEARCH_TOOL, CALL_TOOL = "search_tools", "call_tool"

_NAME_IN_ERRORS = 100


class CatalogSummary:
    """What one revision of the catalogue holds, so that no request has to walk it."""

    def __init__(self, catalog: Catalog, *, searching: bool) -> None:
        self.revision = catalog.revision
        tables: dict[str, Mapping[str, Entry]] = {
            "tools": catalog.tools,
            "prompts": catalog.prompts,
            "resources": catalog.resources,
            "resourceTemplates": catalog.templates,
        }
        self.entries = catalog.entries()
        self.lists = {
            name: sorted((e for e in table.values() if e.listed), key=lambda e: e.source_number)
            for name, table in tables.items()
        }
        self.searchable = [e for e in self.lists["tools"] if isinstance(e, Tool)] if searching else []
        if searching:
            own = [catalog.tools[name] for name in (SEARCH_TOOL, CALL_TOOL) if name in catalog.tools]
            self.lists["tools"] = [*own, *(tool for tool in self.searchable if tool.pinned)]
        self.filtered = {
            name: [e for e in entries if e.visible is not None] for name, entries in self.lists.items()
        }
        self.task_tools = {e.name: e for e in self.entries if isinstance(e, Tool) and e.task != "forbidden"}
        self.subscribable = any(isinstance(e, Resource) and e.subscribable for e in self.entries)
        self.asks = any(map(has_context, self.entries))

    @functools.cached_property
    def completes(self) -> bool:
        """Whether any argument has completions."""
        return any(isinstance(entry, Resource | Prompt) and entry.completes for entry in self.entries)


class Access:
    """Looks entries up for a caller. One that is hidden from them is exactly like a missing one."""

    def __init__(self, catalog: Catalog, search: "ToolSearch | None", max_result_tokens: int) -> None:
        self.catalog = catalog
        self.search = search
        self._max_result_tokens = max_result_tokens
        self.protected = False
        """Whether the server checks tokens."""
        self._summary: CatalogSummary | None = None

    @property
    def summary(self) -> CatalogSummary:
        """Of the catalogue as it is now."""
        if self._summary is None or self._summary.revision != self.catalog.revision:
            self._summary = CatalogSummary(self.catalog, searching=self.search is not None)
        return self._summary

    def budget(self, tool: Tool) -> int:
        """The tokens that a tool's result may take, or 0 for any. A view needs its whole result."""
        if tool.max_result_tokens is not None:
            return tool.max_result_tokens
        return 0 if tool.view else self._max_result_tokens

    def listing(self, entry: Entry, *, modern: bool) -> dict[str, Any]:
        """An entry as a list shows it. No output schema would fit a result that has been cut."""
        listing = entry.listing(modern)
        if "outputSchema" in listing and isinstance(entry, Tool) and self.budget(entry):
            return {key: part for key, part in listing.items() if key != "outputSchema"}
        return listing

    def named(self, params: Mapping[str, Any]) -> Any:
        """The name of the tool that a call is for: through `call_tool`, that of the tool inside."""
        name, arguments = params.get("name"), params.get("arguments")
        if name == CALL_TOOL and self.search is not None and isinstance(arguments, Mapping):
            return inner.strip() if isinstance(inner := arguments.get("name"), str) else name
        return name

    async def called(
        self, params: Mapping[str, Any], caller: Caller | None
    ) -> tuple[Tool, Mapping[str, Any]]:
        """The tool and its arguments. A call through `call_tool` is from here on a direct one."""
        name, arguments = params["name"], params.get("arguments") or {}
        if (inner := self.named(params)) != name:
            given = arguments.get("arguments") or {}
            if isinstance(given, str):
                with contextlib.suppress(ValueError):
                    given = from_json(given)
            await self.catalog.load(until=lambda: inner in self.catalog.tools)
            # Otherwise `call_tool` itself runs, and tells the model what is wrong.
            if self.tool(inner, caller) and isinstance(given, Mapping) and _only_wrapper_keys(arguments):
                name, arguments = inner, given
        return await self.usable_tool(name, caller), arguments

    def tool(self, name: Any, caller: Caller | None) -> Tool | None:
        """The tool of this name."""
        tool = self.catalog.tools.get(name) if isinstance(name, str) else None
        return tool if tool is not None and is_visible(tool, caller) else None

    def prompt(self, name: Any, caller: Caller | None) -> Prompt | None:
        """The prompt of this name."""
        prompt = self.catalog.prompts.get(name) if isinstance(name, str) else None
        return prompt if prompt is not None and is_visible(prompt, caller) else None

    def resource(self, uri: Any, caller: Caller | None) -> tuple[Resource, dict[str, Any]] | None:
        """The resource that serves a URI, with the values of its template."""
        if not isinstance(uri, str):
            return None
        return self.catalog.find_resource(uri, lambda entry: is_visible(entry, caller))

    def completable(self, ref: Any, caller: Caller | None) -> Prompt | Resource | None:
        """The prompt or template that a completion refers to."""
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
        """Raise unless the caller has the entry's scopes."""
        if not entry.scopes or (caller is not None and entry.scopes.issubset(caller.scopes)):
            return
        needs = f"The {entry.kind} {entry.name!r} needs the scopes: {' '.join(sorted(entry.scopes))}."
        audit.record("refused", caller, name=entry.name, reason=needs)
        if not self.protected:
            needs += (
                " This server checks no tokens, so nobody has them: set AUTH_SERVER_URL or another verifier."
            )
        raise faults.forbidden(needs, entry.scopes)

    async def usable_tool(self, name: str, caller: Caller | None) -> Tool:
        """The tool, once any loader has had its chance, or the error for a caller who may not use it."""
        if self.catalog.loaders:
            await self.catalog.load(until=lambda: name in self.catalog.tools)
        if (tool := self.tool(name, caller)) is None:
            raise unknown("tool", name)
        self.authorize(tool, caller)
        return tool


def _only_wrapper_keys(arguments: Mapping[str, Any]) -> bool:
    return all(key in ("name", "arguments") or is_protocol_key(key) for key in arguments)


def has_context(entry: Entry) -> bool:
    """Whether any code around the entry gets a `Context`, and so may take steps, ask or report."""
    return entry.handler.takes_context or bool(entry.middleware)


def is_visible(entry: Entry, caller: Caller | None) -> bool:
    """Whether the entry exists for this caller."""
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
    """The error for a tool or prompt that does not exist."""
    return MCPError(INVALID_PARAMS, f"Unknown {kind}: {name[:_NAME_IN_ERRORS]!r}. See {kind}s/list.")
