"""Carries one parsed request to the SDK's router, and the router's messages back.

The SDK's HTTP transports parse the body again and give each 2025 request, and each stream, several tasks and
queues. That is over half of what a call costs. Here its `ServerRunner`, which still validates and routes, is
called in the request's own task. Whatever the SDK's header checks refuse goes to its transport for the words.
"""

import dataclasses
import functools
import io
from collections.abc import Mapping
from typing import Any

import anyio
from mcp.server.connection import Connection
from mcp.server.lowlevel import Server
from mcp.server.runner import ServerRunner, modern_error_data
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS, InboundLadderRejection, classify_inbound_request
from mcp.shared.jsonrpc_dispatcher import progress_token_from_params
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.transport_context import TransportContext
from mcp_types import (
    DEFAULT_NEGOTIATED_VERSION,
    INVALID_PARAMS,
    INVALID_REQUEST,
    PARSE_ERROR,
    RequestId,
    RequestParams,
)
from mcp_types.methods import validate_client_request
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.catalog.json_pieces import is_large, pieces
from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.protocol.methods import method_info
from ferrule.transport.http.eras import HANDSHAKE, METHOD, VERSION
from ferrule.transport.http.reply import Reply
from ferrule.transport.http.responses import JSON, encode, respond

_TRANSPORT = TransportContext(kind="streamable-http", can_send_request=False)
_ROUTING = [(name, name.decode()) for name in (VERSION, METHOD, b"mcp-name")]
_MAX_CACHED_BYTES = 2048


@dataclasses.dataclass
class _Channel:
    """The SDK's `DispatchContext`: how a handler reaches the client of one request."""

    request_id: RequestId
    params: Mapping[str, Any] | None
    message_metadata: ServerMessageMetadata
    reply: Reply | None
    """None if nothing may precede the result."""

    transport = _TRANSPORT
    can_send_request = False

    @functools.cached_property
    def cancel_requested(self) -> anyio.Event:
        """Never set: with no session, a client cancels by hanging up."""
        return anyio.Event()

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        """Refuse. `sessionless.py` carries the questions to a 2025 client."""
        raise NoBackChannelError(method)

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> None:
        """Send a notification ahead of the result."""
        if self.reply is not None:
            message = {"jsonrpc": "2.0", "method": method} | ({} if params is None else {"params": params})
            await self.reply.emit(to_json(message, ensure_ascii=True, inf_nan_mode="null"))

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        """Report progress, if the request has a token for it."""
        if (token := progress_token_from_params(self.params)) is not None:
            given = {"total": total, "message": message}
            details = {name: value for name, value in given.items() if value is not None}
            await self.notify(
                "notifications/progress", {"progressToken": token, "progress": progress, **details}
            )


class Exchange:
    """Serves requests with no session. The server must have no extensions, which need its lifespan."""

    def __init__(self, server: Server[Any]) -> None:
        self._server = server
        self._known_runner = functools.lru_cache(maxsize=256)(self._runner)

    async def serve(
        self, reply: Reply, transport: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Answer the request in `scope`, or leave it to the SDK's `transport`."""
        state: HttpState = scope[HTTP_STATE]
        request = state.message or {}
        if (runner := self._runner_for(request, state.headers)) is None:
            return await transport(scope, receive, send)
        request_id, params, version = request["id"], request.get("params"), runner.connection.protocol_version
        metadata = ServerMessageMetadata(request_context=Request(scope))
        channel = _Channel(request_id, params, metadata, reply if state.may_emit else None)
        status, modern = 200, version in MODERN_PROTOCOL_VERSIONS
        try:
            result = await runner.on_request(channel, request["method"], params)
            # As the SDK does, since some clients end an event's line at U+2028.
            escaped = modern and reply.sends_events
            if is_large(result):
                # Each part is freed once it is written, and a value takes more memory than its text.
                result = dict(sorted(result.items(), key=lambda member: member[0] != "structuredContent"))
                parts, whole = pieces(_response(request_id, result), ensure_ascii=escaped), io.BytesIO()
                del result
                whole.writelines(parts)
                body = whole.getvalue()
            else:
                body = to_json(_response(request_id, result), ensure_ascii=escaped, inf_nan_mode="null")
        except Exception as failure:
            error = modern_error_data(failure)
            status = _status(error.code, version, params) if modern else 200
            details = error.model_dump(mode="json", exclude_none=True)
            body = encode({"jsonrpc": "2.0", "id": request_id, "error": details})
        return await respond(send, status, body, (JSON,))

    def _runner_for(self, request: dict[str, Any], headers: dict[bytes, bytes]) -> ServerRunner[Any] | None:
        """None if the headers are wrong, or the tool has arguments in headers."""
        if (version := headers.get(VERSION)) in HANDSHAKE:
            return self._known_runner(
                version.decode() if version else DEFAULT_NEGOTIATED_VERSION, b"[null,null]"
            )
        server, method = self._server, request["method"]
        declared = server.get_method(method)
        route = classify_inbound_request(
            request,
            headers={text: headers[name].decode("latin-1") for name, text in _ROUTING if name in headers},
            name_param=declared.name_param if declared else None,
        )
        if isinstance(route, InboundLadderRejection):
            return None
        if method_info(method).target == "tool":
            schema_of = server.get_tool_input_schema
            if schema_of is None or schema_of(request["params"].get("name")) is not None:
                return None
        client = to_json((route.client_info, route.client_capabilities))
        make = self._known_runner if len(client) <= _MAX_CACHED_BYTES else self._runner
        return make(route.protocol_version, client)

    def _runner(self, version: str, client: bytes) -> ServerRunner[Any]:
        """It holds only the client's description, which no request changes, so like clients share one."""
        return ServerRunner(self._server, Connection.from_envelope(version, *from_json(client)), None)


def _response(request_id: RequestId, result: dict[str, Any]) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def _status(code: int, version: str, params: dict[str, Any] | None) -> int:
    """In 2026 the general codes mean 400 only if `_meta` is malformed, since handlers use them too."""
    if code not in (PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS):
        return ERROR_CODE_HTTP_STATUS.get(code, 200)
    try:
        validate_client_request("server/discover", version, params)
        RequestParams.model_validate(params, by_name=False)
    except ValidationError:
        return 400
    return 200
