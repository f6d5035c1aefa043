"""Keeps the provider tokens that a handler was given out of all that its run sends, logs and records."""

import base64
import re
import traceback
from typing import Any, TypeVar

from mcp import MCPError

from ferrule.errors import ToolError
from ferrule.runs import faults
from ferrule.runs.journal import digest

T = TypeVar("T")

HIDDEN = "[provider token]"

_RECOGNISED_START = 24


class TokenMask:
    """The tokens of one attempt. With none, every method returns what it was given."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.tokens: set[str] = set()

    @property
    def placeholder(self) -> str:
        """Stands for the token in a step's record. It is secret, so no text from outside can pass for it."""
        return f"[provider token {digest('provider token', self._run_id)}]"

    def hide(self, data: T, placeholder: str = HIDDEN) -> T:
        """JSON values with no token in them."""
        for token in self.tokens:
            data = replace(data, token, placeholder)
        return data

    def hide_in_error(self, error: BaseException) -> BaseException:
        """The exception, or if it or its causes show a token, one that says the same without it."""
        if not self.tokens or not isinstance(error, Exception):
            return error
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, MCPError):
            return MCPError(error.code, self.hide(error.message), self.hide(error.data))
        text = "".join(traceback.format_exception(error))
        # The text of an exception may be cut off in the middle of a token.
        hidden = self.hide(text)
        for token in self.tokens:
            hidden = re.sub(re.escape(token[:_RECOGNISED_START]) + r"[\w.~+/=-]*", HIDDEN, hidden)
        if hidden == text and self.hide(repr(error)) == repr(error):
            return error
        if faults.is_for_the_model(error):
            return ToolError(self.hide(str(error)))
        return RuntimeError(f"{type(error).__name__}, with a provider token taken out:\n{hidden}")


def replace(data: Any, old: str, new: str) -> Any:
    """JSON values with `old` replaced in their text, and in the bytes of a step's record or a resource."""
    if isinstance(data, str):
        return data.replace(old, new)
    if isinstance(data, list | tuple):
        return [replace(item, old, new) for item in data]
    if not isinstance(data, dict):
        return data
    replaced = {replace(key, old, new): replace(item, old, new) for key, item in data.items()}
    name = "value" if data.get("$") == "bytes" else "blob"
    if isinstance(data.get(name), str):
        try:
            content = base64.b64decode(data[name], validate=True)
        except ValueError:
            return replaced
        if old.encode() in content:
            replaced[name] = base64.b64encode(content.replace(old.encode(), new.encode())).decode()
    return replaced
