"""The document's schemas, as JSON Schema 2020-12 for what a request may hold.

Only keywords with a valid value are kept, so the result needs no check. What is left out makes a schema
looser, never stricter: the API has the last word.
"""

import collections
import functools
import logging
import math
import re
import warnings
from typing import Any, NamedTuple

from pydantic_core import to_json, to_jsonable_python

from ferrule.catalog.json_values import clean_text
from ferrule.catalog.schemas import DEFINITIONS, Schema, rebuild, walk
from ferrule.sources.openapi.document import Document, Flaw, Node, mapping, sequence

logger = logging.getLogger("ferrule.sources")

MAX_DESCRIPTION = 300
MAX_DESCRIBED_BYTES = 8_000
"""In a larger schema, only the arguments themselves keep their descriptions."""
MAX_REFERRED_BYTES = 24_000
"""Of the schemas that a tool refers to, the nearest are spelt out, up to this size. Others give a type."""
FILE_NOTE = "A file: its text, or data:TYPE;name=NAME;base64,DATA"

_MAX_DEPTH = 14
_SMALL_BYTES = 150
_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "array", "object", "null")}
_TYPES |= {"file": "string", "int": "integer", "bool": "boolean", "float": "number"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NESTED = frozenset({"properties", "items", "prefixItems", "additionalProperties", "anyOf", "$ref"})
_STRUCTURE = _NESTED | {"allOf", "oneOf", "required", "enum", "const"}
_WIDTHS = ("int32", "int64", "float", "double")
_MARKUP = re.compile(r"\[([^\[\]]*)\]\([^()\s]*\)|</?(?:p|br|b|i|em|strong|code|ul|ol|li|a)(?: [^<>]*)?/?>")


class _Definition(NamedTuple):
    schema: Schema
    size: int
    undescribed_size: int
    uses: list[str]


class Schemas:
    """Converts each named schema once, however many operations refer to it."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._names: dict[int, str] = {}
        self._sources: dict[str, Node] = {}
        self._definitions: dict[str, _Definition] = {}
        self._open: set[int] = set()
        """The nodes being converted. In a dict whose references were resolved, one may contain itself."""
        self._reported: set[str] = set()
        self._times_named: collections.Counter[str] = collections.Counter()

    def convert(self, node: Any, depth: int = 0) -> Schema:
        """One schema. It refers to others by names that `top` and `complete` know."""
        if not isinstance(node, dict):
            return {}
        if "$ref" not in node and "allOf" not in node and depth < _MAX_DEPTH and id(node) not in self._open:
            self._open.add(id(node))
            try:
                return self._plain(node, depth)
            finally:
                self._open.remove(id(node))
        parts = [part for part in (node, *sequence(node.get("allOf"))) if isinstance(part, dict)]
        shaping = [(part, key) for part in parts for key in _STRUCTURE & part.keys()]
        shaping = [(part, key) for part, key in shaping if part is not node or key != "allOf"]
        if [key for _, key in shaping] != ["$ref"]:
            return {"$ref": DEFINITIONS + self._name(node, "Schema")}
        # A reference with notes beside it, which 3.0 has to write as an allOf.
        reference = str(shaping[0][0]["$ref"])
        notes = {key: value for part in reversed(parts) for key, value in part.items()}
        schema = self._plain({key: value for key, value in notes.items() if key != "type"}, depth)
        referring = {"$ref": DEFINITIONS + self._name(self._target(reference), reference)}
        return schema | ({"anyOf": [referring, {"type": "null"}]} if _is_nullable(notes) else referring)

    def top(self, schema: Schema) -> Schema:
        """A converted schema with no reference at its root, and without null as an alternative."""
        for _ in range(8):
            options = [option for option in schema.get("anyOf", ()) if option.get("type") != "null"]
            if "$ref" in schema:
                key, inner = "$ref", self._definition(schema["$ref"].removeprefix(DEFINITIONS)).schema
            elif len(options) == 1 and "properties" not in schema:
                key, inner = "anyOf", options[0]
            else:
                break
            schema = inner | {name: value for name, value in schema.items() if name != key}
        return schema

    def complete(self, root: Schema) -> Schema:
        """The schema with what it refers to: inline if that is small or used once, or else in `$defs`."""
        own = _measured(root)
        uses, queue = collections.Counter(own.uses), list(dict.fromkeys(own.uses))
        kept: dict[str, _Definition] = {}
        room = MAX_REFERRED_BYTES
        for name in queue:
            definition = self._definition(name)
            if definition.undescribed_size <= room:
                room -= definition.undescribed_size
                kept[name] = definition
                queue += [used for used in dict.fromkeys(definition.uses) if used not in uses]
                uses.update(definition.uses)
        described = own.size + sum(definition.size for definition in kept.values()) <= MAX_DESCRIBED_BYTES
        if described and not uses:
            return root
        shared: dict[str, Schema] = {}
        pending: list[str] = []

        def write(node: Schema, depth: int) -> Schema:
            if "$ref" in node:
                name = node["$ref"].removeprefix(DEFINITIONS)
                beside = {key: value for key, value in node.items() if key != "$ref"}
                if (found := kept.get(name)) is None:
                    return write(_outline(self._definition(name).schema) | beside, depth)
                small = found.undescribed_size < _SMALL_BYTES and not found.uses
                if small or (uses[name] == 1 and depth < 2 * _MAX_DEPTH):
                    return write(found.schema | beside, depth)
                if name not in pending:
                    pending.append(name)
            if not described and depth > 1 and "description" in node and node.get("format") != "binary":
                node = {key: value for key, value in node.items() if key != "description"}
            return node if _NESTED.isdisjoint(node) else rebuild(node, lambda child: write(child, depth + 1))

        schema = write(root, 0)
        for name in pending:
            shared[name] = write(kept[name].schema, 1)
        return schema | {"$defs": shared} if shared else schema

    def _name(self, node: Node, reference: str) -> str:
        if id(node) not in self._names:
            name = re.sub(r"[^A-Za-z0-9_]", "_", re.split(r"[/.]", reference)[-1])[:60] or "Schema"
            while name in self._sources:
                self._times_named[name] += 1
                name = f"{name}_{self._times_named[name] + 1}"
            self._names[id(node)], self._sources[name] = name, node
        return self._names[id(node)]

    def _definition(self, name: str) -> _Definition:
        if name not in self._definitions:
            self._definitions[name] = _measured(self._plain(self._merged(self._sources[name], set()), 0))
        return self._definitions[name]

    def _target(self, reference: str) -> Node:
        try:
            return mapping(self._document.target(reference))
        except Flaw as flaw:
            if reference not in self._reported:
                self._reported.add(reference)
                logger.warning("%s: any value is taken for a schema, since %s.", self._document.subject, flaw)
            return {}

    def _merged(self, node: Node, seen: set[int]) -> Node:
        """The node with its `$ref` and the members of its `allOf` folded in."""
        if id(node) in seen:
            return {}
        seen.add(id(node))
        parts = [self._target(str(node["$ref"]))] if "$ref" in node else []
        parts += [part for part in sequence(node.get("allOf")) if isinstance(part, dict)]
        if not parts:
            return node
        merged: Node = {}
        for part in (*(self._merged(part, seen) for part in parts), node):
            for key, value in part.items():
                old = merged.get(key)
                if key == "properties" and isinstance(old, dict) and isinstance(value, dict):
                    value = old | {n: {"allOf": [old[n], v]} if n in old else v for n, v in value.items()}
                elif key == "required":
                    value = sequence(old) + sequence(value)
                elif key in ("oneOf", "anyOf") and part is not node and self._lists_any(value, seen):
                    continue  # A parent that lists its children, of which this is one.
                merged[key] = value
        return merged

    def _lists_any(self, options: Any, ids: set[int]) -> bool:
        references = [str(option["$ref"]) for option in sequence(options) if "$ref" in mapping(option)]
        return any(id(self._target(reference)) in ids for reference in references)

    def _is_read_only(self, node: Any) -> bool:
        node = mapping(node)
        if "$ref" in node or "allOf" in node:
            node = self._merged(node, set())
        return node.get("readOnly") is True

    def _plain(self, node: Node, depth: int) -> Schema:
        schema = _constraints(node)
        if fields := mapping(node.get("properties")):
            schema["properties"] = {
                str(name): self.convert(field, depth + 1)
                for name, field in fields.items()
                if not self._is_read_only(field)
            }
        required = [name for name in sequence(node.get("required")) if isinstance(name, str)]
        required += [str(name) for name, field in fields.items() if mapping(field).get("required") is True]
        if required := [name for name in required if name not in fields or name in schema["properties"]]:
            schema["required"] = list(dict.fromkeys(required))
        # A value of a type with a discriminator has the properties of one of its children too.
        others = True if fields and "discriminator" in node else node.get("additionalProperties")
        if isinstance(others, bool | dict) and "patternProperties" not in node:
            schema["additionalProperties"] = others is not False and (self.convert(others, depth + 1) or True)
        items = node.get("items")
        if slots := sequence(node.get("prefixItems")) or sequence(items):
            schema["prefixItems"] = [self.convert(slot, depth + 1) for slot in slots]
        if items is not None or "array" in schema.get("type", ""):
            schema["items"] = self.convert(items, depth + 1)
        # The options of a real oneOf often overlap, so that no value fits exactly one.
        if options := sequence(node.get("oneOf")) or sequence(node.get("anyOf")):
            schema["anyOf"] = [self.convert(option, depth + 1) for option in options]
        if _is_nullable(node):
            if "type" in schema and "null" not in schema["type"]:
                schema["type"] = [*(sequence(schema["type"]) or [schema["type"]]), "null"]
            if "const" in schema:
                schema["enum"] = [schema.pop("const")]
            if "enum" in schema and None not in schema["enum"]:
                schema["enum"] = [*schema["enum"], None]
            if "anyOf" in schema:
                schema["anyOf"].append({"type": "null"})
        return schema


def shortened(given: Any, limit: int = MAX_DESCRIPTION) -> str:
    """A description on one line, without link targets, ended at a sentence if it is over the limit."""
    if not isinstance(given, str):
        return ""
    text = clean_text(" ".join(_MARKUP.sub(lambda found: found[1] or " ", given[: 4 * limit]).split()))
    if len(text) <= limit:
        return text
    end = text.rfind(". ", limit // 4, limit)
    return text[: end + 1] if end > 0 else text[:limit].rsplit(" ", 1)[0] + "…"


def _constraints(node: Node) -> Schema:
    """The keywords that hold no other schema."""
    schema: Schema = {}
    declared = node.get("type")
    names = [str(name).lower() for name in sequence(declared) or [declared]] if declared else []
    if names and all(name in _TYPES or name == "none" for name in names):
        types = list(dict.fromkeys(_TYPES.get(name, "null") for name in names))
        schema["type"] = types[0] if len(types) == 1 else types
    if description := shortened(node.get("description")):
        schema["description"] = description
    is_raw = "contentMediaType" in node and not node.keys() & {"contentEncoding", "contentSchema"}
    if declared == "file" or node.get("format") == "binary" or is_raw:
        schema |= {"format": "binary", "description": f"{description} {FILE_NOTE}".strip()}
    elif isinstance(node.get("format"), str) and node["format"] not in ("", *_WIDTHS):
        schema["format"] = node["format"]
    for key in ("enum", "const", "default"):
        if node.get(key) is not None:
            schema[key] = to_jsonable_python(node[key], inf_nan_mode="null", fallback=str)
    if not (choices := sequence(schema.get("enum"))):
        schema.pop("enum", None)
    elif schema.get("type") == "string":
        schema["enum"] = [c if c is None or isinstance(c, str) else to_json(c).decode() for c in choices]
    elif schema.get("type") in ("array", "integer", "number", "boolean") and isinstance(choices[0], str):
        del schema["enum"]  # No value could be of that type and among those.
    for key in _COUNTS:
        if type(node.get(key)) is int and node[key] >= (1 if key.startswith("min") else 0):
            schema[key] = node[key]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if _is_number(node.get(bound)):
            schema[exclusive if node.get(exclusive) is True else bound] = node[bound]
        if _is_number(node.get(exclusive)):
            schema[exclusive] = node[exclusive]
    # Not a fraction: in floating point, 19.99 is no multiple of 0.01.
    if type(node.get("multipleOf")) is int and node["multipleOf"] > 0:
        schema["multipleOf"] = node["multipleOf"]
    if node.get("uniqueItems") is True:
        schema["uniqueItems"] = True
    if isinstance(node.get("pattern"), str) and _is_pattern(node["pattern"]):
        schema["pattern"] = node["pattern"]
    if node.get("format") == "int-or-string":
        schema["type"] = ["integer", "string"]
    return schema


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_nullable(node: Node) -> bool:
    return node.get("nullable") is True or node.get("x-nullable") is True


@functools.lru_cache(maxsize=1024)
def _is_pattern(pattern: str) -> bool:
    """Whether Python reads it as its author meant. One between slashes is a JavaScript literal."""
    with warnings.catch_warnings(action="error"):
        try:
            re.compile(pattern)
        except (re.error, Warning, OverflowError):
            return False
    return not pattern.startswith("/^")


def _outline(schema: Schema) -> Schema:
    return {
        key: {} if key == "items" else schema[key]
        for key in ("type", "description", "items")
        if key in schema
    }


def _measured(schema: Schema) -> _Definition:
    size, descriptions, uses = len(to_json(schema)), 0, []
    for node in walk(schema):
        if "description" in node:
            descriptions += len(node["description"]) + len('"description":"",')
        if "$ref" in node:
            uses.append(node["$ref"].removeprefix(DEFINITIONS))
    return _Definition(schema, size, size - descriptions, uses)
