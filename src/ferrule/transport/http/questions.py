"""Questions to a 2025 client that has no session.

The question goes out on the event stream of the call. The client posts its answer to any replica, which
passes it through the store to the one that waits.
"""

import contextlib
import hashlib
import json
import re
import secrets
from typing import TYPE_CHECKING, Any

import anyio
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR

from ferrule.caller import Caller, owner_of
from ferrule.errors import StoreError, StoreUnavailable
from ferrule.store import Event
from ferrule.transport.http.reply import Reply
from ferrule.transport.http.responses import encode, unavailable

if TYPE_CHECKING:
    from ferrule.runtime import Runtime

_SPACE = "questions"
_ID = re.compile(r"ask-[A-Za-z0-9_-]{32}")
_POLL_SECONDS = 5
_CLEAN_UP_SECONDS = 2


class Questions:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._ttl = runtime.settings.answer_timeout_seconds + 60

    async def ask(
        self, reply: Reply, caller: Caller | None, method: str, params: dict[str, Any]
    ) -> dict[str, Any]:
        key = f"ask-{secrets.token_urlsafe(24)}"
        unanswered = record = _open_to(caller)
        store = await self._runtime.store()
        try:
            await store.add(_SPACE, key, unanswered, self._ttl)
            async with self._runtime.events.watch(Event("answer", key)) as changed:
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
        if not self._runtime.asks or not isinstance(key, str) or not _ID.fullmatch(key):
            return
        try:
            store = await self._runtime.store()
            if await store.swap(_SPACE, key, _open_to(caller), encode(response).decode(), self._ttl):
                await self._runtime.events.publish(Event("answer", key))
        except StoreError:
            raise unavailable("The store is unavailable. Send the answer again.", INTERNAL_ERROR) from None


def _open_to(caller: Caller | None) -> str:
    return hashlib.sha256(owner_of(caller).encode()).hexdigest()
