"""This server as a client of the identity provider: the requests that every kind of provider takes."""

import asyncio
import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field

from ferrule.auth.key_set import RETRY_SECONDS
from ferrule.auth.provider import NoDocument, ProviderClient
from ferrule.auth.verifier import VerifierUnavailable
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.oauth import derive, digest
from ferrule.sign_in.redirects import with_query

METADATA_SECONDS = 3600
MAX_CLAIMS_BYTES = 64 * 1024
REFRESH_MARGIN_SECONDS = 300
"""A token is refreshed this long before it expires, or halfway through a shorter life."""

_ABOUT_THE_TOKEN = {"aud", "azp", "exp", "iat", "nbf", "jti", "nonce", "at_hash", "c_hash", "s_hash"}
# Entra can put an access token of its own in the last of these.
_NOT_KEPT = _ABOUT_THE_TOKEN | {"_claim_sources"}
# Any other error, such as invalid_client, says nothing about the user.
_GRANT_IS_GONE = (
    *("invalid_grant", "invalid_token", "access_denied", "unauthorized", "bad_refresh_token"),
    *("bad_verification_code", "interaction_required", "login_required", "consent_required"),
)


class SignInFailed(Exception):
    """The provider's answer does not prove who the user is. The text goes only to the log."""


class AccessEnded(SignInFailed):
    """The provider no longer vouches for this sign-in, and asking again will not change that."""


class ProviderTokens(BaseModel):
    """What the provider issued for one sign-in."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    access: str | None = Field(default=None, repr=False)
    refresh: str | None = Field(default=None, repr=False)
    id_token: str | None = Field(default=None, repr=False)
    """Until `identify` has read it."""
    subject_token: str | None = Field(default=None, repr=False)
    """The caller's own token, which these were exchanged for."""
    signed_claims: dict[str, Any] = {}
    """Those that stand if they cannot be fetched again: the latest ID token's, or the address at GitHub."""
    refresh_at: float | None = None
    expires_at: float | None = None

    @property
    def due(self) -> bool:
        """Whether it is time for a new access token."""
        return self.access is None or (self.refresh_at is not None and time.time() >= self.refresh_at)

    @property
    def expired(self) -> bool:
        """Whether the access token no longer works."""
        return self.expires_at is not None and time.time() >= self.expires_at


class IdentityProvider(ABC):
    """Each sign-in has a secret, which the browser carries sealed. Its nonce and verifier derive from it.

    Any request may raise `VerifierUnavailable`.
    """

    refreshes_to_check: ClassVar[bool] = True
    """Whether only a refresh shows that an account still works."""
    default_token_seconds: ClassVar[float | None] = 3600
    """The life of an access token that comes with no `expires_in`."""

    def __init__(self, config: ServerConfig, scopes: Sequence[str]) -> None:
        self.issuer = config.provider_issuer
        self.scopes = list(dict.fromkeys(scopes))
        self.http = ProviderClient()
        self._config = config
        self._client_id = str(config.settings.client_id)
        self._discovery: asyncio.Task[dict[str, Any]] | None = None
        self._rediscover_at = -math.inf

    async def aclose(self) -> None:
        """Close the connections."""
        await self.http.aclose()
        self._discovery = None

    async def check(self) -> None:
        """Raise `VerifierUnavailable` if what a sign-in needs cannot be fetched."""
        await self._metadata()

    async def authorization_url(self, secret: str, *, offline: bool, scopes: Sequence[str] = ()) -> str:
        """Where the browser goes to sign in. `offline` asks for a refresh token."""
        metadata = await self._metadata()
        return with_query(
            metadata["authorization_endpoint"],
            response_type="code",
            client_id=self._client_id,
            redirect_uri=self._config.url("callback"),
            state=derive(secret, "state"),
            code_challenge=digest(derive(secret, "verifier")),
            code_challenge_method="S256",
            **self._parameters(metadata, secret, offline, scopes),
        )

    async def check_origin(self, iss: str | None) -> None:
        """RFC 9207: a response must not come from another provider."""
        metadata = await self._metadata()
        promised = metadata.get("authorization_response_iss_parameter_supported") is True
        if iss != metadata["issuer"] and (promised or iss is not None):
            raise SignInFailed(f"the iss parameter is {iss!r:.200}")

    async def redeem(self, code: str, secret: str) -> tuple[dict[str, Any], ProviderTokens]:
        """The user's claims and tokens, or raise `SignInFailed`."""
        # Before the code is spent, so that a reload works after an outage.
        await self.check()
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": self._config.url("callback"),
            "code_verifier": derive(secret, "verifier"),
        }
        return await self.identify(await self._request(form, ProviderTokens()), derive(secret, "nonce"))

    async def refresh(self, tokens: ProviderTokens) -> ProviderTokens:
        """New tokens, or the same ones if they cannot be renewed and still work."""
        if tokens.refresh:
            return await self._request(
                {"grant_type": "refresh_token", "refresh_token": tokens.refresh}, tokens
            )
        if tokens.expired:
            raise AccessEnded("the provider's access token has expired, and it gave no refresh token")
        return tokens

    async def identify(
        self, tokens: ProviderTokens, nonce: str | None = None
    ) -> tuple[dict[str, Any], ProviderTokens]:
        """The user's claims as they are now, and the tokens to keep. A first sign-in has a `nonce`."""
        claims, signed = await self._claims(tokens, nonce)
        return kept_claims(claims), tokens.model_copy(update={"id_token": None, "signed_claims": signed})

    @abstractmethod
    async def _claims(
        self, tokens: ProviderTokens, nonce: str | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """All the user's claims, and those of them to keep as `signed_claims`."""

    @abstractmethod
    async def _discover(self) -> dict[str, Any]:
        """The provider's metadata."""

    def _parameters(
        self, metadata: dict[str, Any], secret: str, offline: bool, scopes: Sequence[str]
    ) -> dict[str, str | None]:
        return {"scope": " ".join(self.scopes) or None}

    async def _request(self, form: dict[str, str], old: ProviderTokens) -> ProviderTokens:
        metadata, secret = await self._metadata(), self._config.settings.client_secret
        password = secret.get_secret_value() if secret else None
        url, methods = metadata["token_endpoint"], metadata.get("token_endpoint_auth_methods_supported")
        basic = None
        if password and (not isinstance(methods, list) or "client_secret_basic" in methods):
            basic = quote(self._client_id, safe=""), quote(password, safe="")
        else:
            form |= {"client_id": self._client_id, **({"client_secret": password} if password else {})}
        started = time.time()
        try:
            answer = await self.http.fetch(url, "POST", data=form, auth=basic)
        except NoDocument as error:
            if error.status not in (400, 401, 403):
                raise
            answer = {"error": error.document.get("error") or f"status {error.status}"}
            if (error.status, answer["error"]) == (401, "access_denied"):
                answer["error"] = "invalid_client"  # That is Auth0's answer to a wrong client secret.
        # GitHub sends its errors with status 200. A description may repeat a token, so none is logged.
        if (problem := answer.get("error")) in _GRANT_IS_GONE:
            raise AccessEnded(f"{url} answered {problem}")
        if problem:
            raise SignInFailed(
                f"{url} answered {problem!r:.60}: check SIGN_IN_CLIENT_SECRET, and the client's grants"
            )
        access, id_token = _token(answer.get("access_token")), _token(answer.get("id_token"))
        if not access and not id_token:
            raise SignInFailed(f"{url} sent no token")
        seconds = _seconds(answer.get("expires_in")) or self.default_token_seconds
        return ProviderTokens(
            access=access,
            refresh=_token(answer.get("refresh_token")) or old.refresh,
            id_token=id_token,
            subject_token=old.subject_token,
            signed_claims=old.signed_claims,
            refresh_at=seconds and started + max(seconds - REFRESH_MARGIN_SECONDS, seconds / 2),
            expires_at=seconds and started + seconds,
        )

    async def _get_as_user(self, url: str, tokens: ProviderTokens) -> Any:
        if not tokens.access:
            raise SignInFailed("it sent no access token")
        try:
            return await self.http.fetch_json(url, headers={"authorization": f"Bearer {tokens.access}"})
        except NoDocument as error:
            # A 403 is more often a rate limit or a proxy. GitHub says when it is about the account.
            if error.status == 401 or (error.status == 403 and "suspended" in str(error.document).lower()):
                raise AccessEnded(str(error)) from None
            raise

    async def _metadata(self) -> dict[str, Any]:
        if self._discovery is None or (self._discovery.done() and time.monotonic() >= self._rediscover_at):
            self._discovery = self.http.share(self._discover_and_note())
        return await asyncio.shield(self._discovery)

    async def _discover_and_note(self) -> dict[str, Any]:
        try:
            metadata = await self._discover()
        except VerifierUnavailable:
            self._rediscover_at = time.monotonic() + RETRY_SECONDS
            raise
        self._rediscover_at = time.monotonic() + METADATA_SECONDS
        return metadata


def kept_claims(claims: dict[str, Any]) -> dict[str, Any]:
    """Those that are about the user, and not about the token that carried them."""
    claims = {name: value for name, value in claims.items() if name not in _NOT_KEPT}
    if len(json.dumps(claims)) > MAX_CLAIMS_BYTES:
        raise SignInFailed(f"the user's claims are larger than {MAX_CLAIMS_BYTES} bytes")
    return claims


def _token(value: object) -> str | None:
    fit = isinstance(value, str) and value.isascii() and value.isprintable()
    return (str(value).strip() or None) if fit else None


def _seconds(value: Any) -> float | None:
    """Some providers send the number as text."""
    try:
        return float(value) if 0 < float(value) < math.inf else None
    except (TypeError, ValueError, OverflowError):
        return None
