"""Bytes to messages. No I/O."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pydantic_core
from mcp_types import (
    INVALID_REQUEST,
    PARSE_ERROR,
    ErrorData,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
    RequestId,
)

_EDGE = 256
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_METHOD = rb'"method"\s*:\s*"[\w/]+"'
_ID = rb'"id"\s*:\s*(-?[1-9]\d{0,17}|0|"[\w .:/-]*")'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:(?:%s|%s)\s*,\s*)*%s\s*," % (_VERSION, _METHOD, _ID))
_ID_LAST = re.compile(rb"[{,]\s*%s\s*(?:,\s*(?:%s|%s)\s*)*\}\s*$" % (_ID, _VERSION, _METHOD))
_ESCAPE = re.compile(rb"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2})|.)")


@dataclass(frozen=True, slots=True)
class Refusal:
    """What to answer to a line that is not a message."""

    code: int
    reason: str
    id: RequestId | None = None

    def reply(self) -> JSONRPCError:
        return JSONRPCError(jsonrpc="2.0", id=self.id, error=ErrorData(code=self.code, message=self.reason))


class Framer:
    """Splits a stream into lines and reads each. It holds no more than one line of `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._too_long = False

    def feed(self, chunk: bytes) -> Iterator[JSONRPCMessage | Refusal]:
        """An empty chunk is the end of the stream, which also ends a line."""
        *whole, rest = (chunk or b"\n").split(b"\n")
        for piece in whole:
            self._add(piece)
            line, too_long = bytes(self._line).removesuffix(b"\r"), self._too_long
            self._line, self._too_long = bytearray(), False
            if too_long or len(line) > self._limit:
                reason = f"The message is over the limit of {self._limit} bytes (MCP_MAX_REQUEST_BYTES)."
                yield Refusal(INVALID_REQUEST, reason, _id_at_an_edge(line))
            elif line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield _read(line)
        self._add(rest)

    def _add(self, piece: bytes) -> None:
        self._line += piece
        if len(self._line) > self._limit + len(b"\r"):
            self._too_long = True
            del self._line[_EDGE:-_EDGE]


def _read(line: bytes) -> JSONRPCMessage | Refusal:
    try:
        value = _decode(line)
    except ValueError as error:
        if b"\0" in line:
            return Refusal(PARSE_ERROR, "Parse error: the line has a zero byte. Send UTF-8, not UTF-16.")
        too_deep = "recursion limit" in str(error)
        return Refusal(PARSE_ERROR, f"Parse error: {error}.", _id_at_an_edge(line) if too_deep else None)
    if isinstance(value, list):
        return Refusal(INVALID_REQUEST, "Batches are not supported. Send one message a line.")
    if not isinstance(value, dict):
        return Refusal(INVALID_REQUEST, "A message must be a JSON object.")
    kind: type[JSONRPCMessage] = JSONRPCRequest if "id" in value else JSONRPCNotification
    if "method" not in value and ("result" in value or "error" in value):
        kind = JSONRPCError if "error" in value else JSONRPCResponse
    try:
        return kind.model_validate(value, by_name=False)
    except pydantic_core.ValidationError as error:
        problem = error.errors()[0]
        # The id of a response is one of ours: an answer under it would settle some request of the client's.
        known = value["id"] if kind is JSONRPCRequest and type(value["id"]) in (int, str) else None
        return Refusal(INVALID_REQUEST, f"Invalid message: {problem['loc'][0]}: {problem['msg']}.", known)


def _decode(line: bytes) -> object:
    try:
        return pydantic_core.from_json(line, allow_inf_nan=False)
    except ValueError:
        # JavaScript writes half a surrogate pair when text is cut inside an emoji.
        mended = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], line)
        return pydantic_core.from_json(mended, allow_inf_nan=False)


def _id_at_an_edge(line: bytes) -> RequestId | None:
    """The id of a request too big to parse, so that its sender hears why instead of timing out."""
    head, tail = line[:_EDGE], line[-_EDGE:]
    found = _ID_FIRST.match(head) or _ID_LAST.search(tail)
    if found is None or not re.search(_METHOD, head + tail):
        return None
    request_id: RequestId = pydantic_core.from_json(found[1])
    return request_id
