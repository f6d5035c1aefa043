"""Liveness and readiness. Neither needs a token."""

from collections.abc import Awaitable, Callable

from starlette.types import Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE
from ferrule.transport.http.eras import SERVED
from ferrule.transport.http.responses import JSON, encode, not_allowed, respond


class Probes:
    """`readiness` gives the reason why the replica should get no requests, or None."""

    def __init__(self, era: str, readiness: Callable[[], Awaitable[str | None]]) -> None:
        self._era = era
        self._readiness = readiness

    async def health(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Always 200, with the era."""
        era = self._era
        await _report(scope, send, 200, {"status": "ok", "era": era, "protocolVersions": SERVED[era]})

    async def ready(self, scope: Scope, receive: Receive, send: Send) -> None:
        """200, or 503 with the reason."""
        reason = await self._readiness()
        if reason is None:
            await _report(scope, send, 200, {"status": "ready"})
        else:
            await _report(scope, send, 503, {"status": "not ready", "reason": reason})


async def _report(scope: Scope, send: Send, status: int, report: object) -> None:
    if scope["method"] in ("GET", "HEAD"):
        await respond(send, status, encode(report), (JSON, (b"cache-control", b"no-store")))
    else:
        await not_allowed("GET, HEAD").send(scope[HTTP_STATE], send)
