"""The authorization server as the rest of Ferrule uses it."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property

from starlette.routing import Route

from ferrule.auth.provider import is_secure_url
from ferrule.auth.verifier import VerifierUnavailable
from ferrule.caller import Caller
from ferrule.catalog import Catalog
from ferrule.errors import SettingsError
from ferrule.settings import Settings, SignIn
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.endpoints import Endpoints
from ferrule.sign_in.identity_provider import IdentityProvider
from ferrule.sign_in.policy import AccessRules
from ferrule.sign_in.redirects import NEVER
from ferrule.store.base import RecordStore
from ferrule.store.sealing import Sealer

logger = logging.getLogger("ferrule.sign_in")


class AuthorizationServer:
    """Signs users in for MCP clients, and verifies the tokens that it gave them.

    `address` returns the app's resource URI and the prefix under which it is mounted.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        catalog: Catalog,
        store: Callable[[], Awaitable[RecordStore]],
        sealer: Sealer,
        address: Callable[[], tuple[str, str]],
    ) -> None:
        _validate(settings.sign_in)
        self._settings, self._catalog = settings, catalog
        self._config: Callable[[], ServerConfig] = lambda: ServerConfig(
            name, settings, store, sealer, *address()
        )
        self._policy = AccessRules(settings.sign_in, settings.auth)

    @cached_property
    def _endpoints(self) -> Endpoints:
        """Made on first use, because mounting an app changes its address."""
        return Endpoints(self._config(), self._policy)

    @property
    def issuer(self) -> str:
        """The URL by which clients know this server."""
        return self._endpoints.config.issuer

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

    async def verify(self, token: str) -> Caller:
        """The holder of one of this server's access tokens."""
        return await self._endpoints.tokens.verify(token)

    async def check(self) -> list[str]:
        """What stands in the way of signing in now."""
        problems = self._scopes_for_nobody()
        try:
            self._config()
            async with contextlib.aclosing(IdentityProvider(self._settings.sign_in, ())) as provider:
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


def _validate(settings: SignIn) -> None:
    if not settings.issuer or not settings.client_id:
        raise SettingsError("Signing in needs SIGN_IN_ISSUER and SIGN_IN_CLIENT_ID.")
    if not is_secure_url(settings.issuer) or "?" in settings.issuer:
        raise SettingsError("SIGN_IN_ISSUER takes an https URL with no query, or an http one on loopback.")
    if not settings.allow:
        raise SettingsError(
            "Signing in needs SIGN_IN_ALLOW, to say who may: name@example.com, @example.com or CLAIM=VALUE."
            " With *, anyone who has an account at the provider may, which at a public one is everyone."
        )
    if unsafe := NEVER.intersection(settings.redirect_schemes):
        raise SettingsError(
            f"SIGN_IN_REDIRECT_SCHEMES cannot have {min(unsafe)}: it takes apps' own schemes."
        )
