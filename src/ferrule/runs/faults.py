"""The JSON-RPC errors that are ours, and the record of a fault whose detail stays in the log."""

import logging
import secrets
from collections.abc import Collection
from typing import Any

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY

from ferrule.errors import FORBIDDEN, LIMIT_REACHED, StoreError, StoreUnavailable, ToolError

logger = logging.getLogger("ferrule.runs")


class CannotAsk(ToolError):
    """The client has not declared that it can answer this kind of question."""

    def __init__(self, required: dict[str, Any]) -> None:
        super().__init__(
            f"This needs an answer from the client, which does not support {', '.join(required)}."
        )
        self.required = required


def missing_capability(message: str, required: dict[str, Any]) -> MCPError:
    return MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, message, {"requiredCapabilities": required})


def forbidden(message: str, scopes: Collection[str]) -> MCPError:
    return MCPError(FORBIDDEN, message, {"requiredScopes": sorted(scopes)})


def limit_reached(message: str) -> MCPError:
    return retryable(message, LIMIT_REACHED)


def retryable(message: str, code: int = INTERNAL_ERROR) -> MCPError:
    return MCPError(code, message, {"retryable": True})


def crashed() -> MCPError:
    return retryable("The replica crashed. Send the request again.")


def is_retryable(error: MCPError) -> bool:
    return isinstance(error.data, dict) and error.data.get("retryable") is True


def invalid_state(problem: str) -> MCPError:
    return MCPError(INVALID_PARAMS, f"Invalid requestState: {problem}", {"reason": "invalid_request_state"})


def store_failed(error: StoreError) -> MCPError:
    """The store's own text may hold paths and host names, so the client gets only its kind."""
    reference = report("The store", error, traceback=False)
    if isinstance(error, StoreUnavailable):
        return retryable(f"The server's store is down or locked. Try again. Reference: {reference}.")
    return MCPError(
        INTERNAL_ERROR,
        "The server's store (MCP_STORE_URL) cannot be used: it is full, read-only, damaged or in a newer "
        f"format. The server's log says which. Reference: {reference}.",
    )


def report(subject: str, error: BaseException, *, traceback: bool = True) -> str:
    """Log a fault, and return the reference under which it can be found."""
    reference = secrets.token_hex(6)
    logger.error(
        "%s failed (reference %s): %r", subject, reference, error, exc_info=error if traceback else None
    )
    return reference


def tool_error(text: str) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}], "isError": True}


def internal(subject: str, error: BaseException) -> MCPError:
    return MCPError(INTERNAL_ERROR, f"Internal error. Reference: {report(subject, error)}.")
