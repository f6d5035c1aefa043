"""An issuer's public keys: fetched on first need, kept, and followed through rotation and outages."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from jwt import PyJWK, PyJWTError, api_jws

from ferrule.auth.provider import ProviderClient
from ferrule.auth.verifier import VerifierUnavailable

logger = logging.getLogger("ferrule.auth")

FRESH_SECONDS = 300
STALE_SECONDS = 3600
"""How long after the last good fetch the keys still serve, while the key server is down."""
STALE_WAIT_SECONDS = 1
"""How long a request that has old keys waits for new ones."""
REFETCH_SECONDS = 5
"""The least time between fetches that strangers can cause, by sending tokens that no key fits."""
RETRY_SECONDS = 2
MAX_KEYS = 100
MIN_RSA_BITS = 2048

_RSA = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_BY_CURVE = {"P-256": "ES256", "P-384": "ES384", "P-521": "ES512", "Ed25519": "EdDSA"}
ALGORITHMS = frozenset({*_RSA, *_BY_CURVE.values()})


class KeySet:
    """`fetch` returns the key set's document, or raises `VerifierUnavailable`."""

    def __init__(
        self,
        provider: ProviderClient,
        fetch: Callable[[], Awaitable[dict[str, Any]]],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._provider = provider
        self._fetch_document = fetch
        self._on_change = on_change
        self._published: object = None
        self._keys: list[PyJWK] = []
        self._fetching: asyncio.Task[None] | None = None
        self._failure: str | None = None
        self._fetched_at = self._failed_at = self._missed_at = -math.inf

    @property
    def fresh(self) -> bool:
        """Whether the keys were fetched recently enough to use without fetching again."""
        return time.monotonic() - self._fetched_at < FRESH_SECONDS

    async def current(self) -> list[PyJWK]:
        """The keys, fetched first if they are not fresh."""
        if not self.fresh and (fetching := self._start()):
            if not self._usable:
                await asyncio.wait([fetching])
            elif self._failure is None:
                await asyncio.wait([fetching], timeout=STALE_WAIT_SECONDS)
        if not self._usable:
            raise VerifierUnavailable(self._failure)
        return self._keys

    async def signed(self, token: str, key_id: object) -> bool:
        """Whether one of the keys signed the token. `key_id` is the `kid` of its header, if any."""

        def named(keys: list[PyJWK]) -> list[PyJWK]:
            return [key for key in keys if key_id in (None, key.key_id)]

        def any_fits(keys: list[PyJWK]) -> bool:
            return any(fits(token, key, key.algorithm_name) for key in keys)

        known = named(await self.current())
        if any_fits(known):
            return True
        try:
            latest = named(await self._after_miss())
        except VerifierUnavailable:
            if known:
                return False
            raise
        return latest != known and any_fits(latest)

    async def _after_miss(self) -> list[PyJWK]:
        """The keys, for a token that none of them fitted: the issuer may have a new one."""
        if self._failure or time.monotonic() - self._missed_at >= REFETCH_SECONDS:
            self._missed_at = time.monotonic()
            self._start()
        if self._fetching:
            await asyncio.wait([self._fetching])
        if self._failure:
            raise VerifierUnavailable(self._failure)
        return self._keys

    @property
    def _usable(self) -> bool:
        return time.monotonic() - self._fetched_at < STALE_SECONDS

    def _start(self) -> asyncio.Task[None] | None:
        if self._fetching is None and time.monotonic() - self._failed_at >= RETRY_SECONDS:
            self._fetching = self._provider.share(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        try:
            published = (await self._fetch_document()).get("keys")
            if not isinstance(published, list) or len(published) > MAX_KEYS:
                raise VerifierUnavailable(f"the key set is not a list of at most {MAX_KEYS} keys")
            if published != self._published:
                self._published = published
                self._keys = [key for jwk in published for key in _signing_keys(jwk)]
                self._on_change()
            if not self._keys:
                self._fetched_at = -math.inf
                raise VerifierUnavailable("the key set holds no key that is fit to check signatures")
            self._fetched_at, self._failure = time.monotonic(), None
        except VerifierUnavailable as error:
            if self._failure is None and self._usable:
                logger.warning("Signing keys cannot be refreshed, so the old ones serve for now: %s", error)
            self._failed_at, self._failure = time.monotonic(), str(error)
        finally:
            self._fetching = None


def fits(token: str, key: PyJWK | str, algorithm: str) -> bool:
    """Whether this key made the token's signature."""
    try:
        api_jws.decode(token, key, algorithms=[algorithm])
    except PyJWTError:
        return False
    return True


def _signing_keys(jwk: Any) -> Iterator[PyJWK]:
    """One key for each algorithm that it may be used with. The key decides that, never the token."""
    # A key published with its private part proves nothing.
    if not isinstance(jwk, dict) or jwk.get("use", "sig") != "sig" or "d" in jwk:
        return
    rsa = jwk.get("kty") == "RSA"
    for algorithm in _RSA if rsa else [_BY_CURVE.get(str(jwk.get("crv")))]:
        if algorithm is None or jwk.get("alg", algorithm) != algorithm:
            continue
        try:
            key = PyJWK(jwk, algorithm)
        except (PyJWTError, TypeError, ValueError):
            return
        if not rsa or key.key.key_size >= MIN_RSA_BITS:
            yield key
