"""Decides who is calling and whether they may, before any handler runs."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import Any, Protocol

from mcp_types import PROTOCOL_VERSION_META_KEY
from starlette.responses import Response
from starlette.routing import Route

from ferrule import audit
from ferrule.auth import policy, presets
from ferrule.auth.api_keys import ApiKeys
from ferrule.auth.chain import VerifierChain, issuer_verifiers
from ferrule.auth.provider import ProviderClient
from ferrule.auth.rate_limit import RateLimit
from ferrule.auth.refusal import Refusal, not_permitted, unavailable
from ferrule.auth.resource_metadata import metadata_routes, metadata_url
from ferrule.auth.verifier import Verifier, VerifierUnavailable
from ferrule.caller import Caller
from ferrule.catalog import Catalog
from ferrule.errors import StoreError
from ferrule.settings.address import Address
from ferrule.store import Store

logger = logging.getLogger("ferrule.auth")

META_KEY = "authorization"
_HTTP_HINT = "Send it in the header Authorization: Bearer."
_STDIO_HINT = f"Set MCP_STDIO_TOKEN, or send it in _meta.{META_KEY}."


class SignInServer(Protocol):
    """What the guard needs of an authorization server in the same process."""

    @property
    def issuer(self) -> str | None:
        """The URL by which clients know it, if it issues tokens."""

    def verifiers(self, of_issuer: Sequence[Verifier]) -> list[Verifier]:
        """What to verify tokens with, given the verifiers for another issuer's."""

    def offered_scopes(self) -> Sequence[str]:
        """What a client is told to ask for at first."""

    def withholds(self, caller: Caller, scopes: Collection[str]) -> str | None:
        """Words for the scopes that this user would not get by signing in again."""

    async def revoked(self, token: str) -> None:
        """Return once this token has been revoked."""

    def routes(self) -> list[Route]:
        """Its routes, which need no token."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """Its lifespan."""

    async def check(self) -> list[str]:
        """What stands in the way of signing in now."""


class Guard:
    """The decisions of auth for both transports. Each method that refuses raises `Refusal`."""

    def __init__(
        self,
        name: str,
        address: Address,
        catalog: Catalog,
        store: Callable[[], Awaitable[Store]],
        sign_in: SignInServer | None,
    ) -> None:
        self._name, self._address, self._catalog, self._sign_in = name, address, catalog, sign_in
        self._auth = auth = address.settings.auth
        signs_in = sign_in is not None
        policy.validate(auth, signs_in)
        self.protects = policy.protects(auth, signs_in)
        self._required = self.protects and auth.required is not False
        self._provider = ProviderClient()
        self._rate_limit = RateLimit(auth.rate_limit, store) if auth.rate_limit else None
        self._own_verifiers: list[Verifier] = list(auth.verifiers)
        if auth.api_keys:
            self._own_verifiers.append(ApiKeys(auth.api_keys.get_secret_value()))

    # The next two wait for first use, because mounting an app changes its address.

    @cached_property
    def _chain(self) -> VerifierChain:
        # Our own come first, so that a key or token of ours is never sent out for introspection.
        others = issuer_verifiers(self._auth, self._address.resource_uri, self._provider)
        rest = self._sign_in.verifiers(others) if self._sign_in else others
        return VerifierChain([*self._own_verifiers, *rest], self._auth.implied_scopes)

    @cached_property
    def _servers(self) -> list[str]:
        servers = [self._sign_in.issuer if self._sign_in else None, policy.authorization_server(self._auth)]
        return [server for server in servers if server]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The lifespan of the verifiers and of sign-in."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._provider.aclose)
            for problem in self._address_problems():
                logger.warning("%s", problem)
            if self._sign_in:
                await stack.enter_async_context(self._sign_in.running())
            yield

    def routes(self) -> list[Route]:
        """The metadata and sign-in routes. They are public, and their paths count from the origin."""
        if not self._servers:
            return []
        routes = metadata_routes(
            self._address.resource_uri,
            self._name,
            self._servers,
            self._initial_scopes,
            owns_origin=not self._address.prefix,
        )
        return routes + (self._sign_in.routes() if self._sign_in else [])

    def _initial_scopes(self) -> Sequence[str]:
        if self._sign_in and self._sign_in.issuer:
            return self._sign_in.offered_scopes()
        # Told nothing, the official client asks for every scope that the provider has, for any service.
        listed = (entry for entry in self._catalog.entries() if entry.visible is None)
        scopes = self._auth.initial_scopes or {scope for entry in listed for scope in entry.scopes}
        return presets.long_names(scopes, self._scope_prefix())

    def _scope_prefix(self) -> str:
        issues_tokens = self._sign_in and self._sign_in.issuer
        return "" if issues_tokens else presets.scope_prefix(self._auth, self._address.resource_uri)

    async def check(self) -> list[str]:
        """What stands in the way of verifying a token now."""
        problems = self._address_problems() + (await self._sign_in.check() if self._sign_in else [])
        async with contextlib.aclosing(ProviderClient()) as provider:
            for verifier in issuer_verifiers(self._auth, self._address.resource_uri, provider):
                try:
                    await verifier.check()
                except VerifierUnavailable as error:
                    problems.append(str(error))
        return problems

    def _address_problems(self) -> list[str]:
        settings = self._address.settings
        if policy.issuer_of(self._auth) and not settings.resource_uri and settings.host in ("0.0.0.0", "::"):
            return [f"Set RESOURCE_URI: no client can get a token for {self._address.resource_uri}."]
        return []

    async def authenticate(self, token: str | None, hint: str = _HTTP_HINT) -> Caller | None:
        """The holder of a token. None if there is no token and the server needs none."""
        if token is not None:
            return await self._chain.identify(token)
        if self._required:
            raise Refusal(401, f"This server needs a token. {hint}")
        return None

    async def identify(self, meta: Mapping[str, Any] | None) -> Caller | None:
        """The caller of one request on stdio."""
        token = (meta or {}).get(META_KEY)
        if token is None and self._auth.stdio_token:
            token = self._auth.stdio_token.get_secret_value()
        try:
            caller = None
            if self.protects:
                caller = await self.authenticate(
                    None if token is None else _without_scheme(token), _STDIO_HINT
                )
            await self.charge(caller, "")
        except Refusal as refusal:
            _audit(refusal, None, {})
            raise refusal.as_error() from None
        return caller

    async def revoked(self, token: str) -> None:
        """Return once this token has been revoked. Only a token from our own sign-in can be."""
        await (self._sign_in.revoked(token) if self._sign_in else asyncio.Event().wait())

    async def charge(self, caller: Caller | None, address: str) -> None:
        """Count a request against the rate limit, if there is one."""
        if self._rate_limit is None:
            return
        try:
            await self._rate_limit.charge(caller, address)
        except StoreError as error:
            logger.warning("The rate limit cannot be checked: %s", error)
            raise unavailable("The rate limit") from None

    def require(self, needed: frozenset[str], caller: Caller | None) -> None:
        """Refuse a caller who lacks any of these scopes."""
        if caller is None:
            if needed:
                raise Refusal(401, f"This needs a token with the scope {_list(needed)}.", scopes=needed)
        elif not needed <= caller.scopes:
            missing = needed - caller.scopes
            withheld = self._sign_in.withholds(caller, missing) if self._sign_in else None
            if caller.issuer == policy.issuer_of(self._auth):
                withheld = (
                    _list(missing)
                    if presets.preset_of(self._auth).withholds(caller.claims, missing)
                    else None
                )
            if withheld:
                raise not_permitted(
                    f"This account does not have the scope {withheld}. Signing in again will not help."
                    f" Ask whoever runs {self._name}.",
                    needed,
                )
            message = f"The token lacks the scope {_list(missing)}."
            raise Refusal(403, message, error="insufficient_scope", scopes=needed)

    def response(self, refusal: Refusal, caller: Caller | None, message: Mapping[str, Any]) -> Response:
        """A refusal as an HTTP response, with the challenge that tells a client what to ask for."""
        _audit(refusal, caller, message)
        ask_for = set(self._auth.initial_scopes if refusal.status == 401 else ())
        if refusal.status == 401 and refusal.scopes and self._sign_in and self._sign_in.issuer:
            ask_for.update(self._sign_in.offered_scopes())
        if (
            refusal.status == 403
            and caller
            and not _field(message, "params", "_meta", PROTOCOL_VERSION_META_KEY)
        ):
            # A 2025 client asks for just what the challenge names, and would lose what it has.
            used = {scope for entry in self._catalog.entries() for scope in entry.scopes}
            ask_for = (used & caller.scopes) | set(self._auth.initial_scopes)
        url = metadata_url(self._address.resource_uri) if self._servers else None
        return refusal.as_response(
            message.get("id"), url, presets.long_names({*refusal.scopes, *ask_for}, self._scope_prefix())
        )


def _audit(refusal: Refusal, caller: Caller | None, message: Mapping[str, Any]) -> None:
    # A request with no token is how every sign-in starts, and an outage is not a decision.
    if refusal.error or refusal.status == 429:
        method, name = message.get("method"), _field(message, "params", "name")
        audit.record(
            "refused",
            caller,
            method=method,
            name=name if isinstance(name, str) else None,
            reason=str(refusal),
        )


def _without_scheme(value: object) -> str:
    token = value.strip() if isinstance(value, str) else ""
    return token[7:].lstrip() if token[:7].lower() == "bearer " else token


def _field(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(scopes: frozenset[str]) -> str:
    return " and ".join(sorted(scopes))
