"""What tools, resources and prompts have in common."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict

from mcp_types import Icon
from pydantic import BaseModel, ValidationError

from ferrule.caller import Caller
from ferrule.catalog.arguments import Arguments, WrittenArguments
from ferrule.catalog.content import Wire, dumped, present
from ferrule.catalog.docstrings import read_docstring
from ferrule.catalog.handler import Handler, is_async
from ferrule.catalog.plain import mend
from ferrule.errors import DefinitionError, ResultError

Middleware = Callable[[Any, Any], Awaitable[Any]]
Visible = Callable[[Caller | None], bool]


class Options(TypedDict, total=False):
    name: str | None
    title: str | None
    description: str | None
    icons: Sequence[Icon | Mapping[str, Any] | str] | None
    meta: Mapping[str, Any] | None
    scopes: Iterable[str]
    visible: Visible | None
    timeout: float | None
    thread: bool


@dataclass
class Policy:
    """What a module imposes on everything in it."""

    scopes: frozenset[str] = frozenset()
    visible: Visible | None = None
    middleware: list[Middleware] = field(default_factory=list)


class Entry:
    kind: Literal["tool", "resource", "prompt"]
    _arguments: Arguments | WrittenArguments

    def __init__(self, fn: Callable[..., Any], name: str, subject: str, options: Options) -> None:
        self.name = name
        self.handler = Handler.of(fn, subject, options.get("thread", True))
        self.scopes = read_scopes(options.get("scopes", ()), subject)
        self.visible = read_visible(options.get("visible"), subject)
        self.listed: bool = True
        """False for an entry that can be used by name, but is in no list."""
        self.timeout = options.get("timeout")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise DefinitionError(
                subject, f"timeout is {self.timeout!r}", "Give a number of seconds above zero"
            )
        self.origin: object = self.handler
        """Stays the same in the copies that including a module makes."""
        self._policies: tuple[Policy, ...] = ()
        self._listings: dict[bool, Wire] = {}
        if not isinstance(name, str):
            raise DefinitionError(subject, f"its name is a {type(name).__name__}", "Give a string")
        if not isinstance(options.get("meta") or {}, Mapping):
            raise DefinitionError(subject, "its meta is not a mapping", "Give a dict")
        summary, self._descriptions = read_docstring(fn)
        given = options.get("icons") or ()
        icons = [given] if isinstance(given, str | Icon | Mapping) else given
        about = present(
            title=options.get("title"),
            description=options.get("description") or summary,
            icons=[shaped(Icon, {"src": i} if isinstance(i, str) else i, subject) for i in icons] or None,
            _meta=dict(options.get("meta") or {}) or None,
        )
        for key in ("title", "description"):
            if not isinstance(about.get(key, ""), str):
                raise DefinitionError(subject, f"its {key} is a {type(about[key]).__name__}", "Give a string")
        try:
            self._about: Wire = mend(about, ())
        except ResultError as error:
            raise DefinitionError(subject, str(error).rstrip("."), "Use JSON values") from None

    @property
    def middleware(self) -> Sequence[Middleware]:
        """Outermost first."""
        return [middleware for policy in self._policies for middleware in policy.middleware]

    def listing(self, modern: bool) -> Wire:
        """The entry as a list shows it to a 2026 or a 2025 client. It is shared: do not change it."""
        if modern not in self._listings:
            self._listings[modern] = self._describe(modern)
        return self._listings[modern]

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
        """The handler's keyword arguments, or an `ArgumentError`."""
        return self._arguments.bind(arguments, ignored)

    def within(self, policy: Policy, prefix: str = "") -> Self:
        """The entry as a module that contains it serves it."""
        entry = copy.copy(self)
        entry.name = prefix + self.name
        entry.scopes = self.scopes | policy.scopes
        entry.visible = _both(policy.visible, self.visible)
        entry._policies = (policy, *self._policies)
        entry._listings = {}
        return entry

    def _describe(self, modern: bool) -> Wire:
        raise NotImplementedError


def read_scopes(scopes: Iterable[str], subject: str) -> frozenset[str]:
    found = scopes.split() if isinstance(scopes, str) else list(scopes or ())
    for scope in found:
        # They end up quoted in a WWW-Authenticate header.
        if not (isinstance(scope, str) and scope and all("!" <= c <= "~" and c not in '"\\' for c in scope)):
            fix = "Use ASCII with no spaces, quotes or backslashes"
            raise DefinitionError(subject, f"{scope!r} is not an OAuth scope", fix)
    return frozenset(found)


def read_visible(visible: Visible | None, subject: str) -> Visible | None:
    # A coroutine is always true, which would show the entry to everyone.
    if visible is not None and (not callable(visible) or is_async(visible)):
        raise DefinitionError(subject, "visible is not a plain function", "Pass a def that takes the caller")
    return visible


def shaped(model: type[BaseModel], value: Any, subject: str) -> Wire:
    """The wire shape of one of the SDK's models, given as itself or as a dict in either spelling."""
    try:
        return dumped(model.model_validate(value, extra="forbid"))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, (model.__name__, *first['loc'])))} is invalid ({first['msg']})"
        raise DefinitionError(subject, problem, f"Its fields are {', '.join(model.model_fields)}") from None


def check_options(given: Iterable[str], known: Any, subject: str) -> None:
    for name in given:
        if name not in known.__optional_keys__:
            fix = f"The options are {', '.join(sorted(known.__optional_keys__))}"
            raise DefinitionError(subject, f"there is no option {name!r}", fix)


def _both(outer: Visible | None, inner: Visible | None) -> Visible | None:
    if outer is None or inner is None:
        return outer or inner
    # Whatever is not a plain yes is passed on: a coroutine, for one, must not be taken for true here.
    return lambda caller: (
        shown if not (shown := outer(caller)) or inspect.iscoroutine(shown) else inner(caller)
    )
