"""Which types a step can record, and how a record's class is found again."""

import collections
import contextlib
import dataclasses
import functools
import importlib
import inspect
import sys
import types
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter

from ferrule.runs.step_data import is_data

COLLECTIONS = (tuple, set, frozenset, collections.deque, list)
HTTP_LIBRARIES = ("httpx", "httpx2")

Classes = dict[tuple[str, str], type]


class Unrecordable(ValueError):
    """The text says which part of a value cannot be recorded or read back."""


def return_type(fn: Callable[..., Any]) -> Any:
    """What a function declares that it gives, once awaited. `Any` if that cannot be told."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if inspect.isclass(fn):
        return fn
    target = fn
    if type(fn) is not types.FunctionType or hasattr(fn, "__wrapped__"):
        target = inspect.unwrap(
            fn if inspect.isroutine(fn) or hasattr(fn, "__wrapped__") else type(fn).__call__
        )
    try:
        declared = getattr(target, "__annotations__", {}).get("return", Any)
        if isinstance(declared, type):
            return declared
        local = {}
        names = getattr(getattr(target, "__code__", None), "co_freevars", ())
        for name, cell in zip(names, getattr(target, "__closure__", None) or (), strict=True):
            with contextlib.suppress(ValueError):
                local[name] = cell.cell_contents
        # Only the return hint is resolved: a parameter's may name a type imported for checkers alone.
        holder = types.SimpleNamespace(__annotations__={"return": declared})
        declared = typing.get_type_hints(holder, getattr(target, "__globals__", {}), local, True)["return"]
    except NameError:
        return Any
    return (
        typing.get_args(declared)[-1] if typing.get_origin(declared) in (Awaitable, Coroutine) else declared
    )


def classes_in(declared: Any) -> Classes:
    """The classes that an annotation names, or `Unrecordable` if no instance of one could be recorded."""
    origin = None if isinstance(declared, type) else typing.get_origin(declared)
    if origin is typing.Annotated:
        return classes_in(typing.get_args(declared)[0])
    if origin is not None:
        return {name: kind for part in typing.get_args(declared) for name, kind in classes_in(part).items()}
    if not isinstance(declared, type):
        return {}
    if not _may_be_recordable(declared):
        raise Unrecordable(f"a {declared.__name__} cannot be recorded")
    return {class_name(declared): declared}


def class_name(kind: type) -> tuple[str, str]:
    """How a record names a class."""
    return kind.__module__, kind.__qualname__


def find_class(module: str, name: str, may_import: bool) -> type:
    """The class that a record names, or `Unrecordable`."""
    if may_import and module not in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found = functools.reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )
    if isinstance(found, type):
        return found
    # A class that is declared in a function, or whose module has another name in this process.
    namesakes = [kind for kind in _all_classes() if kind.__qualname__ == name]
    in_module = [kind for kind in namesakes if kind.__module__ == module]
    if not in_module and len(set(namesakes)) != 1:
        raise Unrecordable(f"there is no class {module}.{name}")
    return (in_module or namesakes)[-1]


def _all_classes() -> Iterator[type]:
    found: list[type] = [object]
    seen: set[int] = set()
    for kind in found:
        yield kind
        subclasses: list[type] = type.__subclasses__(kind)
        children = [child for child in subclasses if id(child) not in seen]
        seen.update(map(id, children))
        found += children


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its `__dict__`, and those in slots, as `OSError.errno` is."""
    slots = {
        name: part
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
        if (part := getattr(value, name, member)) is not member
        if part is not None or kind.__module__ != "builtins"
        if kind not in (BaseExceptionGroup, AttributeError)
    }
    return slots | {
        name: part for name, part in getattr(value, "__dict__", {}).items() if name != "__orig_class__"
    }


def is_plain_object(kind: type) -> bool:
    """Whether an instance is nothing but its attributes."""
    return (
        (dataclasses.is_dataclass(kind) and not issubclass(kind, BaseException))
        or hasattr(kind, "__attrs_attrs__")
        or kind.__module__ == "ferrule.catalog.content"
    )


def known_class(kind: type) -> type:
    """The class, or its standard base if pydantic knows only that, as with a database driver's UUID."""
    if class_adapter(kind) is not None:
        return kind
    return next((base for base in (UUID, Decimal, date, time) if issubclass(kind, base)), kind)


@functools.lru_cache(maxsize=1024)
def class_adapter(kind: Any) -> TypeAdapter[Any] | None:
    """An adapter, if pydantic can read and write the class."""
    if kind is Decimal:
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=True))
    # pydantic knows the class that `Path()` makes only by its base.
    for candidate in kind.__mro__[:2] if kind.__module__.startswith("pathlib") else [kind]:
        with contextlib.suppress(PydanticUserError):
            return None if candidate is object else TypeAdapter(candidate)
    return None


@functools.lru_cache(maxsize=1024)
def _may_be_recordable(kind: Any) -> bool:
    return (
        kind in (object, Any, type(None))
        or issubclass(kind, (*COLLECTIONS, dict, str, bytes, bytearray, int, float, BaseModel, BaseException))
        or is_plain_object(kind)
        or is_data(kind)
        or inspect.isabstract(kind)
        or typing.Protocol in kind.__bases__
        or kind.__module__ == "numpy"
        or (kind.__module__ in HTTP_LIBRARIES and kind.__name__ in ("Request", "Response"))
        or class_adapter(known_class(kind)) is not None
    )
