"""Carries the SDK's response to one request, in a form that the client takes.

A response is JSON unless a message precedes the result, because clients cap the size of an event. A quick
call costs one timer. Only a slow one gets a task, which watches for a disconnect and sends keepalives:
comments on an event stream, and otherwise whitespace in front of the JSON.
"""

import asyncio
import contextlib
import functools
import re
from typing import Any, Literal, NamedTuple

import anyio
import pydantic_core
from mcp_types import MISSING_REQUIRED_CLIENT_CAPABILITY
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.protocol.inspector import asks_for_updates
from ferrule.protocol.methods import method_info
from ferrule.transport.http.eras import HANDSHAKE, VERSION
from ferrule.transport.http.responses import JSON, SESSION, Header, Refusal, respond, unavailable

WATCH_SECONDS = 0.1
STALL_SECONDS = 30

_BOTH = b"application/json, text/event-stream"
_EVENTS: Header = (b"content-type", b"text/event-stream")
# Before Starlette 1.4, a parent's GZipMiddleware holds the keepalives back unless an encoding is named.
_SPACED_JSON = (JSON, (b"content-encoding", b"identity"))
_UNBUFFERED = ((b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no"))
_REFUSED = re.compile(rb";\s*q=0(\.0*)?\s*(;|$)")
_ASKABLE = frozenset({"elicitation", "sampling", "roots"})
_KEEPALIVE = b": keepalive\r\n\r\n"
_NOTIFICATION = b'event: message\r\ndata: {"jsonrpc":"2.0","method"'
_ENDED = unavailable("The request ended before it had a result. Send it again.")


class _Accepts(NamedTuple):
    json: bool
    events: bool


@functools.lru_cache(maxsize=32)
def _read_accept(header: bytes) -> _Accepts:
    ranges = {
        item.partition(b";")[0].strip(): not _REFUSED.search(item)
        for item in (header.lower().strip() or b"*/*").split(b",")
    }
    anything = ranges.get(b"*/*", False)
    return _Accepts(
        json=ranges.get(b"application/json", ranges.get(b"application/*", anything)),
        events=ranges.get(b"text/event-stream", ranges.get(b"text/*", anything)),
    )


def event(data: bytes) -> bytes:
    """One message as an event."""
    return b"event: message\r\ndata: %b\r\n\r\n" % data


def data_of(frame: bytes) -> bytes:
    """The SDK writes each event whole, with its data on one line."""
    return frame.partition(b"data: ")[2].rstrip()


def _is_stream(headers: list[Header]) -> bool:
    return dict(headers).get(_EVENTS[0], b"").startswith(_EVENTS[1])


class Reply:
    """The response to one request."""

    __slots__ = (
        "_accepts",
        "_body",
        "_cancel_scope",
        "_http",
        "_keepalive",
        "_lock",
        "_message",
        "_phase",
        "_receive",
        "_result",
        "_sdk_head",
        "_sdk_streams",
        "_send",
        "_status",
        "_unsent_head",
        "_watcher",
    )

    def __init__(self, scope: Scope, receive: Receive, send: Send, keepalive: float) -> None:
        state: HttpState = scope[HTTP_STATE]
        accept = state.headers.get(b"accept", b"")
        self._accepts = _read_accept(accept)
        if accept != _BOTH:
            if not self._accepts.json and not self._accepts.events:
                raise Refusal(406, "Accept must allow application/json or text/event-stream.")
            state.streams = self._accepts.events
        if accept != _BOTH or state.headers.get(b"content-type") != JSON[1]:
            others = (pair for pair in scope["headers"] if pair[0] not in (b"accept", b"content-type"))
            scope["headers"] = [*others, (b"accept", _BOTH), JSON]
        self._body: bytes | None = state.body
        self._message = state.message
        self._http = state
        self._receive = receive
        self._send = send
        self._keepalive = keepalive
        self._cancel_scope = anyio.CancelScope()
        self._phase: Literal["waiting", "json", "streaming", "ended"] = "waiting"
        self._sdk_head: Message | None = None
        self._unsent_head: Message | None = None
        self._sdk_streams = False
        self._result: bytes | None = None
        self._status = 200
        self._lock: asyncio.Lock | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        """Run the SDK's ASGI app, and see that the response ends."""
        try:
            with self._cancel_scope:
                await app(scope, self._sdk_receive, self._sdk_send)
        finally:
            if self._watcher:
                self._watcher.cancel()
        if self._phase != "ended":
            await self._finish()

    async def emit(self, data: bytes) -> None:
        """Send a message ahead of the result."""
        if self._phase != "json":
            await self._write(event(data))

    def watch(self) -> None:
        """Start to watch for a disconnect and to send keepalives."""
        self._watcher = asyncio.create_task(self._watch_connection())

    def cancel(self) -> None:
        """Stop the call."""
        self._cancel_scope.cancel()

    def on_shutdown(self) -> None:
        """The server is closing. A call runs on."""

    def _on_disconnect(self) -> None:
        """The client is gone, or has stopped reading."""
        self.cancel()

    @property
    def sends_events(self) -> bool:
        """Whether a result that is ready now would go as an event."""
        return self._phase == "streaming" or not self._accepts.json

    @property
    def _ended(self) -> bool:
        return self._phase == "ended"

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
        elif self._phase == "json":
            await self._write(body, last=True)
        elif self._phase == "streaming" or (body and not self._accepts.json and head["status"] == 200):
            await self._write(event(body), last=True)
        elif self._phase == "waiting":
            self._phase = "ended"
            head["headers"] = [*head["headers"], *self._http.echo]
            await self._send(head)
            await self._send(message)

    async def _relay(self, frame: bytes) -> None:
        # The SDK's own keepalives have a fixed interval.
        if not frame or frame.startswith(b":"):
            return
        if self._message is not None and not frame.startswith(_NOTIFICATION):
            data = data_of(frame)
            if "method" not in (response := pydantic_core.from_json(data)):
                lacks = response.get("error", {}).get("code") == MISSING_REQUIRED_CLIENT_CAPABILITY
                self._status = 400 if lacks and self._http.headers.get(VERSION) not in HANDSHAKE else 200
                # Held until the SDK has let go of the request, since the client may use the id again.
                self._result = data
                return
        if self._accepts.events and self._phase != "json":
            await self._write(frame)

    def _own_headers(self) -> list[Header]:
        from_sdk = self._sdk_head["headers"] if self._sdk_head else ()
        return [*self._http.echo, *(pair for pair in from_sdk if pair[0] == SESSION)]

    async def _write(self, chunk: bytes, *, last: bool = False, as_json: bool = False) -> None:
        if self._phase == "ended":
            return
        if self._phase == "waiting":
            self._phase = "json" if as_json else "streaming"
            headers = [*(_SPACED_JSON if as_json else (_EVENTS,)), *_UNBUFFERED, *self._own_headers()]
            self._unsent_head = {"type": "http.response.start", "status": 200, "headers": headers}
        if last:
            self._phase = "ended"
        self._lock = self._lock or asyncio.Lock()
        try:
            async with asyncio.timeout(STALL_SECONDS), self._lock:
                # The handler that wrote first may have been cancelled before the head was out.
                if self._unsent_head is not None:
                    await self._send(self._unsent_head)
                    self._unsent_head = None
                await self._send({"type": "http.response.body", "body": chunk, "more_body": not last})
        except OSError:  # The timeout is one, and servers of ASGI 2.4 raise one once the client is gone.
            self._phase = "ended"
            self._on_disconnect()

    async def _keep_alive(self) -> None:
        """The first keepalive fixes the form of the response, so it opens a stream if one may be needed."""
        message: dict[str, Any] = self._message or {}
        if self._phase == "waiting":
            method, state = method_info(message.get("method")), self._http
            # The response to a handshake carries the session id in a header, which must wait for it.
            if "id" not in message or method.handshake:
                return
            askable = not _ASKABLE.isdisjoint(state.capabilities or ())
            awaited = askable or method.stream or asks_for_updates(message.get("params") or {})
            as_json = self._accepts.json and not (state.may_emit and state.streams and awaited)
        else:
            as_json = self._phase == "json"
        await self._write(b"\n" if as_json else _KEEPALIVE, as_json=as_json)

    async def _watch_connection(self) -> None:
        while not self._ended:
            try:
                async with asyncio.timeout(self._keepalive):
                    while (await self._receive())["type"] != "http.disconnect":
                        # A parent's middleware that has read the body may replay it for ever, with no wait.
                        await asyncio.sleep(WATCH_SECONDS)
            except TimeoutError:
                await self._keep_alive()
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
        if self._phase == "json":
            return await self._write(body, last=True)
        if self._phase == "streaming" or (self._result and self._status == 200 and not self._accepts.json):
            return await self._write(b"" if self._message is None else event(body), last=True)
        self._phase = "ended"
        status, headers = (self._status, ()) if self._result else (_ENDED.status, _ENDED.headers)
        with anyio.move_on_after(STALL_SECONDS), contextlib.suppress(OSError):
            await respond(self._send, status, body, (JSON, *headers, *self._own_headers()))
        return None
