"""A slow network on loopback, between a client and one local port."""

import asyncio
import contextlib
import math
import socket
import threading


@contextlib.contextmanager
def slow_link(port, *, delay=0.0, bytes_per_second=math.inf):
    """Yield a port that leads to `port`. Replies come `delay` late, and share the bandwidth."""
    loop = asyncio.SelectorEventLoop()
    transports = set()
    busy_until = 0.0

    class Side(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            transports.add(transport)

        def connection_lost(self, _):
            transports.discard(self.transport)
            if other := getattr(self, "other", None):
                loop.call_later(delay + max(0, busy_until - loop.time()), other.transport.close)

    class ToServer(Side):
        def __init__(self, other):
            self.other = other

        def data_received(self, data):
            nonlocal busy_until
            busy_until = max(busy_until, loop.time()) + len(data) / bytes_per_second
            loop.call_at(busy_until + delay, self.other.transport.write, data)
            if len(data) > 10_000:
                self.transport.pause_reading()
                loop.call_at(busy_until, self.transport.resume_reading)

    class FromClient(Side):
        def connection_made(self, transport):
            super().connection_made(transport)
            transport.pause_reading()
            self.connecting = loop.create_task(self.connect())

        async def connect(self):
            _, self.other = await loop.create_connection(lambda: ToServer(self), "127.0.0.1", port)
            self.transport.resume_reading()

        def data_received(self, data):
            self.other.transport.write(data)

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = loop.run_until_complete(loop.create_server(FromClient, sock=listener))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield listener.getsockname()[1]
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        for transport in list(transports):
            transport.abort()
        loop.run_until_complete(asyncio.sleep(0.01))
        loop.close()
