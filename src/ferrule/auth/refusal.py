"""Why a request is turned away, and how each transport says so."""

import json
import re
from collections.abc import Iterable
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR
from starlette.responses import Response

from ferrule.errors import FORBIDDEN, LIMIT_REACHED


class Refusal(Exception):
    """A request that is turned away before any handler runs."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        error: str | None = None,
        scopes: Iterable[str] = (),
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.error = error
        """The OAuth error code. A request that sent no token gets none (RFC 6750, section 3.1)."""
        self.scopes = sorted(scopes)
        self.retry_after = retry_after

    def as_error(self) -> MCPError:
        """The refusal as a JSON-RPC error."""
        return MCPError(**self._error())

    def as_response(self, request_id: object, metadata_url: str | None, ask_for: Iterable[str]) -> Response:
        """`ask_for` holds the scopes that the client should request, as its provider names them."""
        known = type(request_id) in (str, int)
        status = 403 if self.status == 200 and not known else self.status
        headers = {"cache-control": "no-store"}
        if self.retry_after is not None:
            headers["retry-after"] = str(self.retry_after)
        elif self.status != 200:
            headers["www-authenticate"] = self._challenge(metadata_url, ask_for)
        body = {"jsonrpc": "2.0", "id": request_id if known else None, "error": self._error()}
        return Response(json.dumps(body), status, headers, media_type="application/json")

    def _error(self) -> dict[str, Any]:
        data: dict[str, Any]
        if self.retry_after is None:
            code, data = FORBIDDEN, {"error": self.error or "unauthorized"}
            if self.scopes:
                data["requiredScopes"] = self.scopes
        else:
            code = LIMIT_REACHED if self.status == 429 else INTERNAL_ERROR
            data = {"retryable": True, "retryAfterSeconds": self.retry_after}
        return {"code": code, "message": str(self), "data": data}

    def _challenge(self, metadata_url: str | None, ask_for: Iterable[str]) -> str:
        parameters = {
            "error": self.error,
            "scope": " ".join(sorted(set(ask_for) - {"offline_access"})),
            "resource_metadata": metadata_url,
            "realm": None if metadata_url else "mcp",
            # Last, and with no equals sign, because clients search the whole header for each name.
            "error_description": self.error and str(self)[:300].replace("=", " "),
        }
        return "Bearer " + ", ".join(
            f'{name}="{_quotable(text)}"' for name, text in parameters.items() if text
        )


def _quotable(text: str) -> str:
    return re.sub(r"[^ !#-\[\]-~]", "?", text)


def unavailable(what: str) -> Refusal:
    """For a check that cannot be made now, so that the client keeps its token."""
    return Refusal(503, f"{what} cannot be checked right now. Try again.", retry_after=2)


def not_permitted(reason: str, scopes: Iterable[str]) -> Refusal:
    """For a user who cannot get a scope. After a 403 a client opens the browser, or drops the message."""
    return Refusal(200, reason, error="access_denied", scopes=scopes)
