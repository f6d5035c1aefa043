"""Issuing, rotating, revoking and verifying this server's own tokens.

A refresh token is `frt_FAMILY.SECRET`, and an access token `fat_KEY.SECRET`, where KEY is the digest of
FAMILY and names the grant in the store. So whoever shows FAMILY with an old secret once held a refresh token.
"""

import asyncio
import contextlib
import logging
import math
import re
import time
from typing import Literal

from mcp.shared.auth import OAuthToken

from ferrule import audit
from ferrule.auth.claims import EXPIRED
from ferrule.auth.verifier import InvalidToken, TokenCache, fingerprint
from ferrule.caller import Caller
from ferrule.errors import StoreError
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.credentials import ClientAuthenticator, Credentials
from ferrule.sign_in.grants import (
    REVOKED,
    Access,
    Approval,
    Grant,
    GrantStore,
    Rotation,
    StoredGrant,
    provider_key,
    unlock,
)
from ferrule.sign_in.identity_provider import ProviderTokens
from ferrule.sign_in.oauth import OAuthError, Parameters, derive, digest, random_text, same
from ferrule.sign_in.policy import AccessRules
from ferrule.sign_in.provider_access import ProviderAccess
from ferrule.store import Event

logger = logging.getLogger("ferrule.sign_in")

REVOCATION_SECONDS = 5
"""How long a replica trusts what it read about a token, should it miss the event of a revocation."""
MAX_ACCESS_TOKENS = 16

_ACCESS = re.compile(r"fat_([\w-]{43})\.[\w-]{43}", re.ASCII)
_REFRESH = re.compile(r"frt_([\w-]{43})\.[\w-]{43}", re.ASCII)
_VERIFIER = re.compile(r"[\w.~-]{43,128}", re.ASCII)


class TokenService:
    """Issues tokens, and checks them."""

    def __init__(
        self,
        config: ServerConfig,
        policy: AccessRules,
        grants: GrantStore,
        authenticator: ClientAuthenticator,
        provider: ProviderAccess,
    ) -> None:
        self._config = config
        self._settings = config.settings
        self._policy = policy
        self._grants = grants
        self._authenticator = authenticator
        self._provider = provider
        self._verified = TokenCache()
        grants.events.add(Event(REVOKED), lambda _: self._verified.clear())

    async def verify(self, token: str) -> Caller:
        """The holder of an access token."""
        name = fingerprint(token)
        if caller := self._verified.get(name):
            return caller
        found = _ACCESS.fullmatch(token)
        if not found:
            raise InvalidToken
        await self._grants.events.connect()
        asked_at = time.monotonic()
        stored = await self._grants.find(found[1])
        access = stored.grant.access.get(digest(token)) if stored else None
        if not stored or not access or self._policy.objection(stored.grant.approval.claims):
            raise InvalidToken("The token has expired or was revoked.")
        if access.expires_at <= time.time():
            raise InvalidToken(EXPIRED)
        grant = stored.grant
        caller = self._policy.caller(grant.approval.claims, access.scopes, grant.client_id, access.expires_at)
        self._verified.put(name, caller, REVOCATION_SECONDS - (time.monotonic() - asked_at))
        return caller

    async def revoked(self, token: str) -> None:
        """Return once the sign-in of this access token has been removed. For any other token, never."""
        if not (found := _ACCESS.fullmatch(token)):
            await asyncio.Event().wait()
            return
        async with self._grants.events.watch(Event(REVOKED, found[1])) as changed:
            while True:
                changed.clear()
                with contextlib.suppress(StoreError):
                    if not await self._grants.find(found[1]):
                        return
                await changed.wait()

    async def redeem(self, credentials: Credentials, form: Parameters) -> OAuthToken:
        """Exchange an authorization code for the first tokens of a sign-in."""
        code, verifier = form["code"], form["code_verifier"]
        # Derived, so that a second use of the code finds the grant, yet only with the right verifier.
        family = derive(code, verifier)
        approval = await self._grants.find_code(code)
        if approval:
            await self._authenticator.prove(credentials, approval)
            if not _VERIFIER.fullmatch(verifier) or not same(digest(verifier), approval.request.challenge):
                raise _invalid("The code_verifier does not fit the code_challenge.")
            if form.get("redirect_uri") not in (None, approval.request.redirect_uri):
                raise _invalid("The redirect_uri is not the one that the code was sent to.")
        if not approval or not await self._grants.spend_code(code):
            if stored := await self._grants.find(digest(family)):
                await self._authenticator.prove(credentials, stored.grant.approval)
                await self._end_for_reuse(stored, "code")
            raise _invalid("The code is unknown, expired or used.")
        tokens = unlock(approval.provider, provider_key(code)) if approval.provider else None
        approved = Approval(request=approval.request, claims=approval.claims)
        return await self.start("client", approved, credentials.client_id, family, tokens)

    async def start(
        self,
        kind: Literal["client", "enterprise"],
        approval: Approval,
        client_id: str,
        family: str,
        tokens: ProviderTokens | None,
    ) -> OAuthToken:
        """Store a new sign-in, and issue its first tokens."""
        settings, refresh_token = self._settings, f"frt_{family}.{random_text()}"
        seconds = math.inf if approval.request.refreshes else settings.access_token_seconds
        grant = Grant(
            kind=kind,
            approval=approval,
            client_id=client_id,
            ends_at=time.time() + min(seconds, settings.lifetime_seconds),
            refresh=digest(refresh_token),
        )
        if tokens:
            grant = self._grants.with_provider_tokens(grant, tokens, provider_key(family))
        grant, answer = self._issue(grant, family, refresh_token, approval.request.scopes)
        await self._grants.put(digest(family), grant)
        caller = self._policy.caller(approval.claims, approval.request.scopes, client_id, None)
        audit.record("signed_in", caller, via=kind, scopes=sorted(caller.scopes))
        return answer

    async def refresh(self, credentials: Credentials, form: Parameters) -> OAuthToken:
        """Exchange a refresh token for new tokens, once the provider has been asked about the user again."""
        token = form["refresh_token"]
        family = found[1] if (found := _REFRESH.fullmatch(token)) else None
        stored = await self._grants.find(digest(family)) if family else None
        if family and stored:
            await self._authenticator.prove(credentials, stored.grant.approval)
            unspent = same(digest(token), stored.grant.refresh) and self._may_refresh(stored.grant)
            if unspent and self._settings.recheck:
                stored = await self._provider.renew(stored, provider_key(family))
        while family and stored and self._may_refresh(stored.grant):
            rotated = self._rotate(stored.grant, family, token)
            if not rotated:
                await self._end_for_reuse(stored, "refresh token")
                break
            grant, successor = rotated
            grant, answer = self._issue(grant, family, successor, self._narrow(grant, form.get("scope", "")))
            if grant == stored.grant or await self._grants.replace(stored, grant):
                return answer
            stored = await self._grants.find(stored.key)
        raise _invalid("The refresh token is unknown, expired or revoked.")

    async def revoke(self, credentials: Credentials, token: str) -> None:
        """Either kind of token ends the whole grant. An unknown one is no error (RFC 7009)."""
        stored = None
        if found := _REFRESH.fullmatch(token):
            stored = await self._grants.find(digest(found[1]))
        elif found := _ACCESS.fullmatch(token):
            stored = await self._grants.find(found[1])
            stored = stored if stored and digest(token) in stored.grant.access else None
        if stored:
            await self._authenticator.prove(credentials, stored.grant.approval)
            await self._grants.remove(stored, "its client revoked it")

    def _may_refresh(self, grant: Grant) -> bool:
        live = grant.approval.request.refreshes and time.time() < grant.ends_at
        return live and not self._policy.objection(grant.approval.claims)

    def _rotate(self, grant: Grant, family: str, token: str) -> tuple[Grant, str] | None:
        """The grant after this use of the token, and the token's successor. None if it was spent.

        The successor is derived from the token, so racing requests get the same one and it is never stored.
        """
        rotation, now = grant.rotation, time.time()
        if same(digest(token), grant.refresh):
            rotation = Rotation(spent=grant.refresh, salt=random_text(), at=now)
        elif (
            not rotation
            or not same(digest(token), rotation.spent)
            or now >= rotation.at + self._settings.refresh_grace_seconds
        ):
            return None
        successor = f"frt_{family}.{derive(token, rotation.salt)}"
        return grant.model_copy(update={"refresh": digest(successor), "rotation": rotation}), successor

    def _narrow(self, grant: Grant, scope: str) -> list[str]:
        """Clients repeat what they first asked for, so a scope that they did not get is left out."""
        granted, asked = grant.approval.request.scopes, self._policy.scopes.intersection(scope.split())
        if asked and granted and asked.isdisjoint(granted):
            raise OAuthError("invalid_scope", "A refresh cannot add scopes. Sign in again.")
        return [name for name in granted if not asked or name in asked]

    def _issue(
        self, grant: Grant, family: str, refresh_token: str, asked: list[str]
    ) -> tuple[Grant, OAuthToken]:
        now, scopes = time.time(), self._policy.permitted(grant.approval.claims, asked)
        token = f"fat_{digest(family)}.{derive(refresh_token, ' '.join(scopes))}"
        live = {name: access for name, access in grant.access.items() if access.expires_at > now}
        expires_at = min(now + self._settings.access_token_seconds, grant.ends_at)
        access = live.setdefault(digest(token), Access(scopes=scopes, expires_at=expires_at))
        newest = sorted(live.items(), key=lambda item: item[1].expires_at)[-MAX_ACCESS_TOKENS:]
        answer = OAuthToken(
            access_token=token,
            expires_in=max(round(access.expires_at - now), 1),
            scope=" ".join(scopes),
            refresh_token=refresh_token if grant.approval.request.refreshes else None,
        )
        return grant.model_copy(update={"access": dict(newest)}), answer

    async def _end_for_reuse(self, stored: StoredGrant, what: str) -> None:
        subject = stored.grant.approval.claims["sub"]
        logger.warning("A spent %s of user %r was used again, so that sign-in is revoked.", what, subject)
        await self._grants.remove(stored, f"a spent {what} was used again")


def _invalid(description: str) -> OAuthError:
    return OAuthError("invalid_grant", description)
