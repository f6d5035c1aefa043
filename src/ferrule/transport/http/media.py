"""What the Accept and Content-Type headers say."""

import functools
import re
from typing import NamedTuple

from ferrule.transport.http.responses import Refusal

_REFUSED = re.compile(rb";\s*q=0(\.0*)?\s*(;|$)")
_CHARSET = re.compile(rb';\s*charset\s*=\s*"?([\w-]+)')
_OTHER_CHARSETS = {b"iso-8859-1", b"latin1", b"windows-1252", b"utf-16", b"utf-16le", b"utf-16be"}


class Accepts(NamedTuple):
    json: bool
    events: bool
    names_events: bool
    """A client that only says */*, like curl, is sent a stream only when there is something to put on it."""


@functools.lru_cache(maxsize=32)
def accepts(header: bytes) -> Accepts:
    ranges = {
        item.partition(b";")[0].strip(): not _REFUSED.search(item)
        for item in (header.lower().strip() or b"*/*").split(b",")
    }
    anything = ranges.get(b"*/*", False)
    return Accepts(
        json=ranges.get(b"application/json", ranges.get(b"application/*", anything)),
        events=ranges.get(b"text/event-stream", ranges.get(b"text/*", anything)),
        names_events=ranges.get(b"text/event-stream", False),
    )


def require_json(content_type: bytes) -> None:
    if content_type.partition(b";")[0].strip().lower() != b"application/json":
        raise Refusal(415, "Content-Type must be application/json.")


def as_utf8(body: bytes, content_type: bytes) -> bytes:
    """The body with no byte order mark, and out of the charset it declares. Unchanged if that fails."""
    declared = _CHARSET.search(content_type.lower())
    charset = declared[1].decode() if declared and declared[1] in _OTHER_CHARSETS else "utf-8"
    try:
        return body.decode(charset).removeprefix("\ufeff").encode()
    except UnicodeError:
        return body
