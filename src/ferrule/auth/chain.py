"""Every way of verifying that a server has, tried in turn."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ferrule.auth import policy
from ferrule.auth.claims import EXPIRED, ClaimRules
from ferrule.auth.issuer_tokens import Introspection, SignedTokens
from ferrule.auth.provider import ProviderClient
from ferrule.auth.refusal import Refusal, unavailable
from ferrule.auth.verifier import InvalidToken, Verifier, VerifierUnavailable
from ferrule.caller import Caller
from ferrule.errors import StoreError
from ferrule.settings.auth import Auth

logger = logging.getLogger("ferrule.auth")

MAX_TOKEN_LENGTH = 16 * 1024
OUTAGE_LOG_SECONDS = 10


class VerifierChain:
    """Tries each verifier in turn. The first that accepts a token wins."""

    def __init__(self, verifiers: Sequence[Verifier], implied_scopes: Mapping[str, Sequence[str]]) -> None:
        self._verifiers = verifiers
        self._implied = implied_scopes
        self._logged_at = -math.inf

    async def identify(self, token: str) -> Caller:
        """The token's holder, or else a `Refusal`."""
        if len(token) > MAX_TOKEN_LENGTH:
            raise _invalid(f"The token is longer than {MAX_TOKEN_LENGTH} characters.")
        if not token or not token.isascii():
            raise _invalid("")
        reason, outage = "", False
        for verifier in self._verifiers:
            try:
                caller = await verifier.verify(token)
            except InvalidToken as error:
                reason = reason or str(error)
            except Exception as error:
                # The token may well be good, and a 401 would make the client throw it away.
                outage = True
                self._log_outage(error)
            else:
                if isinstance(caller, Caller):
                    if caller.expires_at is not None and caller.expires_at <= time.time():
                        raise _invalid(EXPIRED)
                    ready = isinstance(caller.scopes, frozenset) and not self._implied
                    return caller if ready else self._widen(caller)
        raise unavailable("The token") if outage else _invalid(reason)

    def _widen(self, caller: Caller) -> Caller:
        # An author's verifier may pass on a list or text, as its source had it.
        given: Iterable[str] = caller.scopes
        scopes = set(given.split() if isinstance(given, str) else given)
        new = set(scopes)
        while new := {narrow for broad in new for narrow in self._implied.get(broad, ())} - scopes:
            scopes |= new
        return dataclasses.replace(caller, scopes=frozenset(scopes))

    def _log_outage(self, error: Exception) -> None:
        if time.monotonic() - self._logged_at >= OUTAGE_LOG_SECONDS:
            self._logged_at = time.monotonic()
            expected = isinstance(error, VerifierUnavailable | StoreError)
            logger.error("Tokens cannot be checked: %s", error, exc_info=None if expected else error)


def _invalid(reason: str) -> Refusal:
    logger.debug("A token was refused: %r", reason)
    return Refusal(401, reason or "The token is not valid.", error="invalid_token")


def issuer_verifiers(
    auth: Auth, resource_uri: str, provider: ProviderClient
) -> list[SignedTokens | Introspection]:
    """What checks the tokens of the configured issuer."""
    issuer = policy.issuer_of(auth)
    if issuer is None:
        return []
    rules = ClaimRules(issuer, auth, resource_uri)
    server = policy.discovery_url(auth)

    async def fetch_keys() -> dict[str, Any]:
        metadata = await provider.discover(server, {server, issuer}, "jwks_uri") if server else {}
        return await provider.fetch(auth.jwks_uri or metadata["jwks_uri"])

    verifiers: list[SignedTokens | Introspection] = []
    if server or auth.jwks_uri or auth.token_secret:
        secret = auth.token_secret.get_secret_value() if auth.token_secret else None
        verifiers.append(
            SignedTokens(rules, provider, fetch_keys if server or auth.jwks_uri else None, secret)
        )
    if auth.introspection_url and auth.introspection_client_id and auth.introspection_client_secret:
        client = auth.introspection_client_id, auth.introspection_client_secret.get_secret_value()
        verifiers.append(Introspection(rules, provider, auth.introspection_url, *client))
    return verifiers
