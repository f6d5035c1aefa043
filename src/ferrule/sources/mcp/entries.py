"""Tools, resources and prompts that show what a server lists, and pass on what it returns.

The server checks the arguments, by a schema of any dialect. They and its results go through unchanged,
unless the tool is edited.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, Protocol, Self

from mcp import MCPError
from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map

from ferrule.caller import Caller
from ferrule.catalog import Prompt, Resource, Tool
from ferrule.catalog.arguments import CustomArguments, without_ignored
from ferrule.catalog.content import without_none
from ferrule.catalog.output import Output
from ferrule.catalog.resource import Subscriber
from ferrule.catalog.schemas import CheckedSchema
from ferrule.catalog.templates import Template
from ferrule.catalog.tool import ToolOptions, fitted_name
from ferrule.errors import DefinitionError, NotFound
from ferrule.runs.context import Context
from ferrule.runs.faults import TASKS_EXTENSION, resource_not_found
from ferrule.sources.mcp.exchange import Json

_HINTS = ("title", "readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")
_OF_ONE_HOP = ("resultType", "ttlMs", "cacheScope", "_meta")


class Upstream(Protocol):
    """What the entries need of their server."""

    capabilities: Json

    def forward(
        self, ctx: Context, params: Json, mirrored: Mapping[str, str], as_task: bool = False
    ) -> Awaitable[Json]:
        """The server's result for this call."""

    def complete(self, params: Json, caller: Caller | None) -> Awaitable[Json]:
        """The server's suggestions."""

    def subscribe(self, uri: str, subscriber: Subscriber, caller: Caller | None) -> Awaitable[None]:
        """Tell the subscriber of the resource's updates."""


class Forwarded(dict[str, Any]):
    """A server's result, as middleware and `ctx.call_tool` see it."""

    @classmethod
    def of(cls, result: Json) -> "Forwarded":
        """Without what the protocol says about the hop that it came over."""
        meta = {
            k: v
            for k, v in (result.get("_meta") or {}).items()
            if not k.startswith("io.modelcontextprotocol/")
        }
        kept = cls({key: value for key, value in result.items() if key not in _OF_ONE_HOP})
        return cls(kept, _meta=meta) if meta else kept


class _Unchecked(CustomArguments):
    def __init__(self, schema: Json) -> None:
        self.schema = schema

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
        return without_ignored(arguments, self.schema.get("properties") or {}, ignored)


class ForwardedTool(Tool):
    """A tool of the server."""

    has_foreign_name = True

    def __init__(self, upstream: Upstream, listing: Json, prefix: str) -> None:
        schema = {**(listing.get("inputSchema") or {}), "type": "object"}
        mirrored = x_mcp_header_map(schema)
        support = (listing.get("execution") or {}).get("taskSupport", "forbidden")

        async def call(_ferrule_context: Context, **arguments: Any) -> Any:
            params = {"name": listing["name"], "arguments": arguments}
            headers = mcp_param_headers(mirrored, arguments) if mirrored else {}
            result = await upstream.forward(_ferrule_context, params, headers, support == "required")
            return Forwarded.of({"content": [], **result})

        # A 2026 server does not say which of its tools become tasks. Here a call does once the server's has.
        any_may = TASKS_EXTENSION in (upstream.capabilities.get("extensions") or {})
        hints = listing.get("annotations") or {}
        options: ToolOptions = {
            **_details(listing),  # type: ignore[typeddict-item]
            "name": legal_name(prefix + listing["name"]),
            "annotations": {name: hints[name] for name in _HINTS if name in hints},
            "task": "optional" if any_may or support != "forbidden" else "forbidden",
            "input_schema": CheckedSchema(schema),
        }
        self._listed_output, self._detaches_late = listing.get("outputSchema"), any_may
        super().__init__(call, options)

    def render(self, value: Any) -> Json:
        """The server's result as it is, or what middleware has returned in its place."""
        return dict(value) if isinstance(value, Forwarded) else super().render(value)

    def with_options(self, changes: ToolOptions, subject: str) -> Self:
        """An edited tool checks its arguments itself, where it can read the schema.

        The server would do so only after a question was put or a key was taken, and by its own names.
        """
        tool = super().with_options(changes, subject)
        if isinstance(unchecked := tool._arguments, _Unchecked) and tool.input_schema is unchecked.schema:
            schema = {key: value for key, value in unchecked.schema.items() if key != "$schema"}
            with contextlib.suppress(DefinitionError):
                tool._arguments, tool._bind_edited = CustomArguments(tool.handler, schema), None
                tool._arguments.schema = unchecked.schema
        return tool

    def _read_arguments(self, schema: Mapping[str, Any] | None, subject: str) -> None:
        super()._read_arguments(schema, subject)
        if isinstance(schema, CheckedSchema):
            self._arguments = _Unchecked(self.input_schema)
            self.relist(self.input_schema, self._arguments.bind, False, subject)

    def _publish_output(self) -> None:
        self._output = Output()
        self._output.schema = self._options.get("output_schema", self._listed_output)  # type: ignore[assignment]
        self.ask_first = self._options.get("ask_first", self._detaches_late and not self.durable)
        super()._publish_output()


class _Completed:
    """What a prompt and a resource share: a listing that is the server's, and its completions."""

    _upstream: Upstream
    _listing: Json
    _reference: Json

    @property
    def completes(self) -> bool:
        return "completions" in self._upstream.capabilities

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
        return {}

    async def complete(
        self, argument: str, value: str, arguments: Mapping[str, str], caller: Caller | None
    ) -> Json:
        if not self.completes:
            return {"values": []}
        params = {"ref": self._reference, "argument": {"name": argument, "value": value}}
        return await self._upstream.complete(params | {"context": {"arguments": arguments}}, caller)


class ForwardedPrompt(_Completed, Prompt):
    """A prompt of the server."""

    def __init__(self, upstream: Upstream, listing: Json, prefix: str) -> None:
        async def get(ctx: Context) -> Any:
            params = {"name": listing["name"], "arguments": without_ignored(ctx.arguments, (), ())}
            return Forwarded.of(await upstream.forward(ctx, params, {}))

        super().__init__(get, {"name": legal_name(prefix + listing["name"])})
        self._upstream, self._listing = upstream, listing
        self._reference = {"type": "ref/prompt", "name": listing["name"]}

    def render(self, value: Any) -> Json:
        """The server's result as it is, or what middleware has returned in its place."""
        return dict(value) if isinstance(value, Forwarded) else super().render(value)

    def _describe(self, modern: bool) -> Json:
        return {**self._listing, "name": self.name}


class ForwardedResource(_Completed, Resource):
    """A resource of the server, or a template of them."""

    def __init__(self, upstream: Upstream, listing: Json, prefix: str) -> None:
        async def read(ctx: Context) -> Any:
            try:
                return Forwarded.of(await upstream.forward(ctx, {"uri": ctx.name}, {}))
            except MCPError as error:
                # Each era has its own code for a resource that is not there.
                if error.code in (resource_not_found("", modern).code for modern in (True, False)):
                    raise NotFound(error.message) from None
                raise

        self._upstream, self._listing = upstream, listing
        uri = listing.get("uriTemplate") or listing["uri"]
        subscribable = bool((upstream.capabilities.get("resources") or {}).get("subscribe"))
        options: Any = {"name": prefix + listing["name"], "mime_type": listing.get("mimeType")}
        # Real servers list file names with spaces in them, which a declared resource may not have.
        super().__init__(read, re.sub(r"\s", "%20", uri), options | {"subscribable": subscribable})
        self.uri, self._reference = uri, {"type": "ref/resource", "uri": uri}

    def render(self, value: Any, uri: str) -> Json:
        """The server's result as it is, or what middleware has returned in its place."""
        return dict(value) if isinstance(value, Forwarded) else super().render(value, uri)

    async def subscribed(self, uri: str, subscriber: Subscriber, caller: Caller | None) -> None:
        """Subscribe at the server."""
        await self._upstream.subscribe(uri, subscriber, caller)

    def _template_of(self, uri: str) -> Template | None:
        if "uriTemplate" not in self._listing:
            return None
        names = re.findall(r"[\w.]+", " ".join(re.findall(r"\{(.*?)\}", uri)).replace("-", "_"))
        schema = {"properties": {name: {"type": "string"} for name in names}}
        return Template(uri, schema, self.handler.subject)

    def _check(self, subject: str) -> None:
        """The server fills the variables itself."""

    def _describe(self, modern: bool) -> Json:
        return {**self._listing, "name": self.name}


Kind = Callable[[Upstream, Json, str], Tool | Resource | Prompt]


def legal_name(name: str) -> str:
    """The name in a form that every client takes."""
    return fitted_name(re.sub(r"[^A-Za-z0-9_.-]+", "_", name))


def _details(listing: Json) -> Json:
    icons = [
        {key: icon[key] for key in ("src", "mimeType", "sizes", "theme") if key in icon}
        for icon in listing.get("icons") or ()
    ]
    return without_none(
        title=listing.get("title"),
        description=listing.get("description"),
        icons=icons,
        meta=listing.get("_meta"),
    )
