"""A session id that is only a sealed copy of what a 2025 client declared, so any replica can read it."""

import logging
from typing import TYPE_CHECKING, Any

from ferrule.errors import StoreError
from ferrule.store.sealing import BadSeal

if TYPE_CHECKING:
    from ferrule.runtime import Runtime

logger = logging.getLogger(__name__)

_PURPOSE = "capabilities"
_MAX_LENGTH = 1024
# Only what questions depend on, which keeps the id short whatever the client sends.
_KEPT = {"elicitation": ("form", "url"), "sampling": ("tools", "context"), "roots": ()}


async def seal_capabilities(runtime: "Runtime", declared: object) -> str | None:
    if not isinstance(declared, dict):
        return None
    kept: dict[str, Any] = {
        name: {feature: {} for feature in features if declared[name].get(feature) is not None}
        for name, features in _KEPT.items()
        if isinstance(declared.get(name), dict)
    }
    try:
        return await runtime.sealer.seal(_PURPOSE, kept, None) if kept else None
    except StoreError as error:
        logger.warning("A 2025 client cannot be asked questions, because the store failed: %s", error)
        return None


async def open_capabilities(runtime: "Runtime", session_id: bytes) -> dict[str, Any] | None:
    if len(session_id) > _MAX_LENGTH or not session_id.isascii():
        return None
    try:
        return dict(await runtime.sealer.unseal(_PURPOSE, session_id.decode()))
    except (BadSeal, StoreError):
        return None
