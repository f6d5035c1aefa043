"""YAML as OpenAPI means it: the scalars of version 1.2, and keys that are always text.

PyYAML's own loader reads `no` as false, `12:30` as 750 and a date as a `date`, and takes four times as long.
"""

import re
from typing import Any

import yaml

MAX_DEPTH = 200
MAX_ALIASED_VALUES = 5_000_000

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
# As in JSON, no number has a leading zero: 08 is a code, which writers of YAML 1.1 leave without quotes.
_NUMBER = re.compile(
    r"(?![-+]?0[0-9])"
    r"(?:([-+]?[0-9]+)|(0x[0-9a-fA-F]+|0o[0-7]+)|[-+]?(\.[0-9]+|[0-9]+\.?[0-9]*)([eE][-+]?[0-9]+)?)"
)
# The parser refuses these, or takes them for the end of a line. Descriptions that were pasted in have them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


def read_yaml(text: str) -> Any:
    """The first document of the text, in JSON types, or a `ValueError`."""
    text = _UNPRINTABLE.sub(" ", text)
    try:
        try:
            return _Builder(yaml.CBaseLoader(text)).document()
        except yaml.scanner.ScannerError:
            # libyaml refuses two things that YAML allows: a tab that starts a block's text, and "\ud83d".
            return _Builder(yaml.BaseLoader(text)).document()
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


class _Builder:
    def __init__(self, parser: Any) -> None:
        self._next = parser.get_event
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._texts: dict[str, str] = {}
        self._count = 0
        self._aliased = 0

    def document(self) -> Any:
        self._next()
        return self._value(self._next(), 0) if type(self._next()) is yaml.DocumentStartEvent else None

    def _value(self, event: Any, depth: int) -> Any:
        kind, before = type(event), self._count
        self._count += 1
        value: Any
        if kind is yaml.ScalarEvent:
            value = self._texts.setdefault(event.value, event.value)
            if not event.style and event.tag != "tag:yaml.org,2002:str":
                value = _plain(value)
        elif kind is yaml.AliasEvent:
            return self._alias(event.anchor)
        elif depth > MAX_DEPTH:
            raise ValueError(f"it is over {MAX_DEPTH} levels deep")
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            if type(event) is yaml.ScalarEvent and not event.anchor:
                key = self._texts.setdefault(event.value, event.value)
            else:
                key = str(self._value(event, depth))
            value = self._value(self._next(), depth)
            if key == "<<" and isinstance(value, dict | list):
                for merged in value if isinstance(value, list) else [value]:
                    found = merged | found if isinstance(merged, dict) else found
            else:
                found[key] = value
        return found

    def _alias(self, anchor: str) -> Any:
        if anchor not in self._anchors:
            raise ValueError(f"the alias *{anchor} comes before the end of its anchor")
        value, size = self._anchors[anchor]
        self._count += size
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise ValueError(f"its aliases stand for over {MAX_ALIASED_VALUES:,} values")
        return value


def _plain(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] > "9" or not (number := _NUMBER.fullmatch(text)):
        return text
    return int(text) if number[1] else int(text, 0) if number[2] else float(text)
