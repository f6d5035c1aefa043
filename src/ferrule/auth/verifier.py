"""What a verifier is, and the cache in which one keeps the tokens that it has checked."""

import hashlib
import time
from collections import OrderedDict
from typing import Protocol

from ferrule.caller import Caller


class InvalidToken(Exception):
    """The token is not one that this verifier accepts, so the next is tried.

    The text, if any, goes to the client. Leave it out when the token is simply of another kind.
    """


class VerifierUnavailable(Exception):
    """The token cannot be checked now, so the client should keep it. The text goes only to the log."""


class Verifier(Protocol):
    """A way to turn a bearer token into a caller."""

    async def verify(self, token: str) -> Caller:
        """Return who holds the token, or raise `InvalidToken` or `VerifierUnavailable`."""


MAX_CACHED_TOKENS = 10_000


def fingerprint(token: str) -> bytes:
    """Stands for a token in a table, so that neither memory nor the time of a look-up gives it away."""
    return hashlib.sha256(token.encode()).digest()


class TokenCache:
    """Callers by token. When it is full, the least recently used goes."""

    def __init__(self) -> None:
        self._callers: OrderedDict[str | bytes, tuple[Caller, float]] = OrderedDict()

    def get(self, key: str | bytes) -> Caller | None:
        """The caller, unless the entry has expired."""
        found = self._callers.get(key)
        if found is None:
            return None
        if found[1] <= time.time():
            del self._callers[key]
            return None
        self._callers.move_to_end(key)
        return found[0]

    def put(self, key: str | bytes, caller: Caller, seconds: float) -> None:
        """Keep the caller for `seconds`, or until the token expires if that is sooner."""
        until = time.time() + seconds
        self._callers[key] = caller, min(until, caller.expires_at or until)
        if len(self._callers) > MAX_CACHED_TOKENS:
            self._callers.popitem(last=False)

    def clear(self) -> None:
        """Forget every token."""
        self._callers.clear()
