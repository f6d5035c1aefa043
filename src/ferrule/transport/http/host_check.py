"""The Host and Origin checks, which stop DNS rebinding and foreign web pages, and CORS."""

import ipaddress
import re
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.errors import SettingsError
from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.settings import Settings
from ferrule.transport.http.responses import Header, Refusal, respond

_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::([0-9]{1,5}|\*))?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_ANY_PORT = "*"
_EXPOSED = b"WWW-Authenticate, Retry-After, Mcp-Session-Id, MCP-Protocol-Version, Mcp-Method"


class AllowedHosts:
    """The hosts and origins that the settings allow."""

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
        """Whether a Host header names this server. `local_address` is what the connection reached."""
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
        """Whether pages of this origin may call the server."""
        scheme, _, authority = header.decode("latin-1").lower().partition("://")
        if not (match := _AUTHORITY.fullmatch(authority)):
            return False
        if scheme in _DEFAULT_PORTS and _is_loopback(match[1]):
            return True
        return any(_with_port(scheme, match[1], port) in self._origins for port in (match[2], _ANY_PORT))


class HostCheck:
    """The first layer on every route."""

    def __init__(
        self,
        app: ASGIApp,
        allowed: AllowedHosts,
        *,
        cors: bool,
        any_host: bool = False,
        any_origin: bool = False,
    ) -> None:
        """With `any_origin`, a foreign page may send a request but still cannot read the response."""
        self._app = app
        self._allowed = allowed
        self._cors = cors
        self._any_host = any_host
        self._any_origin = any_origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse the request, answer its preflight or pass it on."""
        state: HttpState = scope[HTTP_STATE]
        headers = state.headers
        host = headers.get(b"host", b"")
        if not self._any_host and not self._allowed.allows_host(host, (scope.get("server") or ("",))[0]):
            text = f"Host {_quote(host)} is not allowed. Set RESOURCE_URI, or add it to MCP_ALLOWED_HOSTS."
            return await Refusal(421, text).send(state, send)
        if (origin := headers.get(b"origin")) is None:
            return await self._app(scope, receive, send)

        if self._allowed.allows_origin(origin):
            if self._cors:
                send = _readable_by(origin, send)
                if scope["method"] == "OPTIONS" and b"access-control-request-method" in headers:
                    return await respond(send, 200, headers=_preflight(headers))
        elif not self._any_origin:
            return await foreign_origin(origin).send(state, send)
        return await self._app(scope, receive, send)


def foreign_origin(origin: bytes) -> Refusal:
    """The refusal of an origin that is not allowed."""
    return Refusal(403, f"Origin {_quote(origin)} is not allowed. Add it to MCP_ALLOWED_ORIGINS.")


def _quote(header: bytes) -> str:
    return repr(header[:200].decode("latin-1"))


def _preflight(request: dict[bytes, bytes]) -> list[Header]:
    methods = dict.fromkeys((b"GET", b"POST", b"DELETE", request[b"access-control-request-method"]))
    return [
        (b"access-control-allow-methods", b", ".join(methods)),
        # Mcp-Param-* names come from the tools, so no fixed list would do.
        (b"access-control-allow-headers", request.get(b"access-control-request-headers", b"")),
        (b"access-control-allow-private-network", b"true"),
        (b"access-control-max-age", b"600"),
    ]


def _readable_by(origin: bytes, send: Send) -> Send:
    async def send_with_cors(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {
                **message,
                "headers": [
                    *(
                        pair
                        for pair in message.get("headers", ())
                        if pair[0] != b"access-control-allow-origin"
                    ),
                    (b"access-control-allow-origin", origin),
                    (b"access-control-expose-headers", _EXPOSED),
                    (b"vary", b"Origin"),
                ],
            }
        await send(message)

    return send_with_cors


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
