"""What tells one step from another: its name and its arguments, captured variables included."""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import inspect
import ipaddress
from collections import deque
from collections.abc import (
    Callable,
    Collection,
    Container,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import FunctionType, MappingProxyType
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel

from ferrule.errors import DefinitionError

MAX_DEPTH = 128
MAX_CAPTURED_VALUES = 200
"""A larger captured variable is not compared: each step of a loop would read all that the loop runs over."""

CAPTURED = "captured "

_PLAIN = (
    *(str, bytes, bytearray, int, float, complex, Decimal, Fraction, UUID, PurePath, AnyUrl, range),
    *(datetime.date, datetime.time, datetime.timedelta, ipaddress.IPv4Address, ipaddress.IPv6Address),
)


class _TooLarge(Exception):
    pass


class StepIdentity:
    """A step as it was called.

    `injected` has the ids of the handler's dependencies: they are a step's means, not its arguments. So is
    a provider token, which changes between runs: `hide` takes it out of text.
    """

    def __init__(
        self,
        name: str,
        call: functools.partial[Any],
        handler: Callable[..., Any],
        injected: Container[int],
        hide: Callable[[str], str],
    ) -> None:
        self._hide = hide
        self.name = name
        self.call = call
        self.objects: list[Any] = []
        """What the step was given that cannot be compared."""
        self._injected = injected
        self._budget: float = 0
        given: list[tuple[Any, Any]] = [*enumerate(call.args), *call.keywords.items()]
        self._captured: Callable[[], Iterable[tuple[str, Any]]] = tuple
        if not _is_global(call.func) or FunctionType in map(type, (*call.args, *call.keywords.values())):
            self._captured = functools.partial(_captured_in, call, handler)
        try:
            self.arguments = {str(label): self._digest(value, float("inf")) for label, value in given}
        except _TooLarge:
            problem = f"an argument contains itself, or is over {MAX_DEPTH} levels deep"
            raise DefinitionError(f"step {name!r}", problem, "Pass an id in its place") from None
        self.arguments |= self._captured_digests()
        owner = getattr(call.func, "__self__", None)
        if inspect.ismethod(call.func) and not isinstance(owner, type) and id(owner) not in injected:
            self.objects.append(owner)
        attributes = [found for value in self.objects if (found := _attributes(value))]
        self.fingerprint = _hash(hide(repr(attributes))) if attributes else ""

    def given(self) -> list[Any]:
        """Everything that the function can reach without going through a global."""
        owner = getattr(self.call.func, "__self__", None)
        return [owner, *self.call.args, *self.call.keywords.values(), *dict(self._captured()).values()]

    def changed_variables(self) -> tuple[str, ...]:
        """Once the step has run, the captured variables that differ from before."""
        kept = len(self.objects)
        now = self._captured_digests()
        del self.objects[kept:]
        return tuple(label for label, value in now.items() if self.arguments.get(label) != value)

    def describe_difference(self, recorded: Mapping[str, str], ignored: Collection[str]) -> str:
        """Words for the arguments that differ from a record's. Values may be secrets, so none is shown."""
        labels = [
            label
            for label in {**recorded, **self.arguments}
            if recorded.get(label) != self.arguments.get(label) and label not in ignored
        ]
        try:
            parameters = list(inspect.signature(self.call.func).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

        def words(label: str) -> str:
            if label.startswith(CAPTURED):
                return f"the captured variable {label.removeprefix(CAPTURED)!r}"
            if not label.isdigit():
                return f"argument {label!r}"
            return (
                f"argument {names[int(label)]!r}" if int(label) < len(names) else f"argument {int(label) + 1}"
            )

        return " and ".join(map(words, labels))

    def _captured_digests(self) -> dict[str, str]:
        digests = {}
        for name, value in self._captured():
            try:
                digests[CAPTURED + name] = self._digest(value, MAX_CAPTURED_VALUES)
            except _TooLarge:
                self.objects.append(value)
        return digests

    def _digest(self, value: Any, budget: float) -> str:
        self._budget = budget
        return _hash(self._hide(self._describe(value, MAX_DEPTH)))

    def _describe(self, value: Any, depth: int) -> str:
        """Text that is the same for equal values in every process."""
        if value is None or type(value) in (str, bytes, int, bool):
            return repr(value)
        if isinstance(value, Enum):
            return f"{type(value).__name__}.{value.name}"
        if isinstance(value, float) and value.is_integer():
            # A client may write 1.0 in one round and 1 in the next.
            return repr(int(value))
        if isinstance(value, _PLAIN):
            return f"{type(value).__name__}({str(value)!r})"
        if id(value) in self._injected:
            return "dependency"
        if isinstance(value, functools.partial):
            value = (value.args, value.keywords)
        elif isinstance(value, MappingProxyType):
            value = dict(value)
        elif isinstance(value, deque | KeysView | ValuesView | ItemsView):
            value = list(value)
        elif isinstance(value, BaseModel):
            # Defaults stay out, so that a deploy may add a field that has one.
            fields, parts_of = type(value).model_fields, BaseModel.__iter__(value)
            value = {n: part for n, part in parts_of if n not in fields or not _is(part, fields[n].default)}
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            parts = ((f, getattr(value, f.name, None)) for f in dataclasses.fields(value) if f.compare)
            value = {f.name: part for f, part in parts if not _is(part, f.default)}
        if not isinstance(value, dict | list | tuple | set | frozenset):
            self.objects.append(value)
            return "object"
        self._budget -= len(value)
        if self._budget < 0 or not depth:
            raise _TooLarge
        if isinstance(value, dict):
            pairs = (
                f"{self._describe(k, depth - 1)}:{self._describe(v, depth - 1)}" for k, v in value.items()
            )
            return f"{{{','.join(sorted(pairs))}}}"
        items = [self._describe(item, depth - 1) for item in value]
        return f"[{','.join(items if isinstance(value, list | tuple) else sorted(items))}]"


def identity_of(name: str, arguments: Mapping[str, str], ignored: Container[str]) -> str:
    """One digest for a step's name and the digests of its arguments."""
    return _hash(repr((name, sorted(pair for pair in arguments.items() if pair[0] not in ignored))))


def _is(value: Any, default: Any) -> bool:
    return value is default or (
        type(value) is type(default) and isinstance(value, _PLAIN) and value == default
    )


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def _is_global(fn: Any) -> bool:
    """Whether it is an undecorated function of a module, which captures nothing."""
    return type(fn) is FunctionType and "<locals>" not in fn.__qualname__ and not hasattr(fn, "__wrapped__")


def _captured_in(call: functools.partial[Any], handler: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """What the step's function captures, and the local functions that it is given or calls."""
    given: list[tuple[Any, Any]] = [*enumerate(call.args), *call.keywords.items()]
    functions = [("", call.func), *((f"{label}.", fn) for label, fn in given if inspect.isfunction(fn))]
    seen = {id(fn) for _, fn in functions}
    for prefix, fn in functions:
        for name, value in _captured_by(fn, handler):
            yield prefix + name, value
            if inspect.isfunction(value) and id(value) not in seen and _home(value) == _home(fn):
                seen.add(id(value))
                functions.append((f"{prefix}{name}.", value))


def _home(fn: Any) -> str:
    return getattr(fn, "__qualname__", "").partition(".<locals>")[0]


def _captured_by(fn: Any, handler: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """The variables of this run that a lambda or local function uses, or the value that a method is of."""
    if (owner := getattr(fn, "__self__", None)) is not None:
        frozen = getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)
        if isinstance(owner, (BaseModel, *_PLAIN)) or frozen:
            yield "self", owner
    fn = inspect.unwrap(fn) if inspect.isfunction(fn) else None
    if not inspect.isfunction(fn):
        return
    scope = fn.__qualname__.rpartition("<locals>.")[0]
    # A function that is declared beside the handler, as in an app factory, captures the app and not the run.
    if not scope or getattr(handler, "__qualname__", "").startswith(scope):
        return
    outside = set(map(id, getattr(handler, "__closure__", None) or ()))
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        if id(cell) not in outside:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
    if fn.__defaults__ or fn.__kwdefaults__:
        # The usual way to bind a loop's variable: `lambda item=item: ...`
        for name, parameter in inspect.signature(fn).parameters.items():
            if parameter.default is not parameter.empty:
                yield name, parameter.default


def _attributes(value: Any) -> list[tuple[str, str]]:
    """The plain public attributes of an object, or the plain items of a row."""
    found: Any = getattr(value, "__dict__", {}).items()
    if isinstance(value, Sequence) and len(value) <= MAX_CAPTURED_VALUES:
        found = enumerate(value)
    return sorted(
        (str(name), str(part)) for name, part in found if isinstance(part, _PLAIN) and str(name)[:1] != "_"
    )
