"""Gives each request a span and a measurement."""

import dataclasses
from typing import Any

from mcp.server.context import CallNext
from mcp.server.lowlevel import Server

from ferrule.protocol.methods import METHODS, method_info
from ferrule.protocol.request import ClientRequest, SdkContext
from ferrule.runs.access import Access
from ferrule.telemetry import Telemetry


@dataclasses.dataclass
class TelemetryMiddleware:
    """SDK middleware. Only names that the server knows become labels, so a client cannot add series."""

    telemetry: Telemetry
    access: Access
    server: Server[Any]

    async def __call__(self, ctx: SdkContext, call_next: CallNext) -> Any:
        """Serve one message, under a span if it is a request."""
        if ctx.request_id is None:
            return await call_next(ctx)
        request, method = ClientRequest(ctx, {}), method_info(ctx.method)
        known = ctx.method in METHODS or self.server.get_request_handler(ctx.method)
        name = ctx.method if known else "_OTHER"
        labels = {
            "mcp.method.name": name,
            "mcp.protocol.version": ctx.protocol_version,
            "network.transport": "pipe" if ctx.request is None else "tcp",
        }
        details = {"jsonrpc.request.id": str(ctx.request_id)}
        params, catalog = request.params, self.access.catalog
        target = str(self.access.named(params) if method.target == "tool" else params.get(method.name or ""))
        if method.target == "tool" and target in catalog.tools:
            labels |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": target}
            name = f"{name} {target}"
        elif method.target == "prompt" and target in catalog.prompts:
            labels["gen_ai.prompt.name"] = target
            name = f"{name} {target}"
        elif method.target == "resource":
            details["mcp.resource.uri"] = target

        async def serve() -> Any:
            result: Any = await call_next(ctx)
            if method.handshake:
                # Until the handshake ends, the context has only the SDK's default version.
                labels["mcp.protocol.version"] = result["protocolVersion"]
            return result

        return await self.telemetry.request(name, labels, details, request.trace.headers(), serve)
