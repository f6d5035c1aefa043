"""A tool: its listing, and its results in both eras."""

import copy
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, ValuesView
from typing import Any, Literal, Self

from mcp_types import CallToolResult, ToolAnnotations

from ferrule.catalog import content
from ferrule.catalog.arguments import Arguments, CustomArguments, only_declared
from ferrule.catalog.content import UNSET, Result, Wire, text_block, without_none
from ferrule.catalog.entry import (
    Entry,
    Middleware,
    Options,
    Policy,
    both,
    check_options,
    checked_wire,
    read_scopes,
    read_visible,
)
from ferrule.catalog.handler import name_of
from ferrule.catalog.json_values import json_value
from ferrule.catalog.output import TEXT, UNTYPED, output_of
from ferrule.catalog.schemas import CheckedSchema, walk, wrapped
from ferrule.catalog.upload import is_upload, optional_uploads
from ferrule.catalog.view import View, ViewOption, view_of
from ferrule.errors import DefinitionError, ResultError

TaskSupport = Literal["forbidden", "optional", "required"]
Bind = Callable[[Mapping[str, Any], Collection[str]], dict[str, Any]]

MAX_NAME = 64

_HINTS = {
    "read_only": "readOnlyHint",
    "destructive": "destructiveHint",
    "idempotent": "idempotentHint",
    "open_world": "openWorldHint",
}


class ToolOptions(Options, total=False):
    """The options of `Module.tool`."""

    annotations: ToolAnnotations | Mapping[str, Any] | None
    read_only: bool
    destructive: bool
    idempotent: bool
    open_world: bool
    listed: bool
    pinned: bool
    max_result_tokens: int | None
    task: TaskSupport
    durable: bool
    ask_first: bool
    once_per: str | Sequence[str] | None
    concurrency: int | None
    task_wait_seconds: float | None
    view: ViewOption
    input_schema: Mapping[str, Any] | None
    output_schema: Mapping[str, Any] | None


class Tool(Entry):
    """A declared tool."""

    kind = "tool"

    _bind_edited: Bind | None
    has_foreign_name = False
    """Whether a source gave the name, so that the author cannot shorten it to make room for a prefix."""

    def __init__(self, fn: Callable[..., Any], options: ToolOptions) -> None:
        name = name_of(fn) if (given := options.get("name")) is None else given
        subject = f"tool {name!r}"
        check_options(options, ToolOptions, subject)
        super().__init__(fn, name, subject, options)
        self._read_arguments(options.get("input_schema"), subject)
        self.once_per = _read_once_per(options.get("once_per"), self.input_schema, subject)
        self._output = output_of(self.handler, options.get("output_schema"))
        self._publish_output()

    def with_options(self, changes: ToolOptions, subject: str) -> Self:
        """A copy with other options. Scopes and `visible` are added to those that it has."""
        tool, options = copy.copy(self), self._options | changes
        if changes.get("durable") and "task" not in changes and self.task == "forbidden":
            options["task"] = "optional"
        if "meta" in changes:
            options["meta"] = {**(self._options.get("meta") or {}), **(changes["meta"] or {})}
        options["scopes"] = self.scopes | read_scopes(changes.get("scopes", ()), subject)
        options["visible"] = both(read_visible(changes.get("visible"), subject), self.visible)
        tool._configure(changes.get("name") or self.name, subject, options)
        if "thread" in changes:
            tool.handler = copy.copy(self.handler)
            tool.handler.thread = changes["thread"]
        if "input_schema" in changes:
            if self.input_schema is not self._arguments.schema:
                raise DefinitionError(subject, "its arguments were edited before", "Give input_schema= first")
            tool._read_arguments(changes["input_schema"], subject)
        if "once_per" in changes:
            tool.once_per = _read_once_per(changes["once_per"], tool.input_schema, subject)
        if "output_schema" in changes:
            tool._output = output_of(self.handler, changes["output_schema"])
        tool._publish_output()
        return tool

    def relist(self, schema: Wire, bind: Bind, closed: bool, subject: str) -> None:
        """On a copy: show clients other arguments. If `closed`, the handler gets only declared ones."""
        self.input_schema, self._bind_edited = schema, bind
        self.header_schema = _header_schema(schema, subject)
        self._closed |= closed

    def add_middleware(self, outermost: list[Middleware], innermost: list[Middleware]) -> None:
        """On a copy: put these around the middleware that it has, and inside it."""
        self._policies = (Policy(middleware=outermost), *self._policies, Policy(middleware=innermost))

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
        """The handler's keyword arguments, or an `ArgumentError`."""
        if self._closed:
            arguments = only_declared(arguments, self._arguments.schema.get("properties", {}), ignored)
        if self._asked_for:
            arguments = {
                **arguments,
                **{n: ask for n, ask in self._asked_for.items() if not arguments.get(n)},
            }
        return self._arguments.bind(arguments, ignored)

    def bind_as_listed(self, arguments: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
        """Like `bind`, but from and to the names that clients use, which an edit may have changed."""
        return (self._bind_edited or self.bind)(arguments, ignored)

    def within(self, policy: Policy, prefix: str = "") -> Self:
        """The tool as a module that contains it serves it."""
        tool = super().within(policy, prefix)
        if self.has_foreign_name:
            tool.name = fitted_name(tool.name)
        return tool

    def _read_arguments(self, schema: Mapping[str, Any] | None, subject: str) -> None:
        if schema is None:
            self._arguments = Arguments(self.handler, self._descriptions)
        else:
            self._arguments = CustomArguments(self.handler, schema)
        self.input_schema = self._arguments.schema
        """As clients see it."""
        self._asked_for = optional_uploads(self.input_schema) if self.takes_uploads else {}
        self._bind_edited = None
        checked = isinstance(schema, CheckedSchema)
        self.header_schema = None if checked else _header_schema(self.input_schema, subject)
        self._closed = False

    def _configure(self, name: str, subject: str, options: ToolOptions) -> None:  # type: ignore[override]
        super()._configure(name, subject, options)
        self._options = options
        self.listed = options.get("listed", True)
        self.pinned = options.get("pinned", False)
        self.max_result_tokens = tokens = options.get("max_result_tokens")
        if tokens is not None and not (type(tokens) is int and tokens >= 0):
            raise DefinitionError(subject, f"max_result_tokens is {tokens!r}", "Give a whole number, or 0")
        self.takes_uploads = any(is_upload(parameter.hint) for parameter in self.handler.parameters.values())
        # Only a durable tool can send its user to the page that takes a file.
        self.durable = options.get("durable", self.takes_uploads and options.get("task") != "forbidden")
        self.task: TaskSupport = options.get("task", "optional" if self.durable else "forbidden")
        self.ask_first = options.get("ask_first", False)
        self.concurrency = options.get("concurrency")
        self.task_wait_seconds = options.get("task_wait_seconds")
        self._check_task(subject)
        self.view: View | None = view_of(options.get("view"))
        hints = {hint: options.get(word) for word, hint in _HINTS.items() if word in options}
        self._annotations: Wire = {}
        for given in filter(None, (options.get("annotations"), hints)):
            self._annotations |= checked_wire(ToolAnnotations, given, subject)

    def _publish_output(self) -> None:
        # A durable tool may answer with a handle, which no schema of its result would fit.
        self._published = None if self.durable else self._output.schema
        # The SDK drops a structuredContent that is null, and clients then refuse the result.
        self.always_wraps = self._published is not None and self._output.nullable
        if self._published is not None and self.always_wraps:
            self._published = wrapped(self._published)
        self._wraps = self._published is not None and self._published.get("type") != "object"

    @property
    def view_uri(self) -> str:
        """Where the tool's view is served, if it has one."""
        return f"ui://tools/{self.name}.html"

    def render(self, value: Any) -> Wire:
        """The result for a 2026 client, in plain JSON types."""
        if isinstance(value, Result):
            return self._render_parts(value)
        if isinstance(value, CallToolResult):
            given = value.structured_content is not None
            structured = value.structured_content if given else UNSET
            return self._render_parts(
                Result(value.content, structured, meta=value.meta, is_error=value.is_error)
            )
        if self._output.schema is None and isinstance(value, Iterator | ValuesView | deque):
            value = list(value)
        if self._output.schema is None and (
            value is None or isinstance(value, str) or content.is_content(value)
        ):
            return self._render_parts(Result(value))
        data, text = self._output.convert(value)
        text = data if isinstance(data, str) else text
        structured = {"result": data} if self.always_wraps else data
        return {"content": [{"type": "text", "text": text}], "structuredContent": structured}

    def for_2025(self, result: Wire) -> Wire:
        """The same result for a client that takes only an object as structured content."""
        if "structuredContent" not in result:
            return result
        data = result["structuredContent"]
        if isinstance(data, dict) and (not self._wraps or result.get("isError")):
            return result
        return {**result, "structuredContent": {"result": data}}

    def _render_parts(self, given: Result) -> Wire:
        result: Wire = {"content": content.blocks(given.content)}
        if given.structured is not UNSET:
            output = UNTYPED if given.is_error or self._output is TEXT else self._output
            data, text = output.convert(given.structured)
            result["structuredContent"] = (
                {"result": data} if self.always_wraps and not given.is_error else data
            )
            if not _has_text(result):
                result["content"].append(text_block(text))
        elif self._output.schema is not None and not given.is_error:
            raise ResultError("The tool declares structured output, but its result has none.")
        if self.view is not None and not _has_text(result):
            result["content"].append(text_block("The result is shown in a view."))
        if given.meta:
            result["_meta"] = json_value(given.meta)
        if given.is_error:
            result["isError"] = True
        return result

    def _describe(self, modern: bool) -> Wire:
        schema = self._published
        listing = {"name": self.name, **self._details, "inputSchema": self.input_schema} | without_none(
            outputSchema=wrapped(schema) if schema is not None and self._wraps and not modern else schema,
            annotations=self._annotations or None,
            execution=None if modern or self.task == "forbidden" else {"taskSupport": self.task},
        )
        if self.view is not None:
            listing["_meta"] = self.view.linked(self.view_uri, self._details.get("_meta", {}))
        return listing

    def _check_task(self, subject: str) -> None:
        if self.task not in ("forbidden", "optional", "required"):
            raise DefinitionError(
                subject, f"task is {self.task!r}", 'Use "forbidden", "optional" or "required"'
            )
        if self.task == "forbidden" and (self.durable or self.ask_first):
            option = "durable" if self.durable else "ask_first"
            raise DefinitionError(subject, f"{option}=True needs tasks", 'Add task="optional"')
        if (cap := self.concurrency) is not None and not (type(cap) is int and cap > 0):
            raise DefinitionError(subject, f"concurrency is {cap!r}", "Give a whole number above zero")
        if cap is not None and self.task == "forbidden":
            raise DefinitionError(subject, "concurrency= caps tasks, and it has none", "Add durable=True")
        if (wait := self.task_wait_seconds) is not None and not (isinstance(wait, int | float) and wait >= 0):
            raise DefinitionError(subject, f"task_wait_seconds is {wait!r}", "Give seconds, zero or more")
        if wait is not None and not self.durable:
            raise DefinitionError(subject, "task_wait_seconds= is for durable tools", "Add durable=True")


def fitted_name(name: str) -> str:
    """The name or, if clients would refuse its length, its start and a checksum of all of it."""
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 9]}_{zlib.crc32(name.encode()):08x}"


def _read_once_per(given: str | Sequence[str] | None, schema: Wire, subject: str) -> tuple[str, ...] | None:
    if given is None:
        return None
    names, known = (given,) if isinstance(given, str) else given, schema.get("properties") or {}
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) and n in known for n in names):
        fix = f"Give a list of its arguments: {', '.join(known) or 'it has none'}"
        raise DefinitionError(subject, f"once_per is {given!r}", fix)
    return tuple(names)


def _has_text(result: Wire) -> bool:
    return any(block["type"] == "text" for block in result["content"])


def _header_schema(schema: Wire, subject: str) -> Wire | None:
    if not any("x-mcp-header" in node for node in walk(schema)):
        return None
    from mcp.shared.inbound import find_invalid_x_mcp_header

    if problem := find_invalid_x_mcp_header(schema):
        fix = "Give each header a name of its own, on a string, integer or boolean outside any list or union"
        raise DefinitionError(subject, problem, fix)
    return schema
