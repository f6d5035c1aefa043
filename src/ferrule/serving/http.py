"""The HTTP server: a socket, and uvicorn on it."""

import asyncio
import contextlib
import errno
import logging
import math
import os
import socket
import sys
from collections.abc import AsyncIterator, Iterator

import uvicorn

from ferrule.errors import SettingsError
from ferrule.runtime import Runtime
from ferrule.serving.connections import BatchAcceptor, HeaderLimitProtocol
from ferrule.settings import Settings

logger = logging.getLogger("ferrule.serving")

BACKLOG = 4096
# Longer than the minute for which balancers keep an idle connection: if we closed first, they would see 502s.
KEEP_ALIVE_SECONDS = 75
_SPARE_DESCRIPTORS = 256


def bind(settings: Settings) -> socket.socket:
    """Bind before anything starts, so that a port in use costs nothing and port 0 is known early."""
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            raise SettingsError(
                f"Port {port} on {host} is in use. Stop what uses it, or choose another with --port or PORT."
            ) from None
        reason = os.strerror(number) if number and number > 0 else "no such address"
        raise SettingsError(f"Cannot listen on {host} port {port}: {reason}. Check HOST and PORT.") from None
    # Accepted sockets inherit this. The standard event loop would leave it off for a socket made this way.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def raise_descriptor_limit(settings: Settings) -> None:
    """Each stream is a socket, and the usual soft limit is 256 or 1,024 of them."""
    if sys.platform == "win32":
        return
    import resource

    streams = settings.subscription_max_streams
    if settings.protocol_era == "legacy":
        streams = max(streams, settings.max_sessions)
    needed = streams + settings.max_concurrent_requests + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    # Idle connections count too, so take what is allowed. macOS refuses more than 10,240 on some releases.
    for wanted in (max(needed, 65_536), needed, 10_240):
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            soft = max(soft, wanted)
            break
    if soft < needed:
        logger.warning(
            "Only %d files can be open, and %d streams need %d. Raise ulimit -n.", soft, streams, needed
        )


class HttpServer(uvicorn.Server):
    """uvicorn on a socket that is already bound, stopped by the runtime and not by signals."""

    def __init__(self, config: uvicorn.Config, runtime: Runtime, listener: socket.socket) -> None:
        super().__init__(config)
        self._runtime = runtime
        self._listener = listener
        self._acceptor: BatchAcceptor | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # The standard loops take a batch by themselves.
        if not isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop):
            self._acceptor = BatchAcceptor(
                self._listener,
                lambda: HeaderLimitProtocol(self.config, self.server_state, self.lifespan.state),
            )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._acceptor is not None:
            self._acceptor.close()
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the process, which may be serving stdio too."""
        yield

    async def serve_until_closing(self) -> None:
        """Serve until the runtime begins to shut down, and then until the connections have ended."""
        serving = asyncio.create_task(self.serve([self._listener]))
        closing = asyncio.create_task(self._runtime.closing.wait())
        await asyncio.wait([serving, closing], return_when=asyncio.FIRST_COMPLETED)
        closing.cancel()
        self.should_exit = True
        await serving


@contextlib.asynccontextmanager
async def listening(runtime: Runtime, listener: socket.socket) -> AsyncIterator[HttpServer]:
    """The server for `runtime`, with its HTTP transports started."""
    from ferrule.replica import Replica

    app = Replica(runtime)
    config = uvicorn.Config(
        app,
        http=HeaderLimitProtocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        server_header=False,
        # Only the rate limit looks at a client's address.
        proxy_headers=runtime.settings.auth.rate_limit is not None,
        workers=1,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        # The app answers unfinished calls with an error when the grace ends. Leave it time to.
        timeout_graceful_shutdown=math.ceil(runtime.settings.shutdown_grace_seconds) + 1,
    )
    async with app.serving():
        yield HttpServer(config, runtime, listener)
