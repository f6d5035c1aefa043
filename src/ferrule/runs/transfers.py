"""Files that do not travel through the model: uploads on the question page, and download links."""

import dataclasses
import functools
import io
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ferrule.caller import owner_of
from ferrule.catalog import File, Link, Result
from ferrule.catalog.content import BINARY
from ferrule.catalog.upload import Upload, safe_name
from ferrule.errors import StoreError, ToolError
from ferrule.runs import faults
from ferrule.runs.asking import NO_FALLBACK, Asker
from ferrule.runs.call import Call
from ferrule.runs.files import FileStore
from ferrule.runs.links import Links
from ferrule.runs.task_record import timestamp

UPLOAD_MODE = "upload"
"""The mode of a question that asks for a file. No client has it, so it always goes to the page."""


async def with_uploads(arguments: Mapping[str, Any], asker: Asker, files: FileStore) -> dict[str, Any]:
    """The handler's arguments, once the user has given each file that the client left to them."""

    async def given(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [await given(name, item) for item in value]
        if not isinstance(value, Upload) or value.source is not None:
            return value
        params = {"mode": UPLOAD_MODE, "message": f"Choose a file for “{name.replace('_', ' ')}”."}
        try:
            return await asker.elicit(params, read, None, NO_FALLBACK)
        except faults.CannotAsk:
            raise ToolError(f"Nobody can be asked to upload here. Give {name} as a data: URI.") from None

    def read(content: Any) -> Upload:
        match content:
            case {"id": str(file_id), "name": str(name), "type": str(kind), "size": int(size)}:
                return Upload(name, kind, size, file_id, functools.partial(stream, file_id))
        raise ValueError("it is not a file")

    async def stream(file_id: str) -> Any:
        kept = await files.find("upload", file_id)
        if kept is None or kept.owner != owner_of(asker.call.caller):
            raise ToolError("The uploaded file has expired (MCP_FILE_RETENTION_SECONDS).")
        async for piece in files.read(kept.id, kept.size):
            yield piece

    return {name: await given(name, value) for name, value in arguments.items()}


def has_large_file(value: Any, limit: int) -> bool:
    """Whether a tool's value is, or has among its content, a `File` over the limit."""
    content = value.content if isinstance(value, Result) else value
    items = content if isinstance(content, list | tuple) else (content,)
    return any(isinstance(item, File) and item.size > limit for item in items)


async def with_links(value: Any, call: Call, files: FileStore, links: Links) -> Any:
    """The same value, with a link and a sentence in place of each large file."""
    if isinstance(value, Result):
        return dataclasses.replace(value, content=await with_links(value.content, call, files, links))
    content: list[Any] = []
    for item in value if isinstance(value, list | tuple) else (value,):
        if not isinstance(item, File) or item.size <= files.settings.max_inline_file_bytes:
            content.append(item)
            continue
        name, kind = safe_name(unquote(item.uri or "result")), item.mime_type or BINARY
        files.check_size(item.size)
        data = b"" if item.copy else item.data
        source = item.copy or io.BytesIO(data.encode(errors="replace") if isinstance(data, str) else data)
        try:
            kept = await files.keep("download", owner_of(call.caller), source, name=name)
        except StoreError as error:
            # Not an error that says to try again, since that would do the work again.
            reference = faults.report("The store", error, with_traceback=False)
            raise ToolError(
                f"The work was done, but its file was not kept. Reference: {reference}."
            ) from None
        url = links.url(call.requester.headers, "files", kept.id)
        until = timestamp(time.time() + files.settings.file_retention_seconds)
        content.append(f"{name} has {kept.size:,} bytes. Give the user this link, good until {until}: {url}")
        content.append(Link(url, name, mime_type=kind, size=kept.size))
    return content
