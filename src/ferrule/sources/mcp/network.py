"""Carries the official client's HTTP requests with aiohttp, which takes less CPU than httpx2's own pool."""

import urllib.request
from collections.abc import AsyncIterator

import aiohttp
import httpx2
from yarl import URL

CONNECT_SECONDS = 10
# Under the 5 seconds after which uvicorn and Node.js close a connection, since no call is sent twice.
_IDLE_SECONDS = 4


class Transport(httpx2.AsyncBaseTransport):
    """The connections to one URL's origin. Cookies, redirects and decompression stay with httpx2."""

    def __init__(self, url: str) -> None:
        origin = httpx2.URL(url)
        direct = urllib.request.proxy_bypass(origin.netloc.decode())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            proxy=None if direct else urllib.request.getproxies().get(origin.scheme),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
            auto_decompress=False,
            max_field_size=2**16,
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Raises `ConnectError` only if nothing was sent. No error holds the URL, which may hold a key."""
        url = request.url
        try:
            response = await self._session.request(
                request.method,
                URL(f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}", encoded=True),
                headers=request.headers.multi_items(),
                data=await request.aread() or None,
                allow_redirects=False,
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise httpx2.ConnectError(type(error).__name__) from None
        except (aiohttp.ClientError, OSError) as error:
            raise httpx2.ReadError(type(error).__name__) from None
        return httpx2.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        """Close every connection."""
        await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await self._response.content.readany()
        except (aiohttp.ClientError, OSError) as error:
            raise httpx2.ReadError(type(error).__name__) from None
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        self._response.release()
