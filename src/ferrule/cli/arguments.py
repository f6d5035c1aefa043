"""Turn what a person types into the JSON that a schema asks for."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.cli.text import close_to

Schema = Mapping[str, Any]

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}
_CLASSES: dict[str, type] = {"object": dict, "array": list, "null": type(None), "any": object}
_NAMES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "object": 'a JSON object such as {"key": "value"}',
    "array": "a JSON list such as [1, 2]",
    "null": "null",
}


def parse(pairs: Sequence[str], schema: Schema) -> dict[str, Any]:
    """Read `key=value` by the schema, and `key:=JSON` as it stands. Raises ValueError."""
    roots = branches(schema, schema)
    properties = {key: value for root in [*roots, schema] for key, value in properties_of(root).items()}
    closed = "properties" in schema and not any(
        map(schema.get, ("additionalProperties", "patternProperties"))
    )
    arguments: dict[str, Any] = {}
    typed: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        key = key.strip()
        if not equals and not any(other.startswith("=") for other in pairs):
            known = " ".join(f"{name}=..." for name in properties) or "no arguments"
            raise ValueError(f"{pair!r} is not key=value. The tool takes {known}")
        if not equals or not key.rstrip(":"):
            raise ValueError(f"{pair!r} is not key=value. Put no space around the =.")
        if not key.endswith(":"):
            typed.setdefault(key, []).append(text)
            continue
        try:
            arguments[key[:-1]] = _decode(text)
        except ValueError as error:
            raise ValueError(f"{key}= takes JSON, and {text!r} is not: {error}.") from None

    for key, texts in typed.items():
        if closed and key not in properties:
            known = ", ".join(properties) or "none"
            raise ValueError(
                f"There is no argument {key!r}.{close_to(key, properties)} The tool takes: {known}."
            )
        field = properties.get(key, schema.get("additionalProperties"))
        try:
            if key in arguments:
                raise ValueError("is given twice")
            arguments[key] = (
                convert(texts[0], field, schema) if len(texts) == 1 else _list(texts, field, schema)
            )
        except ValueError as error:
            raise ValueError(f"{key} {error}.") from None
    if missing := [str(key) for key in _items(schema.get("required")) if str(key) not in arguments]:
        raise ValueError(f"The tool needs {' '.join(f'{key}=...' for key in missing)}")
    return arguments


def convert(text: str, schema: object, root: Schema, *, wrap: bool = True) -> Any:
    """The value that `text` stands for. Text stays text wherever the schema takes text."""
    options = branches(schema, root)
    choices = [choice for option in options for choice in choices_of(option)]
    kinds = [kind for option in options if not choices_of(option) for kind in kinds_of(option)]
    if "string" in kinds or text in choices:
        return text
    word = text.strip().lower()
    alike = [choice for choice in choices if spell(choice).lower() == word]
    if len(alike) == 1:
        return alike[0]
    if "boolean" in kinds and word in _BOOLEANS and not (word.isdigit() and {"integer", "number"} & {*kinds}):
        return _BOOLEANS[word]
    for kind in kinds:
        try:
            return _read(text, kind)
        except ValueError:
            continue
    if "any" in kinds:
        return text
    if wrap and "array" in kinds and not word.startswith("["):
        if "," in text and not word.startswith("{"):
            raise ValueError('takes a list: give JSON such as ["a", "b"] or, in a command, repeat the key')
        return _list([text], schema, root)
    expected = [*map(spell, choices), *(_NAMES.get(kind, kind) for kind in dict.fromkeys(kinds))]
    raise ValueError(f"takes {' or '.join(expected)}, not {text!r}")


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema offers, with references inside `root` followed."""
    found: list[Schema] = []
    seen: set[int] = set()
    pending = [schema]
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        inner = [item for key in ("anyOf", "oneOf", "allOf") for item in _items(node.get(key))]
        if isinstance(reference := node.get("$ref"), str):
            inner.append(_follow(reference, root))
        if inner and ("type" not in node or all(isinstance(i, Mapping) and "const" in i for i in inner)):
            pending.extend(reversed(inner))
        else:
            found.append(node)
    return found or [{}]


def choices_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _items(schema.get("enum"))


def kinds_of(schema: Schema) -> list[str]:
    kind = schema.get("type", "any")
    return [str(item) for item in _items(kind) or [kind]]


def spell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _list(texts: list[str], schema: object, root: Schema) -> list[Any]:
    lists = [option for option in branches(schema, root) if "array" in kinds_of(option)]
    if not lists:
        raise ValueError("is given twice")
    items = [*_items(lists[0].get("prefixItems")), *[lists[0].get("items")] * len(texts)]
    return [convert(text, item, root, wrap=False) for text, item in zip(texts, items, strict=False)]


def _read(text: str, kind: str) -> Any:
    if kind in ("integer", "number"):
        try:
            return int(text)
        except ValueError:
            if kind == "number":
                return _finite(text)
            raise
    value = _decode(text)
    if kind not in _CLASSES or not isinstance(value, _CLASSES[kind]):
        raise ValueError(text)
    return value


def _decode(text: str) -> Any:
    try:
        return json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _follow(reference: str, root: Schema) -> object:
    node: object = root if reference.startswith("#") else None
    for part in reference.split("/")[1:]:
        node = node.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def properties_of(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), Mapping) else {}


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
