"""Which Host and Origin headers are ours. The checks stop DNS rebinding and foreign web pages."""

import ipaddress
import re
from urllib.parse import urlsplit

from ferrule.errors import SettingsError
from ferrule.settings import Settings

_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::([0-9]{1,5}|\*))?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_ANY_PORT = "*"


class Sites:
    def __init__(self, settings: Settings) -> None:
        bound = f"[{settings.host}]" if ":" in settings.host else settings.host
        self._hosts = {(bound.lower(), _ANY_PORT)}
        self._origins = {("http", bound.lower(), str(settings.port))}
        if settings.resource_uri:
            origin = _entry(settings.resource_uri, "RESOURCE_URI")
            self._hosts.add((origin[1], _ANY_PORT))
            self._origins.add(_with_port(*origin))
        for entry in settings.allowed_hosts:
            _, name, port = _entry(entry, "MCP_ALLOWED_HOSTS")
            self._hosts.add((name, port or _ANY_PORT))
        for entry in settings.allowed_origins:
            origin = _entry(entry, "MCP_ALLOWED_ORIGINS")
            if not origin[0]:
                raise SettingsError(f"MCP_ALLOWED_ORIGINS: {entry!r} has no scheme. Write https://{entry}.")
            self._origins.add(_with_port(*origin))
        self._last_host: bytes | None = None

    def allows_host(self, header: bytes, local_address: str) -> bool:
        if header == self._last_host:
            return True
        if not (match := _AUTHORITY.fullmatch(header.decode("latin-1").lower())):
            return False
        name = match[1].removesuffix(".")
        ports = [match[2]] if match[2] else _DEFAULT_PORTS.values()
        if _is_loopback(name) or any((name, port) in self._hosts for port in (_ANY_PORT, *ports)):
            self._last_host = header
            return True
        # A server bound to 0.0.0.0 learns its address from the connection. No name server can rebind that.
        address = _address(name)
        return address is not None and address == _address(local_address)

    def allows_origin(self, header: bytes) -> bool:
        scheme, _, authority = header.decode("latin-1").lower().partition("://")
        if not (match := _AUTHORITY.fullmatch(authority)):
            return False
        if scheme in _DEFAULT_PORTS and _is_loopback(match[1]):
            return True
        return any(_with_port(scheme, match[1], port) in self._origins for port in (match[2], _ANY_PORT))


def _entry(text: str, variable: str) -> tuple[str, str, str | None]:
    """The scheme, name and port of a URL, an origin or a host, as a browser would send them."""
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        authority = f"[{url.netloc}]" if ":" in url.netloc and _address(url.netloc) else url.netloc
        name, colon, port = authority.lower().partition(":")
        match = _AUTHORITY.fullmatch(name.encode("idna").decode() + colon + port)
    except ValueError:
        match = None
    if not match:
        raise SettingsError(
            f"{variable}: {text!r} does not name one host. Give each in full, with no wildcard."
        )
    return url.scheme, match[1].removesuffix("."), match[2]


def _with_port(scheme: str, name: str, port: str | None) -> tuple[str, str, str]:
    return scheme, name, port or _DEFAULT_PORTS.get(scheme, "")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(name: str) -> bool:
    return name == "localhost" or ((address := _address(name)) is not None and address.is_loopback)
