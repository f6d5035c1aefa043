"""Reads a request's body, within bounds, into well-formed JSON-RPC messages."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, cast

from mcp_types import HEADER_MISMATCH, PARSE_ERROR
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.protocol.methods import method_info
from ferrule.settings import Settings
from ferrule.transport import json_text
from ferrule.transport.http.batches import serve_batch
from ferrule.transport.http.eras import VERSION
from ferrule.transport.http.in_flight import InFlight
from ferrule.transport.http.reply import Reply
from ferrule.transport.http.responses import JSON, SESSION, Refusal, respond, unavailable
from ferrule.transport.http.timers import Timers

UPLOAD_SECONDS = 60

_SINGLE = (b"mcp-protocol-version", b"mcp-method", b"mcp-name", b"mcp-session-id")


class BodyReader:
    """Limits the size of a body, the time that it takes and the number that arrive at once."""

    def __init__(self, settings: Settings) -> None:
        self._max_bytes = settings.max_request_bytes
        self._free_slots = settings.max_concurrent_requests
        self._timers = Timers(UPLOAD_SECONDS)

    async def read(self, state: HttpState, receive: Receive) -> bytes:
        """The whole body, or a `Refusal`."""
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
    """Sets `state.message`, splits a batch, and answers the refusals of the layers further in.

    `session_version` gives the revision that a session agreed on.
    """

    def __init__(
        self,
        app: ASGIApp,
        bodies: BodyReader,
        settings: Settings,
        in_flight: InFlight,
        session_version: Callable[[str], str | None],
    ) -> None:
        self._app = app
        self._bodies = bodies
        self._settings = settings
        self._in_flight = in_flight
        self._session_version = session_version

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Parse the body, if there is one, and pass the request on."""
        state: HttpState = scope[HTTP_STATE]
        try:
            if scope["method"] == "POST":
                content_type = state.headers.get(b"content-type", b"")
                if content_type != JSON[1] and content_type.partition(b";")[0].strip().lower() != JSON[1]:
                    raise Refusal(415, "Content-Type must be application/json.")
                value = _parse(state, await self._bodies.read(state, receive))
                if type(value) is list:
                    return await self._serve_batch(value, scope, receive, send)
                _set_message(state, value)
            if len(state.headers) != len(scope["headers"]):
                _refuse_repeats(scope)
            await self._app(scope, receive, send)
        except Refusal as refusal:
            await refusal.send(state, send)
        except ClientDisconnect:
            # Nobody reads this, but a parent's middleware takes a missing response for a crash.
            await respond(send, 400)
        return None

    async def _serve_batch(self, batch: list[Any], scope: Scope, receive: Receive, send: Send) -> None:
        state: HttpState = scope[HTTP_STATE]
        _refuse_repeats(scope)
        if problem := json_text.batch_problem(batch, self._version(scope)):
            raise Refusal(400, problem)
        state.message = {"method": "", "id": None}
        reply = Reply(scope, receive, send, self._settings.subscription_keepalive_seconds)
        await self._in_flight.serve(
            reply, functools.partial(serve_batch, self._serve_member, batch), scope, None
        )

    async def _serve_member(self, value: Any, scope: Scope, receive: Receive, send: Send) -> None:
        state: HttpState = scope[HTTP_STATE]
        try:
            _set_message(state, value)
            if method_info(value.get("method")).handshake:
                raise Refusal(400, "The handshake cannot be part of a batch.")
            await self._app(scope, receive, send)
        except Refusal as refusal:
            await refusal.send(state, send)

    def _version(self, scope: Scope) -> str | None:
        if self._settings.protocol_era == "modern":
            return None
        headers: dict[bytes, bytes] = scope[HTTP_STATE].headers
        session = headers.get(SESSION, b"").decode("latin-1")
        agreed = self._session_version(session or QueryParams(scope["query_string"]).get("session_id", ""))
        # The specification says to take a request with no version header for this revision.
        return agreed or headers.get(VERSION, b"").decode("latin-1") or json_text.BATCH_VERSION


def _parse(state: HttpState, body: bytes) -> Any:
    try:
        value, state.body = json_text.parse(body)
    except ValueError as error:
        state.message = {"method": "", "id": json_text.id_of_unreadable(body)}
        raise Refusal(400, str(error), code=PARSE_ERROR) from None
    return value


def _set_message(state: HttpState, value: Any) -> None:
    if type(value) is not dict:
        raise Refusal(400, "The body must be one JSON-RPC message.")
    state.message = value
    if fault := _fault(value):
        raise Refusal(400, f"Not a JSON-RPC message: {fault}.")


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
