"""Reads a request's body, within bounds, into one well-formed JSON-RPC message."""

import asyncio
import contextlib
import json
from typing import Any, cast

import pydantic_core
from mcp_types import HEADER_MISMATCH, PARSE_ERROR
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.catalog import clean_text
from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.settings import Settings
from ferrule.transport.http.media import as_utf8, require_json
from ferrule.transport.http.responses import Refusal, request_id, respond, unavailable
from ferrule.transport.http.timers import Timers

UPLOAD_SECONDS = 60

_SINGLE = (b"mcp-protocol-version", b"mcp-method", b"mcp-name", b"mcp-session-id")


class BodyReader:
    def __init__(self, settings: Settings) -> None:
        self._max_bytes = settings.max_request_bytes
        self._free_slots = settings.max_concurrent_requests
        self._timers = Timers(UPLOAD_SECONDS)

    async def read(self, state: HttpState, receive: Receive) -> bytes:
        declared = state.headers.get(b"content-length", b"").lstrip(b"0")[:20]
        if declared.isdigit() and int(declared) > self._max_bytes:
            raise self._too_large()
        task = cast("asyncio.Task[None]", asyncio.current_task())
        self._timers.set(task.cancel)
        try:
            part = await receive()
            if part["type"] == "http.request" and not part.get("more_body"):
                body: bytes = part.get("body", b"")
            else:
                body = await self._collect(part, receive)
        except asyncio.CancelledError:
            if self._timers.clear(task.cancel) or task.uncancel():
                raise
            text = f"The request body did not arrive within {UPLOAD_SECONDS} seconds."
            raise Refusal(408, text, (b"connection", b"close")) from None
        finally:
            self._timers.clear(task.cancel)
        if len(body) > self._max_bytes:
            raise self._too_large()
        return body

    async def _collect(self, part: Message, receive: Receive) -> bytes:
        if not self._free_slots:
            raise unavailable("Too many uploads are in progress (MCP_MAX_CONCURRENT_REQUESTS).")
        self._free_slots -= 1
        try:
            body = bytearray()
            while part["type"] == "http.request":
                body += part.get("body", b"")
                if len(body) > self._max_bytes or not part.get("more_body"):
                    return bytes(body)
                part = await receive()
            raise ClientDisconnect
        finally:
            self._free_slots += 1

    def _too_large(self) -> Refusal:
        return Refusal(413, f"The request body is over {self._max_bytes} bytes (MCP_MAX_REQUEST_BYTES).")


class MessageParser:
    """Sets `state.message`, and answers the refusals of the layers further in."""

    def __init__(self, app: ASGIApp, bodies: BodyReader) -> None:
        self._app = app
        self._bodies = bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state: HttpState = scope[HTTP_STATE]
        try:
            if scope["method"] == "POST":
                content_type = state.headers.get(b"content-type", b"")
                if content_type != b"application/json":
                    require_json(content_type)
                state.body = await self._bodies.read(state, receive)
                _parse(state, content_type)
            if len(state.headers) != len(scope["headers"]):
                _refuse_repeats(scope)
            await self._app(scope, receive, send)
        except Refusal as refusal:
            await refusal.send(state, send)
        except ClientDisconnect:
            # Nobody reads this, but a parent's middleware takes a missing response for a crash.
            await respond(send, 400)


def _parse(state: HttpState, content_type: bytes) -> None:
    try:
        message = pydantic_core.from_json(state.body, allow_inf_nan=False)
    except ValueError:
        message = _parse_again(state, content_type)
    if type(message) is not dict:
        raise Refusal(400, "The body must be one JSON-RPC message. Batches are not supported.")
    state.message = message
    if fault := _fault(message):
        raise Refusal(400, f"Not a JSON-RPC message: {fault}.")


def _parse_again(state: HttpState, content_type: bytes) -> Any:
    state.body = as_utf8(state.body, content_type)
    try:
        return pydantic_core.from_json(state.body, allow_inf_nan=False)
    except ValueError as error:
        # A laxer parser may still find the id, so that the client can tell which request failed.
        with contextlib.suppress(ValueError, RecursionError):
            message = json.loads(state.body.decode())
            state.message = {"method": "", "id": (found := request_id(message))}
            # JavaScript writes half a surrogate pair when text is cut inside an emoji. An id must stay exact.
            if not isinstance(found, str) or clean_text(found) == found:
                state.body = clean_text(json.dumps(message, ensure_ascii=False)).encode()
                return pydantic_core.from_json(state.body, allow_inf_nan=False)
        raise Refusal(400, f"Parse error: {error}.", code=PARSE_ERROR) from None


def _fault(message: dict[str, Any]) -> str | None:
    if message.get("jsonrpc") != "2.0":
        return 'jsonrpc must be "2.0"'
    if "method" in message:
        if type(message["method"]) is not str:
            return "method must be a string"
        params = message.get("params")
        if params is not None and type(params) is not dict:
            return "params must be an object"
        if "id" not in message or (message["id"] is None and message["method"].startswith("notifications/")):
            return None
    elif isinstance(error := message.get("error"), dict):
        if type(error.get("code")) is not int or type(error.get("message")) is not str:
            return "an error needs a code and a message"
        if message.get("id") is None:
            return None
    elif not isinstance(message.get("result"), dict):
        return "it needs a method, a result or an error"
    return None if type(message.get("id")) in (int, str) else "id must be a string or a whole number"


def _refuse_repeats(scope: Scope) -> None:
    """A reader of the first copy and a reader of the last would disagree."""
    names = [name for name, _ in scope["headers"]]
    for name in _SINGLE:
        if names.count(name) > 1:
            raise Refusal(400, f"The {name.decode()} header appears more than once.", code=HEADER_MISMATCH)
