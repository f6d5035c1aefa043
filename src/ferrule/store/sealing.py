"""Seals data that passes through a client, so that any replica can read it and nobody else can."""

import hmac
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from mcp.server.request_state import AESGCMRequestStateCodec, InvalidRequestState

from ferrule.store.base import RecordStore

FORMAT = 1


class BadSeal(Exception):
    """The text completes the sentence "The value ..."."""


class Sealer:
    """Each app and purpose has keys of its own, so a sealed value cannot stand in for another."""

    def __init__(
        self,
        app_name: str,
        keys: Sequence[str],
        store: Callable[[], Awaitable[RecordStore]],
    ) -> None:
        self._app_name = app_name
        self._keys = list(dict.fromkeys(keys))
        self._store = store
        self._ciphers: dict[str, AESGCMRequestStateCodec] = {}

    async def secrets(self, purpose: str) -> list[bytes]:
        """Keys for one purpose. The first is the current one."""
        if not self._keys:
            store = await self._store()
            kept = await store.get("keys", "sealing")
            self._keys = [kept or await store.add("keys", "sealing", secrets.token_hex(32), None)]
        label = json.dumps(["ferrule", self._app_name, purpose]).encode()
        return [hmac.digest(key.encode(), label, "sha256") for key in self._keys]

    async def seal(self, purpose: str, data: Any, ttl: float | None) -> str:
        """JSON data as text that opens only for this purpose, and for `ttl` seconds if that is given."""
        envelope = {"format": FORMAT, "expires": None if ttl is None else time.time() + ttl, "data": data}
        return (await self._cipher(purpose)).seal(json.dumps(envelope, separators=(",", ":")).encode())

    async def unseal(self, purpose: str, text: str) -> Any:
        """The data that `seal` was given. Raises `BadSeal`."""
        try:
            envelope = json.loads((await self._cipher(purpose)).unseal(text))
        except InvalidRequestState:
            raise BadSeal(
                "was changed, or sealed by a server that shares neither this one's MCP_STORE_URL "
                "nor its MCP_SECRET_KEYS"
            ) from None
        if envelope["format"] > FORMAT:
            raise BadSeal("was sealed by a newer version of this server")
        if envelope["expires"] is not None and envelope["expires"] < time.time():
            raise BadSeal("has expired")
        return envelope["data"]

    async def _cipher(self, purpose: str) -> AESGCMRequestStateCodec:
        if purpose not in self._ciphers:
            self._ciphers[purpose] = AESGCMRequestStateCodec(await self.secrets(purpose))
        return self._ciphers[purpose]
