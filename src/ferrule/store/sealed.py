"""Seals users' data on its way into any store, and opens it on its way out."""

import contextlib
import dataclasses
import hmac
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from mcp.server.request_state import AESGCMRequestStateCodec, InvalidRequestState

from ferrule.errors import StoreError
from ferrule.store.base import Store
from ferrule.store.model import MAX_SIGNALS, Change, Claim, Lease, Signal, Task, Unreadable
from ferrule.store.wrappers import ForwardingStore

logger = logging.getLogger("ferrule.store")

# A sealed value is a JSON string, which suits a store that keeps values in a JSON column.
_SEALED = '"ferrule-sealed:'
# With no keys, clear text that happens to start like a sealed value is stored after this.
_CLEAR = f"{_SEALED}clear:"
_UNREADABLE_DELAY_SECONDS = 30


class SealedStore(ForwardingStore):
    """The first key seals and every key opens. With no keys it writes clear text. Clear text always opens.

    Each value is sealed with the name of its holder, so it does not open under another task, run, space or
    signal. A task that no key opens is left as it is, for a process that has the key.
    """

    def __init__(self, inner: Store, keys: Sequence[str]) -> None:
        super().__init__(inner)
        self._keys = keys
        derived = [hmac.digest(key.encode(), b"ferrule store", "sha256") for key in dict.fromkeys(keys)]
        self._cipher = AESGCMRequestStateCodec(derived) if derived else None

    def for_thread(self) -> Store | None:
        other = self.inner.for_thread()
        return other and SealedStore(other, self._keys)

    async def reseal(self) -> Counter[str]:
        """Seal every value under the first key. Count those `sealed`, `current` already, and `unreadable`."""
        counts: Counter[str] = Counter()
        newest = SealedStore(self.inner, self._keys[:1])

        def reseal(holder: str, stored: str) -> str | None:
            try:
                text = self._open(holder, stored)
            except Unreadable:
                counts["unreadable"] += 1
                return None
            if stored.startswith(_SEALED) and not stored.startswith(_CLEAR):
                with contextlib.suppress(Unreadable):
                    newest._open(holder, stored)
                    counts["current"] += 1
                    return None
            counts["sealed"] += 1
            return self._seal(holder, text)

        await self.inner.rewrite_values(reseal)
        return counts

    async def get(self, space: str, key: str) -> str | None:
        stored = await self.inner.get(space, key)
        return stored and self._open(space, stored)

    async def add(self, space: str, key: str, value: str, ttl: float | None) -> str:
        return self._open(space, await self.inner.add(space, key, self._seal(space, value), ttl))

    async def swap(self, space: str, key: str, old: str, new: str, ttl: float | None) -> bool:
        # The stored text can change while its value does not, when it is sealed again.
        while (stored := await self.inner.get(space, key)) is not None and self._open(space, stored) == old:
            if await self.inner.swap(space, key, stored, self._seal(space, new), ttl):
                return True
        return False

    async def take(self, space: str, key: str) -> str | None:
        stored = await self.inner.take(space, key)
        return stored and self._open(space, stored)

    async def list_records(self, space: str, after: str, limit: int) -> list[tuple[str, str]]:
        found = await self.inner.list_records(space, after, limit)
        return [(cursor, self._open(space, stored)) for cursor, stored in found]

    async def journal(self, run_or_task_id: str) -> dict[str, str]:
        return self._open_entries(run_or_task_id, await self.inner.journal(run_or_task_id))

    async def append(self, lease: Lease, entries: Mapping[str, str]) -> None:
        await self.inner.append(lease, self._seal_entries(lease.id, entries))

    async def create_task(self, task: Task, journal: Mapping[str, str], **limits: Any) -> Task:
        sealed = self._seal_task(task, self._seal(task.id, task.request))
        created = await self.inner.create_task(sealed, self._seal_entries(task.id, journal), **limits)
        return self._open_task(created)

    async def get_task(self, task_id: str) -> Task | None:
        stored = await self.inner.get_task(task_id)
        return stored and self._open_task(stored)

    async def update_task(self, task_id: str, change: Change, lease: Lease | None = None) -> Task | None:
        def change_sealed(stored: Task, now: float) -> Task | None:
            new = change(self._open_task(stored), now)
            return new and self._seal_task(new, stored.request)

        stored = await self.inner.update_task(task_id, change_sealed, lease)
        return stored and self._open_task(stored)

    async def claim_tasks(
        self, tools: Collection[str], limit: int, seconds: float, **options: Any
    ) -> list[Claim]:
        claims: list[Claim] = []
        for task, lease, journal in await self.inner.claim_tasks(tools, limit, seconds, **options):
            try:
                claims.append(
                    Claim(self._open_task(task), lease, journal and self._open_entries(task.id, journal))
                )
            except Unreadable as error:
                logger.error("Task %s of tool %r cannot run here. %s", task.id, task.tool, error)
                with contextlib.suppress(StoreError):
                    await self.inner.release(lease, _UNREADABLE_DELAY_SECONDS)
        return claims

    async def list_tasks(self, **filters: Any) -> list[Task]:
        limit = filters["limit"]
        found: list[Task] = []
        while True:
            page = await self.inner.list_tasks(**filters)
            for stored in page:
                try:
                    found.append(self._open_task(stored))
                except Unreadable as error:
                    logger.warning("Task %s is left out of a list. %s", stored.id, error)
            if len(found) >= limit or len(page) < limit:
                return found[:limit]
            filters["before"] = page[-1].created_at, page[-1].id

    async def overdue_tasks(self, limit: int) -> list[str]:
        return await self._readable(self.inner.overdue_tasks, limit)

    async def unclaimed_tasks(self, known_tools: Collection[str], seconds: float, limit: int) -> list[str]:
        return await self._readable(lambda n: self.inner.unclaimed_tasks(known_tools, seconds, n), limit)

    async def add_signal(
        self, name: str, key: str, value: str, ttl: float, *, limit: int = MAX_SIGNALS
    ) -> bool:
        return await self.inner.add_signal(name, key, self._seal(name, value), ttl, limit=limit)

    async def next_signal(self, name: str, after: int) -> Signal | None:
        signal = await self.inner.next_signal(name, after)
        return signal and Signal(signal.number, self._open(name, signal.value))

    async def _readable(self, find: Callable[[int], Awaitable[list[str]]], limit: int) -> list[str]:
        """The caller is about to change these tasks, and would stop at one that it cannot read."""
        readable: dict[str, bool] = {}
        asked = limit
        while True:
            ids = await find(asked)
            for task_id in (task_id for task_id in ids if task_id not in readable):
                readable[task_id] = False
                with contextlib.suppress(Unreadable):
                    readable[task_id] = await self.get_task(task_id) is not None
            found = [task_id for task_id in ids if readable[task_id]]
            if len(found) >= limit or len(ids) < asked:
                return found[:limit]
            asked *= 2

    def _seal(self, holder: str, text: str) -> str:
        if self._cipher is None:
            return _CLEAR + text if text.startswith(_SEALED) else text
        return _SEALED + self._cipher.seal(f"{holder}\n{text}".encode()) + '"'

    def _open(self, holder: str, stored: str) -> str:
        if not stored.startswith(_SEALED):
            return stored
        if stored.startswith(_CLEAR):
            return stored.removeprefix(_CLEAR)
        if self._cipher is not None:
            with contextlib.suppress(InvalidRequestState):
                opened = self._cipher.unseal(stored[len(_SEALED) : -1]).decode()
                if opened.startswith(f"{holder}\n"):
                    return opened[len(holder) + 1 :]
        raise Unreadable(
            "A stored value is sealed under a key that is not in MCP_SECRET_KEYS, or is damaged. "
            "Add the key that was in use when it was written."
        )

    def _seal_entries(self, holder: str, entries: Mapping[str, str]) -> dict[str, str]:
        return {key: self._seal(holder, value) for key, value in entries.items()}

    def _open_entries(self, holder: str, entries: Mapping[str, str]) -> dict[str, str]:
        return {key: self._open(holder, value) for key, value in entries.items()}

    def _seal_task(self, task: Task, stored_request: str) -> Task:
        message = task.message and self._seal(task.id, task.message)
        detail = self._seal(task.id, task.detail)
        if stored_request is task.request and message is task.message and detail is task.detail:
            return task
        return dataclasses.replace(task, request=stored_request, message=message, detail=detail)

    def _open_task(self, task: Task) -> Task:
        if not any(text and text.startswith(_SEALED) for text in (task.request, task.message, task.detail)):
            return task
        request, detail = self._open(task.id, task.request), self._open(task.id, task.detail)
        message = task.message and self._open(task.id, task.message)
        return dataclasses.replace(task, request=request, message=message, detail=detail)
