"""What uvicorn and uvloop lack: limits on a request's headers, joined writes, and accepting in batches."""

import asyncio
import math
import socket
from collections.abc import Callable
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 1024
_BATCH = 64
_MAX_JOINED_BYTES = 64 * 1024

_REASON = b"The request line and headers are over the limit of %d bytes.\n" % MAX_HEADER_BYTES
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
    b"content-type: text/plain\r\ncontent-length: %d\r\n\r\n%b" % (len(_REASON), _REASON)
)


class _JoinedWrites:
    """Sends a response's head with its body. uvicorn would use a system call and a packet for each."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._head = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def close(self) -> None:
        """Close once all is sent."""
        self._flush()
        self._transport.close()

    def write(self, data: bytes) -> None:
        """Hold a head back until the next write, or else the next turn of the loop."""
        if not self._head and data[:13] == b"HTTP/1.1 200 " and data[-4:] == b"\r\n\r\n":
            self._head = data
            self._loop.call_soon(self._flush)
            return
        if len(data) > _MAX_JOINED_BYTES:
            self._flush()
        head, self._head = self._head, b""
        self._transport.write(head + data if head else data)

    def _flush(self) -> None:
        head, self._head = self._head, b""
        if head and not self._transport.is_closing():
            self._transport.write(head)


class HeaderLimitProtocol(HttpToolsProtocol):
    """Limits the size of a request's headers, the time they take, and the wait for a client to read."""

    _room: int | None = MAX_HEADER_BYTES
    """How many more bytes the next request's headers may have, or None while a body is read."""
    _timer: asyncio.TimerHandle | None = None
    _stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast("asyncio.Transport", _JoinedWrites(transport, self.loop))
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._stop_stall_timer()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._abort_if_stalled(math.inf)

    def resume_writing(self) -> None:
        self._stop_stall_timer()
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # Stops uvicorn's idle timer.
        while data and not self.transport.is_closing():
            size = len(data)
            if self._room is not None:
                size = min(size, self._room)
                self._room -= size
            data = self._parse(data, size)
            if self._room == 0 and not self.transport.is_closing():
                self.transport.write(_TOO_LARGE)
                self.transport.close()
        # uvicorn stops its own timer at the first byte, and starts it again only after a response.
        if self._timer is None and self._is_idle():
            self._start_timer()

    def on_headers_complete(self) -> None:
        self._room = None
        self._stop_timer()
        if not self._offers_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._room = MAX_HEADER_BYTES
        if not self._offers_upgrade():
            super().on_message_complete()

    def _parse(self, data: bytes, size: int) -> bytes:
        """Give the parser the first `size` bytes, and return what is left for it."""
        try:
            self.parser.feed_data(data[:size])
        except HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except HttpParserUpgrade as head_end:
            return self._without_upgrade(data[head_end.args[0] :]) if self._offers_upgrade() else b""
        return data[size:]

    def _offers_upgrade(self) -> bool:
        """Java's client and `curl --http2` offer h2c with each POST, whose body the parser then skips."""
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _without_upgrade(self, rest: bytes) -> bytes:
        """The request again, for a new parser."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        self.parser = HttpRequestParser(self)
        fields = b"".join(b"%b: %b\r\n" % pair for pair in self.headers if pair[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, fields, rest)

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _abort_if_stalled(self, before: float) -> None:
        """A close waits for the client to read, so one that never does would keep its response in memory."""
        if (unsent := self.transport.get_write_buffer_size()) >= before:
            self.transport.abort()
        else:
            self._stall = self.loop.call_later(self.timeout_keep_alive, self._abort_if_stalled, unsent)

    def _stop_stall_timer(self) -> None:
        if self._stall is not None:
            self._stall.cancel()

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete


class BatchAcceptor:
    """Accepts waiting connections in batches.

    uvloop accepts one connection for each turn of the loop. On a busy server, new clients would queue in the
    kernel for seconds, where neither an answer nor a 503 can reach them.
    """

    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._loop = asyncio.get_running_loop()
        self._protocol = protocol
        self._connecting: set[asyncio.Task[None]] = set()
        # The loop has its own reader on the listener, and takes only one for each descriptor.
        self._socket = listener.dup()
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._accept)

    def close(self) -> None:
        """Stop accepting. The listener stays open."""
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _accept(self) -> None:
        for _ in range(_BATCH):
            try:
                client, _address = self._socket.accept()
            except OSError:
                # Nobody is waiting, or descriptors ran out, which the loop's own reader deals with.
                return
            task = self._loop.create_task(self._connect(client))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)

    async def _connect(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, client)
        except OSError:
            client.close()
