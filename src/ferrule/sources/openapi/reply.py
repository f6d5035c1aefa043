"""Turns an HTTP reply into a tool's value or error. It is never checked against the document."""

import contextlib
import email.utils
import http.client
import math
import re
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic_core import from_json

from ferrule.catalog import Audio, File, Image, Result
from ferrule.catalog.content import BINARY
from ferrule.catalog.json_values import MAX_DEPTH
from ferrule.errors import ArgumentError, ToolError

MAX_REPLY_BYTES = 32 * 2**20
MAX_ERROR_CHARACTERS = 8_000
KEPT_HEADERS = ("content-type", "location", "link", "retry-after")

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_CHARSET = re.compile(r'charset="?([\w-]+)', re.IGNORECASE)


class Reply(NamedTuple):
    """`headers` has those of `KEPT_HEADERS` that came."""

    status: int
    headers: dict[str, str]
    body: bytes


def kept_headers(given: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The headers of a `Reply`. `Link` is a list, which may come on several lines."""
    kept: dict[str, str] = {}
    for spelling, value in given:
        if (name := spelling.lower()) in KEPT_HEADERS:
            kept[name] = f"{kept[name]}, {value}" if name == "link" and name in kept else value
    return kept


def too_large(status: int) -> ToolError:
    """The error for a reply that is over the limit."""
    return ToolError(f"The API answered {_status(status)}, with over {MAX_REPLY_BYTES // 2**20} MiB.")


def raise_for_status(reply: Reply) -> None:
    """Raise a `ToolError` with the status, the delay that the API asks for, and the body."""
    if 200 <= reply.status < 300 or reply.status == 304:
        return
    message = f"{_status(reply.status)}."
    if (delay := _delay(reply.headers.get("retry-after", ""))) is not None:
        message += f" Try again in {delay} seconds."
    if "location" in reply.headers:
        message += f" Location: {reply.headers['location']}"
    text = _decoded(reply)
    if text is None:
        text = f"({len(reply.body)} bytes of {reply.headers.get('content-type', BINARY)})"
    cut = "…" if len(text) > MAX_ERROR_CHARACTERS else ""
    kind = ArgumentError if reply.status in (400, 422) else ToolError
    raise kind(f"{message}\n{text[:MAX_ERROR_CHARACTERS]}{cut}".strip())


def value_of(reply: Reply) -> Any:
    """JSON as data, other text as text, and the rest as a picture, a sound or a file."""
    notes = [
        f"{name.title()}: {reply.headers[name]}" for name in ("location", "link") if name in reply.headers
    ]
    media_type = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
    value: Any = (
        _decoded(reply) if not media_type.startswith(("audio/", "application/pdf", *_IMAGES)) else None
    )
    if not reply.body or (value is not None and not value.strip()):
        return "\n".join([f"{_status(reply.status)}, with no body.", *notes])
    if value is None:
        if media_type in _IMAGES or media_type.startswith("audio/"):
            value = (Image if media_type in _IMAGES else Audio)(reply.body, media_type)
        else:
            value = File(reply.body, mime_type=media_type or BINARY)
    elif "json" in media_type or value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            data = from_json(value, allow_inf_nan=False)
            if data not in (None, "") and _fits_a_result(data):
                return Result([value, *notes], data) if notes else data
    return Result([value, *notes]) if notes else value


def _fits_a_result(data: Any) -> bool:
    """Not if it is too deep, or holds a number that is too large for a float. It then goes as text."""
    level = [data]
    for _ in range(MAX_DEPTH - 1):
        if any(type(item) is float and math.isinf(item) for item in level):
            return False
        level = [
            inner
            for item in level
            if isinstance(item, dict | list)
            for inner in (item.values() if isinstance(item, dict) else item)
            if type(inner) is not str
        ]
        if not level:
            return True
    return False


def _decoded(reply: Reply) -> str | None:
    """The body as text, or None if it is not text."""
    declared = reply.headers.get("content-type", "").lower()
    charset = found[1] if (found := _CHARSET.search(declared)) else "utf-8"
    try:
        text = reply.body.decode(charset).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        is_text = declared.startswith("text/") or "json" in declared or re.search(r"[/+]xml\b", declared)
        return reply.body.decode(errors="replace") if is_text else None
    return None if "\0" in text else text


def _status(status: int) -> str:
    return f"HTTP {status} {http.client.responses.get(status, '')}".strip()


def _delay(retry_after: str) -> int | None:
    """`Retry-After` holds seconds or a date."""
    with contextlib.suppress(ValueError, OverflowError):
        return max(0, math.ceil(float(retry_after)))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0, math.ceil(email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()))
    return None
