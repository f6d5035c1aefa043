"""The first layer on every route: the Host and Origin checks, and CORS."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.protocol.exchange import EXCHANGE, Exchange
from ferrule.transport.http.responses import Header, Refusal, respond
from ferrule.transport.http.sites import Sites

_EXPOSED = b"WWW-Authenticate, Retry-After, Mcp-Session-Id, MCP-Protocol-Version, Mcp-Method"


class Gate:
    def __init__(
        self, app: ASGIApp, sites: Sites, *, cors: bool, any_host: bool = False, any_origin: bool = False
    ) -> None:
        """With `any_origin`, a foreign page may send a request but still cannot read the response."""
        self._app = app
        self._sites = sites
        self._cors = cors
        self._any_host = any_host
        self._any_origin = any_origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        headers = exchange.headers
        host = headers.get(b"host", b"")
        if not self._any_host and not self._sites.allows_host(host, (scope.get("server") or ("",))[0]):
            text = f"Host {_quote(host)} is not allowed. Set RESOURCE_URI, or add it to MCP_ALLOWED_HOSTS."
            return await Refusal(421, text).send(exchange, send)
        if (origin := headers.get(b"origin")) is None:
            return await self._app(scope, receive, send)

        if self._sites.allows_origin(origin):
            if self._cors:
                send = _readable_by(origin, send)
                if scope["method"] == "OPTIONS" and b"access-control-request-method" in headers:
                    return await respond(send, 200, headers=_preflight(headers))
        elif not self._any_origin:
            text = f"Origin {_quote(origin)} is not allowed. Add it to MCP_ALLOWED_ORIGINS."
            return await Refusal(403, text).send(exchange, send)
        return await self._app(scope, receive, send)


def _quote(header: bytes) -> str:
    return repr(header[:200].decode("latin-1"))


def _preflight(request: dict[bytes, bytes]) -> list[Header]:
    return [
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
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
                    *(pair for pair in message["headers"] if pair[0] != b"access-control-allow-origin"),
                    (b"access-control-allow-origin", origin),
                    (b"access-control-expose-headers", _EXPOSED),
                    (b"vary", b"Origin"),
                ],
            }
        await send(message)

    return send_with_cors
