"""Carries the SDK's response to one request, in a form that the client takes.

A response goes out as JSON unless something precedes the result or the result is slow. A quick call
costs one alarm; only a slow one gets a task, which watches for a disconnect and sends keepalives.
"""

import asyncio
import contextlib
from typing import Any, Literal

import anyio
import pydantic_core
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.transport.http.media import accepts
from ferrule.transport.http.responses import JSON, SESSION, Header, Refusal, respond, unavailable

WATCH_SECONDS = 0.1
SLOW_SECONDS = 1.0
STALL_SECONDS = 30

_BOTH = b"application/json, text/event-stream"
_EVENTS: Header = (b"content-type", b"text/event-stream")
_STREAM_HEADERS = (_EVENTS, (b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no"))
_KEEPALIVE = b": keepalive\r\n\r\n"
_NOTIFICATION = b'event: message\r\ndata: {"jsonrpc":"2.0","method"'
_ENDED = unavailable("The request ended before it had a result. Send it again.")


def event(data: bytes) -> bytes:
    return b"event: message\r\ndata: %b\r\n\r\n" % data


def data_of(frame: bytes) -> bytes:
    """The SDK writes each event whole, with its data on one line."""
    return frame.partition(b"data: ")[2].rstrip()


def _is_stream(headers: list[Header]) -> bool:
    return dict(headers).get(_EVENTS[0], b"").startswith(_EVENTS[1])


class Reply:
    __slots__ = (
        "_accepts",
        "_body",
        "_cancel_scope",
        "_echo",
        "_keepalive",
        "_lock",
        "_message",
        "_receive",
        "_result",
        "_sdk_head",
        "_sdk_streams",
        "_send",
        "_state",
        "_watcher",
    )

    def __init__(self, scope: Scope, receive: Receive, send: Send, keepalive: float) -> None:
        state: HttpState = scope[HTTP_STATE]
        accept = state.headers.get(b"accept", b"")
        self._accepts = accepts(accept)
        if accept != _BOTH:
            if not self._accepts.json and not self._accepts.events:
                raise Refusal(406, "Accept must allow application/json or text/event-stream.")
            state.streams = self._accepts.events
        if accept != _BOTH or state.headers.get(b"content-type") != JSON[1]:
            others = (pair for pair in scope["headers"] if pair[0] not in (b"accept", b"content-type"))
            scope["headers"] = [*others, (b"accept", _BOTH), JSON]
        self._body: bytes | None = state.body
        self._message = state.message
        self._echo = state.echo
        self._receive = receive
        self._send = send
        self._keepalive = keepalive
        self._cancel_scope = anyio.CancelScope()
        self._state: Literal["waiting", "streaming", "ended"] = "waiting"
        self._sdk_head: Message | None = None
        self._sdk_streams = False
        self._result: bytes | None = None
        self._lock: asyncio.Lock | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            with self._cancel_scope:
                await app(scope, self._sdk_receive, self._sdk_send)
        finally:
            if self._watcher:
                self._watcher.cancel()
        if self._state != "ended":
            await self._finish()

    async def emit(self, data: bytes) -> None:
        """Send a message ahead of the result."""
        await self._write(event(data))

    def watch(self) -> None:
        self._watcher = asyncio.create_task(self._watch_connection())

    def cancel(self) -> None:
        self._cancel_scope.cancel()

    def on_shutdown(self) -> None:
        """The server is closing. A call runs on."""

    def _on_disconnect(self) -> None:
        """The client is gone, or has stopped reading."""
        self.cancel()

    @property
    def _ended(self) -> bool:
        return self._state == "ended"

    async def _sdk_receive(self) -> Message:
        if self._body is None:
            await self._disconnect()
            return {"type": "http.disconnect"}
        body, self._body = self._body, None
        return {"type": "http.request", "body": body}

    async def _disconnect(self) -> None:
        """The SDK hears of no disconnect: it is cancelled instead, so the connection has one reader."""
        await asyncio.get_running_loop().create_future()

    async def _sdk_send(self, message: Message) -> None:
        head = self._sdk_head
        if head is None:
            self._sdk_head = message
            self._sdk_streams = JSON not in message["headers"] and _is_stream(message["headers"])
            if self._sdk_streams and self._message is None:
                await self._write(b"")
            return
        body: bytes = message.get("body", b"")
        if self._sdk_streams:
            await self._relay(body)
        elif self._state == "streaming" or (body and not self._accepts.json and head["status"] == 200):
            await self._write(event(body), last=True)
        elif self._state == "waiting":
            self._state = "ended"
            head["headers"] = [*head["headers"], *self._echo]
            await self._send(head)
            await self._send(message)

    async def _relay(self, frame: bytes) -> None:
        # The SDK's own keepalives have a fixed interval.
        if not frame or frame.startswith(b":"):
            return
        if self._message is not None and not frame.startswith(_NOTIFICATION):
            data = data_of(frame)
            if "method" not in pydantic_core.from_json(data):
                # Held until the SDK has let go of the request, since the client may use the id again.
                self._result = data
                return
        if self._accepts.events:
            await self._write(frame)

    def _own_headers(self) -> list[Header]:
        from_sdk = self._sdk_head["headers"] if self._sdk_head else ()
        return [*self._echo, *(pair for pair in from_sdk if pair[0] == SESSION)]

    async def _write(self, chunk: bytes, *, last: bool = False) -> None:
        if self._state == "ended":
            return
        first = self._state == "waiting"
        self._state = "ended" if last else "streaming"
        self._lock = self._lock or asyncio.Lock()
        # Servers of ASGI 2.4 raise OSError once the client is gone.
        with anyio.move_on_after(STALL_SECONDS), contextlib.suppress(OSError):
            async with self._lock:
                if first:
                    headers = [*_STREAM_HEADERS, *self._own_headers()]
                    await self._send({"type": "http.response.start", "status": 200, "headers": headers})
                await self._send({"type": "http.response.body", "body": chunk, "more_body": not last})
            return
        self._state = "ended"
        self._on_disconnect()

    async def _watch_connection(self) -> None:
        message: dict[str, Any] = self._message or {}
        # The response to a handshake carries the session id in a header, which must wait for it.
        may_open = self._accepts.names_events and "id" in message and message.get("method") != "initialize"
        wait = SLOW_SECONDS - WATCH_SECONDS
        while not self._ended:
            try:
                async with asyncio.timeout(wait):
                    while (await self._receive())["type"] != "http.disconnect":
                        pass
            except TimeoutError:
                if may_open or self._state == "streaming":
                    await self._write(_KEEPALIVE)
                wait = self._keepalive
            else:
                # A server also reports a disconnect once the response is complete.
                if not self._ended:
                    self._on_disconnect()
                    return
        if self._lock is None:
            await asyncio.sleep(STALL_SECONDS)
            self.cancel()

    async def _finish(self) -> None:
        """Send the result that came on the SDK's stream, or else say that there is none."""
        body = self._result or _ENDED.body(self._message)
        if self._state == "streaming" or (self._result and not self._accepts.json):
            return await self._write(b"" if self._message is None else event(body), last=True)
        self._state = "ended"
        status, headers = (200, ()) if self._result else (_ENDED.status, _ENDED.headers)
        with anyio.move_on_after(STALL_SECONDS), contextlib.suppress(OSError):
            await respond(self._send, status, body, (JSON, *headers, *self._own_headers()))
        return None
