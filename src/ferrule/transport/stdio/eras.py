"""Picks the era of each request. The SDK's own loop would let the first one fix it for good."""

from collections.abc import Mapping
from typing import Any

from mcp import MCPError
from mcp.server import Server
from mcp.server.connection import Connection, NotifyOnlyOutbound
from mcp.server.runner import ServerRunner, serve_one
from mcp.shared.dispatcher import DispatchContext, Outbound
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp_types import METHOD_NOT_FOUND, PROTOCOL_VERSION_META_KEY, UNSUPPORTED_PROTOCOL_VERSION
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ferrule.protocol.methods import method_info
from ferrule.settings.model import Era

Params = Mapping[str, Any] | None


def is_modern(method: str, params: Params) -> bool:
    """Whether a request is of the 2026 era: it has that envelope, or it is a discovery."""
    meta = (params or {}).get("_meta")
    has_envelope = isinstance(meta, dict) and PROTOCOL_VERSION_META_KEY in meta
    info = method_info(method)
    return not info.handshake if has_envelope else info.era == "modern" and info.target is None


class EraSwitch:
    """Hands each message to the SDK's runner for its era."""

    def __init__(self, era: Era, server: Server[Any], state: Any, outbound: Outbound) -> None:
        self._era = era
        self._server = server
        self._state = state
        self._notify_only = NotifyOnlyOutbound(outbound)
        self.connection = Connection.for_loop(outbound)
        """The one connection that 2025 requests share."""
        self._legacy = ServerRunner(server, self.connection, state)

    async def on_request(self, context: DispatchContext[Any], method: str, params: Params) -> dict[str, Any]:
        """Serve a request, or refuse its era."""
        if self._era != "modern" and not is_modern(method, params):
            return await self._legacy.on_request(context, method, params)
        if self._era == "legacy":
            # Any error but a 2026 one tells a client that speaks both to fall back.
            raise MCPError(METHOD_NOT_FOUND, "This server speaks the 2025 protocol. Begin with initialize.")
        if method_info(method).handshake:
            supported = list(MODERN_PROTOCOL_VERSIONS)
            raise MCPError(
                UNSUPPORTED_PROTOCOL_VERSION,
                f"This server speaks protocol {', '.join(supported)} only, which has no handshake.",
                {"supported": supported, "requested": str((params or {}).get("protocolVersion", ""))},
            )
        route = classify_inbound_request({"method": method, "params": params})
        if isinstance(route, InboundLadderRejection):
            raise MCPError(route.code, route.message, route.data)
        connection = Connection.from_envelope(
            route.protocol_version, route.client_info, route.client_capabilities, outbound=self._notify_only
        )
        return await serve_one(
            self._server, context, method, params, connection=connection, lifespan_state=self._state
        )

    async def on_notify(self, context: DispatchContext[Any], method: str, params: Params) -> None:
        """Pass on a 2025 notification."""
        # A 2026 client sends only cancellations, which the dispatcher has already acted on.
        if self._era == "modern":
            return
        # Its handler forwards changes for as long as the connection lasts, so a second would double them.
        if method == "notifications/initialized" and self.connection.initialized.is_set():
            return
        await self._legacy.on_notify(context, method, params)
