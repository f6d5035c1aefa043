"""Verifies another server's access tokens: signed ones here, and opaque ones by asking it (RFC 7662)."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

import jwt

from ferrule.auth.claims import ClaimRules
from ferrule.auth.key_set import ALGORITHMS, KeySet, fits
from ferrule.auth.provider import ProviderClient
from ferrule.auth.verifier import InvalidToken, TokenCache, VerifierUnavailable, fingerprint
from ferrule.caller import Caller

CACHE_SECONDS = 3600


class SignedTokens:
    """Verifies JSON Web Tokens, signed with an issuer's published keys or with a shared secret."""

    def __init__(
        self,
        rules: ClaimRules,
        provider: ProviderClient,
        fetch_keys: Callable[[], Awaitable[dict[str, Any]]] | None,
        secret: str | None,
    ) -> None:
        self._rules = rules
        self._secret = secret
        self._by_secret = TokenCache()
        self._by_key = TokenCache()
        self._keys = KeySet(provider, fetch_keys, self._by_key.clear) if fetch_keys else None

    async def verify(self, token: str) -> Caller:
        """The token's holder."""
        # The token is its own key: a digest of it would be most of the cost of a hit.
        if self._keys and (caller := self._by_key.get(token)):
            if self._keys.fresh:
                return caller
            await self._keys.current()  # It empties the cache if the keys have changed.
        if caller := self._by_key.get(token) or self._by_secret.get(token):
            return caller

        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            raise InvalidToken from None
        header, claims = unverified["header"], unverified["payload"]
        # Before any fetch: a token of some other issuer is no reason to call ours.
        self._rules.check_issuer(claims)
        kind, algorithm = str(header.get("typ")).lower(), str(header.get("alg"))
        if kind.endswith("+jwt") and not kind.endswith("at+jwt"):
            raise InvalidToken("The token is not an access token.")
        if self._secret and algorithm == "HS256":
            signed, cache = fits(token, self._secret, algorithm), self._by_secret
        elif self._keys and algorithm in ALGORITHMS:
            signed, cache = await self._keys.signed(token, header.get("kid")), self._by_key
        else:
            raise InvalidToken("The token's algorithm is not accepted.")
        if not signed:
            raise InvalidToken("The token's signature fits no key of its issuer.")
        caller = self._rules.caller(claims, time.time())
        cache.put(token, caller, CACHE_SECONDS)
        return caller

    async def check(self) -> None:
        """Raise `VerifierUnavailable` if the keys cannot be fetched."""
        if self._keys:
            await self._keys.current()


INTROSPECTION_CACHE_SECONDS = 30
"""Also how long a revoked token may go on working."""

_OUR_OWN = ("fat_", "frt_")
"""How the tokens of our own sign-in start. They are not for another server to see."""


class Introspection:
    """Verifies tokens that only their issuer can read."""

    def __init__(
        self, rules: ClaimRules, provider: ProviderClient, url: str, client_id: str, secret: str
    ) -> None:
        self._rules = rules
        self._provider = provider
        self._url = url
        # OAuth encodes both parts before HTTP Basic does (RFC 6749, section 2.3.1).
        self._credentials = quote(client_id, safe=""), quote(secret, safe="")
        self._cache = TokenCache()
        self._asking: dict[bytes, asyncio.Task[Caller]] = {}

    async def verify(self, token: str) -> Caller:
        """The token's holder. Requests with one token share one look-up."""
        if token.startswith(_OUR_OWN):
            raise InvalidToken
        key = fingerprint(token)
        if caller := self._cache.get(key):
            return caller
        if key not in self._asking:
            self._asking[key] = self._provider.share(self._look_up(key, token))
        return await asyncio.shield(self._asking[key])

    async def check(self) -> None:
        """Raise `VerifierUnavailable` if the issuer does not answer this client."""
        await self._ask("not-a-token")

    async def _look_up(self, key: bytes, token: str) -> Caller:
        try:
            claims = await self._ask(token)
        finally:
            del self._asking[key]
        if not claims["active"]:
            raise InvalidToken("The token is not active.")
        # The answer need not name the issuer, since it comes from the issuer.
        claims.setdefault("iss", self._rules.issuer)
        # A token that names no user was granted to the client itself, which a JWT would give as its subject.
        if claims.keys().isdisjoint(("sub", "username", "user_name")):
            claims["sub"] = claims.get("client_id")
        # Claims are kept with tasks, and some providers send the token back among them.
        claims = {name: value for name, value in claims.items() if value != token}
        caller = self._rules.caller(claims, time.time())
        self._cache.put(key, caller, INTROSPECTION_CACHE_SECONDS)
        return caller

    async def _ask(self, token: str) -> dict[str, Any]:
        form = {"token": token, "token_type_hint": "access_token"}
        answer = await self._provider.fetch(self._url, "POST", data=form, auth=self._credentials)
        if not isinstance(answer.get("active"), bool):
            raise VerifierUnavailable(f"{self._url} did not say whether the token is active")
        return answer
