"""What a test gets back."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ferrule.client.connection import Json


class Question(NamedTuple):
    """A request from the server: a form, a URL to visit, sampling or roots."""

    method: str
    params: Json

    @property
    def message(self) -> str:
        """What the user would read. Empty for sampling and roots."""
        return str(self.params.get("message", ""))


class Progress(NamedTuple):
    """One report of progress."""

    done: float | None
    """None for a 2025 client's task, whose status has only a message."""
    total: float | None = None
    message: str | None = None


@dataclass(repr=False)
class Reply:
    """The result of a tool, resource or prompt, and what happened on the way to it."""

    raw: Json = field(default_factory=dict)
    """The result as it came over the wire."""
    questions: list[Question] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    logs: list[tuple[str, Any]] = field(default_factory=list)
    """The level and data of each `ctx.log`."""
    task_id: str | None = None
    wrapped: bool | None = False
    """Whether the value comes inside `{"result": ...}`, as it may for 2025. None if no schema tells."""

    @property
    def is_error(self) -> bool:
        """Whether the tool gave an error."""
        return bool(self.raw.get("isError"))

    @property
    def content(self) -> list[Json]:
        """A tool's content blocks, a resource's contents, or the content of a prompt's messages."""
        if "messages" in self.raw:
            return [message["content"] for message in self.raw["messages"]]
        return list(self.raw.get("content") or self.raw.get("contents") or ())

    @property
    def text(self) -> str:
        """The text blocks, joined by newlines."""
        return "\n".join(block["text"] for block in self.content if "text" in block)

    @property
    def value(self) -> Any:
        """What the handler returned, as JSON values, or else its text. Fails the test if it is an error."""
        __tracebackhide__ = True
        if self.is_error:
            raise AssertionError(f"The tool returned an error, not a value: {self.text}")
        match self.raw.get("contents"):
            case [{"mimeType": "application/json", "text": text}]:
                return json.loads(text)
        if "structuredContent" not in self.raw:
            return self.text if self.content else None
        structured = self.raw["structuredContent"]
        return structured["result"] if self._is_wrapper(structured) else structured

    def _is_wrapper(self, structured: Any) -> bool:
        if self.wrapped is not None:
            return self.wrapped
        if list(structured) != ["result"]:
            return False
        # The text shows the value itself, so it tells a wrapper from a dict that has the same one key.
        try:
            return bool(json.loads(self.text) != structured)
        except ValueError:
            return not isinstance(structured["result"], dict)

    def __repr__(self) -> str:
        return f"Reply({'error' if self.is_error else 'text'}={self.text!r})"
