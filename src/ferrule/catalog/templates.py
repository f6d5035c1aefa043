"""Matches URIs against a template. The SDK does the matching; this adds lists and the other common forms."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from pydantic_core import from_json

from ferrule.catalog.schemas import Schema, branches
from ferrule.errors import DefinitionError

_EXPRESSION = re.compile(r"\{([+#./;?&]?)([^{}]*)\}")
_AFTER_FIXED_QUERY = re.compile(r"([^?]*)\?([^{}]+)\{&([^{}]+)\}")
# Stands for a separator between the items of a list while the SDK decodes them. It is not a character.
_MARK = "\uffff"


class Template:
    """An RFC 6570 template. `schema` is that of the handler's parameters, which say what is a list."""

    def __init__(self, uri: str, schema: Schema, subject: str) -> None:
        from mcp.shared.uri_template import InvalidUriTemplate, UriTemplate

        self._subject = subject
        self._kinds = {name: _kind(field, schema) for name, field in schema["properties"].items()}
        self._spelling: dict[str, str] = {}
        self._separators: dict[str, str] = {}
        simplified = _EXPRESSION.sub(self._simplify, uri)
        self._fixed_pairs: set[str] = set()
        # In `x?fixed=1{&a,b}` the SDK would require both values, in that order.
        parts = _AFTER_FIXED_QUERY.fullmatch(simplified)
        if parts and set(parts[3].split(",")).isdisjoint(schema.get("required", ())):
            simplified, self._fixed_pairs = f"{parts[1]}{{?{parts[3]}}}", set(parts[2].split("&"))
        try:
            self._matcher = UriTemplate.parse(simplified)
        except InvalidUriTemplate as error:
            fix = (
                "Write each variable once, with text between any two, as in x://{id}/{+path}{?a,b}; "
                "only one may span several segments"
            )
            raise DefinitionError(subject, str(error).rstrip("."), fix) from None
        self.variables = self._matcher.variable_names
        """The parameters that a URI fills."""
        self.query_variables = self._matcher.query_variable_names
        """Those that a URI may leave out."""
        lists = [name for name in self.variables if self._is_list(name) and name not in self.query_variables]
        self._marks_commas = any(self._separators[name] == "," for name in lists)
        self._marks_slashes = any(self._separators[name] == "/" for name in lists)

    def match(self, uri: str) -> dict[str, Any] | None:
        """The decoded values, or None if the URI is not this template's."""
        if self._fixed_pairs and not self._fixed_pairs.issubset(_pairs(uri)):
            return None
        marked = re.sub("%2[Ff]", quote(_MARK + "s"), uri) if self._marks_slashes else uri
        # The SDK ends a value at a comma, which may also be the template's own text.
        spellings = [marked, marked.replace(",", quote(_MARK + "c"))] if "," in uri else [marked]
        matches = map(self._matcher.match, reversed(spellings) if self._marks_commas else spellings)
        if (found := next((match for match in matches if match is not None), None)) is None:
            return None
        values = {
            name: self._path_value(name, value)
            for name, value in found.items()
            if name not in self.query_variables
        }
        return values | self._query_values(uri) if self.query_variables else values

    def _simplify(self, expression: re.Match[str]) -> str:
        """The expression in a form that the SDK takes."""
        operator, parts = expression[1], []
        for variable in expression[2].split(","):
            spelt, exploded = variable.removesuffix("*"), variable.endswith("*")
            name = spelt.replace("-", "_")
            if ":" in name:
                fix = f"Write {{{name.partition(':')[0]}}}, and give the parameter a type or a max_length"
                raise DefinitionError(self._subject, f"{expression[0]} cannot be matched", fix)
            self._spelling[name] = spelt
            if exploded and operator in ("", "+"):
                # To the RFC this is a list with commas. Other frameworks made it "the rest of the path".
                operator, self._separators[name] = "+", "/"
            else:
                self._separators[name] = operator if exploded and operator in "/.;" else ","
            parts.append(f"{name}*" if exploded and operator in ("/", ".", ";") else name)
        return f"{{{operator}{','.join(parts)}}}"

    def _is_list(self, name: str) -> bool:
        return self._kinds.get(name) == "array"

    def _path_value(self, name: str, value: str | list[str]) -> str | list[str]:
        separator = self._separators[name]
        if isinstance(value, list):
            items = list(map(_unmarked, value))
            return separator.join(items) if self._kinds[name] == "string" else items
        if not self._is_list(name) or _is_json_array(_unmarked(value)):
            return _unmarked(value)
        return list(map(_unmarked, value.split("/" if separator == "/" else _MARK + "c"))) if value else []

    def _query_values(self, uri: str) -> dict[str, Any]:
        # Not parse_qs: outside HTML forms "+" is no space, and a list is split before it is decoded.
        sent: dict[str, list[str]] = {}
        for pair in (pair for pair in _pairs(uri) if pair and pair not in self._fixed_pairs):
            key, _, text = pair.partition("=")
            # axios, PHP and Rails write a list as `labels[]=a&labels[]=b`.
            sent.setdefault(unquote(key).removesuffix("[]"), []).append(text)
        values: dict[str, Any] = {}
        for name in self.query_variables:
            if texts := sent.pop(self._spelling[name], None):
                values[name] = first = unquote(texts[0])
                if self._is_list(name) and not (len(texts) == 1 and (not first or _is_json_array(first))):
                    values[name] = [unquote(item) for text in texts if text for item in text.split(",")]
        for name in self.query_variables - values.keys():
            if self._kinds[name] == "object" and sent:
                values[name] = {key: unquote(texts[0]) for key, texts in sent.items()}
        return values


def first_unsafe_path(values: Mapping[str, Any]) -> str | None:
    """The name of the first value that could lead out of a folder, if it were joined to its path."""
    return next((name for name, value in values.items() if _could_escape(value)), None)


def _could_escape(value: Any) -> bool:
    from mcp.shared.path_security import contains_path_traversal, is_absolute_path

    if isinstance(value, dict):
        return any(map(_could_escape, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(_could_escape, [*value, "/".join(value)]))
    return isinstance(value, str) and (
        "\0" in value or contains_path_traversal(value) or is_absolute_path(value)
    )


def _pairs(uri: str) -> list[str]:
    return uri.partition("#")[0].partition("?")[2].split("&")


def _is_json_array(text: str) -> bool:
    try:
        return text.startswith("[") and isinstance(from_json(text), list)
    except ValueError:
        return False


def _unmarked(text: str) -> str:
    return text.replace(_MARK + "c", ",").replace(_MARK + "s", "/")


def _kind(field: Schema, root: Schema) -> str | None:
    """The field's JSON type, if it has only one beside null."""
    kinds = {branch.get("type") for branch in branches(field, root)} - {"null"}
    return kinds.pop() if len(kinds) == 1 else None
