"""The requests in flight: how many may run, and how they end when the server closes."""

import math
from collections.abc import Hashable

import anyio
from starlette.types import ASGIApp, Scope

from ferrule.settings import Settings
from ferrule.transport.http.reply import WATCH_SECONDS, Reply
from ferrule.transport.http.responses import unavailable
from ferrule.transport.http.timers import Timers


class InFlight:
    """The requests that one replica is serving."""

    def __init__(self, settings: Settings) -> None:
        self.calls: set[Hashable] = set()
        self._replies: set[Reply] = set()
        self._limit = settings.max_concurrent_requests
        self._grace = settings.shutdown_grace_seconds
        self._deadline = math.inf
        self._timers = Timers(WATCH_SECONDS)

    def check_room(self) -> None:
        """Raise a `Refusal` if every slot is taken."""
        if len(self.calls) >= self._limit:
            raise unavailable(f"{self._limit} requests are in flight already (MCP_MAX_CONCURRENT_REQUESTS).")

    def admit(self, call: Hashable) -> None:
        """Give a call a slot, or refuse it."""
        self.check_room()
        self.calls.add(call)

    async def serve(self, reply: Reply, app: ASGIApp, scope: Scope, call: Hashable | None) -> None:
        """Serve one request. Subscriptions, notifications and answers take no slot, and give no `call`."""
        if call is not None:
            self.admit(call)
        watch = reply.watch
        self._replies.add(reply)
        self._timers.set(watch)
        try:
            await reply.run(app, scope)
        finally:
            self._timers.clear(watch)
            self._replies.discard(reply)
            self.calls.discard(call)

    async def drain(self) -> None:
        """End idle streams, let calls finish within the grace period, and cut off the rest."""
        self._deadline = min(self._deadline, anyio.current_time() + self._grace)
        with anyio.move_on_at(self._deadline):
            while self._replies:
                for reply in self._replies:
                    reply.on_shutdown()
                await anyio.sleep(0.05)
        for reply in self._replies:
            reply.cancel()
