"""A limit on each caller's requests, counted in the store so that replicas share it."""

import ipaddress
import math
import re
import time
from collections.abc import Awaitable, Callable

from ferrule.auth.refusal import Refusal
from ferrule.auth.verifier import fingerprint
from ferrule.caller import Caller, owner_of
from ferrule.errors import SettingsError
from ferrule.store.base import Store

MAX_REMEMBERED_CALLERS = 10_000

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
_LIMIT = re.compile(r"([1-9][0-9]{0,11})\s*(?:/|per)\s*(s|sec|second|m|min|minute|h|hour|d|day)")


class RateLimit:
    """The limit that `MCP_RATE_LIMIT` sets."""

    def __init__(self, setting: str, store: Callable[[], Awaitable[Store]]) -> None:
        match = _LIMIT.fullmatch(setting.strip().lower())
        if not match:
            raise SettingsError(
                f"MCP_RATE_LIMIT is {setting!r}. It takes a count per second, minute, hour or day, "
                "such as 100/minute."
            )
        self._count = int(match[1])
        self._unit = next(unit for unit in _SECONDS if unit.startswith(match[2]))
        self._store = store
        self._window = 0
        self._spent: set[str] = set()

    async def charge(self, caller: Caller | None, address: str = "") -> None:
        """Count one request, or raise `Refusal`. A request with no caller is counted by its address."""
        # Windows follow the clock, so every replica knows when one ends without asking.
        seconds, now = _SECONDS[self._unit], time.time()
        window = int(now // seconds)
        left = (window + 1) * seconds - now
        if window != self._window:
            self._window, self._spent = window, set()
        who = owner_of(caller) if caller else _network(address)
        key = f"{fingerprint(who).hex()}:{seconds}:{window}"
        # A caller who is over the limit costs the store nothing more.
        if key not in self._spent:
            if await (await self._store()).increment("rate", key, left + seconds) <= self._count:
                return
            if len(self._spent) < MAX_REMEMBERED_CALLERS:
                self._spent.add(key)
        wait = math.ceil(left)
        message = f"The limit of {self._count} requests per {self._unit} is reached. Try again in {wait} s."
        raise Refusal(429, message, retry_after=wait)


def _network(address: str) -> str:
    """One IPv6 subscriber has a whole /64 to send from."""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or int(parsed) >> 64)
