"""One GET of a URL that a stranger chose, from a public address only."""

import asyncio
import re
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import IPv6Address, ip_address, ip_network
from typing import NamedTuple, cast

import httpx2

from ferrule.auth.client_metadata.document import ClientMetadataUnavailable, InvalidClientMetadata, Location

# RFC 6890 and later additions to its registries, and multicast. `ipaddress.is_global` admits some of
# these, and which ones depends on the release of Python.
_SPECIAL_USE = tuple(
    ip_network(block)
    for block in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.0.2.0/24",
        "192.31.196.0/24",
        "192.52.193.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "192.175.48.0/24",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
        "224.0.0.0/3",
        "2001::/23",
        "2001:db8::/32",
        "2002::/16",
        "2620:4f:8000::/48",
        "3fff::/20",
    )
)
_GLOBAL_UNICAST = ip_network("2000::/3")
_ISATAP = (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")


def is_public_address(text: str) -> bool:
    """Whether this is an ordinary address on the Internet. No form of IPv4 inside IPv6 is."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address) and (
        address not in _GLOBAL_UNICAST or address.scope_id or address.packed[8:12] in _ISATAP
    ):
        return False
    return not any(address in block for block in _SPECIAL_USE)


MAX_BYTES = 5 * 1024
CONNECT_SECONDS = 2
DEFAULT_CACHE_SECONDS = 300
MAX_CACHE_SECONDS = 3600

Lookup = Callable[[str], Awaitable[Sequence[str]]]


class Fetched(NamedTuple):
    """A response's body, and the seconds for which it may be cached."""

    body: bytes
    fresh_for: float


async def system_lookup(host: str) -> list[str]:
    """A host's addresses, from the system's resolver."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


def proxy_for(host: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` choose for a host."""
    proxies = urllib.request.getproxies()
    proxy = None if urllib.request.proxy_bypass(host) else proxies.get("https") or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def new_transport(proxy: str | None) -> httpx2.AsyncBaseTransport:
    """A transport that keeps no connection open."""
    # The pool knows a connection by its address, so a kept one would serve a second host unverified.
    return httpx2.AsyncHTTPTransport(proxy=proxy, limits=httpx2.Limits(max_keepalive_connections=0))


async def fetch(
    place: Location, lookup: Lookup, transport: httpx2.AsyncBaseTransport, *, proxied: bool
) -> Fetched:
    """A bare transport, unlike a client, has no redirects, cookies or proxies to turn off."""
    try:
        addresses = await lookup(place.host)
    except socket.gaierror:
        if not proxied:
            raise
        addresses = []  # Behind a proxy, often only the proxy can look up outside names.
    if not all(map(is_public_address, addresses)):
        raise InvalidClientMetadata(f"{place.host} is not at a public address.")
    cause = None
    # A proxy decides by name, and refuses a bare address.
    for address in [place.host] if proxied else addresses:
        try:
            response = await transport.handle_async_request(_request(place, address))
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            cause = error
            continue
        try:
            return await _read(place, response)
        finally:
            await response.aclose()
    raise ClientMetadataUnavailable(f"{place.host} cannot be reached.") from cause


def _request(place: Location, address: str) -> httpx2.Request:
    """The connection goes to the address that was checked, and the certificate must be the host's."""
    return httpx2.Request(
        "GET",
        httpx2.URL(scheme="https", host=address, port=place.port, raw_path=place.target.encode()),
        headers={
            "host": place.host if place.port == 443 else f"{place.host}:{place.port}",
            "accept": "application/json",
            "accept-encoding": "identity",
            "user-agent": "ferrule",
        },
        extensions={"sni_hostname": place.host, "timeout": {"connect": CONNECT_SECONDS}},
    )


async def _read(place: Location, response: httpx2.Response) -> Fetched:
    answer = f"{place.host} answered with status {response.status_code}"
    if response.is_server_error or response.status_code == 429:
        raise ClientMetadataUnavailable(f"{answer}.")
    if response.status_code != 200:
        raise InvalidClientMetadata(f"{answer}, not 200. Redirects are not followed.")
    body = b""
    # The raw stream, so that nothing is decompressed.
    async for chunk in cast(httpx2.AsyncByteStream, response.stream):
        body += chunk
        if len(body) > MAX_BYTES:
            raise InvalidClientMetadata(f"Its document is larger than {MAX_BYTES} bytes.")
    return Fetched(body.removeprefix(b"\xef\xbb\xbf"), _fresh_for(response.headers))


def _fresh_for(headers: httpx2.Headers) -> float:
    control = headers.get("cache-control", "").lower()
    if "no-store" in control or "no-cache" in control:
        return 0
    max_age = re.search(r'max-age="?([0-9]{1,12})', control)
    if not max_age:
        return DEFAULT_CACHE_SECONDS
    age = re.match(r"[0-9]{1,12}", headers.get("age", ""))
    return min(int(max_age[1]) - (int(age[0]) if age else 0), MAX_CACHE_SECONDS)
