"""Writes a tool's arguments as an HTTP request. No I/O."""

import base64
import mimetypes
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes

from pydantic_core import to_json

from ferrule.catalog.content import BINARY
from ferrule.catalog.validation import INVALID, bulleted
from ferrule.errors import ArgumentError
from ferrule.sources.openapi.inputs import VARIABLE, Body, Field, Inputs, is_json

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C", "tabDelimited": "%09"}
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?((?:;[^;,]*)*),", re.ASCII | re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Request(NamedTuple):
    """`target` is the path and the query, percent-encoded."""

    method: str
    target: str
    headers: dict[str, str]
    body: bytes | None


def write_request(method: str, template: str, inputs: Inputs, arguments: Mapping[str, Any]) -> Request:
    """The request for arguments that fit the schema. The names of its headers are in lower case."""
    variables: dict[str, str] = {}
    headers: dict[str, str] = {}
    query: list[str] = []
    cookies: list[str] = []
    for name, field in inputs.fields.items():
        value = arguments.get(name)
        if field.place in ("property", "body") or (value is None and field.place != "path"):
            continue
        if is_json(field.media_type):
            value = to_json(value).decode()
        _check_keys(name, field, value, inputs)
        if field.place == "path":
            variables[field.name] = _joined(field, value, _escape)
            if value is None or not variables[field.name]:
                raise _invalid(name, "is part of the path, and cannot be empty")
        elif field.place == "header":
            headers[field.name.lower()] = _joined(field, value, str)
            if _CONTROL.search(headers[field.name.lower()]):
                raise _invalid(name, "is sent as a header, and cannot hold a line break or control character")
        elif field.place == "cookie":
            cookies += _pairs(field, value, lambda text: quote(text, safe="!#$&'()*+/:<=>?@[]^`{|}"))
        else:
            query += _pairs(field, value, _escape_unreserved if field.allow_reserved else _escape)
    if cookies:
        headers["cookie"] = "; ".join(cookies)
    path, _, fixed_query = VARIABLE.sub(lambda found: variables[found[1]], template).partition("?")
    if "/." in path:
        path = "/".join("%2E" * len(part) if part in (".", "..") else part for part in path.split("/"))
    content = None
    if inputs.body and (value := _body_value(inputs, inputs.body, arguments)) is not _NO_BODY:
        headers["content-type"], content = _content(inputs.body, value, inputs.fields.get("body"))
    search = "&".join([fixed_query, *query] if fixed_query else query)
    return Request(method, f"{path}?{search}" if search else path, headers, content)


def template_of(path: str) -> str:
    """The document's path, with all but its variables encoded. Some tell operations apart by a fragment."""
    parts = VARIABLE.split("/" + path.partition("#")[0].removeprefix("/"))
    return "".join(
        f"{{{part}}}" if index % 2 else quote(part, safe="/?:@!$&'()*+,;=%")
        for index, part in enumerate(parts)
    )


def _check_keys(name: str, field: Field, value: Any, inputs: Inputs) -> None:
    """An object's keys can become parameters. None may stand in for one that is fixed, hidden or checked."""
    if not isinstance(value, dict) or field.style not in ("form", "deepObject"):
        return
    taken = {(other.place, other.name.lower()) for other in inputs.fields.values() if other is not field}
    for pair in _pairs(field, value, _escape):
        key = unquote(pair.partition("=")[0])
        if (field.place, key.lower()) in taken or (field.place, key.lower()) in inputs.supplied:
            raise _invalid(name, f"cannot hold {key!r}, which is a parameter of its own")


_NO_BODY: Any = object()


def _body_value(inputs: Inputs, body: Body, arguments: Mapping[str, Any]) -> Any:
    if not body.is_flat:
        name = next(name for name, field in inputs.fields.items() if field.place == "body")
        return arguments.get(name, _NO_BODY)
    value = {}
    for name, item in arguments.items():
        if (field := inputs.fields.get(name)) is None and name in body.properties:
            raise _invalid(name, "is listed under another name")
        if field is None or field.place == "property":
            value[field.name if field else name] = item
            if field and body.encoding == "form":
                _check_keys(name, field, item, inputs)
    if not value and not body.required:
        return _NO_BODY
    for name, field in inputs.fields.items():
        if field.place == "property" and field.required and name not in arguments:
            raise _invalid(name, f"is required along with {next(iter(value))}")
    return value


def _content(body: Body, value: Any, whole: Field | None) -> tuple[str, bytes]:
    if body.encoding == "json":
        return body.media_type, to_json(value)
    if body.encoding == "raw" or not isinstance(value, dict):
        if not (whole and whole.is_file):
            return body.media_type or "text/plain", _text(value).encode()
        media_type, _, data = _file("body", _text(value))
        return body.media_type or media_type, data
    fields = [
        (body.properties.get(name) or Field("property", name), item)
        for name, item in value.items()
        if item is not None
    ]
    if body.encoding == "form":
        pairs = (_pairs(field, _text(v) if _goes_as_json(field, v) else v, _escape) for field, v in fields)
        return body.media_type, "&".join(pair for some in pairs for pair in some).encode()
    boundary = secrets.token_hex(16)
    parts = [f"--{boundary}\r\n".encode() + part + b"\r\n" for pair in fields for part in _parts(*pair)]
    media_type = body.media_type.partition(";")[0].replace("*", "form-data")
    return f"{media_type}; boundary={boundary}", b"".join([*parts, f"--{boundary}--\r\n".encode()])


def _goes_as_json(field: Field, value: Any) -> bool:
    return not field.style and (isinstance(value, dict) or is_json(field.media_type))


def _parts(field: Field, value: Any) -> Iterator[bytes]:
    if isinstance(value, list) and not (field.explode or field.is_file):
        value = unquote(_DELIMITERS.get(field.style, ",")).join(map(_text, value))
    for item in value if isinstance(value, list) and not is_json(field.media_type) else [value]:
        head = f'Content-Disposition: form-data; name="{_quoted(field.name)}"'
        media_type, data = "" if "*" in field.media_type else field.media_type, _text(item).encode()
        if field.is_file and isinstance(item, str):
            given, name, data = _file(field.name, item)
            media_type = given if _DATA_URL.match(item) else media_type or given
            head += f'; filename="{_quoted(name)}"'
        elif isinstance(item, dict | list):
            media_type = media_type or "application/json"
        yield (f"{head}\r\nContent-Type: {media_type}" if media_type else head).encode() + b"\r\n\r\n" + data


def _file(name: str, text: str) -> tuple[str, str, bytes]:
    """The type, name and content of a file that is given as a `data:` URL or as its text."""
    if not (url := _DATA_URL.match(text)):
        return "text/plain", f"{name}.txt", text.encode()
    options = {key.lower(): value for key, _, value in (part.partition("=") for part in url[2].split(";"))}
    data = unquote_to_bytes(text[url.end() :])
    if "base64" in options:
        data = b"".join(data.split()).rstrip(b"=")
        try:
            data = base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
        except ValueError:
            raise _invalid(name, "is a data: URL whose base64 is not valid") from None
    media_type = url[1] or BINARY
    return (
        media_type,
        unquote(options.get("name", "")) or name + (mimetypes.guess_extension(media_type) or ""),
        data,
    )


def _joined(field: Field, value: Any, escape: Callable[[str], str]) -> str:
    """A value in the style `simple`, `label` or `matrix`."""
    if field.style == "matrix":
        return "".join(f";{pair}" for pair in _pairs(field, value, escape))
    if isinstance(value, dict) and field.explode:
        items = [f"{escape(key)}={escape(_text(item))}" for key, item in value.items()]
    else:
        items = [escape(_text(item)) for item in _flat(value)]
    if field.style == "label":
        return "." + ("." if field.explode else ",").join(items)
    delimiter = _DELIMITERS.get(field.style, ",")
    return (unquote(delimiter) if field.place == "header" else delimiter).join(items)


def _pairs(field: Field, value: Any, escape: Callable[[str], str]) -> list[str]:
    """A value as `name=value` pairs, in the style `form`, `deepObject` or one of the delimited ones."""
    name = _escape(field.name)
    if field.style == "deepObject":
        return [f"{_escape(key)}={escape(text)}" for key, text in _deep(field.name, value)]
    if isinstance(value, dict) and field.explode:
        return [
            f"{_escape(key)}={escape(_text(item))}"
            for key, given in value.items()
            for item in (given if isinstance(given, list) else [given])
            if item is not None
        ]
    items = [escape(_text(item)) for item in _flat(value)]
    if field.explode or not items:
        return [f"{name}={item}" for item in items]
    return [f"{name}={_DELIMITERS.get(field.style, ',').join(items)}"]


def _deep(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _deep(f"{name}[{key}]", item)
    else:
        yield name, _text(value)


def _flat(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else to_json(value).decode()


def _escape(text: str) -> str:
    return quote(text, safe="")


def _escape_unreserved(text: str) -> str:
    # Not & # + ;, with which a value could end itself and start another parameter.
    return quote(text, safe=":/?@!$'()*,=[]")


def _quoted(name: str) -> str:
    return re.sub(r'["\\\x00-\x1f]', lambda found: quote(found[0]), name)


def _invalid(argument: str, problem: str) -> ArgumentError:
    return ArgumentError(bulleted(INVALID, [f"{argument}: {problem}"]))
