"""Bytes to messages. No I/O."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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

from ferrule.transport import json_text


@dataclass(frozen=True, slots=True)
class Refusal:
    """What to answer to a line that is not a message."""

    code: int
    reason: str
    id: RequestId | None = None

    def reply(self) -> JSONRPCError:
        """The error response."""
        return JSONRPCError(jsonrpc="2.0", id=self.id, error=ErrorData(code=self.code, message=self.reason))


class Framer:
    """Splits a stream into lines and reads each. It holds no more than one line of `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._too_long = False

    def feed(self, chunk: bytes) -> Iterator[JSONRPCMessage | Refusal | list[Any]]:
        """An empty chunk is the end of the stream, which also ends a line. A batch comes unchecked."""
        *whole, rest = (chunk or b"\n").split(b"\n")
        for piece in whole:
            self._add(piece)
            line, too_long = bytes(self._line).removesuffix(b"\r"), self._too_long
            self._line, self._too_long = bytearray(), False
            if too_long or len(line) > self._limit:
                reason = f"The message is over the limit of {self._limit} bytes (MCP_MAX_REQUEST_BYTES)."
                yield Refusal(INVALID_REQUEST, reason, json_text.id_of_unreadable(line))
            elif line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield _read(line)
        self._add(rest)

    def _add(self, piece: bytes) -> None:
        self._line += piece
        if len(self._line) > self._limit + len(b"\r"):
            self._too_long = True
            del self._line[json_text.EDGE_BYTES : -json_text.EDGE_BYTES]


def _read(line: bytes) -> JSONRPCMessage | Refusal | list[Any]:
    try:
        value, _ = json_text.parse(line)
    except ValueError as error:
        too_deep = "recursion limit" in str(error)
        return Refusal(PARSE_ERROR, str(error), json_text.id_of_unreadable(line) if too_deep else None)
    return value if isinstance(value, list) else as_message(value)


def as_message(value: object) -> JSONRPCMessage | Refusal:
    """Check that a value is a JSON-RPC message."""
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
