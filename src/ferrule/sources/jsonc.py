"""Read JSON that may have comments and trailing commas, and change one value and nothing else."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

# The closing marks are optional so that a broken file, too, is scanned only once.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*.*?\*/)|/\*.*", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|[{{\[]\s*+,|(,)(?=\s*+[}}\]])", re.DOTALL)
_BETWEEN = re.compile(r"[\s,:]*")


class Member(NamedTuple):
    key: str
    key_start: int
    start: int
    end: int


def loads(text: str) -> Any:
    """Raises `json.JSONDecodeError`, with the position in `text`. A file with no value is an empty object."""
    plain = _blank(_TRAILING_COMMA, _blank(_COMMENT, text))
    return json.loads(plain) if plain.strip() else {}


def assign(text: str, path: Sequence[str], value: object) -> str:
    """Set the value at `path` in a document that `loads` reads as an object, making objects on the way."""
    newline = found[0] if (found := re.search(r"\r\n|\n|\r", text)) else "\n"
    if not _blank(_COMMENT, text).strip():
        text += f"{newline if text.strip() else ''}{{}}{newline}"
    bare = _blank(_COMMENT, text)
    plain = _blank(_TRAILING_COMMA, bare)
    unit = found[1] if (found := re.search(r'[\r\n]([ \t]+)"', plain)) else "  "

    def spell(value: object, keys: Sequence[str], indent: str) -> str:
        for key in reversed(keys):
            value = {key: value}
        return json.dumps(value, indent=unit).replace("\n", newline + indent)

    start, outer = plain.index("{"), ""
    for depth, key in enumerate(path, 1):
        members, close = _members(plain, start)
        indent = _indent(plain, members[-1].key_start, outer + unit) if members else outer + unit
        # As in the clients' own parsers, the last of two equal keys counts.
        member = next((member for member in reversed(members) if member.key == key), None)
        if member is None:
            break
        if depth == len(path) or plain[member.start] != "{":
            return text[: member.start] + spell(value, path[depth:], indent) + text[member.end :]
        start, outer = member.start, indent

    last = members[-1].end if members else start + 1
    trailing = "," in bare[last:close]
    comments = text[last:close].rstrip()
    space = text[last + len(comments) : close]
    added = f"{json.dumps(key)}: {spell(value, path[depth:], indent)}{',' if trailing else ''}"
    return (
        f"{text[:last]}{',' if members and not trailing else ''}{comments}{newline}{indent}{added}"
        f"{space if newline in space else newline + outer}{text[close:]}"
    )


def _blank(pattern: re.Pattern[str], text: str) -> str:
    """Overwrite what the pattern's group matches with spaces, so that every position stays the same."""
    return pattern.sub(lambda found: re.sub(r"[^\r\n]", " ", found[1]) if found[1] else found[0], text)


def _members(plain: str, start: int) -> tuple[list[Member], int]:
    """The members of the object that opens at `start`, and where it closes."""

    def skip(position: int) -> int:
        found = _BETWEEN.match(plain, position)
        return found.end() if found else position

    decode = json.JSONDecoder().raw_decode
    members, position = [], skip(start + 1)
    while plain[position] != "}":
        key, key_end = decode(plain, position)
        value_start = skip(key_end)
        members.append(Member(key, position, value_start, decode(plain, value_start)[1]))
        position = skip(members[-1].end)
    return members, position


def _indent(plain: str, position: int, default: str) -> str:
    before = plain[plain.rfind("\n", 0, position) + 1 : position]
    return default if before.strip() else before
