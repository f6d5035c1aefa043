"""A resource or a template of resources: its listing and its contents."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from mcp_types import (
    Annotations,
    AudioContent,
    EmbeddedResource,
    ImageContent,
    ReadResourceResult,
    ResourceContents,
    TextContent,
)

from ferrule.caller import Caller
from ferrule.catalog import hints
from ferrule.catalog.content import BINARY, Audio, File, Image, Wire, contents, to_wire, without_none
from ferrule.catalog.entry import Completable, Options, check_options, checked_wire
from ferrule.catalog.handler import name_of
from ferrule.catalog.templates import Template, first_unsafe_path
from ferrule.catalog.tool import Tool
from ferrule.catalog.view import VIEW_MIME_TYPE, View, ViewOption, view_of
from ferrule.errors import ArgumentError, DefinitionError, NotFound

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(?://)?")
_PARTS = (File, Image, Audio, ResourceContents, TextContent, ImageContent, AudioContent, EmbeddedResource)


class ResourceOptions(Options, total=False):
    """The options of `Module.resource`."""

    mime_type: str | None
    annotations: Annotations | Mapping[str, Any] | None
    subscribable: bool
    ttl_ms: int | None
    cache_scope: Literal["public", "private"] | None
    allow_paths: Collection[str]
    view: ViewOption


class Subscriber(NamedTuple):
    """One client's subscription to one URI, on this replica."""

    key: object
    """The same for all subscriptions of a stream or session."""
    notify: Callable[[], None]
    active: Callable[[], bool]


class Resource(Completable):
    """A declared resource, or a template of them."""

    kind = "resource"

    def __init__(self, fn: Callable[..., Any], uri: str, options: ResourceOptions) -> None:
        subject = f"resource {uri!r}"
        check_options(options, ResourceOptions, subject)
        if not (scheme := _SCHEME.match(uri)) or re.search(r"[\s\x00-\x1f]", uri):
            raise DefinitionError(subject, "that is not a URI", "Write scheme://path, with %20 for a space")
        super().__init__(fn, options.get("name") or name_of(fn), subject, options)
        self.uri = uri
        self.template = self._template_of(uri)
        self.subscribable = options.get("subscribable", False)
        self.ttl_ms = options.get("ttl_ms")
        self.cache_scope: str | None = options.get("cache_scope")
        self.mime_type = options.get("mime_type") or _usual_mime_type(self.handler.returns())
        self.view: View | None = view_of(options.get("view"))
        self._scheme = scheme[0]
        self._view_scheme = f"ui://{scheme[1]}/"
        self._annotations = checked_wire(Annotations, options.get("annotations") or {}, subject)
        allowed = options.get("allow_paths", ())
        self._allow_paths = {allowed} if isinstance(allowed, str) else set(allowed)
        self._check(subject)

    @property
    def view_uri(self) -> str:
        """Where the resource's view is served, if it has one."""
        return self._view_scheme + self.uri.removeprefix(self._scheme)

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
        """The handler's keyword arguments, or an `ArgumentError`, also for a value that is an unsafe path."""
        if name := first_unsafe_path(
            {key: arguments[key] for key in arguments if key not in self._allow_paths}
        ):
            raise ArgumentError(
                f"{name} may not be an absolute path, climb with '..' or hold a NUL. "
                f"Send a relative value, or have the server's author pass allow_paths=[{name!r}]."
            )
        return super().bind(arguments, ignored)

    def render(self, value: Any, uri: str) -> Wire:
        """The result of `resources/read` for what the handler returned."""
        items = self._contents(value, uri)
        if self.view is not None:
            page = self._view_scheme + uri.removeprefix(self._scheme)
            items = [item | {"_meta": self.view.linked(page, item.get("_meta", {}))} for item in items]
        return {"contents": items}

    async def subscribed(self, uri: str, subscriber: Subscriber, caller: Caller | None) -> None:
        """Called for each subscription, for a resource whose updates do not come from `resource_updated`."""

    def _template_of(self, uri: str) -> Template | None:
        return Template(uri, self._arguments.schema, self.handler.subject) if "{" in uri else None

    def _contents(self, value: Any, uri: str) -> list[Wire]:
        if value is None:
            raise NotFound("Resource not found")
        if isinstance(value, ReadResourceResult):
            return [to_wire(item) for item in value.contents]
        several = isinstance(value, list | tuple) and any(isinstance(item, _PARTS) for item in value)
        return [contents(item, uri, self.mime_type) for item in (value if several else [value])]

    def _describe(self, modern: bool) -> Wire:
        listing = {"uriTemplate" if self.template else "uri": self.uri, "name": self.name, **self._details}
        listing |= without_none(mimeType=self.mime_type, annotations=self._annotations or None)
        if self.view is not None:
            listing["_meta"] = self.view.linked(self.view_uri, self._details.get("_meta", {}))
        return listing

    def _check(self, subject: str) -> None:
        if self.ttl_ms is not None and not (type(self.ttl_ms) is int and self.ttl_ms >= 0):
            raise DefinitionError(
                subject, f"ttl_ms is {self.ttl_ms!r}", "Give whole milliseconds, zero or more"
            )
        if not isinstance(self.mime_type, str | None):
            raise DefinitionError(subject, f"mime_type is {self.mime_type!r}", "Give a string")
        if self.cache_scope not in (None, "public", "private"):
            raise DefinitionError(
                subject, f"cache_scope is {self.cache_scope!r}", 'Use "public" or "private"'
            )
        variables = self.template.variables if self.template else []
        for name in (*variables, *self._allow_paths):
            if name not in self._fields:
                raise DefinitionError(
                    subject, f"the function has no parameter {name!r}", "Add it, or rename it"
                )
        for name in self._required:
            if name not in variables:
                fix = f"Put {{{name}}} in the URI, or give it a default"
                raise DefinitionError(subject, f"nothing fills parameter {name!r}", fix)
            if self.template and name in self.template.query_variables:
                raise DefinitionError(
                    subject, f"a URI may leave out query value {name!r}", "Give it a default"
                )


class ViewResource(Resource):
    """The `ui://` resource of a view. It is guarded exactly as its owner is."""

    def __init__(self, owner: Tool | Resource, view: View) -> None:
        # A resource's page runs the resource's own function, and carries the data.
        source = owner if isinstance(owner, Resource) else Resource(_no_data, owner.view_uri, {})
        vars(self).update(vars(source))
        self.name = f"{owner.name}_view"
        self.uri = owner.view_uri
        self.template = self._template_of(self.uri)
        self.scopes, self.visible, self._policies = owner.scopes, owner.visible, owner._policies
        self.origin, self.listed = owner.origin, owner.listed
        self.subscribable = False
        self.mime_type = VIEW_MIME_TYPE
        self.view = None
        self._details = {"description": f"The view of {owner.kind} {owner.name}.", "_meta": view.meta}
        self._listings = {}
        self._owner = owner
        self._page = view

    def render(self, value: Any, uri: str) -> Wire:
        """The page, with its resource's data in it."""
        data = None
        if isinstance(self._owner, Resource):
            data = self._owner._contents(value, self._scheme + uri.removeprefix(self._view_scheme))
        page = contents(self._page.html(data), uri, VIEW_MIME_TYPE)
        return {"contents": [page | {"_meta": self._page.meta}]}


async def _no_data() -> None:
    return None


def _usual_mime_type(hint: Any) -> str | None:
    kinds = [hints.bare(option) for option in hints.alternatives(hint) if option is not type(None)]
    if kinds in ([str], [bytes]):
        return "text/plain" if kinds == [str] else BINARY
    content_types = (*_PARTS, ReadResourceResult)
    if any(isinstance(kind, type) and issubclass(kind, content_types) for kind in hints.mentioned(hint)):
        return None
    return "application/json" if len(kinds) == 1 and kinds[0] is not Any else None
