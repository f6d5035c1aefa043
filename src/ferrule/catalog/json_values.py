"""Turns Python values into what JSON in UTF-8 can carry, or says which field it cannot."""

import base64
import contextlib
import dataclasses
import enum
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any, cast

from pydantic import BaseModel, TypeAdapter
from pydantic_core import SchemaSerializer, core_schema, to_json, to_jsonable_python

from ferrule.catalog import core_schemas
from ferrule.catalog.core_schemas import Node
from ferrule.errors import ResultError

MAX_DEPTH = 128

_SURROGATE = re.compile("[\ud800-\udfff]")

Location = tuple[str | int, ...]


class _NotJson(Exception):
    """The location grows as this passes up through each container, so that success pays nothing for it."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.location: list[str | int] = []


def clean_text(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot encode, with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dotted(location: Iterable[str | int]) -> str:
    """`lines[0].amount`, with long keys cut short."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in location)
    return path.removeprefix(".")


def json_value(value: Any, location: Location = ("result",)) -> Any:
    """The value in JSON types, with bytes as base64, or a `ResultError` with a path from `location`."""
    try:
        return _convert(value)
    except _NotJson as error:
        path = dotted([*location, *reversed(error.location)][:16])
        raise ResultError(f"{path} {error.problem}.") from None


def json_text(value: Any) -> str:
    """The value as JSON text, or a `ResultError`."""
    return to_json(json_value(value)).decode()


class Serializer:
    """Writes a declared type as pydantic does, but its bytes and untyped parts as `json_value` does."""

    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        schema = cast(Node, adapter.core_schema)
        self._original: Any = adapter.serializer
        self._serializer = self._original
        if any(node["type"] in ("any", "bytes") for node in core_schemas.nodes(schema)):
            schema = core_schemas.with_aliases_inlined(schema)
            changed = core_schemas.rewrite(
                schema, functools.partial(_with_conversion, schema), skip=has_own_bytes_encoding
            )
            self._serializer = SchemaSerializer(cast(Any, changed))

    def serialize(self, value: Any) -> tuple[Any, str]:
        """The value in JSON types and as JSON text, or a `ResultError`."""
        with contextlib.suppress(ValueError, TypeError):
            data = self._serializer.to_python(value, mode="json", by_alias=True, warnings=False)
            text = to_json(data).decode()
            if "NaN" not in text and "Infinity" not in text:
                return data, text
        # The slow way cleans text, and knows the field at which it fails.
        data = json_value(self.dump(value))
        return data, to_json(data).decode()

    def dump(self, value: Any) -> Any:
        """The value in JSON types, or else as dicts and lists in which `json_value` can find the fault."""
        try:
            return self._serializer.to_python(value, mode="json", by_alias=True, warnings=False)
        except (ValueError, TypeError):
            return self._original.to_python(value, by_alias=True, warnings=False)


def has_own_bytes_encoding(node: Node) -> bool:
    """Whether a model's configuration says how its bytes are written as text."""
    return not {"ser_json_bytes", "val_json_bytes"}.isdisjoint(node.get("config", ()))


def _with_conversion(root: Node, node: Node) -> Node:
    if node["type"] == "union":
        node["choices"] = core_schemas.subclasses_first(node["choices"], root)
    if node["type"] in ("any", "bytes") and "serialization" not in node:
        convert = _convert if node["type"] == "any" else _base64
        node["serialization"] = core_schema.plain_serializer_function_ser_schema(convert, when_used="json")
    return node


@functools.lru_cache(maxsize=1024)
def _serializer_of(model: type) -> Serializer:
    return Serializer(TypeAdapter(model))


def _base64(data: bytes | bytearray | memoryview) -> str:
    return base64.b64encode(data).decode()


def _convert(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if kind is str:
        return clean_text(value)
    if value is None or kind is int or kind is bool:
        return value
    if kind is float:
        if not math.isfinite(value):
            raise _NotJson("is NaN or infinite, which JSON cannot hold")
        return value
    if depth > MAX_DEPTH:
        raise _NotJson(f"contains itself, or is over {MAX_DEPTH} levels deep")
    if kind is not dict and kind is not list:
        return _convert(_simpler(value), depth + 1)
    converted: Any = {} if kind is dict else list(value)
    key: Any = None
    try:
        for key, item in value.items() if kind is dict else enumerate(value):
            if kind is dict and not (type(key) is str and key.isascii()):
                key = _key(key)
            converted[key] = item if type(item) is int else _convert(item, depth + 1)
    except _NotJson as error:
        error.location.append(key if isinstance(key, str | int) else "?")
        raise
    return converted


def _key(key: Any) -> str:
    if key is None:
        return "None"
    if isinstance(key, tuple):
        return ",".join(map(_key, key))
    return name if isinstance(name := _convert(key), str) else to_json(name).decode()


def _simpler(value: Any) -> Any:
    """The same value in types that are one step nearer to JSON's."""
    kind: Any = type(value)
    if hasattr(kind, "__pydantic_serializer__"):
        if (
            isinstance(value, BaseModel)
            and kind.model_fields
            and vars(value).keys().isdisjoint(kind.model_fields)
        ):
            raise _NotJson("has none of its fields loaded, as a database row has after a commit")
        return _serializer_of(kind).dump(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        return _base64(value)
    if isinstance(value, str):
        return str.__str__(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if kind.__module__.partition(".")[0] == "pandas":
        if kind.__name__ in ("NaTType", "NAType"):
            return None
        if kind.__name__ == "Series" and (value.index.name is not None or value.index.dtype.kind != "i"):
            # Its labels are data, as after `value_counts` or `groupby`.
            return dict(value.items()) if value.index.is_unique else list(value.items())
    if hasattr(kind, "tolist"):
        # numpy's scalars and arrays, and what imitates them. Times in nanoseconds would come as integers.
        code = getattr(getattr(value, "dtype", None), "kind", None)
        is_time = code in ("M", "m") and "[ns]" in str(value.dtype)
        return (value.astype(f"{code}8[us]") if is_time else value).tolist()
    if isinstance(value, Mapping) or (hasattr(kind, "keys") and hasattr(kind, "__getitem__")):
        # The second is a database row, such as sqlite3's or asyncpg's.
        return dict(value)
    if isinstance(value, Sequence | Set | Iterator | ValuesView):
        return list(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    try:
        return to_jsonable_python(value)
    except (ValueError, TypeError):
        raise _NotJson(f"has type {kind.__name__}, which JSON cannot hold") from None
