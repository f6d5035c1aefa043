"""JSON Schemas in the form that real clients accept."""

import base64
import json
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import EncodedBytes, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import PydanticSerializationError

from ferrule.catalog import core_schemas
from ferrule.catalog.json_values import has_own_bytes_encoding
from ferrule.errors import DefinitionError

MAX_DEPTH = 64
MAX_SUBSCHEMAS = 20_000
DEFINITIONS = "#/$defs/"

Schema = dict[str, Any]

_ONE = frozenset(
    {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
    | {"unevaluatedItems", "unevaluatedProperties", "contentSchema"}
)
_LIST = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_MAP = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_NULL = {"type": "null"}


class CheckedSchema(dict[str, Any]):
    """A schema that Ferrule wrote and knows to be valid, so that declaring it checks and copies nothing."""


def children(node: Schema) -> Iterator[Schema]:
    """The direct subschemas. A default or a property that looks like a keyword is not taken for one."""
    for keyword, value in node.items():
        if keyword in _ONE and isinstance(value, dict):
            yield value
        elif (keyword in _LIST and isinstance(value, list)) or (keyword in _MAP and isinstance(value, dict)):
            items = value.values() if keyword in _MAP else value  # type: ignore[union-attr]
            yield from (item for item in items if isinstance(item, dict))


def walk(node: Schema) -> Iterator[Schema]:
    """The schema and every subschema."""
    yield node
    for child in children(node):
        yield from walk(child)


def rebuild(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy with `change` applied to each direct subschema."""

    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, dict) else value

    copy = dict(node)
    for keyword, value in node.items():
        if keyword in _ONE:
            copy[keyword] = changed(value)
        elif keyword in _LIST:
            copy[keyword] = [changed(item) for item in value]
        elif keyword in _MAP:
            copy[keyword] = {name: changed(item) for name, item in value.items()}
    return copy


def branches(node: Schema | bool, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows. A reference to anything but `$defs` counts as "any value"."""
    if not isinstance(node, dict):
        return [{}] if node else []
    if "$ref" in node:
        return branches(root.get("$defs", {}).get(node["$ref"].removeprefix(DEFINITIONS), {}), root)
    if "type" not in node and (options := node.get("anyOf") or node.get("oneOf")):
        return [branch for option in options for branch in branches(option, root)]
    return [node]


def check_depth(node: Schema, subject: str, depth: int = 1) -> None:
    """Raise `DefinitionError` for a schema that is over `MAX_DEPTH` levels deep."""
    if depth > MAX_DEPTH:
        raise _too_deep(subject)
    for child in children(node):
        check_depth(child, subject, depth + 1)


def is_encoded_bytes(core: Any) -> bool:
    """Whether a core schema decodes its own text, as that of `Base64Bytes` does."""
    function = core["function"]["function"] if core["type"] == "function-after" else None
    return isinstance(getattr(function, "__self__", None), EncodedBytes)


class SchemaGenerator(GenerateJsonSchema):
    """Leaves out what pydantic makes up, and notes what later steps need to know about the classes."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self.class_names: set[str] = set()
        self.tolerates_extra = False
        self._own_encodings = 0

    def schema_of(self, adapter: TypeAdapter[Any], mode: JsonSchemaMode, subject: str) -> Schema:
        """The schema, with everything inlined but cycles."""
        schema = self.generate(adapter.core_schema, mode)
        definitions = schema.pop("$defs", {})
        for named in (schema, *definitions.values()):
            if named.get("title") in self.class_names:
                del named["title"]
        return _Inliner(definitions, subject).run(schema)

    def generate_inner(self, schema: Any) -> Schema:
        """Note each class, and how it treats unknown keys and bytes."""
        if cls := schema.get("cls"):
            self.class_names.add(cls.__name__)
            config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
            self.tolerates_extra |= config.get("extra") in ("allow", "ignore")
        has_own = is_encoded_bytes(schema) or has_own_bytes_encoding(schema)
        # A model with an `__init__` of its own is validated by pydantic alone, which takes bytes as text.
        has_own |= (
            self.mode == "validation"
            and bool(schema.get("custom_init"))
            and not core_schemas.is_table(schema)
        )
        self._own_encodings += has_own
        generated = super().generate_inner(schema)
        self._own_encodings -= has_own
        return generated

    def field_title_should_be_set(self, schema: Any) -> bool:
        """No title is made from a field's name."""
        return False

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        """Keep the order of declaration."""
        return value

    def encode_default(self, dft: Any) -> Any:
        """The default in JSON types."""
        encoded = super().encode_default(base64.b64encode(dft).decode() if isinstance(dft, bytes) else dft)
        try:
            json.dumps(encoded, allow_nan=False)
        except ValueError:
            # An infinite default would be published as null. pydantic leaves out what it cannot encode.
            raise PydanticSerializationError("the default is not JSON") from None
        return encoded

    def ser_schema(self, schema: Any) -> Schema | None:
        """The schema of what a serializer returns."""
        declared = super().ser_schema(schema)
        if declared is None and schema["type"] == "function-plain":
            # An author's serializer with no return type may give anything, not only the field's own type.
            package = str(getattr(schema["function"], "__module__", "")).partition(".")[0]
            return None if package == "pydantic" else {}
        return declared

    def bytes_schema(self, schema: Any) -> Schema:
        """Base64, unless the type says otherwise. Bounds on its length are left out: they count bytes."""
        return (
            super().bytes_schema(schema)
            if self._own_encodings
            else {"type": "string", "contentEncoding": "base64"}
        )

    def dataclass_schema(self, schema: Any) -> Schema:
        """Says that unknown keys are refused, which pydantic 2.12 leaves out for a plain dataclass."""
        generated = super().dataclass_schema(schema)
        if schema.get("config", {}).get("extra_fields_behavior") == "forbid":
            generated.setdefault("additionalProperties", False)
        return generated

    def decimal_schema(self, schema: Any) -> Schema:
        """Marks its text, so that a blank is known not to fit. `published_input` removes the mark."""
        generated = super().decimal_schema(schema)
        if self.mode == "validation":
            generated["anyOf"][-1]["format"] = "decimal"
        return generated

    def datetime_schema(self, schema: Any) -> Schema:
        """A format only if the value is sure to fit it."""
        return self._zoned(schema, super().datetime_schema(schema))

    def time_schema(self, schema: Any) -> Schema:
        """A format only if the value is sure to fit it."""
        return self._zoned(schema, super().time_schema(schema))

    def _zoned(self, schema: Any, generated: Schema) -> Schema:
        # These formats demand a UTC offset, and clients that check them would refuse a naive value.
        if self.mode == "serialization" and schema.get("tz_constraint") != "aware":
            del generated["format"]
        return generated


class _Inliner:
    """Replaces each reference with its target, unless that is part of a cycle."""

    def __init__(self, definitions: dict[str, Schema], subject: str) -> None:
        self._definitions = definitions
        self._subject = subject
        self._uses = {
            name: {node["$ref"].removeprefix(DEFINITIONS) for node in walk(schema) if "$ref" in node}
            for name, schema in definitions.items()
        }
        self._cyclic = [name for name in definitions if self._reaches_itself(name)]
        self._size = 0

    def run(self, schema: Schema) -> Schema:
        """The schema, with `$defs` left only for cycles."""
        root = self._inline(schema, 1, False)
        if self._cyclic:
            root["$defs"] = {name: self._inline(self._definitions[name], 2, True) for name in self._cyclic}
        return root

    def _reaches_itself(self, name: str) -> bool:
        seen: set[str] = set()
        frontier = self._uses[name]
        while frontier:
            seen |= frontier
            frontier = {used for item in frontier for used in self._uses.get(item, ())} - seen
        return name in seen

    def _inline(self, node: Schema, depth: int, in_cycle: bool) -> Schema:
        self._size += 1
        if depth > MAX_DEPTH:
            raise _too_deep(self._subject)
        if self._size > MAX_SUBSCHEMAS:
            raise DefinitionError(
                self._subject, f"its schema has over {MAX_SUBSCHEMAS} parts", "Use smaller types"
            )
        if "$ref" in node:
            name = node["$ref"].removeprefix(DEFINITIONS)
            if name not in self._definitions:
                raise DefinitionError(self._subject, f"its schema refers to {name!r}", "Inline that schema")
            if not (in_cycle and name in self._cyclic):
                beside = {keyword: value for keyword, value in node.items() if keyword != "$ref"}
                return self._inline(self._definitions[name] | beside, depth, in_cycle or name in self._cyclic)
        node = rebuild(node, lambda child: self._inline(child, depth + 1, in_cycle))
        if node.pop("discriminator", None) and "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        if node.get("propertyNames", {}).get("type", "string") != "string":
            # The keys are an enum of numbers in Python, but text in JSON, so none would fit.
            del node["propertyNames"]
        if node.get("type") == "array" and "items" not in node:
            slots = node.get("prefixItems", [])
            distinct = [slot for index, slot in enumerate(slots) if slot not in slots[:index]] or [{}]
            node["items"] = distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
        return node


def published_input(node: Schema) -> Schema:
    """Publish `X | None = None` as `X`: leaving it out says the same, and some clients drop a union."""
    node = rebuild(node, published_input)
    if node.get("format") == "decimal":
        del node["format"]
    for name, field in node.get("properties", {}).items():
        if name not in node.get("required", ()) and field.get("default") is None:
            field.pop("default", None)
            node["properties"][name] = without_null(field)
    return node


def without_null(field: Schema) -> Schema:
    """The field's schema with null taken out of its alternatives."""
    if None in field.get("enum", ()) and len(field["enum"]) > 1:
        values = [value for value in field["enum"] if value is not None]
        return (
            field | {"enum": values} | ({"type": "string"} if all(isinstance(v, str) for v in values) else {})
        )
    if _NULL not in field.get("anyOf", ()):
        return field
    options = [option for option in field["anyOf"] if option != _NULL]
    rest = {keyword: value for keyword, value in field.items() if keyword != "anyOf"}
    return options[0] | rest if len(options) == 1 else {"anyOf": options} | rest


def wrapped(schema: Schema) -> Schema:
    """The schema of `{"result": value}`, for clients that take only objects."""

    def repointed(node: Schema) -> Schema:
        if "$id" in node:
            return node
        node = rebuild(node, repointed)
        target = node.get("$ref", "")
        if target == "#" or (target.startswith("#/") and not target.startswith(DEFINITIONS)):
            node["$ref"] = "#/properties/result" + target[1:]
        return node

    inner = repointed(schema)
    outer: Schema = {
        key: inner.pop(key) for key in ("$schema", "$defs") if key in inner and "$id" not in inner
    }
    return {"type": "object", "properties": {"result": inner}, "required": ["result"], **outer}


def _too_deep(subject: str) -> DefinitionError:
    return DefinitionError(subject, f"its schema is over {MAX_DEPTH} levels deep", "Flatten it")
