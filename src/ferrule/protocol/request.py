"""The client behind a live request, in either era and on either transport."""

import asyncio
import dataclasses
import math
import secrets
from collections.abc import Mapping
from typing import Any, get_args

from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from mcp_types import CLIENT_CAPABILITIES_META_KEY, CLIENT_INFO_META_KEY, LOG_LEVEL_META_KEY
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python
from starlette.datastructures import Headers

from ferrule.caller import Caller
from ferrule.errors import ToolError
from ferrule.protocol import revisions
from ferrule.protocol.http_state import HTTP_STATE, HttpState, current_caller
from ferrule.runs.call import ClientInfo, Trace
from ferrule.runs.context import LogLevel
from ferrule.runs.faults import TASKS_EXTENSION
from ferrule.runs.subscriptions import Listener
from ferrule.store import Event

_LEVELS: tuple[str, ...] = get_args(LogLevel)

SdkContext = ServerRequestContext[Any, Any]


class Outgoing(BaseModel):
    """A request or notification for the SDK to send. As a dict, its parameters keep their nulls."""

    method: str
    params: dict[str, Any] | None = None


@dataclasses.dataclass(slots=True)
class Session:
    """What is remembered of a 2025 client on stdio or in era legacy."""

    listener: Listener
    version: str
    log_level: str = "info"
    expiries: dict[Event, float] = dataclasses.field(default_factory=dict)
    """On stdio, when the token ends under which each subscription was made."""
    task_ids: dict[str, None] = dataclasses.field(default_factory=dict)


class ClientRequest:
    """A request that is being served, with the ways to reach its client."""

    __slots__ = ("_progress", "_sessions", "context", "modern", "version")

    def __init__(self, context: SdkContext, sessions: Mapping[str, Session]) -> None:
        self.context = context
        self.version = context.protocol_version
        self.modern = self.version in MODERN_PROTOCOL_VERSIONS
        self._progress = -math.inf
        self._sessions = sessions

    @property
    def caller(self) -> Caller | None:
        """Who the request's token says is calling."""
        return current_caller.get() if (state := self.http) is None else state.caller

    @property
    def params(self) -> Mapping[str, Any]:
        """The parameters, as they were sent."""
        return self.context.params or {}

    @property
    def meta(self) -> Mapping[str, Any]:
        """The `_meta` of the parameters."""
        meta = self.params.get("_meta")
        return meta if isinstance(meta, Mapping) else {}

    @property
    def http(self) -> HttpState | None:
        """What the HTTP layers know of the request. None on stdio."""
        http = self.context.request
        return None if http is None else http.scope[HTTP_STATE]

    @property
    def disconnected(self) -> bool:
        """Whether the client has hung up, in a session, where that cancels nothing."""
        return (state := self.http) is not None and state.disconnected

    @property
    def session_key(self) -> str | None:
        """None if the server keeps nothing between this client's requests."""
        if self.modern:
            return None
        return "stdio" if (state := self.http) is None else state.session

    @property
    def session(self) -> Session | None:
        """The client's session, once it has finished its handshake."""
        return self._sessions.get(self.session_key or "")

    @property
    def headers(self) -> Mapping[str, str]:
        """The HTTP headers. Empty on stdio."""
        http = self.context.request
        return Headers() if http is None else http.headers

    @property
    def trace(self) -> Trace:
        """The trace context from `_meta`, or else from the headers."""
        sent = Trace.read(self.meta)
        return sent if sent.traceparent or sent.baggage else Trace.read(self.headers)

    @property
    def capabilities(self) -> Mapping[str, Any]:
        """What the client declared."""
        if self.modern:
            return self.meta.get(CLIENT_CAPABILITIES_META_KEY) or {}
        if (declared := self.context.session.client_capabilities) is not None:
            return declared.model_dump(mode="json", by_alias=True, exclude_none=True)
        return (state.capabilities if (state := self.http) else None) or {}

    @property
    def follows_tasks(self) -> bool:
        """Whether the client declared the tasks extension."""
        return TASKS_EXTENSION in (self.capabilities.get("extensions") or {})

    @property
    def client(self) -> ClientInfo:
        """The client's name, version and capabilities."""
        info = self.meta.get(CLIENT_INFO_META_KEY) or {} if self.modern else {}
        if not self.modern and (handshake := self.context.session.client_params) is not None:
            info = dict(handshake.client_info)
        return ClientInfo(self.version, info.get("name"), info.get("version"), self.capabilities)

    @property
    def answerable(self) -> Mapping[str, Any]:
        """The capabilities that a question can use during this request."""
        if self.modern:
            return self.capabilities
        state = self.http
        if state and not (state.streams and (state.ask or self.context.session.can_send_request)):
            return {}
        return revisions.usable_capabilities(self.version, self.capabilities)

    async def progress(self, done: float, total: float | None, message: str | None) -> None:
        """Report progress, if the client asked for it."""
        # Progress must increase, and a handler that runs again after a question reports from its start.
        if done > self._progress:
            self._progress = done
            message = message if revisions.has_progress_messages(self.version) else None
            await self.context.session.report_progress(done, total, message)
        # With no listener nothing above yields, and a loop that only reports could not be cancelled.
        await asyncio.sleep(0)

    async def log(self, level: str, data: Any) -> None:
        """Send a log message, if the client asked for this level."""
        if level not in _LEVELS:
            raise ValueError(f"the log level must be one of {', '.join(_LEVELS)}")
        if self.modern:
            wanted = self.meta.get(LOG_LEVEL_META_KEY)
        else:
            wanted = session.log_level if (session := self.session) else "info"
        if wanted in _LEVELS and _LEVELS.index(level) >= _LEVELS.index(wanted):
            data = to_jsonable_python(data, inf_nan_mode="strings", fallback=str)
            await self.notify("notifications/message", {"level": level, "data": data})

    async def notify(self, method: str, params: dict[str, Any] | None) -> None:
        """On this request's own stream. From a notification's handler, on the session's."""
        message: Any = Outgoing(method=method, params=params)
        await self.context.session.send_notification(message, self.context.request_id)

    async def ask(
        self, question: Mapping[str, Any], timeout: float, meta: Mapping[str, Any] | None = None
    ) -> Any:
        """Put a question to a 2025 client, whose request stays open meanwhile."""
        method, params = question["method"], dict(question.get("params") or {})
        if params.get("mode") == "url":
            params.setdefault("elicitationId", secrets.token_hex(16))
        if self.version in revisions.OLDER:
            params = revisions.question_for(self.version, params)
        if meta:
            params["_meta"] = {**params.get("_meta", {}), **meta}
        state = self.http
        try:
            async with asyncio.timeout(timeout):
                if state is not None and state.ask is not None:
                    return await state.ask(method, params)
                message: Any = Outgoing(method=method, params=params)
                metadata = ServerMessageMetadata(related_request_id=self.context.request_id)
                return (
                    await self.context.session.send_request(message, RootModel[Any], metadata=metadata)
                ).root
        except TimeoutError:
            raise ToolError(
                f"No answer came within {timeout:g} seconds (MCP_ANSWER_TIMEOUT_SECONDS)."
            ) from None
        except MCPError as error:
            raise ToolError(f"The client did not answer the question: {error.message}") from None
        except ValueError:
            return None
