"""Stopping a run dead after a step, and sparing the test the wait for its lease."""

import asyncio
import contextlib
import contextvars
from collections.abc import Collection, Iterator, Mapping

from ferrule.runs.outcomes import Crash
from ferrule.store import Event, Lease
from ferrule.store.memory import MemoryStore

# Time for the crashed run to unwind before another takes its place.
_UNWIND_SECONDS = 0.05

_last_appended: contextvars.ContextVar[Lease] = contextvars.ContextVar("ferrule.testing.lease")


class CrashingStore(MemoryStore):
    """Only a crashed run's lease runs out early. The rest stay long, so a slow test loses none."""

    def __init__(self) -> None:
        super().__init__()
        self.crashes = 0
        self._crash_steps: list[str] = []
        self._crashed: set[Lease] = set()
        self._expiring: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def crash_after(self, step: str | None) -> Iterator[None]:
        """Crash the first run that records `step` within the block. Fails the test if none does."""
        __tracebackhide__ = True
        if step is None:
            yield
            return
        self._crash_steps.append(step)
        try:
            yield
        finally:
            if missed := step in self._crash_steps:
                self._crash_steps.remove(step)
        if missed:
            raise AssertionError(f"crash_after={step!r} did nothing: no step of that name ran.")

    def after_step(self, name: str) -> None:
        """Called by a replica once a step is recorded. Raises `Crash` if the test asked for one here."""
        if name not in self._crash_steps:
            return
        self._crash_steps.remove(name)
        self.crashes += 1
        # A step is recorded and reported in one asyncio task, so this is the lease of the step's own run.
        if lease := _last_appended.get(None):
            self._crashed.add(lease)
            self._expiring.add(asyncio.create_task(self._expire(lease)))
        raise Crash

    async def append(self, lease: Lease, entries: Mapping[str, str]) -> None:
        """Record the entries, and note whose lease that was."""
        await super().append(lease, entries)
        _last_appended.set(lease)

    async def renew(self, leases: Collection[Lease], seconds: float) -> list[Lease]:
        """Renew the leases, except those of crashed runs."""
        return await super().renew([lease for lease in leases if lease not in self._crashed], seconds)

    async def close(self) -> None:
        """Wait until the leases of crashed runs have expired."""
        await asyncio.gather(*self._expiring)

    async def _expire(self, lease: Lease) -> None:
        await asyncio.sleep(_UNWIND_SECONDS)
        await super().renew([lease], 0)
        await self.publish(Event("work"))
