"""Signing in, as the rest of Ferrule uses it."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from functools import cached_property

from starlette.routing import Route

from ferrule.auth.verifier import Verifier, VerifierUnavailable
from ferrule.caller import Caller
from ferrule.catalog import Catalog
from ferrule.errors import SettingsError
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Settings
from ferrule.sign_in.config import ServerConfig, issues_tokens, validate
from ferrule.sign_in.endpoints import Endpoints
from ferrule.sign_in.operator import SignIns
from ferrule.sign_in.policy import AccessRules
from ferrule.sign_in.providers import provider_for
from ferrule.sign_in.sessions import BrowserSessions
from ferrule.store.sealing import Sealer

logger = logging.getLogger("ferrule.sign_in")


class AuthorizationServer:
    """Signs users in for MCP clients and browsers. Where another server issues the tokens, only for browsers.

    `address` returns the app's resource URI and the prefix under which it is mounted.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        catalog: Catalog,
        tasks: TaskService,
        sealer: Sealer,
        address: Callable[[], tuple[str, str]],
    ) -> None:
        validate(settings)
        self._settings, self._catalog, self._tasks = settings, catalog, tasks
        self._config: Callable[[], ServerConfig] = lambda: ServerConfig(
            name, settings, tasks.store, sealer, *address()
        )
        self._policy = AccessRules(settings.sign_in, settings.auth)
        self._issues_tokens = issues_tokens(settings.sign_in, settings.auth)

    @cached_property
    def _endpoints(self) -> Endpoints:
        """Made on first use, because mounting an app changes its address."""
        return Endpoints(self._config(), self._policy, self._tasks.events, self.offered_scopes)

    @property
    def issuer(self) -> str | None:
        """The URL by which clients know this server, if it issues tokens."""
        return self._endpoints.config.issuer if self._issues_tokens else None

    @property
    def sessions(self) -> BrowserSessions:
        """Who is signed in to Ferrule's own pages."""
        return self._endpoints.sessions

    @property
    def sign_ins(self) -> SignIns:
        """For an operator: list and revoke."""
        return SignIns(self._endpoints.config, self._policy, self._endpoints.grants, self._tasks)

    def routes(self) -> list[Route]:
        """The routes, which need no token."""
        return self._endpoints.routes()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Log what the operator must know, and close the connections at the end."""
        async with contextlib.aclosing(self._endpoints) as endpoints:
            logger.info("The provider must allow the redirect URI %s", endpoints.config.url("callback"))
            for problem in self._scopes_for_nobody():
                logger.warning("%s", problem)
            yield

    def verifiers(self, of_issuer: Sequence[Verifier]) -> list[Verifier]:
        """What the server verifies tokens with, given the verifiers for another issuer's."""
        if self._issues_tokens:
            # Ours comes first, so that a token of ours is never sent out for introspection.
            return [self._endpoints.tokens, *of_issuer]
        if self._settings.sign_in.provider_tokens:
            return self._endpoints.provider_access.exchanging(of_issuer)
        return list(of_issuer)

    def offered_scopes(self) -> Sequence[str]:
        """What a client is told to ask for at first. A scope that only hidden entries need is not named."""
        if initial := self._settings.auth.initial_scopes:
            return initial
        entries = self._catalog.entries()
        listed = {scope for entry in entries if entry.visible is None for scope in entry.scopes}
        hidden = {scope for entry in entries for scope in entry.scopes} - listed
        return sorted(self._policy.scopes - hidden if self._issues_tokens else listed)

    def withholds(self, caller: Caller, scopes: Collection[str]) -> str | None:
        """Words for a user who would not get these scopes by signing in again, or else None."""
        if not self._issues_tokens or caller.issuer != self._endpoints.config.provider_issuer:
            return None
        withheld = self._policy.withheld(caller.claims, scopes)
        names = (f"{scope} ({reason})" if reason else scope for scope, reason in withheld.items())
        return " and ".join(names) or None

    async def revoked(self, token: str) -> None:
        """Return once this access token has been revoked."""
        await self._endpoints.tokens.revoked(token)

    async def provider_token(self, caller: Caller | None) -> str:
        """The caller's own access token at the provider, or raise `ToolError`."""
        return await self._endpoints.provider_access.token_for(caller)

    async def check(self) -> list[str]:
        """What stands in the way of signing in now."""
        problems = self._scopes_for_nobody()
        try:
            async with contextlib.aclosing(provider_for(self._config(), ())) as provider:
                await provider.check()
        except (SettingsError, VerifierUnavailable) as error:
            problems.append(str(error))
        return problems

    def _scopes_for_nobody(self) -> list[str]:
        auth = self._settings.auth
        if auth.api_keys or auth.verifiers or auth.server_url or auth.issuer:
            return []  # Such scopes may be meant for callers who do not sign in here.
        needed = {scope for entry in self._catalog.entries() for scope in entry.scopes}
        return [
            f"Nobody can get the scope {scope}. Say who may: SIGN_IN_SCOPES='{scope} for name@example.com'."
            for scope in sorted(needed - self._policy.scopes)
        ]
