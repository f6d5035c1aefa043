"""Reads the JSON of a message, the same way on both transports."""

import codecs
import contextlib
import re
from typing import Any

import pydantic_core

BATCH_VERSION = "2025-03-26"
"""The one revision that has batches."""
MAX_BATCH = 100
EDGE_BYTES = 192
"""How much of each end of an unreadable request is parsed for its id: less than the parser's depth limit."""

_ESCAPE = re.compile(rb"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2})|.)")


def parse(text: bytes) -> tuple[Any, bytes]:
    """The value, and the cleaned text that it came from. Raises `ValueError` with the cause."""
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False), text
    except ValueError:
        # JavaScript writes half a surrogate pair when text is cut inside an emoji.
        text = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], text)
        text = text.removeprefix(codecs.BOM_UTF8)
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False), text
    except ValueError as error:
        hint = " Send UTF-8, not UTF-16." if b"\0" in text else ""
        hint = hint or (" Send UTF-8." if "unicode" in str(error) else "")
        raise ValueError(f"Parse error: {error}.{hint}") from None


def id_of_unreadable(text: bytes) -> str | int | None:
    """The id of a request that is too long, too deep or malformed, so that its sender hears why.

    Clients write the id before or after the parameters, so only the members at each end are parsed.
    """
    members: dict[str, Any] = {}
    with contextlib.suppress(ValueError, TypeError):
        members |= pydantic_core.from_json(text[:EDGE_BYTES].rpartition(b",")[0], allow_partial=True)
    tail = text[-EDGE_BYTES:]
    while tail := tail.partition(b",")[2]:
        with contextlib.suppress(ValueError):
            members |= pydantic_core.from_json(b"{" + tail)
    found = members.get("id")
    return found if "method" in members and type(found) in (str, int) else None


def batch_problem(batch: list[Any], version: str | None) -> str | None:
    """Why a batch cannot be served to a client of this revision, or None."""
    if version != BATCH_VERSION:
        return f"Batches are only for MCP {BATCH_VERSION}. Send one JSON-RPC message at a time."
    return None if 0 < len(batch) <= MAX_BATCH else f"Batches take 1 to {MAX_BATCH} messages."
