"""A resource or a template of resources: its listing and its contents."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal

from mcp_types import Annotations, ReadResourceResult, ResourceContents

from ferrule.catalog import hints
from ferrule.catalog.completion import Completable
from ferrule.catalog.content import BINARY, Audio, File, Image, Wire, contents, dumped, present
from ferrule.catalog.entry import Options, check_options, shaped
from ferrule.catalog.handler import name_of
from ferrule.catalog.tool import Tool
from ferrule.catalog.view import VIEW_MIME_TYPE, View, ViewOption, view_of
from ferrule.errors import ArgumentError, DefinitionError, NotFound

if TYPE_CHECKING:
    from mcp.shared.uri_template import UriTemplate

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(?://)?")
_PARTS = (File, Image, Audio, ResourceContents)


class ResourceOptions(Options, total=False):
    mime_type: str | None
    annotations: Annotations | Mapping[str, Any] | None
    subscribable: bool
    ttl_ms: int | None
    cache_scope: Literal["public", "private"] | None
    allow_paths: Collection[str]
    view: ViewOption


class Resource(Completable):
    kind = "resource"

    def __init__(self, fn: Callable[..., Any], uri: str, options: ResourceOptions) -> None:
        subject = f"resource {uri!r}"
        check_options(options, ResourceOptions, subject)
        if not (scheme := _SCHEME.match(uri)) or re.search(r"[\s\x00-\x1f]", uri):
            raise DefinitionError(subject, "that is not a URI", "Write scheme://path, with %20 for a space")
        super().__init__(fn, options.get("name") or name_of(fn), subject, options)
        self.uri = uri
        self.template = _parse(uri, subject)
        self.subscribable = options.get("subscribable", False)
        self.ttl_ms = options.get("ttl_ms")
        self.cache_scope: str | None = options.get("cache_scope")
        self.mime_type = options.get("mime_type") or _usual_mime_type(self.handler.returns())
        self.view: View | None = view_of(options.get("view"))
        self._scheme = scheme[0]
        self._view_scheme = f"ui://{scheme[1]}/"
        self._annotations = shaped(Annotations, options.get("annotations") or {}, subject)
        allowed = options.get("allow_paths", ())
        self._allow_paths = {allowed} if isinstance(allowed, str) else set(allowed)
        self._check(subject)

    @property
    def view_uri(self) -> str:
        return self._view_scheme + self.uri.removeprefix(self._scheme)

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
        for name, value in arguments.items():
            if name not in self._allow_paths and _could_escape(value):
                raise ArgumentError(f"{name} may not be an absolute path, climb with '..' or hold a NUL.")
        return super().bind(arguments, ignored)

    def render(self, value: Any, uri: str) -> Wire:
        items = self._contents(value, uri)
        if self.view is not None:
            page = self._view_scheme + uri.removeprefix(self._scheme)
            items = [item | {"_meta": self.view.linked(page, item.get("_meta", {}))} for item in items]
        return {"contents": items}

    def _contents(self, value: Any, uri: str) -> list[Wire]:
        if value is None:
            raise NotFound("Resource not found")
        if isinstance(value, ReadResourceResult):
            return [dumped(item) for item in value.contents]
        several = isinstance(value, list | tuple) and any(isinstance(item, _PARTS) for item in value)
        return [contents(item, uri, self.mime_type) for item in (value if several else [value])]

    def _describe(self, modern: bool) -> Wire:
        listing = {"uriTemplate" if self.template else "uri": self.uri, "name": self.name, **self._about}
        listing |= present(mimeType=self.mime_type, annotations=self._annotations or None)
        if self.view is not None:
            listing["_meta"] = self.view.linked(self.view_uri, self._about.get("_meta", {}))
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
        variables = self.template.variable_names if self.template else []
        for name in (*variables, *self._allow_paths):
            if name not in self._fields:
                raise DefinitionError(
                    subject, f"the function has no parameter {name!r}", "Add it, or rename it"
                )
        for name in self._required:
            if name not in variables:
                fix = f"Put {{{name}}} in the URI, or give it a default"
                raise DefinitionError(subject, f"nothing fills parameter {name!r}", fix)
            if self.template and name in self.template.query_variable_names:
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
        self.template = _parse(self.uri, owner.handler.subject)
        self.scopes, self.visible, self._policies = owner.scopes, owner.visible, owner._policies
        self.origin, self.listed = owner.origin, owner.listed
        self.subscribable = False
        self.mime_type = VIEW_MIME_TYPE
        self.view = None
        self._about = {"description": f"The view of {owner.kind} {owner.name}.", "_meta": view.meta}
        self._listings = {}
        self._owner = owner
        self._page = view

    def render(self, value: Any, uri: str) -> Wire:
        data = None
        if isinstance(self._owner, Resource):
            data = self._owner._contents(value, self._scheme + uri.removeprefix(self._view_scheme))
        page = contents(self._page.html(data), uri, VIEW_MIME_TYPE)
        return {"contents": [page | {"_meta": self._page.meta}]}


async def _no_data() -> None:
    return None


def _parse(uri: str, subject: str) -> "UriTemplate | None":
    if "{" not in uri:
        return None
    from mcp.shared.uri_template import InvalidUriTemplate, UriTemplate

    try:
        return UriTemplate.parse(uri)
    except InvalidUriTemplate as error:
        raise DefinitionError(subject, str(error).rstrip("."), "Write an RFC 6570 template") from None


def _could_escape(value: Any) -> bool:
    from mcp.shared.path_security import contains_path_traversal, is_absolute_path

    if isinstance(value, list):
        return any(map(_could_escape, [*value, "/".join(value)]))
    return isinstance(value, str) and (
        "\0" in value or contains_path_traversal(value) or is_absolute_path(value)
    )


def _usual_mime_type(hint: Any) -> str | None:
    kinds = [hints.bare(option) for option in hints.alternatives(hint) if option is not type(None)]
    if kinds in ([str], [bytes]):
        return "text/plain" if kinds == [str] else BINARY
    by_hand = (*_PARTS, ReadResourceResult)
    if any(isinstance(kind, type) and issubclass(kind, by_hand) for kind in hints.mentioned(hint)):
        return None
    return "application/json" if len(kinds) == 1 and kinds[0] is not Any else None
