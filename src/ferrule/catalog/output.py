"""A tool's return value: the schema that clients see, and the check of what the handler gave."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from mcp_types import CallToolResult, InputRequiredResult
from pydantic import BaseModel, TypeAdapter
from pydantic_core import SchemaValidator, ValidationError, to_json

from ferrule.catalog import hints
from ferrule.catalog.coercion import takes
from ferrule.catalog.content import BLOCKS, Result
from ferrule.catalog.handler import Handler
from ferrule.catalog.json_values import MAX_DEPTH, Serializer, json_value
from ferrule.catalog.schemas import DEFINITIONS, Schema, SchemaGenerator, branches, walk, without_null
from ferrule.catalog.validation import MAX_PROBLEMS, bulleted, problems
from ferrule.errors import DefinitionError, ResultError

_HEADING = "The tool's result does not fit its declared type"
_CONTENT_TYPES = (Result, CallToolResult, *BLOCKS)
_BOUNDS = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}
_SIZES = {
    "minLength": "min_length",
    "maxLength": "max_length",
    "minItems": "min_length",
    "maxItems": "max_length",
}
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}


class Output:
    """No declared type: any JSON value will do."""

    schema: Schema | None = None
    nullable = False

    def convert(self, value: Any) -> tuple[Any, str]:
        """The value in JSON types, and as JSON text."""
        data = json_value(value)
        return data, to_json(data).decode()


class _Text(Output):
    """Declared as text, which a schema and a structured copy would only repeat."""

    def convert(self, value: Any) -> tuple[Any, str]:
        """Refuse the value, which is not text."""
        raise ResultError(bulleted(_HEADING, [f"result: should be a string, not {type(value).__name__}"]))


class _Typed(Output):
    """Declared by the return annotation."""

    def __init__(self, adapter: TypeAdapter[Any], schema: Schema) -> None:
        self._adapter = adapter
        self._schema = schema
        # Clients refuse a result with no structured value from a tool that has published a schema.
        self.schema = None if _may_hold_content(schema) else schema
        self._needs_builtin_types = any(
            "contentEncoding" in node or len(without_null(node).get("anyOf", ())) > 1 for node in walk(schema)
        )
        self.nullable = takes(branches(schema, schema), None)

    @functools.cached_property
    def _serializer(self) -> Serializer:
        return Serializer(self._adapter)

    @functools.cached_property
    def _checker(self) -> SchemaValidator:
        return _json_validator(self._schema)

    def convert(self, value: Any) -> tuple[Any, str]:
        """Check the value, and write it as its type does."""
        try:
            value = _with_builtin_types(value) if self._needs_builtin_types else value
            value = self._adapter.validator.validate_python(value, by_name=True)
            data, text = self._serializer.serialize(value)
            self._checker.validate_python(data)
        except ValidationError as error:
            raise ResultError(bulleted(_HEADING, problems(error, self._schema, ("result",)))) from None
        return data, text


class _Custom(Output):
    """Declared by `output_schema`."""

    def __init__(self, schema: Mapping[str, Any], subject: str) -> None:
        from ferrule.catalog.custom_schema import CustomSchema

        self._custom = CustomSchema(schema, subject)
        self.schema = self._custom.schema
        self.nullable = "type" in self.schema and not self._custom.problems(None, 1)

    def convert(self, value: Any) -> tuple[Any, str]:
        """Check the value against the schema."""
        data, text = super().convert(value)
        if found := self._custom.problems(data, MAX_PROBLEMS + 1, ("result",)):
            raise ResultError(bulleted(_HEADING, found))
        return data, text


UNTYPED = Output()
TEXT = _Text()


def output_of(handler: Handler, custom: Mapping[str, Any] | None) -> Output:
    """How a tool's value is checked: by its `output_schema` if it has one, or else by its annotation."""
    if custom is not None:
        return _Custom(custom, handler.subject)
    declared = handler.returns()
    options = [hint for hint in hints.alternatives(declared) if hint is not InputRequiredResult]
    kinds = [hints.bare(hint) for hint in options if hint is not type(None)]
    if kinds == [str]:
        return TEXT
    if not kinds or Any in kinds or object in kinds or any(map(_is_content_type, kinds)):
        return UNTYPED
    # pydantic writes only the declared class's fields, and this one has none.
    if any(kind is BaseModel for hint in kinds for kind in hints.mentioned(hint)):
        return UNTYPED
    names = handler.local_names()
    try:
        if len(options) == 1 and _is_finished_model(options[0]):
            with contextlib.suppress(DefinitionError):
                return _of_model(options[0])
        hint = declared if options == hints.alternatives(declared) else hints.union(options)
        adapter = hints.adapter_for(hints.portable(hint, names), names)
        return _Typed(adapter, SchemaGenerator().schema_of(adapter, "serialization", handler.subject))
    except hints.UNUSABLE as error:
        raise hints.unusable(handler.subject, "the return value", error) from None


def _is_finished_model(hint: Any) -> bool:
    return isinstance(hint, type) and getattr(hint, "__pydantic_complete__", False)


@functools.lru_cache(maxsize=256)
def _of_model(model: type) -> Output:
    """Many tools return the same model, and its schema is the larger part of declaring one."""
    adapter = hints.adapter_for(model, {})
    return _Typed(adapter, SchemaGenerator().schema_of(adapter, "serialization", model.__name__))


def _is_content_type(hint: Any) -> bool:
    return any(isinstance(kind, type) and issubclass(kind, _CONTENT_TYPES) for kind in hints.mentioned(hint))


def _with_builtin_types(value: Any, depth: int = 0) -> Any:
    """pydantic takes no `memoryview` for bytes, and in a union reads `int64` or `bool_` as a float."""
    if isinstance(value, memoryview):
        return bytes(value)
    if type(value) is dict and depth < MAX_DEPTH:
        return {key: _with_builtin_types(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple) and depth < MAX_DEPTH:
        return type(value)(_with_builtin_types(item, depth + 1) for item in value)
    return (
        value.tolist() if getattr(getattr(value, "dtype", None), "kind", None) in ("b", "i", "u") else value
    )


def _may_hold_content(schema: Schema) -> bool:
    """Whether the type is a list of anything, such as `list` or `tuple[str, Any]`."""
    arrays = [node for node in branches(schema, schema) if node.get("type") == "array"]
    items = [item for array in arrays for item in branches(array["items"], schema)]
    return any(item.keys().isdisjoint(("type", "enum", "const")) for item in items)


def _json_validator(schema: Schema) -> SchemaValidator:
    """Checks JSON values against a generated schema, at pydantic-core's speed.

    pydantic trusts an instance of the declared class, yet a dataclass is never validated and a model can be
    changed afterwards. So what is checked is the JSON itself.
    """
    named = [_core_schema(node) | {"ref": name} for name, node in schema.get("$defs", {}).items()]
    core: Any = {"type": "definitions", "schema": _core_schema(schema), "definitions": named}
    return SchemaValidator(core)


def _core_schema(node: Any) -> dict[str, Any]:
    if not isinstance(node, dict):
        return {"type": "any"}
    if "$ref" in node:
        return {"type": "definition-ref", "schema_ref": node["$ref"].removeprefix(DEFINITIONS)}
    if "enum" in node or "const" in node:
        return {"type": "literal", "expected": node.get("enum", [node.get("const")])}
    if "anyOf" in node:
        return _core_union(node["anyOf"])
    kind = node.get("type")
    limits = {word: node[keyword] for keyword, word in (_BOUNDS | _SIZES).items() if keyword in node}
    if kind == "object":
        return _core_object(node)
    if kind == "array" and "prefixItems" in node and "maxItems" in node:
        return {"type": "tuple", "items_schema": [_core_schema(slot) for slot in node["prefixItems"]]}
    if kind == "array":
        items = None if "prefixItems" in node else node.get("items")
        return {"type": "list", "items_schema": _core_schema(items), "strict": True, **limits}
    if isinstance(kind, str) and kind in _SCALARS:
        if kind == "integer":
            limits = {word: limit for word, limit in limits.items() if isinstance(limit, int)}
        return {"type": _SCALARS[kind], "strict": True, **limits}
    return {"type": "none" if kind == "null" else "any"}


def _core_union(options: list[Schema]) -> dict[str, Any]:
    choices = [_core_schema(option) for option in options if option != {"type": "null"}]
    inner = (
        choices[0] if len(choices) == 1 else {"type": "union", "choices": choices, "mode": "left_to_right"}
    )
    return inner if len(choices) == len(options) else {"type": "nullable", "schema": inner}


def _core_object(node: Schema) -> dict[str, Any]:
    others = node.get("additionalProperties")
    if "properties" not in node:
        return {"type": "dict", "values_schema": _core_schema(others), "strict": True}
    required = node.get("required", ())
    fields = {
        name: {"type": "typed-dict-field", "schema": _core_schema(field), "required": name in required}
        for name, field in node["properties"].items()
    }
    extra = "forbid" if others is False else "ignore"
    return {"type": "typed-dict", "fields": fields, "strict": True, "extra_behavior": extra}
