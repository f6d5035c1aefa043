"""What a handler returns when a plain value is not enough."""

import base64
import functools
import mimetypes
import os
import re
import shutil
import tempfile
import weakref
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, get_args
from urllib.parse import quote

import mcp_types
from pydantic import BaseModel, ValidationError

from ferrule.catalog.json_values import clean_text, json_text, json_value
from ferrule.errors import ResultError

Wire = dict[str, Any]

UNSET: Any = object()
BINARY = "application/octet-stream"

_IN_MEMORY_BYTES = 1024 * 1024
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "audio/ogg": rb"OggS",
    "audio/flac": rb"fLaC",
}


class _Media:
    def __init__(self, data: bytes | str | os.PathLike[str], mime_type: str | None = None) -> None:
        path = Path(data) if isinstance(data, str | os.PathLike) else None
        self.data = path.read_bytes() if path else bytes(data)  # type: ignore[arg-type]
        known = (name for name, start in _SIGNATURES.items() if re.match(start, self.data, re.DOTALL))
        found = mime_type or next(known, None) or (path and mimetypes.guess_type(path.name)[0])
        if not found:
            raise ValueError(
                f"the format of this {type(self).__name__} is not one of {list(_SIGNATURES)}: pass mime_type"
            )
        self.mime_type = found


class Image(_Media):
    """A picture, from bytes or a path. Common formats are recognised."""


class Audio(_Media):
    """A sound, from bytes or a path. Common formats are recognised."""


class File:
    """A file in a result: text, bytes, or the content of a `Path`. A tool's large file becomes a link."""

    copy: BinaryIO | None = None
    """A large file waits in a temporary one, so that it takes no memory and its path can be deleted."""

    def __init__(
        self, data: str | bytes | os.PathLike[str], uri: str | None = None, mime_type: str | None = None
    ) -> None:
        if not isinstance(data, os.PathLike):
            self.data, self.uri, self.mime_type = data, uri, mime_type
            return
        path = Path(data)
        # Only the name: the folders would tell clients about the server's disk.
        self.uri = uri or f"file:///{quote(path.name)}"
        self.mime_type = mime_type or mimetypes.guess_type(path.name)[0]
        with path.open("rb") as source:
            if path.stat().st_size <= _IN_MEMORY_BYTES:
                self.data = _decoded(source.read(), self.mime_type or BINARY)
                return
            self.copy = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self.copy.close)
            shutil.copyfileobj(source, self.copy)

    @functools.cached_property
    def data(self) -> str | bytes:
        """The content."""
        assert self.copy is not None
        self.copy.seek(0)
        return _decoded(self.copy.read(), self.mime_type or BINARY)

    @property
    def size(self) -> int:
        """In bytes."""
        if self.copy is not None:
            return self.copy.seek(0, os.SEEK_END)
        return len(self.data.encode(errors="replace") if isinstance(self.data, str) else self.data)


@dataclass(frozen=True)
class Link:
    """Points to a resource that the client can read."""

    uri: str
    name: str | None = None
    _: KW_ONLY
    title: str | None = None
    description: str | None = None
    mime_type: str | None = None
    size: int | None = None


@dataclass(frozen=True)
class Result:
    """A tool's result, part by part. Without `content`, the text is the structured value as JSON."""

    content: Any = ()
    structured: Any = UNSET
    _: KW_ONLY
    meta: dict[str, Any] | None = None
    is_error: bool = False


@dataclass(frozen=True)
class Message:
    """One turn of a prompt."""

    content: Any
    role: Literal["user", "assistant"] = "user"

    def __post_init__(self) -> None:
        if self.role not in ("user", "assistant"):
            raise ValueError('the role of a Message is "user" or "assistant", and comes after the content')


BLOCKS: tuple[type, ...] = (Image, Audio, File, Link, bytes, *get_args(mcp_types.ContentBlock))


def is_content(value: Any) -> bool:
    """Whether the value is content, or a list with some in it. Bytes in a row of other values are data."""
    if not isinstance(value, list | tuple):
        return isinstance(value, BLOCKS)
    kinds = set(map(type, value))
    if any(issubclass(kind, BLOCKS) and not issubclass(kind, bytes) for kind in kinds):
        return True
    return isinstance(value, list) and bytes in kinds and kinds <= {bytes, str}


def blocks(value: Any) -> list[Wire]:
    """One content block for the value, or for each item of a list."""
    items = value if isinstance(value, list | tuple) else [value]
    return [_block(item) for item in items if item is not None]


def text_block(text: str) -> Wire:
    """A text block, in valid UTF-8."""
    return {"type": "text", "text": clean_text(text)}


def contents(value: Any, uri: str, mime_type: str | None) -> Wire:
    """One item of a resource's contents."""
    if isinstance(value, mcp_types.ResourceContents):
        return to_wire(value)
    if isinstance(value, mcp_types.EmbeddedResource):
        return to_wire(value.resource)
    if isinstance(value, mcp_types.TextContent):
        return contents(value.text, uri, mime_type)
    if isinstance(value, mcp_types.ImageContent | mcp_types.AudioContent):
        return {"uri": clean_text(uri), "mimeType": value.mime_type, "blob": value.data}
    if isinstance(value, File):
        return contents(value.data, value.uri or uri, value.mime_type or mime_type)
    if isinstance(value, _Media):
        return contents(value.data, uri, value.mime_type)
    uri = clean_text(uri)
    if isinstance(value, bytes | bytearray | memoryview):
        return {"uri": uri, "mimeType": mime_type or BINARY, "blob": base64.b64encode(value).decode()}
    if isinstance(value, str):
        return {"uri": uri, "mimeType": mime_type or "text/plain", "text": clean_text(value)}
    return {"uri": uri, "mimeType": mime_type or "application/json", "text": json_text(value)}


def to_wire(model: BaseModel) -> Wire:
    """One of the SDK's models, in its wire shape."""
    wire: Wire = json_value(model.model_dump(by_alias=True, exclude_none=True))
    return wire


def without_none(**fields: Any) -> Wire:
    """The fields that are not None."""
    return {key: value for key, value in fields.items() if value is not None}


def _block(item: Any) -> Wire:
    if isinstance(item, str):
        return text_block(item)
    if isinstance(item, _Media):
        kind = "image" if isinstance(item, Image) else "audio"
        return {"type": kind, "data": base64.b64encode(item.data).decode(), "mimeType": item.mime_type}
    if isinstance(item, File | bytes):
        return {"type": "resource", "resource": contents(item, "file:///result", None)}
    if isinstance(item, Link):
        details = without_none(
            title=item.title, description=item.description, mimeType=item.mime_type, size=item.size
        )
        link = json_value({"uri": item.uri, "name": item.name or item.uri, **details})
        try:
            # The SDK would send a 2026 client a success with no content at all.
            return to_wire(mcp_types.ResourceLink.model_validate(link))
        except ValidationError as error:
            first = error.errors()[0]
            raise ResultError(f"The {first['loc'][0]} of a Link is invalid: {first['msg']}.") from None
    return (
        to_wire(item)
        if isinstance(item, BLOCKS) and isinstance(item, BaseModel)
        else text_block(json_text(item))
    )


def _decoded(data: bytes, mime_type: str) -> str | bytes:
    try:
        return (
            data.decode("utf-8-sig") if mime_type.startswith("text/") or mime_type.endswith("json") else data
        )
    except UnicodeDecodeError:
        return data
