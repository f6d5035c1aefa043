"""Uses the provider's tokens of a sign-in: to check the account again, and to let tools act as the user."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from ferrule.auth.provider import TIMEOUT_SECONDS
from ferrule.auth.verifier import InvalidToken, TokenCache, Verifier, VerifierUnavailable, fingerprint
from ferrule.caller import Caller, owner_of
from ferrule.errors import ToolError
from ferrule.event_loop import Background
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.grants import (
    Grant,
    GrantStore,
    StoredGrant,
    approval_without_client,
    lock,
    provider_key,
    unlock,
)
from ferrule.sign_in.identity_provider import (
    AccessEnded,
    IdentityProvider,
    ProviderTokens,
    SignInFailed,
    kept_claims,
)
from ferrule.sign_in.oauth import digest, random_text
from ferrule.sign_in.policy import AccessRules
from ferrule.sign_in.providers import TokenIssuer

logger = logging.getLogger("ferrule.sign_in")

RENEWAL_SECONDS = 20
"""How long one renewal may take. Others wait for it, and take over a little after this if it died."""
EXCHANGE_CACHE_SECONDS = 5

_POLL_SECONDS = 0.05
_SIGN_IN_AGAIN = "Your sign-in no longer gives access to {}. Sign in again, then call the tool again."


class ProviderAccess:
    """One process at a time renews a sign-in's tokens, so a rotating refresh token is spent once."""

    def __init__(
        self, config: ServerConfig, rules: AccessRules, grants: GrantStore, provider: IdentityProvider
    ) -> None:
        self._config = config
        self._rules = rules
        self._grants = grants
        self._provider = provider
        self._exchanged = TokenCache()
        self._renewals = Background()

    async def renew(self, stored: StoredGrant, key: str) -> StoredGrant | None:
        """The grant once the provider has been asked about it. None if the sign-in has ended.

        `key` unlocks its tokens. If the provider cannot be reached, the grant stays as it was.
        """
        # A caller that hangs up must not cut a refresh off between the provider's answer and its record.
        renewal = self._provider.http.share(self._renew_in_turn(stored, key))
        return await asyncio.shield(self._renewals.add(renewal))

    async def finish(self) -> None:
        """At shutdown, give the renewals under way the time to store what they get."""
        await self._renewals.wait(TIMEOUT_SECONDS)

    async def token_for(self, caller: Caller | None) -> str:
        """The caller's access token at the provider, or raise `ToolError`."""
        if caller is None or caller.issuer != self._config.provider_issuer:
            raise ToolError(f"This needs a user who has signed in at {self._config.provider_host}.")
        grants = [
            stored
            async for stored in self._grants.of_user(caller.subject)
            if stored.grant.kind != "browser"
            and self._rules.tenant(stored.grant.approval.claims) == caller.tenant
        ]
        own = [stored for stored in grants if stored.grant.client_id == caller.client_id]
        if not self._config.issues_tokens:
            own = grants = [stored for stored in grants if stored.key == self._exchange_key(caller)]
        # A task outlives the client that started it, so a later sign-in with another one serves too.
        for stored in [*own, *(stored for stored in grants if stored not in own)]:
            if token := await self._token_of(stored):
                return token
        for stored in own:
            # The next request gets a 401, which is what makes a client sign in.
            if stored.grant.kind == "client":
                await self._grants.remove(stored, "it has no token for the provider")
            elif stored.grant.kind == "exchange":
                await self._grants.update(stored.key, refused=stored.grant.refresh)
                self._exchanged.clear()
        raise ToolError(_SIGN_IN_AGAIN.format(self._config.provider_host))

    def exchanging(self, verifiers: Sequence[Verifier]) -> list[Verifier]:
        """The issuer's verifiers, changed so that each token that they accept is exchanged."""
        return [_Exchanging(verifier, self) for verifier in verifiers]

    async def note_token(self, caller: Caller, token: str) -> None:
        """Keep a new token, and exchange it now: a task may need the result after it has expired."""
        if self._exchanged.get(fingerprint(token)):
            return
        name, mark = self._exchange_key(caller), digest(token)
        stored = await self._grants.find(name)
        if stored and stored.grant.refused == mark:
            raise InvalidToken("The provider would not exchange this token. Sign in again.")
        expires_at = caller.expires_at or time.time()
        # Of two tokens that are in use at once the later stays, or they would replace each other for ever.
        is_newer = not stored or stored.grant.refused or expires_at > stored.grant.ends_at
        if is_newer and (not stored or stored.grant.refresh != mark):
            key = provider_key(token)
            grant = self._grants.with_provider_tokens(
                Grant(
                    kind="exchange",
                    approval=approval_without_client(kept_claims({**caller.claims, "sub": caller.subject})),
                    client_id=caller.client_id or "",
                    ends_at=expires_at,
                    refresh=mark,
                ),
                ProviderTokens(subject_token=token),
                key,
            )
            await self._grants.put(name, grant)
            if stored := await self._grants.find(name):
                await self.renew(stored, str(stored.grant.provider_key))
        self._exchanged.put(fingerprint(token), caller, EXCHANGE_CACHE_SECONDS)

    def _exchange_key(self, caller: Caller) -> str:
        return digest(f"{self._config.id} {owner_of(caller)} {caller.client_id}")

    async def _token_of(self, stored: StoredGrant) -> str | None:
        grant, settings = stored.grant, self._config.settings
        if not grant.provider or not (key := grant.provider_key):
            return None
        unchecked = time.time() >= grant.checked_at + settings.access_token_seconds
        if unlock(grant.provider, key).due or (unchecked and settings.recheck and grant.kind == "client"):
            renewed = await self.renew(stored, key)
            if not renewed or not renewed.grant.provider or not renewed.grant.provider_key:
                return None
            grant = renewed.grant
        if self._rules.objection(grant.approval.claims):
            return None
        tokens = unlock(str(grant.provider), str(grant.provider_key))
        if tokens.expired or not tokens.access:
            raise ToolError(f"{self._config.provider_host} gave no token just now. Try again in a moment.")
        return tokens.access

    async def _renew_in_turn(self, seen: StoredGrant, key: str) -> StoredGrant | None:
        while stored := await self._grants.find(seen.key):
            grant = stored.grant
            if not grant.provider or grant.checked_at != seen.grant.checked_at:
                return stored
            if grant.renewing_until > time.time():
                await asyncio.sleep(_POLL_SECONDS)
                continue
            lease = {"renewer": random_text(), "renewing_until": time.time() + RENEWAL_SECONDS + 5}
            if await self._grants.replace(stored, leased := grant.model_copy(update=lease)):
                return await self._renew(StoredGrant(stored.key, leased, ""), key)
        return None

    async def _renew(self, stored: StoredGrant, key: str) -> StoredGrant | None:
        grant, provider = stored.grant, self._provider
        tokens, claims = unlock(str(grant.provider), key), grant.approval.claims
        try:
            async with asyncio.timeout(RENEWAL_SECONDS):
                if isinstance(provider, TokenIssuer) and grant.kind == "exchange":
                    tokens = await _exchange(provider, tokens, grant.ends_at)
                else:
                    if tokens.due or provider.refreshes_to_check:
                        tokens = await provider.refresh(tokens)
                        # At once, since the old refresh token may be spent.
                        await self._grants.update(stored.key, grant.renewer, provider=lock(tokens, key))
                    claims, tokens = await provider.identify(tokens)
                    if claims["sub"] != grant.approval.claims["sub"]:
                        raise AccessEnded("the provider now names another user")
                    if objection := self._rules.objection(claims):
                        raise AccessEnded(objection)
        except AccessEnded as error:
            logger.warning(
                "The provider's tokens of user %r have ended: %s.", grant.approval.claims["sub"], error
            )
            if grant.kind != "exchange":
                await self._grants.remove(stored, str(error))
                return None
            return await self._grants.update(stored.key, grant.renewer, provider=None, renewing_until=0)
        except (SignInFailed, VerifierUnavailable, TimeoutError) as error:
            logger.warning("The provider cannot be asked about user %r now: %r", claims["sub"], error)
        return await self._grants.update(
            stored.key,
            grant.renewer,
            approval=grant.approval.model_copy(update={"claims": claims}),
            provider=lock(tokens, key),
            provider_key=key if grant.kind != "browser" and self._config.settings.provider_tokens else None,
            checked_at=time.time(),
            renewing_until=0,
        )


class _Exchanging:
    def __init__(self, verifier: Verifier, access: ProviderAccess) -> None:
        self._verifier = verifier
        self._access = access

    async def verify(self, token: str) -> Caller:
        caller = await self._verifier.verify(token)
        await self._access.note_token(caller, token)
        return caller


async def _exchange(
    provider: TokenIssuer, tokens: ProviderTokens, subject_expires_at: float
) -> ProviderTokens:
    if time.time() >= subject_expires_at:
        if not tokens.access:
            raise AccessEnded("the caller's token expired before it could be exchanged")
        return await provider.refresh(tokens)
    if tokens.refresh:
        with contextlib.suppress(AccessEnded):
            return await provider.refresh(tokens)
    return await provider.exchange(tokens)
