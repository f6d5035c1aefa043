"""Cuts a JSON value to a size so that the part is valid JSON too, and says where the rest is. No I/O."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import to_json

from ferrule.errors import ToolError

MAX_MATCHES = 10_000

_LEAST_BYTES = 100
_ROW_BYTES = 1000
_AROUND_MATCH = 150
_MAX_DEPTH = 8
_SHAPE_KEYS = 12
_RANGE = re.compile(r"(-?\d{1,12})?:(-?\d{1,12})?")
_INDEX = re.compile(r"-?\d{1,12}")
_KINDS = {str: "text", int: "number", float: "number", bool: "boolean", type(None): "null"}


class Rest(NamedTuple):
    """Where a part that was left out begins: at an item, a key or a character of the value at `path`."""

    path: str
    offset: int


def size_of(value: Any) -> int:
    """Bytes of UTF-8: of text as it is, and of anything else as JSON."""
    return len(value.encode() if isinstance(value, str) else to_json(value))


def part_of(value: Any, room: int, path: str = "", offset: int = 0, depth: int = 0) -> tuple[Any, list[Rest]]:
    """As much from `offset` on as fits in `room` bytes. The `Rest`s lead to all that is left."""
    if isinstance(value, str):
        text = value[offset : offset + room].encode()[:room].decode(errors="ignore")
        while depth and len(to_json(text)) > room + 2:
            text = text[: len(text) * 3 // 4]
        if offset + len(text) >= len(value):
            return text, []
        text = text[: end + 1] if (end := text.rfind("\n")) > len(text) // 2 else text
        return text, [Rest(path, offset + len(text))]
    if not isinstance(value, list | dict):
        return value, []
    kept: dict[Any, Any] = {}
    rest: list[Rest] = []
    left = room
    for number, (key, item) in enumerate(itertools.islice(_entries(value), offset, None), offset):
        overhead = 1 if isinstance(value, list) else len(to_json(key)) + 2
        size = len(to_json(item)) + overhead
        if size > left:
            # What would fill a page alone is cut here. Anything else comes whole on the next page.
            if (kept and (size <= room or left < _LEAST_BYTES * 2)) or depth == _MAX_DEPTH:
                rest.append(Rest(path, number))
                break
            last = number + 1 == len(value)
            share = left if last or isinstance(value, list) else left * 4 // 5
            item, inner = part_of(item, max(share - overhead, 4), _child(path, key), 0, depth + 1)
            size = len(to_json(item)) + overhead
            rest += inner
        kept[key], left = item, left - size
    return list(kept.values()) if isinstance(value, list) else kept, rest


def shape_of(value: Any, depth: int = 3) -> str:
    """The value's structure in a line, going by the first item of each list."""
    if isinstance(value, list):
        return (
            f"[{len(value):,} x {shape_of(value[0], depth - 1)}]" if value and depth else f"[{len(value):,}]"
        )
    if isinstance(value, dict):
        shown = itertools.islice(value.items(), _SHAPE_KEYS if depth else 0)
        fields = [f"{key[:40]}: {shape_of(item, depth - 1)}" for key, item in shown]
        more = [f"{len(value) - len(fields):,} more keys"] if len(value) > len(fields) else []
        return f"{{{', '.join(fields + more)}}}"
    if isinstance(value, str) and len(value) > _ROW_BYTES:
        return f"text of {len(value):,} characters in {value.count(chr(10)) + 1:,} lines"
    return _KINDS[type(value)]


def select(value: Any, path: str) -> tuple[Any, str]:
    """The value at a JSON pointer or a dotted path, and that path as a pointer."""
    if path.startswith("/"):
        steps = [step.replace("~1", "/").replace("~0", "~") for step in path.split("/")[1:]]
    else:
        steps = [step.strip(" '\"") for step in re.findall(r"[^./\[\]]+", path.strip().removeprefix("$"))]
    pointer, picked = "", False
    for step in steps:
        if "," in step and not any(step in row for row in _rows(value)):
            if picked:
                raise ToolError("A path can have only one list of fields.")
            value, picked = _fields(value, step, pointer), True
        else:
            value = _step(value, step, pointer)
        pointer = _child(pointer, step)
    return value, pointer


def matches(value: Any, wanted: str, path: str = "") -> dict[str, Any]:
    """By where they are, the rows, fields and lines that hold this text in any letter case."""
    pattern = re.compile(re.escape(wanted), re.IGNORECASE)
    as_json = re.compile(re.escape(to_json(wanted).decode()[1:-1]), re.IGNORECASE)
    return dict(itertools.islice(_matches(value, pattern, as_json, path), MAX_MATCHES))


def _matches(
    value: Any, pattern: re.Pattern[str], as_json: re.Pattern[str], path: str
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, str):
        end = 0
        while found := pattern.search(value, end):
            earliest, latest = max(found.start() - _AROUND_MATCH, 0), found.end() + _AROUND_MATCH
            start = value.rfind("\n", earliest, found.start()) + 1 or earliest
            end = latest if (line_end := value.find("\n", found.end(), latest)) < 0 else line_end
            yield f"{path} offset {start}".strip(), value[start:end]
        return
    for key, item in _entries(value) if isinstance(value, list | dict) else ():
        text = to_json(item).decode()
        named = isinstance(key, str) and pattern.search(key)
        if named or as_json.search(text):
            if len(text) <= _ROW_BYTES:
                yield _child(path, key), item
            else:
                yield from [(_child(path, key), shape_of(item, 1))] if named else ()
                yield from _matches(item, pattern, as_json, _child(path, key))


def _step(value: Any, step: str, pointer: str) -> Any:
    if isinstance(value, dict):
        if step in value:
            return value[step]
    elif isinstance(value, list):
        if step == "*":
            return value
        if span := _RANGE.fullmatch(step):
            return value[slice(*(None if end is None else int(end) for end in span.groups()))]
        if _INDEX.fullmatch(step):
            if -len(value) <= int(step) < len(value):
                return value[int(step)]
        elif any(step in row for row in _rows(value)):
            return [item.get(step) if isinstance(item, dict) else None for item in value]
    raise _missing(value, step, pointer)


def _fields(value: Any, step: str, pointer: str) -> Any:
    """An object, or each in a list, with only the named fields. It is never larger than the value."""
    names = {name.strip() for name in step.split(",")} - {""}
    if unknown := names - {key for row in _rows(value) for key in row}:
        raise _missing(value, min(unknown), pointer)

    def picked(item: Any) -> Any:
        return {key: part for key, part in item.items() if key in names} if isinstance(item, dict) else None

    return [picked(item) for item in value] if isinstance(value, list) else picked(value)


def _rows(value: Any) -> Iterator[dict[str, Any]]:
    return (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))


def _missing(value: Any, step: str, pointer: str) -> ToolError:
    return ToolError(
        f"There is no {step[:100]!r} in {pointer[:200] or 'the result'}, which is {shape_of(value, 2)[:500]}."
    )


def _entries(value: list[Any] | dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    return enumerate(value) if isinstance(value, list) else iter(value.items())


def _child(path: str, key: object) -> str:
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"
