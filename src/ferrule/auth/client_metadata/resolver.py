"""Turns a client id into its document, with a cache and with limits."""

import asyncio
import functools
import json
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar, cast

import httpx2

from ferrule.auth.client_metadata.document import (
    ClientMetadata,
    ClientMetadataUnavailable,
    InvalidClientMetadata,
    Location,
    locate,
    read_document,
)
from ferrule.auth.client_metadata.fetch import Fetched, Lookup, fetch, new_transport, proxy_for, system_lookup

MAX_FETCHES = 64
MAX_FETCHES_PER_HOST = 8

T = TypeVar("T")


class ClientMetadataResolver:
    """Fetches Client ID Metadata Documents from public addresses only. It holds nothing to close.

    `lookup(host)` returns a host's addresses. `transport` gets requests whose URL has the checked address.
    """

    def __init__(
        self,
        *,
        timeout: float = 5,
        cache_size: int = 1000,
        lookup: Lookup = system_lookup,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        self._timeout = timeout
        self._cache_size = cache_size
        self._lookup = lookup
        self._transport = transport
        self._default_transport = functools.cache(new_transport)
        self._cache: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._fetches: dict[Location, asyncio.Task[Fetched]] = {}

    async def resolve(self, client_id: str) -> ClientMetadata:
        """Raises `InvalidClientMetadata` or `ClientMetadataUnavailable`. Neither is cached."""
        return await self._get(client_id, lambda body: read_document(client_id, body), cached=True)

    async def key_set(self, jwks_uri: str) -> dict[str, Any]:
        """A client's `jwks_uri`, fetched anew under the same rules as its document."""
        return await self._get(jwks_uri, _read_key_set, cached=False)

    async def _get(self, url: str, read: Callable[[bytes], T], *, cached: bool) -> T:
        until, body = self._cache.get(url, (0.0, b""))
        if cached and time.monotonic() < until:
            self._cache.move_to_end(url)
            return read(body)
        fetched = await asyncio.shield(self._join(locate(url)))
        value = read(fetched.body)
        if cached and fetched.fresh_for > 0:
            self._cache[url] = (time.monotonic() + fetched.fresh_for, fetched.body)
            self._cache.move_to_end(url)
            if len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)
        return value

    def _join(self, place: Location) -> asyncio.Task[Fetched]:
        """The fetch of this place that is under way, or a new one."""
        if place not in self._fetches:
            same_host = sum(other.host == place.host for other in self._fetches)
            if len(self._fetches) >= MAX_FETCHES or same_host >= MAX_FETCHES_PER_HOST:
                raise ClientMetadataUnavailable("Too many documents are being fetched.")
            task = self._fetches[place] = asyncio.create_task(self._fetch(place))
            # Marks an error as seen, in case everyone who waited has left.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return self._fetches[place]

    async def _fetch(self, place: Location) -> Fetched:
        try:
            proxy = None if self._transport else proxy_for(place.host)
            transport = self._transport or self._default_transport(proxy)
            async with asyncio.timeout(self._timeout):
                return await fetch(place, self._lookup, transport, proxied=proxy is not None)
        except (OSError, httpx2.TransportError) as error:
            raise ClientMetadataUnavailable(f"{place.host} cannot be reached.") from error
        finally:
            del self._fetches[place]


def _read_key_set(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or not isinstance(document.get("keys"), list):
        raise InvalidClientMetadata("Its jwks_uri does not serve a key set.")
    return cast(dict[str, Any], document)
