"""Exceptions, by whose fault they are, and our error codes."""

from typing import Literal

# The JSON-RPC error codes that are ours. The specification reserves -32768 to -32000.
LIMIT_REACHED = -31000
FORBIDDEN = -31003


class DefinitionError(Exception):
    """The author declared something that cannot work."""

    def __init__(self, subject: str, problem: str, fix: str) -> None:
        super().__init__(f"{subject}: {problem}. {fix}.")


class SettingsError(Exception):
    """A setting has a value that it cannot take. The message names the setting."""


class ToolError(Exception):
    """An error whose text is meant for the model. Any other exception's text goes only to the log."""


class Declined(ToolError):
    """The user said no to a question, or dismissed it."""

    def __init__(self, action: Literal["decline", "cancel"] = "decline") -> None:
        super().__init__("The user declined." if action == "decline" else "The user dismissed the question.")
        self.action = action


class ArgumentError(ToolError):
    """The client's arguments do not fit the handler. The text gives each path and what was expected."""


class ResultError(ToolError):
    """A handler's value does not fit what it declared. The text names the field, never its value."""


class NotFound(ToolError):
    """The resource that a client asked for does not exist."""


class StoreError(Exception):
    """The store cannot be used as it is: full, read-only, damaged or in a newer format."""


class StoreUnavailable(StoreError):
    """The store is down or locked. Trying again may work."""
