"""Replays the bytes of a list that the SDK has produced, since validating it again is most of its cost."""

import functools
import json
import re
from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp_types import DEFAULT_NEGOTIATED_VERSION, PaginatedRequestParams
from mcp_types.methods import validate_client_request
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.protocol.exchange import EXCHANGE, Exchange
from ferrule.transport.http.eras import HANDSHAKE, METHOD, VERSION
from ferrule.transport.http.responses import JSON, respond

if TYPE_CHECKING:
    from ferrule.runtime import Runtime

LISTS = frozenset({"tools/list", "prompts/list", "resources/list", "resources/templates/list"})
MAX_PAGES = 256
MAX_BYTES = 32 * 1024 * 1024

_MAX_REQUEST_BYTES = 8192
_UP_TO_RESULT = re.compile(rb'\{"jsonrpc":"2\.0","id":(?:-?\d+|"(?:[^"\\]++|\\.)*+"),"result":')


class ListReplay:
    def __init__(self, app: ASGIApp, runtime: "Runtime") -> None:
        self._app = app
        self._runtime = runtime
        self._pages: OrderedDict[Hashable, bytes] = OrderedDict()
        self._size = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        request = exchange.message or {}
        method, params, version = request["method"], request.get("params"), exchange.headers.get(VERSION)
        if len(exchange.body) > _MAX_REQUEST_BYTES or not _acceptable(
            version, exchange.headers.get(METHOD), method, to_json(params)
        ):
            return await self._app(scope, receive, send)
        view = self._runtime.list_key(method, exchange.caller)
        key = (method, view, version, (params or {}).get("cursor"))
        if page := self._pages.get(key):
            self._pages.move_to_end(key)
            body = b'{"jsonrpc":"2.0","id":%b,"result":%b' % (to_json(request["id"]), page)
            return await respond(send, 200, body, (JSON,))

        async def record(message: Message) -> None:
            found = _UP_TO_RESULT.match(message.get("body", b""))
            # The catalogue may have changed while the page was made.
            if found and view is not None and view == self._runtime.list_key(method, exchange.caller):
                self._keep(key, message["body"][found.end() :])
            await send(message)

        return await self._app(scope, receive, record)

    def _keep(self, key: Hashable, page: bytes) -> None:
        self._size += len(page) - len(self._pages.get(key, b""))
        self._pages[key] = page
        while self._size > MAX_BYTES or len(self._pages) > MAX_PAGES:
            self._size -= len(self._pages.popitem(last=False)[1])


@functools.lru_cache(maxsize=256)
def _acceptable(version: bytes | None, method_header: bytes | None, method: str, params: bytes) -> bool:
    """Run the SDK's own checks, once for a client that always sends the same envelope."""
    request: dict[str, Any] = {"method": method, "params": json.loads(params)}
    named = DEFAULT_NEGOTIATED_VERSION if version is None else version.decode("latin-1")
    if version not in HANDSHAKE:
        headers = {VERSION.decode(): named, METHOD.decode(): (method_header or b"").decode("latin-1")}
        if isinstance(classify_inbound_request(request, headers=headers), InboundLadderRejection):
            return False
    try:
        validate_client_request(method, named, request["params"])
        PaginatedRequestParams.model_validate(request["params"] or {}, by_name=False)
    except (KeyError, ValidationError):
        return False
    return True
