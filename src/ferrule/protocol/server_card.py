"""The server card: what a client can learn of a server before it connects or signs in."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from ferrule.catalog import clean_text
from ferrule.catalog.route import HttpRoute
from ferrule.settings import Settings

_SCHEMA = "https://static.modelcontextprotocol.io/schemas/v1/server-card.schema.json"
_NAME = re.compile(r"[a-zA-Z0-9.-]+/[a-zA-Z0-9._-]+")
_HEADERS = {
    "access-control-allow-origin": "*",
    "access-control-allow-methods": "GET",
    "access-control-allow-headers": "Content-Type, If-None-Match",
    "access-control-expose-headers": "ETag",
    "cache-control": "public, max-age=3600",
}


def card_route(
    name: str, about: Mapping[str, Any], settings: Settings, endpoint: Callable[[Mapping[str, str]], str]
) -> HttpRoute:
    """`endpoint` gives the URL of the MCP endpoint for a request with these headers."""

    async def serve(request: Request) -> Response:
        if request.method == "OPTIONS":
            return Response(status_code=204, headers=_HEADERS)
        card = _card(name, about, settings, endpoint(request.headers))
        body = to_json(card, by_alias=True, exclude_none=True)
        headers = {**_HEADERS, "etag": f'"{hashlib.sha256(body).hexdigest()[:32]}"'}
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(body, headers=headers, media_type="application/mcp-server-card+json")

    path = f"{settings.path.rstrip('/')}/server-card"
    return HttpRoute(path, serve, methods=["GET", "OPTIONS"], public=True)


def _card(name: str, about: Mapping[str, Any], settings: Settings, url: str) -> dict[str, Any]:
    versions = [
        *(MODERN_PROTOCOL_VERSIONS if settings.protocol_era != "legacy" else ()),
        *(reversed(HANDSHAKE_PROTOCOL_VERSIONS) if settings.protocol_era != "modern" else ()),
    ]
    labels = (urlsplit(url).hostname or "").split(".")
    is_address = labels[-1].isdigit()
    namespace = re.sub(r"[^a-z0-9.-]", "-", ".".join(labels if is_address else reversed(labels)))
    card = {
        "$schema": _SCHEMA,
        "name": (name if _NAME.fullmatch(name) else f"{namespace}/{re.sub(r'[^a-zA-Z0-9._-]+', '-', name)}")[
            :200
        ],
        "version": about["version"][:255],
        "description": _short(about["description"] or about["title"] or name),
        "title": about["title"] and _short(about["title"]),
        "websiteUrl": about["website_url"],
        "icons": about["icons"],
        "remotes": [{"type": "streamable-http", "url": url, "supportedProtocolVersions": versions}],
    }
    return {key: value for key, value in card.items() if value}


def _short(text: str) -> str:
    line = " ".join(clean_text(text).split())
    return line if len(line) <= 100 else f"{line[:99]}…"
