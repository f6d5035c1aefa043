"""Serves pages on a loopback port of their own, for a process that has no HTTP server."""

import asyncio
import contextlib
import contextvars
import socket
from collections.abc import Iterable, Iterator

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Route


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the process."""
        yield


class LoopbackServer:
    """Listens from the moment it is made, on the running event loop. Each route limits its own body."""

    def __init__(self, routes: Iterable[Route], port: int = 0) -> None:
        listener = socket.create_server(("127.0.0.1", port))
        # Without this, each page's body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
        app = Starlette(routes=list(routes), middleware=[hosts])
        config = uvicorn.Config(
            app, ws="none", lifespan="off", log_config=None, access_log=False, timeout_graceful_shutdown=1
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]), context=contextvars.Context())

    async def close(self) -> None:
        """Stop listening, and give the requests under way a second."""
        self._server.should_exit = True
        await self._serving
