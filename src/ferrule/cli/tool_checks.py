"""What clients refuse, or models stumble over, in a list of tools. Pure functions of the wire's JSON."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jsonschema

from ferrule.catalog.cost import compact_size, tokens_in
from ferrule.cli.arguments import properties_of

MAX_NAME = 64
MAX_TOOLS = 128
MAX_DEPTH = 64
LARGE_TOKENS = 25_000
_TOOL_NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_NAME}}}")
_ARGUMENT_NAME = re.compile(rf"[A-Za-z0-9_.-]{{1,{MAX_NAME}}}")
_SCHEMA_KEYS = (
    "items",
    "prefixItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "then",
    "else",
)
_MAPPING_KEYS = ("properties", "patternProperties", "$defs", "definitions")

Level = Literal["ok", "warning", "error"]


class Finding(NamedTuple):
    """One line of the report."""

    level: Level
    subject: str
    message: str


def review(server: str, tools: list[dict[str, Any]]) -> Iterator[Finding]:
    """The findings for the tools of the server with this name."""
    if len(tools) > MAX_TOOLS:
        yield Finding(
            "warning", "tools", f"Some clients take at most {MAX_TOOLS} tools, from all servers together."
        )
    if tokens_in(compact_size(tools)) > LARGE_TOKENS:
        largest = ", ".join(
            str(tool.get("name")) for tool in sorted(tools, key=compact_size, reverse=True)[:3]
        )
        yield Finding(
            "warning", "tools", f"They fill over {LARGE_TOKENS:,} tokens of context. Largest: {largest}."
        )
    for name, times in Counter(str(tool.get("name")) for tool in tools).items():
        if times > 1:
            yield Finding("error", f"tool {name}", f"It is listed {times} times. Give each its own name.")
    for tool in tools:
        for level, message in _review_tool(server, tool):
            yield Finding(level, f"tool {tool.get('name')}", message)


def _review_tool(server: str, tool: dict[str, Any]) -> Iterator[tuple[Level, str]]:
    name = str(tool.get("name", ""))
    if not _TOOL_NAME.fullmatch(name.replace(".", "_")):
        yield "error", f"Clients refuse its name. Use up to {MAX_NAME} letters, digits, _ and -."
    elif "." in name:
        yield "warning", "Some clients refuse a dot in a name. Use _ or -."
    elif len(full := f"mcp__{server}__{name}") > MAX_NAME:
        yield "warning", f"Clients that call it {full} pass {MAX_NAME} characters. Shorten one of the names."
    if not str(tool.get("description") or "").strip():
        yield "warning", "It has no description, so a model must guess what it does. Add a docstring."

    schema = tool.get("inputSchema")
    if not isinstance(schema, dict) or schema.get("type") != "object":
        yield "error", 'Its inputSchema needs "type": "object". Some clients drop every tool over this.'
    if isinstance(schema, dict):
        for key in ("anyOf", "oneOf", "allOf"):
            if key in schema:
                yield (
                    "error",
                    f"Claude refuses {key} at the root of an inputSchema. Move it into an argument.",
                )
        for key in properties_of(schema):
            if not _ARGUMENT_NAME.fullmatch(key):
                yield "error", f"Claude refuses the argument name {key!r}. Use letters, digits, _, . and -."
    for key in ("inputSchema", "outputSchema"):
        if isinstance(tool.get(key), dict):
            yield from _review_schema(key, tool[key])


def _review_schema(key: str, schema: dict[str, Any]) -> Iterator[tuple[Level, str]]:
    nodes = list(_walk(key, schema, 0))
    if any(depth > MAX_DEPTH for _, _, depth in nodes):
        yield "error", f"Its {key} is nested more than {MAX_DEPTH} deep."
        return
    try:
        dialect = schema if isinstance(schema.get("$schema"), str) else {}
        jsonschema.validators.validator_for(dialect, jsonschema.Draft202012Validator).check_schema(schema)
    except jsonschema.SchemaError as error:
        yield "error", f"{key}{error.json_path[1:]} is not valid JSON Schema: {error.message[:200]}."
        return
    references = [(path, node["$ref"]) for path, node, _ in nodes if isinstance(node.get("$ref"), str)]
    for path, reference in references:
        if not reference.startswith("#"):
            yield "error", f"{path} refers to {reference}, which clients do not fetch. Put it inline."
    if key == "outputSchema":
        return
    if local := [path for path, reference in references if reference.startswith("#")]:
        yield "warning", f"{local[0]} uses $ref, which some clients do not follow. Avoid recursive types."
    for path, node, _ in nodes:
        if node.get("type") == "array" and "items" not in node:
            yield "error", f"{path} is an array with no items, which VS Code refuses. Say what it holds."


def _walk(path: str, node: object, depth: int) -> Iterator[tuple[str, dict[str, Any], int]]:
    if not isinstance(node, dict):
        return
    yield path, node, depth
    if depth > MAX_DEPTH:
        return
    for key in _SCHEMA_KEYS:
        inner = node.get(key)
        for child in inner if isinstance(inner, list) else [inner]:
            yield from _walk(f"{path}.{key}", child, depth + 1)
    for key in _MAPPING_KEYS:
        for name, child in node[key].items() if isinstance(node.get(key), dict) else ():
            yield from _walk(f"{path}.{name}", child, depth + 1)
