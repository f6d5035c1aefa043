"""Liveness and readiness. Neither needs a token."""

from typing import TYPE_CHECKING

from starlette.types import Receive, Scope, Send

from ferrule.protocol.exchange import EXCHANGE
from ferrule.transport.http.eras import SERVED
from ferrule.transport.http.responses import JSON, encode, not_allowed, respond

if TYPE_CHECKING:
    from ferrule.runtime import Runtime


class Probes:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    async def health(self, scope: Scope, receive: Receive, send: Send) -> None:
        era = self._runtime.settings.protocol_era
        await _report(scope, send, 200, {"status": "ok", "era": era, "protocolVersions": SERVED[era]})

    async def ready(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = "shutting down" if self._runtime.closing.is_set() else await self._runtime.readiness()
        if reason is None:
            await _report(scope, send, 200, {"status": "ready"})
        else:
            await _report(scope, send, 503, {"status": "not ready", "reason": reason})


async def _report(scope: Scope, send: Send, status: int, report: object) -> None:
    if scope["method"] in ("GET", "HEAD"):
        await respond(send, status, encode(report), (JSON, (b"cache-control", b"no-store")))
    else:
        await not_allowed("GET, HEAD").send(scope[EXCHANGE], send)
