"""One request for a tool, resource or prompt, apart from how it arrived."""

import contextvars
import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ferrule.caller import Caller
from ferrule.catalog import Prompt, Resource, Tool
from ferrule.catalog.arguments import is_protocol_key

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_HEADER_VALUE = re.compile(r"[ -~]{1,8192}")

current_task_id: contextvars.ContextVar[str] = contextvars.ContextVar("ferrule.task_id")


def add_task_id(record: logging.LogRecord) -> bool:
    """A logging filter that gives a record from inside a task the attribute `task_id`."""
    if (task_id := current_task_id.get(None)) is not None:
        vars(record).setdefault("task_id", task_id)
    return True


for _name in ("ferrule.runs", "ferrule.tasks"):
    logging.getLogger(_name).addFilter(add_task_id)


@dataclass(frozen=True, slots=True)
class Trace:
    """The W3C trace context that the client sent."""

    traceparent: str | None = None
    tracestate: str | None = None
    baggage: str | None = None

    @classmethod
    def read(cls, carrier: Mapping[str, Any]) -> "Trace":
        """Keep only what is well formed, so that the values are safe to pass on as headers."""

        def valid(name: str, pattern: re.Pattern[str]) -> str | None:
            value = carrier.get(name)
            return value.strip() if isinstance(value, str) and pattern.fullmatch(value.strip(" ")) else None

        parent = valid("traceparent", _TRACEPARENT)
        return cls(parent, parent and valid("tracestate", _HEADER_VALUE), valid("baggage", _HEADER_VALUE))

    def headers(self) -> dict[str, str]:
        """The parts that are set, for an outgoing request."""
        return {name: value for name in self.__dataclass_fields__ if (value := getattr(self, name))}


@dataclass(frozen=True, slots=True)
class ClientInfo:
    """What the client says about itself. Anyone can say anything here: the identity is `ctx.caller`."""

    protocol_version: str
    name: str | None = None
    version: str | None = None
    capabilities: Mapping[str, Any] = field(default_factory=dict)


class Requester(Protocol):
    """The client, as a live request or a stored task shows it."""

    @property
    def modern(self) -> bool:
        """Whether it speaks a 2026 revision."""

    @property
    def client(self) -> ClientInfo:
        """What it says about itself."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The HTTP headers of its request."""

    @property
    def params(self) -> Mapping[str, Any]:
        """The parameters of its request."""

    @property
    def trace(self) -> Trace:
        """The trace context that it sent."""

    @property
    def answerable(self) -> Mapping[str, Any]:
        """The client's capabilities, or none if a question has no way to reach it."""

    async def progress(self, done: float, total: float | None, message: str | None) -> None:
        """Tell it how far the work is."""

    async def log(self, level: str, data: Any) -> None:
        """Send it a log message, if it wants this level."""


class OpenRequest(Requester, Protocol):
    """A client whose request is still open."""

    @property
    def follows_tasks(self) -> bool:
        """Whether it has declared the tasks extension."""

    @property
    def disconnected(self) -> bool:
        """Whether it has hung up, in a session, where that cancels nothing."""

    async def ask(self, question: Mapping[str, Any], timeout: float) -> Any:
        """Put a question to a 2025 client and return its response, or raise `ToolError`."""


@dataclass(slots=True)
class Call:
    """An entry, its arguments, and who asks for it."""

    entry: Tool | Resource | Prompt
    method: str
    name: str
    """The name of the tool or prompt, or the URI that was read."""
    arguments: Mapping[str, Any]
    caller: Caller | None
    requester: Requester
    task_id: str | None = None
    may_detach: bool = False
    """Whether the client can follow a task, should the handler become one."""
    durable: bool = False
    """Whether it runs as the task of a durable tool, whose client can be given a link."""
    received_at: float = field(default_factory=time.monotonic)
    depth: int = 0
    """How many tools stand between the client and this one."""
    personal: bool = False
    """Whether the handler looked at who is calling, so that its result must not be shared."""

    def own_arguments(self) -> dict[str, Any]:
        """Without the protocol's keys, which may change between rounds or hold a token."""
        return {key: value for key, value in self.arguments.items() if not is_protocol_key(key)}


def canonical(value: Any) -> Any:
    """JSON values in one form: a client may write `1.0` in one request and `1` in the next."""
    if isinstance(value, Mapping):
        return {key: canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
