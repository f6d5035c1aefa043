"""Refuses what the server's era does not serve, in words that the client can act on.

The SDK picks the era from the version header alone, so the body is checked against it here.
"""

from typing import Any

from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp_types import HEADER_MISMATCH, PROTOCOL_VERSION_META_KEY, UNSUPPORTED_PROTOCOL_VERSION
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.protocol.methods import method_info
from ferrule.transport.http.responses import Refusal

VERSION = b"mcp-protocol-version"
METHOD = b"mcp-method"

HANDSHAKE = frozenset({None, *(version.encode() for version in HANDSHAKE_PROTOCOL_VERSIONS)})
"""The values of the version header that the SDK serves as 2025."""
_MODERN = frozenset(version.encode() for version in MODERN_PROTOCOL_VERSIONS)

SERVED = {
    "auto": (*HANDSHAKE_PROTOCOL_VERSIONS, *MODERN_PROTOCOL_VERSIONS),
    "modern": MODERN_PROTOCOL_VERSIONS,
    "legacy": HANDSHAKE_PROTOCOL_VERSIONS,
}


class EraCheck:
    """The layer that checks the era, and picks the headers that the response echoes."""

    def __init__(self, app: ASGIApp, era: str) -> None:
        self._app = app
        self._era = era
        self._echoed = frozenset(version.encode() for version in SERVED[era])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request on, or raise `Refusal`."""
        state: HttpState = scope[HTTP_STATE]
        message = state.message or {}
        version = state.headers.get(VERSION)
        if version in self._echoed:
            state.echo = ((VERSION, version),)
        method = state.headers.get(METHOD)
        if method and len(method) <= 128 and method.isascii() and method.decode() == message.get("method"):
            state.echo += ((METHOD, method),)

        if self._era == "legacy":
            _only_2025(version, message)
        elif version not in _MODERN or method_info(message.get("method")).handshake:
            self._check(state, version, message)
        await self._app(scope, receive, send)

    def _check(self, state: HttpState, version: bytes | None, message: dict[str, Any]) -> None:
        handshake = method_info(message.get("method")).handshake
        if _has_envelope(message):
            if version not in HANDSHAKE:
                return
            if not handshake:
                headers = {
                    key.decode("latin-1"): text.decode("latin-1") for key, text in state.headers.items()
                }
                verdict = classify_inbound_request(message, headers=headers)
                if isinstance(verdict, InboundLadderRejection):
                    raise Refusal(400, verdict.message, code=verdict.code, data=verdict.data)
        if not message:
            return
        if self._era == "auto":
            if version not in HANDSHAKE and version not in _MODERN:
                # The SDK would ask for an envelope, and never say which versions there are.
                about = {"supported": SERVED["auto"], "requested": (version or b"").decode("latin-1")}
                raise Refusal(
                    400, "Unsupported protocol version", code=UNSUPPORTED_PROTOCOL_VERSION, data=about
                )
            return
        speaks = f"This server speaks only MCP {', '.join(MODERN_PROTOCOL_VERSIONS)}, which has no handshake."
        if handshake:
            requested = (message.get("params") or {}).get("protocolVersion")
        elif version is None:
            raise Refusal(400, f"The MCP-Protocol-Version header is missing. {speaks}", code=HEADER_MISMATCH)
        else:
            requested = version.decode("latin-1")
        data = {
            "supported": MODERN_PROTOCOL_VERSIONS,
            "requested": requested if type(requested) is str else "",
        }
        raise Refusal(400, speaks, code=UNSUPPORTED_PROTOCOL_VERSION, data=data)


def _only_2025(version: bytes | None, message: dict[str, Any]) -> None:
    if version not in HANDSHAKE or (
        _has_envelope(message) and not method_info(message.get("method")).handshake
    ):
        # Any error code of 2026 would tell a client of both eras not to fall back.
        versions = ", ".join(HANDSHAKE_PROTOCOL_VERSIONS)
        raise Refusal(400, f"This server speaks only MCP {versions}. Begin with initialize.")


def _has_envelope(message: dict[str, Any]) -> bool:
    meta = (message.get("params") or {}).get("_meta") if "method" in message else None
    return isinstance(meta, dict) and PROTOCOL_VERSION_META_KEY in meta
