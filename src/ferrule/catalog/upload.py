"""A file from the user, as a tool's parameter."""

import asyncio
import base64
import binascii
import dataclasses
import hashlib
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import Any, BinaryIO, get_args
from urllib.parse import unquote, unquote_to_bytes

from pydantic_core import core_schema

from ferrule.catalog.content import BINARY
from ferrule.event_loop import running_loop

ASK = "ask"
"""The argument that has the user upload a file."""

_MAX_NAME_BYTES = 200
_NOT_IN_A_NAME = re.compile('[<>:"|?*\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,127}/[\w.+-]{1,127}", re.ASCII)
_HOW = f'Give "{ASK}" to have the user upload it, or a small file as data:TYPE;name=NAME;base64,DATA'


@dataclasses.dataclass(frozen=True)
class Upload:
    """A file from the user. Its name is safe to join to a folder. Its type is only what the sender said."""

    name: str
    mime_type: str
    size: int
    id: str = dataclasses.field(repr=False)
    source: Callable[[], AsyncIterator[bytes]] | None = dataclasses.field(repr=False, compare=False)
    """None until the user has been asked."""
    _loop: asyncio.AbstractEventLoop | None = dataclasses.field(
        default_factory=running_loop, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        kind = self.mime_type.partition(";")[0].strip().lower()
        vars(self).update(
            name=safe_name(self.name), mime_type=kind if _MEDIA_TYPE.fullmatch(kind) else BINARY
        )

    def stream(self) -> AsyncIterator[bytes]:
        """The bytes in pieces, from the start each time."""
        if self.source is None:
            raise ValueError("An Upload inside a model must be given as a data: URI. Make it a parameter.")
        return self.source()

    async def read(self) -> bytes:
        """All the bytes at once."""
        return b"".join([piece async for piece in self.stream()])

    def open(self) -> BinaryIO:
        """A copy in a temporary file. It blocks, so call it in a plain `def` handler or step."""

        async def fill(copy: BinaryIO) -> None:
            async for piece in self.stream():
                copy.write(piece)

        if self._loop is None or running_loop() is not None:
            raise RuntimeError("Upload.open() blocks. In an `async def`, use stream() or read().")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        asyncio.run_coroutine_threadsafe(fill(copy), self._loop).result()
        copy.seek(0)
        return copy

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        shown = core_schema.plain_serializer_function_ser_schema(lambda upload: upload.name)
        return core_schema.no_info_after_validator_function(
            _read, core_schema.str_schema(), serialization=shown
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return {"type": "string", "x-mcp-file": {}, "description": f"A file. {_HOW}."}


def is_upload(hint: Any) -> bool:
    """Whether a parameter takes an `Upload`: alone, in a union or in a list."""
    return hint is Upload or any(map(is_upload, get_args(hint)))


def optional_uploads(schema: dict[str, Any]) -> dict[str, str]:
    """Let a client leave out the files that a schema requires. Return what then stands for each."""
    required = schema.get("required", ())
    files = {name: ASK for name in required if "x-mcp-file" in schema["properties"][name]}
    if files:
        schema["required"] = [name for name in required if name not in files]
    return files


def safe_name(given: str) -> str:
    """The last part of a path, without what any file system or terminal gives a meaning."""
    name = _NOT_IN_A_NAME.sub("_", re.split(r"[/\\]", given)[-1])
    name = name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(" .-").rstrip(" .")
    return f"_{name}" if _DEVICE.match(name) else name or "file"


def _read(text: str) -> Upload:
    head, comma, body = text.strip().partition(",")
    if head.lower() in (ASK, ""):
        return Upload("", "", 0, "", None)
    if not comma or head[:5].lower() != "data:":
        raise ValueError(f"the server cannot open paths or links. {_HOW}")
    kind, *parameters = head[5:].split(";")
    named = {key.strip().lower(): value for key, _, value in (each.partition("=") for each in parameters)}
    data = unquote_to_bytes(body.encode(errors="replace"))
    if "base64" in named:
        try:
            data = b"".join(data.split())
            data = base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
        except binascii.Error:
            raise ValueError("its base64 is cut off or damaged") from None

    async def source() -> AsyncIterator[bytes]:
        yield data

    digest = hashlib.sha256(data).hexdigest()
    return Upload(unquote(named.get("name", "")), kind or "text/plain", len(data), digest, source)
