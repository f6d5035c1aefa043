"""Bytes that are kept in the store for a while, in pieces, so that any replica can stream them."""

import asyncio
import base64
import dataclasses
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, BinaryIO, NamedTuple

from ferrule.errors import ToolError
from ferrule.runs.journal import digest
from ferrule.settings import Settings
from ferrule.store import Store

PIECE_BYTES = 256 * 1024
CALLERS_AT_THEIR_LIMIT = 10
"""The app keeps this many times what one caller may."""

_SPACE = "files"
# The pieces outlast the file's own record, so that a download that has begun can end.
_MARGIN_SECONDS = 3600


class StoredFile(NamedTuple):
    """What is known of a kept file."""

    id: str
    """128 secret bits."""
    owner: str
    size: int
    details: dict[str, Any]


class NoRoom(ToolError):
    """A file is over the limit, or its owner or the app has kept too much lately."""


@dataclasses.dataclass
class FileStore:
    """Each kind of file is apart from the others, so that an id is good for one purpose."""

    settings: Settings
    store: Callable[[], Awaitable[Store]]

    def check_size(self, size: int) -> None:
        """Raise `NoRoom` for a file that is too large."""
        if size > (limit := self.settings.max_file_bytes):
            raise NoRoom(f"The file is over {limit:,} bytes (MCP_MAX_FILE_BYTES).")

    async def keep(self, kind: str, owner: str, source: BinaryIO, **details: Any) -> StoredFile:
        """Copy all of `source`. The file exists only once it is whole."""
        self.check_size(size := source.seek(0, 2))
        source.seek(0)
        store, ttl = await self.store(), self.settings.file_retention_seconds
        kept = StoredFile(secrets.token_hex(16), owner, size, details)
        allowance = self.settings.max_kept_bytes_per_caller // PIECE_BYTES
        for number in range(_pieces(size)):
            own = await store.increment(_SPACE, f"kept:{digest(owner)}", ttl)
            if (
                own > allowance
                or await store.increment(_SPACE, "kept", ttl) > allowance * CALLERS_AT_THEIR_LIMIT
            ):
                raise NoRoom("The server keeps no more files for now (MCP_MAX_KEPT_BYTES_PER_CALLER).")
            piece = base64.b64encode(await asyncio.to_thread(source.read, PIECE_BYTES)).decode()
            await store.add(_SPACE, f"{kept.id}:{number}", piece, ttl + _MARGIN_SECONDS)
        await store.add(_SPACE, f"{kind}:{kept.id}", json.dumps(kept), ttl)
        return kept

    async def find(self, kind: str, file_id: str) -> StoredFile | None:
        """None if it has expired, or never was."""
        if len(file_id) != 32 or not (file_id.isascii() and file_id.isalnum()):
            return None
        text = await (await self.store()).get(_SPACE, f"{kind}:{file_id}")
        return None if text is None else StoredFile(*json.loads(text))

    async def read(self, file_id: str, size: int) -> AsyncIterator[bytes]:
        """The file's bytes, a piece at a time."""
        store = await self.store()
        for number in range(_pieces(size)):
            if (piece := await store.get(_SPACE, f"{file_id}:{number}")) is None:
                raise ToolError("The file has expired (MCP_FILE_RETENTION_SECONDS).")
            yield base64.b64decode(piece)
            # A store may answer without waiting, and a long file must not hold the event loop.
            await asyncio.sleep(0)


def _pieces(size: int) -> int:
    return max(-(-size // PIECE_BYTES), 1)
