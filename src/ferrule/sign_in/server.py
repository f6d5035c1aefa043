"""What the guard sees of the authorization server."""

import contextlib
import logging
from collections.abc import AsyncIterator
from functools import cached_property
from typing import TYPE_CHECKING

from starlette.routing import Route

from ferrule.auth.provider import is_secure_url
from ferrule.auth.verifier import VerifierUnavailable
from ferrule.caller import Caller
from ferrule.errors import SettingsError
from ferrule.settings import SignIn
from ferrule.sign_in.endpoints import Endpoints
from ferrule.sign_in.policy import Policy
from ferrule.sign_in.redirects import NEVER
from ferrule.sign_in.site import Site
from ferrule.sign_in.upstream import Upstream

if TYPE_CHECKING:
    from ferrule.runtime import Runtime

logger = logging.getLogger("ferrule.sign_in")


class AuthorizationServer:
    def __init__(self, runtime: "Runtime") -> None:
        _validate(runtime.settings.sign_in)
        self._runtime = runtime
        self._policy = Policy(runtime.settings.sign_in, runtime.settings.auth)

    @cached_property
    def _endpoints(self) -> Endpoints:
        """Made on first use, because mounting an app changes its address."""
        return Endpoints(Site(self._runtime), self._policy)

    @property
    def issuer(self) -> str:
        return self._endpoints.site.issuer

    def routes(self) -> list[Route]:
        return self._endpoints.routes()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.aclosing(self._endpoints) as endpoints:
            logger.info("The provider must allow the redirect URI %s", endpoints.site.url("callback"))
            for problem in self._scopes_for_nobody():
                logger.warning("%s", problem)
            yield

    async def verify(self, token: str) -> Caller:
        return await self._endpoints.tokens.verify(token)

    async def check(self) -> list[str]:
        problems = self._scopes_for_nobody()
        try:
            Site(self._runtime)
            async with contextlib.aclosing(Upstream(self._runtime.settings.sign_in, ())) as upstream:
                await upstream.check()
        except (SettingsError, VerifierUnavailable) as error:
            problems.append(str(error))
        return problems

    def _scopes_for_nobody(self) -> list[str]:
        auth = self._runtime.settings.auth
        if auth.api_keys or auth.verifiers or auth.server_url or auth.issuer:
            return []  # Such scopes may be meant for callers who do not sign in here.
        needed = {scope for entry in self._runtime.catalog.entries() for scope in entry.scopes}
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
