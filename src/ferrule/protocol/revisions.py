"""Rewrites what is sent to a client of a revision before 2025-11-25 into shapes of its own schema.

The SDK checks every 2025 result against 2025-11-25. Nothing here changes its input, which may be cached.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import to_json

from ferrule.errors import ToolError

Json = dict[str, Any]

_MARCH, _JUNE, _NOVEMBER = "2025-03-26", "2025-06-18", "2025-11-25"
OLDER = frozenset({"2024-11-05", _MARCH, _JUNE})

_ENTRY = {"title": _JUNE, "_meta": _JUNE, "icons": _NOVEMBER}
# For each kind of object, the revision that added each field.
_ADDED: Mapping[str, Mapping[str, str]] = {
    "entry": _ENTRY,
    "tool": {**_ENTRY, "annotations": _MARCH, "outputSchema": _JUNE, "execution": _NOVEMBER},
    "annotations": {"lastModified": _JUNE},
    "server": {"title": _JUNE, "description": _NOVEMBER, "websiteUrl": _NOVEMBER, "icons": _NOVEMBER},
    "capabilities": {"completions": _MARCH, "tasks": _NOVEMBER, "extensions": _NOVEMBER},
    "result": {"structuredContent": _JUNE},
    "client": {"elicitation": _JUNE, "tasks": _NOVEMBER},
    "feature": {"url": _NOVEMBER, "tools": _NOVEMBER},
    "question": {"mode": _NOVEMBER, "task": _NOVEMBER},
}


def result_for(version: str, result: Json) -> Json:
    """The result of a core method, as this revision has it."""
    shaped = _keep(version, "result", result)
    if version < _JUNE and result.get("structuredContent") is not None and not result.get("content"):
        shaped["content"] = [{"type": "text", "text": to_json(result["structuredContent"]).decode()}]
    for key, shape in _PARTS.items():
        if isinstance(part := shaped.get(key), list):
            shaped[key] = [shape(version, item) for item in part]
        elif isinstance(part, dict):
            shaped[key] = shape(version, part)
    return shaped


def usable_capabilities(version: str, declared: Mapping[str, Any]) -> Json:
    """What a client declared, less what its revision has no messages for."""
    return {
        name: _keep(version, "feature", features) if isinstance(features, dict) else features
        for name, features in _keep(version, "client", declared).items()
    }


def question_for(version: str, params: Json) -> Json:
    """The parameters of a request to the client. Raises `ToolError` if the revision cannot express them."""
    shaped = _keep(version, "question", params)
    if "messages" in shaped:
        shaped["messages"] = [
            _message(version, {"role": message["role"], "content": block})
            for message in shaped["messages"]
            for block in (
                message["content"] if isinstance(message["content"], list) else [message["content"]]
            )
        ]
    if form := shaped.get("requestedSchema"):
        fields = {name: _field(version, name, field) for name, field in form["properties"].items()}
        shaped["requestedSchema"] = {**form, "properties": fields}
    return shaped


def has_progress_messages(version: str) -> bool:
    """Whether a progress notification may have a message."""
    return version >= _MARCH


def _keep(version: str, kind: str, value: Mapping[str, Any]) -> Json:
    added = _ADDED[kind]
    return {key: item for key, item in value.items() if added.get(key, "") <= version}


def _entry(version: str, entry: Json) -> Json:
    """A prompt, an argument, a resource, a template, a content block or a resource's contents."""
    shaped = _keep(version, "entry", entry)
    if "annotations" in shaped:
        shaped["annotations"] = _keep(version, "annotations", shaped["annotations"])
    if "arguments" in shaped:
        shaped["arguments"] = [_entry(version, argument) for argument in shaped["arguments"]]
    if "resource" in shaped:
        shaped["resource"] = _entry(version, shaped["resource"])
    return shaped


def _tool(version: str, tool: Json) -> Json:
    if version < _JUNE and "title" in tool:
        tool = {**tool, "annotations": {"title": tool["title"], **tool.get("annotations", {})}}
    return _keep(version, "tool", tool)


def _block(version: str, block: Json) -> Json:
    annotations = {key: block[key] for key in ("annotations",) if key in block}
    if block["type"] == "resource_link" and version < _JUNE:
        names = dict.fromkeys(filter(None, (block.get("title") or block["name"], block["uri"])))
        text = "\n".join(filter(None, (": ".join(names), block.get("description"))))
        block = {"type": "text", "text": text, **annotations}
    elif block["type"] == "audio" and version < _MARCH:
        contents = {"uri": "file:///audio", "mimeType": block["mimeType"], "blob": block["data"]}
        block = {"type": "resource", "resource": contents, **annotations}
    return _entry(version, block)


def _message(version: str, message: Json) -> Json:
    return {**message, "content": _block(version, message["content"])}


def _field(version: str, name: str, field: Json) -> Json:
    """A form's field in 2025-06-18, which has no lists, no titled options and defaults only for booleans."""
    if field.get("type") == "array":
        raise ToolError(f"A client of MCP {version} cannot be asked for several choices ({name!r}).")
    shaped = {key: value for key, value in field.items() if key != "default" or field["type"] == "boolean"}
    if options := shaped.pop("oneOf", None):
        shaped["enum"] = [option["const"] for option in options]
        shaped["enumNames"] = [option["title"] for option in options]
    return shaped


_PARTS: Mapping[str, Callable[[str, Json], Json]] = {
    "tools": _tool,
    "content": _block,
    "messages": _message,
    **dict.fromkeys(("prompts", "resources", "resourceTemplates", "contents"), _entry),
    "serverInfo": lambda version, info: _keep(version, "server", info),
    "capabilities": lambda version, capabilities: _keep(version, "capabilities", capabilities),
}
