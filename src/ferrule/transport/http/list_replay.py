"""Replays the bytes of a list that the SDK has produced, since validating it again is most of its cost."""

import functools
import json
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp_types import DEFAULT_NEGOTIATED_VERSION, PaginatedRequestParams
from mcp_types.methods import validate_client_request
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.protocol.lists import Lists
from ferrule.protocol.methods import METHODS
from ferrule.transport.http.eras import HANDSHAKE, METHOD, VERSION

MAX_PAGES = 256
MAX_BYTES = 32 * 1024 * 1024

_MAX_REQUEST_BYTES = 8192


class ListReplay:
    """The layer for list requests outside a session."""

    def __init__(self, app: ASGIApp, lists: Lists) -> None:
        self._app = app
        self._lists = lists
        self._pages: OrderedDict[Hashable, bytes] = OrderedDict()
        self._size = 0

    def _key_of(self, state: HttpState) -> Hashable | None:
        """Equal for requests that get the same page. None if the SDK must look at this one."""
        request = state.message or {}
        method, params, version = request["method"], request.get("params"), state.headers.get(VERSION)
        if len(state.body) > _MAX_REQUEST_BYTES or not _acceptable(
            version, state.headers.get(METHOD), method, to_json(params)
        ):
            return None
        view = self._lists.cache_key(METHODS[method], state.caller)
        return None if view is None else (method, view, version, (params or {}).get("cursor"))

    def response(self, state: HttpState) -> bytes | None:
        """The whole response, if the page is kept."""
        if (key := self._key_of(state)) is None or (page := self._pages.get(key)) is None:
            return None
        self._pages.move_to_end(key)
        return _head(state) + page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Have the SDK make the page, and keep its bytes."""
        state: HttpState = scope[HTTP_STATE]
        key, head = self._key_of(state), _head(state)

        async def record(message: Message) -> None:
            # The catalogue may have changed while the page was made.
            if message.get("body", b"").startswith(head) and key is not None and key == self._key_of(state):
                self._keep(key, message["body"][len(head) :])
            await send(message)

        return await self._app(scope, receive, record)

    def _keep(self, key: Hashable, page: bytes) -> None:
        self._size += len(page) - len(self._pages.get(key, b""))
        self._pages[key] = page
        while self._size > MAX_BYTES or len(self._pages) > MAX_PAGES:
            self._size -= len(self._pages.popitem(last=False)[1])


def _head(state: HttpState) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"result":' % to_json((state.message or {})["id"])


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
