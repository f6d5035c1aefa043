"""Who is signed in to Ferrule's own pages in a browser."""

import time
from collections.abc import Iterable

from starlette.requests import Request
from starlette.responses import Response

from ferrule import audit
from ferrule.caller import Caller
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.grants import (
    Approval,
    Grant,
    GrantStore,
    StoredGrant,
    provider_key,
    unlock,
)
from ferrule.sign_in.identity_provider import ProviderTokens
from ferrule.sign_in.oauth import digest, random_text
from ferrule.sign_in.policy import AccessRules
from ferrule.sign_in.provider_access import ProviderAccess
from ferrule.sign_in.redirects import with_query

SESSION_SECONDS = 12 * 3600


class BrowserSessions:
    """A session comes from the same provider and rules as an MCP client's token, and ends in the same ways.

    Methods that read the store raise `StoreError` when it is down.
    """

    def __init__(
        self, config: ServerConfig, rules: AccessRules, grants: GrantStore, access: ProviderAccess
    ) -> None:
        self.pages = config.pages
        """Renders pages and checks forms for this server's public origin."""
        self.base_url = config.issuer
        """The app's public URL, without the MCP path and with no slash at its end."""
        self.sign_out_url = config.url("sign-out")
        """Post a form here, with the field `form_token`, to sign out."""
        self.issuer = config.provider_issuer
        """That of every session's caller."""
        self._config = config
        self._rules = rules
        self._grants = grants
        self._access = access
        # Servers on the ports of one host share their cookies.
        self._cookie = f"session-{config.id[:8]}"

    async def caller(self, request: Request, scopes: Iterable[str] = ()) -> Caller | None:
        """Who is signed in. The issuer, subject and tenant are those of the same person's MCP requests.

        On a server that only verifies tokens, a session counts only if its issuer was asked for `scopes`.
        """
        stored, key = await self._find(request)
        if stored and stored.grant.provider:
            unchecked = time.time() >= stored.grant.checked_at + self._config.settings.access_token_seconds
            if unchecked or (not self._config.issues_tokens and unlock(stored.grant.provider, key).expired):
                stored = await self._access.renew(stored, key)
        if not stored or self._rules.objection(stored.grant.approval.claims):
            return None
        caller = self._caller(stored.grant)
        unasked = set(scopes).difference(caller.scopes, stored.grant.approval.request.scopes)
        return None if unasked and not self._config.issues_tokens else caller

    async def asked_scopes(self, request: Request) -> list[str]:
        """Those that pages needed when this browser last signed in."""
        stored = (await self._find(request))[0]
        return stored.grant.approval.request.scopes if stored else []

    def sign_in(self, path: str, scopes: Iterable[str] = ()) -> Response:
        """Send the browser to sign in, and then to `base_url + path`.

        `scopes` are those that the page needs. A server that only verifies tokens must ask its issuer for
        them; any other gives a session all that its rules allow.
        """
        url = with_query(self._config.url("sign-in"), next=path, scope=" ".join(scopes) or None)
        return self.pages.redirect(url)

    async def sign_out(self, request: Request) -> Response:
        """End the session, and return a page that says so. Check first that the request is not forged."""
        if stored := (await self._find(request))[0]:
            await self._grants.remove(stored, None)
            audit.record("signed_out", self._caller(stored.grant))
        text = f"This browser is no longer signed in to {self._config.name}."
        response = self.pages.render(request, "notice.html", heading="You are signed out", text=text)
        self.pages.set_cookie(response, self._cookie, "", 0)
        return response

    async def open(self, approval: Approval, tokens: ProviderTokens, path: str) -> Response:
        """For the sign-in flow: start a session for a user whom the provider and the rules have admitted."""
        secret, seconds = random_text(), min(SESSION_SECONDS, self._config.settings.lifetime_seconds)
        grant = Grant(kind="browser", approval=approval, ends_at=time.time() + seconds)
        await self._grants.check_room()
        await self._grants.put(
            digest(secret), self._grants.with_provider_tokens(grant, tokens, provider_key(secret))
        )
        caller = self._caller(grant)
        audit.record("signed_in", caller, via="browser", scopes=sorted(caller.scopes))
        response = self.pages.redirect(self.base_url + path)
        self.pages.set_cookie(response, self._cookie, secret, seconds)
        return response

    async def _find(self, request: Request) -> tuple[StoredGrant | None, str]:
        secret = self.pages.cookie(request, self._cookie) or ""
        stored = await self._grants.find(digest(secret)) if secret else None
        live = stored and stored.grant.kind == "browser" and time.time() < stored.grant.ends_at
        return stored if live else None, provider_key(secret)

    def _caller(self, grant: Grant) -> Caller:
        return self._rules.caller(grant.approval.claims, self._rules.scopes, None, grant.ends_at)
