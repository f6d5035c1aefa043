"""Questions to a 2025 client that has no session.

Its `Mcp-Session-Id` is only a sealed copy of its revision and capabilities, so any replica can read it.
A question goes out on the event stream of the call. The client posts its answer to any replica, which
passes it through the store to the one that waits.
"""

import contextlib
import hashlib
import json
import logging
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from ferrule.caller import Caller, owner_of
from ferrule.errors import StoreError, StoreUnavailable
from ferrule.store import Event, Store
from ferrule.store.events import EventBus
from ferrule.store.sealing import BadSeal, Sealer
from ferrule.transport.http.reply import Reply
from ferrule.transport.http.responses import encode, unavailable

logger = logging.getLogger(__name__)

_PURPOSE = "capabilities"
_VERSION = "protocolVersion"
_MAX_LENGTH = 1024
# Only what questions depend on, which keeps the id short whatever the client sends.
_KEPT = {"elicitation": ("form", "url"), "sampling": ("tools", "context"), "roots": ()}
_SPACE = "questions"
_ID = re.compile(r"ask-[A-Za-z0-9_-]{32}")
_POLL_SECONDS = 5
_CLEAN_UP_SECONDS = 2


class SessionlessQuestions:
    """Remembers what a client can be asked, asks it, and takes its answers."""

    def __init__(
        self, store: Callable[[], Awaitable[Store]], events: EventBus, sealer: Sealer, answer_timeout: float
    ) -> None:
        self._store = store
        self._events = events
        self._sealer = sealer
        self._ttl = answer_timeout + 60

    async def seal_capabilities(self, handshake: dict[str, Any]) -> str | None:
        """The session id for the parameters of a handshake. None if the client cannot be asked anything."""
        if not isinstance(declared := handshake.get("capabilities"), dict):
            return None
        kept: dict[str, Any] = {
            name: {feature: {} for feature in features if declared[name].get(feature) is not None}
            for name, features in _KEPT.items()
            if isinstance(declared.get(name), dict)
        }
        wanted = handshake.get(_VERSION)
        agreed = wanted if wanted in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
        try:
            return await self._sealer.seal(_PURPOSE, {**kept, _VERSION: agreed}, None) if kept else None
        except StoreError as error:
            logger.warning("A 2025 client cannot be asked questions, because the store failed: %s", error)
            return None

    async def open_capabilities(self, session_id: bytes) -> tuple[dict[str, Any] | None, str | None]:
        """The capabilities and the revision in a session id. Neither, if it is not one of ours."""
        if len(session_id) > _MAX_LENGTH or not session_id.isascii():
            return None, None
        try:
            capabilities = dict(await self._sealer.unseal(_PURPOSE, session_id.decode()))
        except (BadSeal, StoreError):
            return None, None
        return capabilities, capabilities.pop(_VERSION, None)

    async def ask(
        self, reply: Reply, caller: Caller | None, method: str, params: dict[str, Any]
    ) -> dict[str, Any]:
        """Send a request on the call's stream, and return the client's result or raise `MCPError`."""
        key = f"ask-{secrets.token_urlsafe(24)}"
        unanswered = record = _open_to(caller)
        store = await self._store()
        try:
            await store.add(_SPACE, key, unanswered, self._ttl)
            async with self._events.watch(Event("answer", key)) as changed:
                await reply.emit(encode({"jsonrpc": "2.0", "id": key, "method": method, "params": params}))
                while record == unanswered:
                    # The replica that took the answer may have died before it could say so.
                    with anyio.move_on_after(_POLL_SECONDS):
                        await changed.wait()
                    changed.clear()
                    with contextlib.suppress(StoreUnavailable):
                        record = await store.get(_SPACE, key) or unanswered
        finally:
            with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True):
                with contextlib.suppress(StoreError):
                    await store.take(_SPACE, key)
                if record == unanswered:
                    withdrawal = {"method": "notifications/cancelled", "params": {"requestId": key}}
                    await reply.emit(encode({"jsonrpc": "2.0", **withdrawal}))
        answer = json.loads(record)
        if isinstance(error := answer.get("error"), dict):
            raise MCPError(error["code"], error["message"], error.get("data"))
        return dict(answer["result"])

    async def answer(self, caller: Caller | None, response: dict[str, Any]) -> None:
        """Pass an answer on. One that is late, repeated or from another caller is dropped."""
        key = response.get("id")
        if not isinstance(key, str) or not _ID.fullmatch(key):
            return
        try:
            store = await self._store()
            if await store.swap(_SPACE, key, _open_to(caller), encode(response).decode(), self._ttl):
                await self._events.publish(Event("answer", key))
        except StoreError:
            raise unavailable("The store is unavailable. Send the answer again.", INTERNAL_ERROR) from None


def _open_to(caller: Caller | None) -> str:
    return hashlib.sha256(owner_of(caller).encode()).hexdigest()
