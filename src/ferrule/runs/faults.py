"""What a client is told when something goes wrong. Detail that may be secret goes only to the log."""

import contextlib
import logging
import secrets
import traceback
from collections.abc import Collection
from typing import Any

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY
from pydantic_core import to_jsonable_python

from ferrule.catalog.json_values import clean_text, json_value
from ferrule.errors import FORBIDDEN, LIMIT_REACHED, ResultError, StoreError, StoreUnavailable, ToolError

logger = logging.getLogger("ferrule.runs")

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"

# 2025 revisions have a code of their own for this.
_RESOURCE_NOT_FOUND = -32002
_SUMMARY_LENGTH = 2000
_PORTED_FROM = ("mcp", "fastmcp")
_PORTED_ERRORS = ("ToolError", "ResourceError", "PromptError")


class CannotAsk(ToolError):
    """The client has not declared that it can answer this kind of question."""

    def __init__(self, required: dict[str, Any]) -> None:
        text = f"This needs an answer from the client, which does not support {', '.join(required)}."
        if "elicitation" in required:
            text += " A tool with durable=True can ask by link, if the server has no auth or has sign-in."
        super().__init__(text)
        self.required = required


def is_for_the_model(error: BaseException) -> bool:
    """Whether an exception's text is meant to be shown: ours, or its namesake in the SDK or FastMCP."""
    return isinstance(error, ToolError) or any(
        kind.__name__ in _PORTED_ERRORS and kind.__module__.partition(".")[0] in _PORTED_FROM
        for kind in type(error).__mro__
    )


def sendable(error: MCPError) -> MCPError:
    """The error in a form that JSON can carry. A transport that cannot write it would lose the id."""
    with contextlib.suppress(ValueError):
        error.error.model_dump_json()
        return error
    try:
        data = json_value(to_jsonable_python(error.data, inf_nan_mode="null", fallback=str))
    except (ValueError, ResultError) as problem:
        data = None
        report("Writing an MCPError's data", problem, with_traceback=False)
    return MCPError(error.code, clean_text(error.message), data)


def missing_capability(message: str, required: dict[str, Any]) -> MCPError:
    """For a request that needs what its client has not declared."""
    return MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, message, {"requiredCapabilities": required})


def needs_tasks(message: str) -> MCPError:
    """For a 2026 client that has not declared the tasks extension."""
    return missing_capability(
        f"{message} Declare the extension {TASKS_EXTENSION}.", {"extensions": {TASKS_EXTENSION: {}}}
    )


def forbidden(message: str, scopes: Collection[str]) -> MCPError:
    """For a caller who lacks one of these scopes."""
    return MCPError(FORBIDDEN, message, {"requiredScopes": sorted(scopes)})


def limit_reached(message: str) -> MCPError:
    """For a request that may work once there is room."""
    return retryable(message, LIMIT_REACHED)


def retryable(message: str, code: int = INTERNAL_ERROR) -> MCPError:
    """For a request that is safe to send again."""
    return MCPError(code, message, {"retryable": True})


def is_retryable(error: MCPError) -> bool:
    """Whether `retryable` made this error."""
    return isinstance(error.data, dict) and error.data.get("retryable") is True


def resource_not_found(uri: str, modern: bool, message: str = "Resource not found") -> MCPError:
    """With the code of the client's era."""
    return MCPError(INVALID_PARAMS if modern else _RESOURCE_NOT_FOUND, message, {"uri": uri})


def store_failed(error: StoreError) -> MCPError:
    """The store's own text may hold paths and host names, so the client gets only its kind."""
    reference = report("The store", error, with_traceback=False)
    if isinstance(error, StoreUnavailable):
        return retryable(f"The server's store is down or locked. Try again. Reference: {reference}.")
    return MCPError(
        INTERNAL_ERROR,
        "The server's store (MCP_STORE_URL) cannot be used: it is full, read-only, damaged or in a newer "
        f"format. The server's log says which. Reference: {reference}.",
    )


def report(subject: str, error: BaseException, *, with_traceback: bool = True) -> str:
    """Log a fault, and return the reference under which it can be found."""
    reference = secrets.token_hex(6)
    logger.error(
        "%s failed (reference %s): %r", subject, reference, error, exc_info=error if with_traceback else None
    )
    return reference


def summary(error: BaseException) -> str:
    """An exception's class and text, for operators."""
    return "".join(traceback.format_exception_only(error)).strip()[:_SUMMARY_LENGTH]


def tool_error(text: str) -> dict[str, Any]:
    """A tool's result that tells the model of an error."""
    return {"content": [{"type": "text", "text": text}], "isError": True}


def internal(subject: str, error: BaseException) -> MCPError:
    """Log a fault, and return an error that holds only its reference."""
    return MCPError(INTERNAL_ERROR, f"Internal error. Reference: {report(subject, error)}.")
