"""The kinds of identity provider: OpenID Connect, plain OAuth 2, GitHub, and one whose tokens we verify."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import urlsplit

import jwt

from ferrule.auth import presets
from ferrule.auth.chain import VerifierChain, issuer_verifiers
from ferrule.auth.key_set import KeySet
from ferrule.auth.provider import NoDocument, is_secure_url
from ferrule.auth.refusal import Refusal
from ferrule.auth.verifier import VerifierUnavailable
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.identity_provider import (
    AccessEnded,
    IdentityProvider,
    ProviderTokens,
    SignInFailed,
    kept_claims,
)
from ferrule.sign_in.oauth import JWT_BEARER, derive, signed_claims
from ferrule.sign_in.policy import claim

MAX_GITHUB_PAGES = 20

_PAGE_SIZE = 100
_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"

Identity = tuple[dict[str, Any], dict[str, Any]]


class OpenIdProvider(IdentityProvider):
    """Claims come from the ID token, and from the user info endpoint if it lacks one of `claim_names`."""

    def __init__(self, config: ServerConfig, claim_names: Collection[str]) -> None:
        super().__init__(config, ["openid", *config.settings.provider_scopes])
        self._claim_names = claim_names
        self.keys = KeySet(self.http, self._fetch_keys)

    async def check(self) -> None:
        """Fetch the metadata and the keys."""
        await self.keys.current()

    def _parameters(
        self, metadata: dict[str, Any], secret: str, offline: bool, scopes: Sequence[str]
    ) -> dict[str, str | None]:
        asked, extra = self.scopes, self._config.preset.offline_parameters if offline else {}
        if offline and "offline_access" in [*asked, *(metadata.get("scopes_supported") or ())]:
            asked = list(dict.fromkeys([*asked, "offline_access"]))
            extra = {"prompt": "consent"} if extra is None else extra
        return {"scope": " ".join(asked), "nonce": derive(secret, "nonce"), **(extra or {})}

    async def _claims(self, tokens: ProviderTokens, nonce: str | None) -> Identity:
        endpoint = (await self._metadata()).get("userinfo_endpoint")
        has_user_info = is_secure_url(endpoint) and self._config.preset.has_user_info
        if nonce or tokens.id_token:
            signed = await self._read_id_token(tokens.id_token, nonce)
            if not has_user_info or all(claim(signed, name) is not None for name in self._claim_names):
                return signed, signed
        elif not has_user_info:
            return tokens.signed_claims, tokens.signed_claims
        else:
            signed = tokens.signed_claims
        try:
            fetched = await self._get_as_user(str(endpoint), tokens)
        except AccessEnded as error:
            if nonce or tokens.refresh:  # The token is new, so the fault is not the account's.
                raise VerifierUnavailable(str(error)) from None
            raise
        if not isinstance(fetched, dict) or fetched.get("sub") != signed["sub"]:
            raise SignInFailed("its user info is about someone else")
        return _merge(signed, fetched) if tokens.id_token else _merge(fetched, signed), signed

    async def _read_id_token(self, token: str | None, nonce: str | None) -> dict[str, Any]:
        if token is None:
            raise SignInFailed("it sent no ID token")
        try:
            claims = await signed_claims(token, self.keys, issuer=self.issuer, audience=[self._client_id])
        except jwt.PyJWTError as error:
            raise SignInFailed(f"its ID token is not valid: {error}") from None
        if nonce and claims.get("nonce") != nonce:
            raise SignInFailed("its ID token is for another sign-in")
        if claims.get("azp", self._client_id) != self._client_id or not claims["sub"]:
            raise SignInFailed("its ID token is for another client, or names nobody")
        return kept_claims(claims)

    async def _fetch_keys(self) -> dict[str, Any]:
        return await self.http.fetch((await self._metadata())["jwks_uri"])

    async def _discover(self) -> dict[str, Any]:
        # Only this document: a provider's plain OAuth one need not name the user info endpoint.
        url = self.issuer.rstrip("/") + "/.well-known/openid-configuration"
        metadata = await self.http.fetch(url)
        if metadata.get("issuer") != self.issuer:
            raise VerifierUnavailable(
                f"{url} names the issuer {metadata.get('issuer')!r:.200},"
                " and SIGN_IN_ISSUER must be exactly that"
            )
        for name in ("authorization_endpoint", "token_endpoint", "jwks_uri"):
            if not is_secure_url(metadata.get(name)):
                raise VerifierUnavailable(f"{url} has no https {name}")
        return metadata


class OAuthProvider(IdentityProvider):
    """A provider with no OpenID Connect. The claims are the JSON object that its user URL returns."""

    refreshes_to_check = False
    default_token_seconds = None

    async def check_origin(self, iss: str | None) -> None:
        """With no metadata to give the exact issuer, any URL under `SIGN_IN_ISSUER` passes."""
        if iss is not None and not f"{iss}/".startswith(self.issuer.rstrip("/") + "/"):
            raise SignInFailed(f"the iss parameter is {iss!r:.200}")

    async def _claims(self, tokens: ProviderTokens, nonce: str | None) -> Identity:
        settings = self._config.settings
        user = await self._get_as_user(str(settings.user_url), tokens)
        subject = _subject(user, settings.subject_claim)
        return {**user, "sub": subject}, {}

    async def _discover(self) -> dict[str, Any]:
        settings = self._config.settings
        return _plain_metadata(str(settings.authorization_url), str(settings.token_url))


class GitHubProvider(OAuthProvider):
    """github.com, or GitHub Enterprise at `SIGN_IN_ISSUER`."""

    def __init__(self, config: ServerConfig, claim_names: Collection[str]) -> None:
        super().__init__(config, ["read:org", "user:email", *config.chosen_provider_scopes])
        self._claim_names = claim_names
        self._web, host = self.issuer.rstrip("/"), urlsplit(self.issuer).netloc
        hosted = host == "github.com" or host.endswith(".ghe.com")
        self._api = f"https://api.{host}" if hosted else f"{self._web}/api/v3"

    async def _claims(self, tokens: ProviderTokens, nonce: str | None) -> Identity:
        user = await self._get_as_user(f"{self._api}/user", tokens)
        claims = {"sub": _subject(user, "id"), "login": user.get("login"), "name": user.get("name")}
        emails, orgs, teams = await asyncio.gather(
            *(self._list(name, tokens) for name in ("emails", "orgs", "teams"))
        )
        # Operators revoke a user by address, so a list that fails must not take it away.
        address = tokens.signed_claims if emails is None else {}
        for entry in emails or ():
            if entry.get("primary") is True:
                address = {"email": entry.get("email"), "email_verified": entry.get("verified") is True}
        if orgs is not None:
            claims["orgs"] = [str(org.get("login")).lower() for org in orgs]
        if teams is not None:
            claims["teams"] = [f"{claim(t, 'organization.login')}/{t.get('slug')}".lower() for t in teams]
        return claims | address, address

    async def _list(self, name: str, tokens: ProviderTokens) -> list[dict[str, Any]] | None:
        """All the pages. None if they cannot be read and no rule needs them."""
        found: list[dict[str, Any]] = []
        try:
            for page in range(1, MAX_GITHUB_PAGES + 1):
                url = f"{self._api}/user/{name}?per_page={_PAGE_SIZE}&page={page}"
                items = await self._get_as_user(url, tokens)
                if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
                    raise NoDocument(f"{url} did not send a list")
                found += items
                if len(items) < _PAGE_SIZE:
                    return found
            raise NoDocument(f"the user has {len(found)} {name} or more, which is over the limit")
        except VerifierUnavailable:
            if {"emails": "email"}.get(name, name) in self._claim_names:
                raise
            return None

    async def _discover(self) -> dict[str, Any]:
        return _plain_metadata(f"{self._web}/login/oauth/authorize", f"{self._web}/login/oauth/access_token")


class TokenIssuer(IdentityProvider):
    """The issuer of a server that only verifies tokens.

    A browser gets the access token that an MCP client would, and the same checks say who it is.
    """

    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config, ())
        verifiers = issuer_verifiers(config.auth, config.resource, self.http)
        self._chain = VerifierChain(verifiers, config.auth.implied_scopes)

    async def exchange(self, tokens: ProviderTokens) -> ProviderTokens:
        """Trade the caller's token for one to another API: RFC 8693, or Entra's on-behalf-of."""
        scopes, token = self._config.chosen_provider_scopes, str(tokens.subject_token)
        if isinstance(self._config.preset, presets.Entra):
            form = {"grant_type": JWT_BEARER, "assertion": token, "requested_token_use": "on_behalf_of"}
            scopes = [*(scopes or ["https://graph.microsoft.com/.default"]), "offline_access"]
        else:
            form = {
                "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
                "subject_token": token,
                "subject_token_type": _ACCESS_TOKEN,
                "audience": self._config.settings.exchange_audience or "",
            }
        form["scope"] = " ".join(dict.fromkeys(scopes))
        return await self._request({name: value for name, value in form.items() if value}, tokens)

    def _parameters(
        self, metadata: dict[str, Any], secret: str, offline: bool, scopes: Sequence[str]
    ) -> dict[str, str | None]:
        config = self._config
        asked = presets.long_names(scopes, presets.scope_prefix(config.auth, config.resource))
        # Where a scope's name says which API it belongs to, `resource` is not needed, and may be refused.
        resource = None if config.preset.prefixes_scopes and asked else config.resource
        return {"scope": " ".join(asked) or "openid", "resource": resource}

    async def _request(self, form: dict[str, str], old: ProviderTokens) -> ProviderTokens:
        if old.subject_token is None and not self._config.preset.prefixes_scopes:
            form["resource"] = self._config.resource
        return await super()._request(form, old)

    async def _claims(self, tokens: ProviderTokens, nonce: str | None) -> Identity:
        try:
            caller = await self._chain.identify(tokens.access or "")
        except Refusal as refusal:
            kind = VerifierUnavailable if refusal.status == 503 else AccessEnded
            raise kind(f"its access token is refused: {refusal}") from None
        return {**caller.claims, "sub": caller.subject, "scope": " ".join(sorted(caller.scopes))}, {}

    async def _discover(self) -> dict[str, Any]:
        server = self._config.auth.server_url or self.issuer
        return await self.http.discover(server, {server, self.issuer}, "token_endpoint")

    async def authorization_url(self, secret: str, *, offline: bool, scopes: Sequence[str] = ()) -> str:
        """An issuer for machines alone has no such endpoint."""
        if not is_secure_url((await self._metadata()).get("authorization_endpoint")):
            raise VerifierUnavailable(f"{self.issuer} has no https authorization_endpoint")
        return await super().authorization_url(secret, offline=offline, scopes=scopes)


def provider_for(config: ServerConfig, claim_names: Collection[str]) -> IdentityProvider:
    """The provider that the settings describe."""
    if not config.issues_tokens:
        return TokenIssuer(config)
    if isinstance(config.preset, presets.GitHub):
        return GitHubProvider(config, claim_names)
    if config.settings.user_url:
        return OAuthProvider(config, config.chosen_provider_scopes)
    return OpenIdProvider(config, claim_names)


def _plain_metadata(authorization_url: str, token_url: str) -> dict[str, Any]:
    return {
        "authorization_endpoint": authorization_url,
        "token_endpoint": token_url,
        "token_endpoint_auth_methods_supported": ["client_secret_post"],
    }


def _subject(user: object, name: str) -> str:
    value = claim(user, name) if isinstance(user, dict) else None
    if type(value) not in (str, int) or value == "":
        raise SignInFailed(f"its user has no {name}, which SIGN_IN_SUBJECT_CLAIM names")
    return str(value)


def _merge(preferred: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    claims = other | preferred
    # What either says of one address does not hold for another.
    verdicts = [
        source["email_verified"]
        for source in (preferred, other)
        if "email_verified" in source and source.get("email") == claims.get("email")
    ]
    claims["email_verified"] = verdicts[0] if verdicts else False
    return claims
