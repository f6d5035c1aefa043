"""Validates what a client sent within bounds on time and memory, and words the errors for a model."""

import base64
import contextvars
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

from pydantic import TypeAdapter
from pydantic_core import (
    PydanticCustomError,
    SchemaValidator,
    ValidationError,
    core_schema,
    from_json,
    to_json,
)

from ferrule.catalog import core_schemas
from ferrule.catalog.core_schemas import Node
from ferrule.catalog.json_values import dotted, has_own_bytes_encoding
from ferrule.catalog.schemas import Schema, branches, is_encoded_bytes
from ferrule.errors import ArgumentError

INVALID = "Invalid arguments"
TOO_AMBIGUOUS = "arguments: nested too deeply, for a type with so many alternatives; send a flatter value"
MAX_PROBLEMS = 10
MAX_FAULTS = 100_000

# Past either of these, only the first error of each list or dict is kept.
_FEW_VALUES = 20_000
_FEW_CONTAINERS = 1000
# Work on recursive unions is counted in bytes: each visit costs its value's size, and a fixed part.
_VISIT_COST = 100
_BASE_WORK = 10_000_000
_WORK_PER_BYTE = 8
_LITTLE_WORK = 300_000
# Starts the labels that routing adds to the location of an error.
_ROUTE = "\0"
_DATES_AND_TIMES = ("date", "datetime", "time")
# As many digits as a date or a time without separators has: 930, 2026, 20260115, 20260115093000.
_AMBIGUOUS_NUMBER = re.compile(r"\+?(?!0+(\.0*)?$)(\d{1,8}|\d{12}|\d{14})(\.\d*)?")


@dataclass(slots=True)
class _Work:
    limit: int
    done: int = 0


class _TooMuchWork(Exception):
    """Not a `ValueError`, which pydantic would take for one member's failure."""


_work = contextvars.ContextVar[_Work]("work")


class Validator:
    """Validates JSON text as its adapter would, with five differences.

    Bytes are read as base64. A number that may be a date without separators is not read as a Unix time.
    A table of SQLModel, whose `__init__` checks nothing, is validated. Large input stops at the first error
    of each collection, since pydantic keeps hundreds of bytes for every error. A recursive union, whose
    members pydantic tries one by one at every level, goes straight to the member that a `Literal` field
    names, and is otherwise given a budget.
    """

    def __init__(self, adapter: TypeAdapter[Any], schema: Schema, extra: Literal["forbid"] | None) -> None:
        self._adapter = adapter
        self._extra = extra
        self._recursive = "$defs" in schema

    @functools.cached_property
    def has_custom_init(self) -> bool:
        """Whether some model has an `__init__` of its own. What is inside that one cannot be bounded here."""
        return any(node.get("custom_init") for node in core_schemas.nodes(self._core))

    def validate(self, text: bytes) -> Any:
        """The validated value. Raises `ValidationError`, or `ArgumentError` when the budget is spent."""
        if not self._recursive:
            return (self._terse if is_large(text) else self._detailed).validate_json(text, extra=self._extra)
        work = _Work(_BASE_WORK + _WORK_PER_BYTE * len(text))
        token = _work.set(work)
        try:
            try:
                return self._terse.validate_json(text, extra=self._extra)
            except ValidationError:
                if is_large(text) or work.done > _LITTLE_WORK:
                    raise
            work.limit = work.done + 2 * _LITTLE_WORK
            return self._detailed.validate_json(text, extra=self._extra)
        except _TooMuchWork:
            raise ArgumentError(bulleted(INVALID, [TOO_AMBIGUOUS])) from None
        finally:
            _work.reset(token)

    @functools.cached_property
    def _core(self) -> Node:
        core = cast(Node, self._adapter.core_schema)
        types = {node["type"] for node in core_schemas.nodes(core)}
        if any(map(core_schemas.is_table, core_schemas.nodes(core))):
            core = core_schemas.rewrite(core, _with_table_validated)
        if "bytes" in types:
            core = core_schemas.rewrite(
                core, _with_base64, skip=lambda node: is_encoded_bytes(node) or has_own_bytes_encoding(node)
            )
        if types.intersection(_DATES_AND_TIMES):
            core = core_schemas.rewrite(core, _without_ambiguous_numbers, skip=_declares_unix_times)
        return core

    @functools.cached_property
    def _detailed(self) -> Any:
        if self._core is self._adapter.core_schema and not self._recursive:
            return self._adapter.validator
        return self._build(terse=False)

    @functools.cached_property
    def _terse(self) -> SchemaValidator:
        return self._build(terse=True)

    def _build(self, terse: bool) -> SchemaValidator:
        core = core_schemas.with_aliases_inlined(self._core)
        named = {node["ref"]: node for node in core_schemas.nodes(core) if "ref" in node}

        def change(node: Node) -> Node:
            if terse and node["type"] in ("list", "tuple", "set", "frozenset", "dict"):
                node["fail_fast"] = True
            if self._recursive and node["type"] == "union":
                return _routed(node, named, terse)
            return node

        return SchemaValidator(cast(Any, core_schemas.rewrite(core, change)))


def is_large(text: bytes) -> bool:
    """Whether an error for each value in this JSON text could take much memory."""
    return len(text) > _FEW_CONTAINERS and (
        text.count(b",") > _FEW_VALUES or sum(map(text.count, (b'{"', b"{}", b"["))) > _FEW_CONTAINERS
    )


def _with_table_validated(node: Node) -> Node:
    """A table's fields are checked as those of any model, and then given to its `__init__`."""
    if not core_schemas.is_table(node):
        return node
    table = core_schemas.class_of(node)

    # The table's `model_validate` would take the dict's own `items` for a relationship of that name.
    def build(checked: Any) -> Any:
        values = vars(checked) | (checked.model_extra or {})
        return table(**{name: values[name] for name in checked.model_fields_set})

    check = {key: part for key, part in node.items() if key not in ("custom_init", "post_init", "ref")}
    return dict(core_schema.no_info_after_validator_function(build, check, ref=node.get("ref")))


def _with_base64(node: Node) -> Node:
    if node["type"] == "union" and {"type": "str"} in node["choices"]:
        # Text stays text where the type takes it as it is.
        node["choices"] = [c for c in node["choices"] if not _decodes_base64(c)]
    if node["type"] != "bytes":
        return node
    ref = node.pop("ref", None)
    return dict(core_schema.no_info_before_validator_function(_from_base64, cast(Any, node), ref=ref))


def _decodes_base64(choice: Any) -> bool:
    return isinstance(choice, dict) and choice.get("function", {}).get("function") is _from_base64


def _from_base64(value: Any) -> Any:
    """Takes either alphabet, with or without padding, line breaks or the start of a `data:` URL."""
    if not isinstance(value, str):
        return value
    # A space within a line is refused: without it, many plain sentences would pass for base64.
    lines = re.sub(r"^data:[^,]*;base64,", "", value).splitlines()
    text = "".join(map(str.strip, lines)).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        raise PydanticCustomError("bytes_invalid_encoding", "Input should be base64") from None


def _declares_unix_times(node: Node) -> bool:
    return node.get("config", {}).get("val_temporal_unit") in ("seconds", "milliseconds")


def _without_ambiguous_numbers(node: Node) -> Node:
    """A tagged union of one member, since a validator function would take the input out of JSON mode."""
    if node["type"] not in _DATES_AND_TIMES:
        return node
    ref = node.pop("ref", None)

    def route(value: Any) -> str | None:
        ambiguous = isinstance(value, str | int | float) and _AMBIGUOUS_NUMBER.fullmatch(str(value))
        return None if ambiguous else _ROUTE

    example = {"date": "2026-01-15", "datetime": "2026-01-15T09:30:00Z", "time": "09:30"}[node["type"]]
    return dict(
        core_schema.tagged_union_schema(
            {_ROUTE: cast(Any, node)},
            route,
            custom_error_type="ambiguous_number",
            custom_error_message=f"Input should be written like {example}, and not as a number",
            ref=ref,
        )
    )


def _routed(union: Node, named: dict[str, Node], terse: bool) -> Node:
    """The union behind a function that counts each visit, and leaves out the members that a tag rules out."""
    members = [choice[0] if isinstance(choice, tuple) else choice for choice in union["choices"]]
    # Even with one member that nests, the error of each other member copies the value, at every level.
    if not any(node["type"] == "definition-ref" for node in core_schemas.nodes(union)):
        return union
    tags = [_literal_fields(member, named) for member in members]
    keys = [key for fields in tags for key in fields]
    key = max(keys, key=keys.count, default="")
    ref = union.pop("ref", None)

    def among(choices: list[Node]) -> Node:
        # One error in place of each member's own, whose number doubles with each level.
        error = {"custom_error_type": "no_match", "custom_error_message": "Input fits none of its types"}
        return choices[0] if len(choices) == 1 else union | {"choices": choices} | (error if terse else {})

    routes = {_ROUTE: among(members)}
    for tag in {tag for fields in tags for tag in fields.get(key, ())}:
        fitting = [m for m, fields in zip(members, tags, strict=True) if tag in fields.get(key, (tag,))]
        routes[_ROUTE + tag] = among(fitting)

    def route(value: Any) -> str:
        if not isinstance(value, dict | list):
            return _ROUTE
        work = _work.get()
        work.done += _VISIT_COST + len(to_json(value, serialize_unknown=True))
        if work.done > work.limit:
            raise _TooMuchWork
        tag = value.get(key) if isinstance(value, dict) else None
        return _ROUTE + tag if isinstance(tag, str) and _ROUTE + tag in routes else _ROUTE

    return dict(core_schema.tagged_union_schema(cast(Any, routes), cast(Callable[..., str], route), ref=ref))


def _literal_fields(node: Node, named: dict[str, Node]) -> dict[str, list[str]]:
    """The texts that each `Literal` field allows. None, if a validator may change the input first."""
    while node["type"] in ("definition-ref", "function-after", "model", "dataclass"):
        if node.get("custom_init") or node.get("root_model"):
            return {}
        node = named[node["schema_ref"]] if node["type"] == "definition-ref" else node["schema"]
    fields = node.get("fields", {})
    found = {}
    for name, field in fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields):
        inner = field["schema"]["schema"] if field["schema"]["type"] == "default" else field["schema"]
        key = field.get("validation_alias", name)
        if inner["type"] == "literal" and all(isinstance(part, str) for part in (key, *inner["expected"])):
            found[key] = [str.__str__(tag) for tag in inner["expected"]]
    return found


def problems(error: ValidationError, schema: Schema, root: tuple[str, ...] = ()) -> list[str]:
    """A line for each problem, with its path and what was expected. No value is quoted."""
    if error.error_count() > MAX_FAULTS:
        # pydantic describes all of its errors or none.
        return [f"over {MAX_FAULTS:,} values are not valid; try a few of them to see why"]
    lines = []
    for found in _first(error):
        location = tuple(part for part in found["loc"] if not str(part).startswith(_ROUTE))
        if found["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            path, parents = _follow(location[:-1], schema)
            valid = dict.fromkeys(name for parent in parents for name in parent.get("properties", ()))
            path, message = [*path, location[-1]], f"unknown name; valid names: {', '.join(valid) or 'none'}"
        else:
            path, message = _follow(location, schema)[0], found["msg"].removeprefix("Value error, ")
        lines.append(f"{dotted((*root, *path)) or 'arguments'}: {message}")
    return list(dict.fromkeys(lines))


def bulleted(heading: str, lines: list[str]) -> str:
    """The heading with a bullet for each of the first `MAX_PROBLEMS` lines."""
    shown = lines if len(lines) <= MAX_PROBLEMS else [*lines[:MAX_PROBLEMS], "and more"]
    return "\n- ".join([f"{heading}:", *shown])


def _first(error: ValidationError) -> list[Any]:
    """By way of JSON, since `errors()` makes objects for all, and there can be very many."""
    text = error.json(include_url=False, include_input=False, include_context=False)
    # A quote inside a string is escaped, so this text stands only between two errors.
    parts = text.split('},{"type":"', MAX_PROBLEMS + 1)
    if len(parts) > MAX_PROBLEMS + 1:
        text = '},{"type":"'.join(parts[:-1]) + "}]"
    found: list[Any] = from_json(text)
    return found


def _follow(location: tuple[str | int, ...], schema: Schema) -> tuple[list[str | int], list[Schema]]:
    """The path without the labels that pydantic gives to the members of a union, and the schemas there."""
    path: list[str | int] = []
    nodes = branches(schema, schema)
    labelled = False
    for part in location:
        is_name = isinstance(part, int) or any(part in node.get("properties", ()) for node in nodes)
        if not (labelled or is_name) and sum(node.get("type") != "null" for node in nodes) > 1:
            nodes = [node for node in nodes if _is_tagged(node, part)] or nodes
            labelled = True
            continue
        inner = [child for node in nodes if isinstance(child := _child(node, part), dict)]
        nodes = list({id(node): node for child in inner for node in branches(child, schema)}.values())
        path.append(part)
        labelled = False
    return path, nodes


def _is_tagged(node: Schema, tag: str | int) -> bool:
    return any(field.get("const") == tag for field in node.get("properties", {}).values())


def _child(node: Schema, part: str | int) -> Any:
    if isinstance(part, int):
        slots = node.get("prefixItems", ())
        return slots[part] if part < len(slots) else node.get("items")
    return node.get("properties", {}).get(part, node.get("additionalProperties"))
