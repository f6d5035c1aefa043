"""What tools, resources and prompts have in common, completions included."""

import asyncio
import copy
import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict

from mcp_types import Icon
from pydantic import BaseModel, ValidationError

from ferrule.caller import Caller
from ferrule.catalog import hints
from ferrule.catalog.arguments import Arguments, CustomArguments
from ferrule.catalog.content import Wire, to_wire, without_none
from ferrule.catalog.handler import Handler, is_async, name_of
from ferrule.catalog.json_values import clean_text, json_value
from ferrule.catalog.schemas import Schema, branches
from ferrule.errors import DefinitionError, ResultError

MAX_SUGGESTIONS = 100

Middleware = Callable[[Any, Any], Awaitable[Any]]
Visible = Callable[[Caller | None], bool]


class Options(TypedDict, total=False):
    """The options that every tool, resource and prompt takes."""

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
    """A tool, resource or prompt: its handler, who may use it, and how a list shows it."""

    kind: Literal["tool", "resource", "prompt"]
    takes_uploads = False
    source_number = 0
    """Lists are sorted by it, so that their order does not depend on which source answered first."""
    _arguments: Arguments | CustomArguments

    def __init__(self, fn: Callable[..., Any], name: str, subject: str, options: Options) -> None:
        self.handler = Handler.of(fn, subject, options.get("thread", True))
        self.origin: object = self.handler
        """Stays the same in the copies that including a module or editing a tool makes."""
        self._policies: tuple[Policy, ...] = ()
        self._summary, self._descriptions = hints.read_docstring(fn)
        self._configure(name, subject, options)

    def _configure(self, name: str, subject: str, options: Options) -> None:
        """Take the options that do not depend on the signature."""
        self.name = name
        self.scopes = read_scopes(options.get("scopes", ()), subject)
        self.visible = read_visible(options.get("visible"), subject)
        self.listed: bool = True
        """False for an entry that can be used by name, but is in no list."""
        self.timeout = options.get("timeout")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise DefinitionError(
                subject, f"timeout is {self.timeout!r}", "Give a number of seconds above zero"
            )
        self._listings: dict[bool, Wire] = {}
        if not isinstance(name, str):
            raise DefinitionError(subject, f"its name is a {type(name).__name__}", "Give a string")
        if not isinstance(options.get("meta") or {}, Mapping):
            raise DefinitionError(subject, "its meta is not a mapping", "Give a dict")
        given = options.get("icons") or ()
        icons = [given] if isinstance(given, str | Icon | Mapping) else given
        details = without_none(
            title=options.get("title"),
            description=options.get("description") or self._summary,
            icons=[checked_wire(Icon, {"src": i} if isinstance(i, str) else i, subject) for i in icons]
            or None,
            _meta=dict(options.get("meta") or {}) or None,
        )
        for key in ("title", "description"):
            if not isinstance(details.get(key, ""), str):
                raise DefinitionError(
                    subject, f"its {key} is a {type(details[key]).__name__}", "Give a string"
                )
        try:
            self._details: Wire = json_value(details, ())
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
        entry.visible = both(policy.visible, self.visible)
        entry._policies = (policy, *self._policies)
        entry._listings = {}
        return entry

    def _describe(self, modern: bool) -> Wire:
        raise NotImplementedError


class Completable(Entry):
    """An entry whose arguments are typed by a person, as text."""

    def __init__(self, fn: Callable[..., Any], name: str, subject: str, options: Options) -> None:
        super().__init__(fn, name, subject, options)
        self._arguments = Arguments(self.handler, self._descriptions)
        schema = self._arguments.schema
        self._fields: dict[str, Schema] = schema["properties"]
        self._required: list[str] = schema.get("required", [])
        self._choices = {
            name: found for name, field in self._fields.items() if (found := _choices(field, schema))
        }
        self._completers: dict[str, tuple[Callable[..., Any], list[str]]] = {}

    @property
    def completes(self) -> bool:
        """Whether any argument has suggestions."""
        return bool(self._choices or self._completers)

    def add_completer(self, argument: str, fn: Callable[..., Any]) -> None:
        """Have `fn` suggest the values of one argument."""
        subject = f"completion {name_of(fn)!r}"
        if argument not in self._fields:
            problem = f"{self.handler.subject} has no argument {argument!r}"
            raise DefinitionError(subject, problem, f"It has: {', '.join(self._fields) or 'none'}")
        if argument in self._completers:
            raise DefinitionError(subject, f"{argument!r} has a completion already", "Keep one")
        signature = hints.signature(fn)
        wanted = [name for name in ("arguments", "caller") if name in signature.parameters]
        try:
            signature.bind("", **dict.fromkeys(wanted))
        except TypeError as error:
            fix = "Take the typed text first, then `arguments` and `caller` if you need them"
            raise DefinitionError(subject, f"it cannot be called ({error})", fix) from None
        self._completers[argument] = fn, wanted

    async def complete(
        self, argument: str, value: str, arguments: Mapping[str, str], caller: Caller | None
    ) -> Wire:
        """The suggestions for an argument that starts with `value`."""
        if argument in self._completers:
            fn, wanted = self._completers[argument]
            offered = {"arguments": arguments, "caller": caller}
            call = functools.partial(fn, value, **{name: offered[name] for name in wanted})
            found = call() if is_async(fn) else await asyncio.to_thread(call)
            values: Iterable[Any] = (await found if inspect.isawaitable(found) else found) or ()
        else:
            typed = value.strip().casefold()
            values = [
                choice for choice in self._choices.get(argument, ()) if choice.casefold().startswith(typed)
            ]
        everything = [values] if isinstance(values, str) else list(values)
        shown = [clean_text(str(item)) for item in everything[:MAX_SUGGESTIONS]]
        return {"values": shown, "total": len(everything), "hasMore": len(everything) > len(shown)}


def _choices(field: Schema, root: Schema) -> list[str]:
    values: list[Any] = []
    for branch in branches(field, root):
        values += [branch["const"]] if "const" in branch else branch.get("enum", [])
        if branch.get("type") == "boolean" and "const" not in branch:
            values += [True, False]
    return [value if isinstance(value, str) else json.dumps(value) for value in values if value is not None]


def read_scopes(scopes: Iterable[str], subject: str) -> frozenset[str]:
    """The scopes as a set, or a `DefinitionError`."""
    found = scopes.split() if isinstance(scopes, str) else list(scopes or ())
    for scope in found:
        # They end up quoted in a WWW-Authenticate header.
        if not (isinstance(scope, str) and scope and all("!" <= c <= "~" and c not in '"\\' for c in scope)):
            fix = "Use ASCII with no spaces, quotes or backslashes"
            raise DefinitionError(subject, f"{scope!r} is not an OAuth scope", fix)
    return frozenset(found)


def read_visible(visible: Visible | None, subject: str) -> Visible | None:
    """The `visible` option, or a `DefinitionError`."""
    # A coroutine is always true, which would show the entry to everyone.
    if visible is not None and (not callable(visible) or is_async(visible)):
        raise DefinitionError(subject, "visible is not a plain function", "Pass a def that takes the caller")
    return visible


def checked_wire(model: type[BaseModel], value: Any, subject: str) -> Wire:
    """The wire shape of one of the SDK's models, given as itself or as a dict in either spelling."""
    try:
        return to_wire(model.model_validate(value, extra="forbid"))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, (model.__name__, *first['loc'])))} is invalid ({first['msg']})"
        raise DefinitionError(subject, problem, f"Its fields are {', '.join(model.model_fields)}") from None


def check_options(given: Iterable[str], known: Any, subject: str) -> None:
    """Raise `DefinitionError` for a name that the `TypedDict` of options does not have."""
    for name in given:
        if name not in known.__optional_keys__:
            fix = f"The options are {', '.join(sorted(known.__optional_keys__))}"
            raise DefinitionError(subject, f"there is no option {name!r}", fix)


def both(outer: Visible | None, inner: Visible | None) -> Visible | None:
    """Shows what both show."""
    if outer is None or inner is None:
        return outer or inner
    # Whatever is not a plain yes is passed on: a coroutine, for one, must not be taken for true here.
    return lambda caller: (
        shown if not (shown := outer(caller)) or inspect.iscoroutine(shown) else inner(caller)
    )
