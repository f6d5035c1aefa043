"""The responses that the layers write themselves."""

import json
from collections.abc import Iterable
from typing import Any

from mcp_types import INVALID_REQUEST
from starlette.types import Send

from ferrule.errors import LIMIT_REACHED
from ferrule.protocol.http_state import HttpState

Header = tuple[bytes, bytes]

JSON: Header = (b"content-type", b"application/json")
RETRY: Header = (b"retry-after", b"1")
SESSION = b"mcp-session-id"

_ENCODER = json.JSONEncoder(separators=(",", ":"))


async def respond(send: Send, status: int, body: bytes = b"", headers: Iterable[Header] = ()) -> None:
    """Send a whole response."""
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [length, *headers]})
    await send({"type": "http.response.body", "body": body})


def encode(value: object) -> bytes:
    """Compact JSON."""
    return _ENCODER.encode(value).encode()


def request_id(message: object) -> str | int | None:
    """The id to answer with. The id of a posted response is ours, not the client's."""
    found = message.get("id") if isinstance(message, dict) and "method" in message else None
    return found if type(found) in (str, int) else None


class Refusal(Exception):
    """An HTTP error with a JSON-RPC body. A layer may raise it until the response has begun."""

    def __init__(
        self,
        status: int,
        text: str,
        *headers: Header,
        code: int = INVALID_REQUEST,
        data: Any = None,
    ) -> None:
        self.status = status
        self.headers = headers
        self.error = {"code": code, "message": text} | ({} if data is None else {"data": data})

    def body(self, message: object) -> bytes:
        """The error as a response to `message`."""
        return encode({"jsonrpc": "2.0", "id": request_id(message), "error": self.error})

    async def send(self, state: HttpState, send: Send) -> None:
        """Send it as the whole response."""
        await respond(send, self.status, self.body(state.message), (JSON, *self.headers, *state.echo))


def not_allowed(methods: str) -> Refusal:
    """405, with the methods that are allowed."""
    return Refusal(405, f"Method not allowed. Use {methods}.", (b"allow", methods.encode()))


def unavailable(text: str, code: int = LIMIT_REACHED) -> Refusal:
    """503, for a request that may be sent again."""
    return Refusal(503, text, RETRY, code=code, data={"retryable": True})
