"""Sends requests over the network, on connections that are kept.

With aiohttp, since a request through httpx2 takes over five times the CPU.
"""

import asyncio
import functools
import urllib.request
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from ferrule.errors import ToolError
from ferrule.sources.openapi.operations import READS
from ferrule.sources.openapi.reply import MAX_REPLY_BYTES, Reply, kept_headers, too_large
from ferrule.sources.openapi.request import Request

if TYPE_CHECKING:
    import aiohttp

MAX_CONNECTIONS = 256
# Under the 5 seconds after which uvicorn and Node.js close a connection: a write is not sent twice.
_IDLE_SECONDS = 4


class Network:
    """One pool of connections for each event loop that serves the module."""

    def __init__(self) -> None:
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}

    async def lifespan(self) -> AsyncIterator[None]:
        """Close this loop's connections at shutdown."""
        try:
            yield
        finally:
            if session := self._sessions.pop(asyncio.get_running_loop(), None):
                await session.close()

    async def send(self, origin: str, request: Request) -> Reply:
        """One exchange. It follows no redirect, and keeps no cookie: callers share the pool."""
        import aiohttp
        from yarl import URL

        loop = asyncio.get_running_loop()
        if (session := self._sessions.get(loop)) is None:
            session = self._sessions[loop] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS, keepalive_timeout=_IDLE_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                max_field_size=2**16,
            )
        try:
            async with session.request(
                request.method,
                URL(origin + request.target, encoded=True),
                headers=request.headers,
                data=request.body,
                allow_redirects=False,
                skip_auto_headers=None if request.body or request.method == "GET" else ("content-type",),
                proxy=_proxy_for(origin),
                middlewares=() if request.method in READS else (_send_once,),
            ) as response:
                body = bytearray()
                while chunk := await response.content.readany():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise too_large(response.status)
                return Reply(response.status, kept_headers(response.headers.items()), bytes(body))
        except aiohttp.ClientConnectorError as error:
            raise ToolError(f"The API cannot be reached, so nothing was sent: {error}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _failed(error) from None


async def _send_once(
    request: "aiohttp.ClientRequest", send: "aiohttp.ClientHandlerType"
) -> "aiohttp.ClientResponse":
    """aiohttp would send a PUT or a DELETE again after one of these errors."""
    import aiohttp

    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _failed(error) from None


def _failed(error: Exception) -> ToolError:
    """Not its text, which may hold the URL and so a key."""
    problem = f"The connection to the API failed ({type(error).__name__})."
    return ToolError(f"{problem} The request may have arrived.")


@functools.lru_cache(maxsize=256)
def _proxy_for(origin: str) -> str | None:
    """aiohttp's `trust_env` would look this up in a thread for each request, and send what .netrc holds."""
    scheme, _, host = origin.partition("://")
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
