"""This server as a client of the identity provider."""

import asyncio
import json
import math
import time
from collections.abc import Collection
from typing import Any
from urllib.parse import quote

import jwt

from ferrule.auth.key_set import RETRY_SECONDS, KeySet
from ferrule.auth.provider import NoDocument, Provider, is_secure_url
from ferrule.auth.verifier import VerifierUnavailable
from ferrule.settings import SignIn
from ferrule.sign_in.oauth import derive, digest, signed_claims
from ferrule.sign_in.policy import claim
from ferrule.sign_in.redirects import with_query

METADATA_SECONDS = 3600
MAX_CLAIMS_BYTES = 64 * 1024

_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")
_ABOUT_THE_TOKEN = frozenset(
    {"aud", "azp", "exp", "iat", "nbf", "jti", "nonce", "at_hash", "c_hash", "s_hash"}
)
# Entra can put an access token of its own in the last of these.
_NOT_KEPT = _ABOUT_THE_TOKEN | {"_claim_sources"}


class SignInFailed(Exception):
    """The provider's answer does not prove who the user is. The text goes only to the log."""


class IdentityProvider:
    """Each sign-in has a secret, which the browser carries sealed. Its nonce and verifier derive from it."""

    def __init__(self, settings: SignIn, claim_names: Collection[str]) -> None:
        self.issuer = str(settings.issuer)
        self.scopes = list(dict.fromkeys(["openid", *settings.provider_scopes]))
        self._client_id = str(settings.client_id)
        self._client_secret = settings.client_secret
        self._claim_names = claim_names
        self._provider = Provider()
        self._keys = KeySet(self._provider, self._fetch_keys)
        self._discovery: asyncio.Task[dict[str, Any]] | None = None
        self._rediscover_at = -math.inf

    async def aclose(self) -> None:
        """Close the connections."""
        await self._provider.aclose()
        self._discovery = None

    async def check(self) -> None:
        """Raise `VerifierUnavailable` if the provider's metadata or keys cannot be fetched."""
        await self._keys.current()

    async def authorization_url(self, callback: str, state: str, secret: str) -> str:
        """Where the browser goes to sign in."""
        return with_query(
            (await self._metadata())["authorization_endpoint"],
            response_type="code",
            client_id=self._client_id,
            redirect_uri=callback,
            scope=" ".join(self.scopes),
            state=state,
            nonce=derive(secret, "nonce"),
            code_challenge=digest(derive(secret, "verifier")),
            code_challenge_method="S256",
        )

    async def check_origin(self, iss: str | None) -> None:
        """RFC 9207: a response must not come from another provider."""
        promised = (await self._metadata()).get("authorization_response_iss_parameter_supported") is True
        if iss != self.issuer and (promised or iss is not None):
            raise SignInFailed(f"the iss parameter is {iss!r:.200}")

    async def identify(self, callback: str, code: str, secret: str) -> dict[str, Any]:
        """The user's claims. Raises `SignInFailed` or `VerifierUnavailable`."""
        metadata = await self._metadata()
        # Before the code is spent, so that a reload works after an outage.
        await self._keys.current()
        tokens = await self._redeem(metadata, callback, code, secret)
        claims = await self._read_id_token(tokens.get("id_token"), derive(secret, "nonce"))
        endpoint = metadata.get("userinfo_endpoint")
        if is_secure_url(endpoint) and any(claim(claims, name) is None for name in self._claim_names):
            claims = _merge(claims, await self._user_info(str(endpoint), tokens.get("access_token")))
        claims = {name: value for name, value in claims.items() if name not in _NOT_KEPT}
        if len(json.dumps(claims)) > MAX_CLAIMS_BYTES:
            raise SignInFailed(f"the user's claims are larger than {MAX_CLAIMS_BYTES} bytes")
        return claims

    async def _redeem(
        self, metadata: dict[str, Any], callback: str, code: str, secret: str
    ) -> dict[str, Any]:
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": callback,
            "code_verifier": derive(secret, "verifier"),
        }
        password = self._client_secret.get_secret_value() if self._client_secret else None
        methods = metadata.get("token_endpoint_auth_methods_supported")
        basic = None
        if password and (not isinstance(methods, list) or "client_secret_basic" in methods):
            basic = quote(self._client_id, safe=""), quote(password, safe="")
        else:
            form |= {"client_id": self._client_id, **({"client_secret": password} if password else {})}
        try:
            return await self._provider.fetch(metadata["token_endpoint"], "POST", data=form, auth=basic)
        except NoDocument as error:
            if error.status in (400, 401):
                raise SignInFailed(f"{error}: the code, or else SIGN_IN_CLIENT_SECRET, is wrong") from None
            raise

    async def _read_id_token(self, token: object, nonce: str) -> dict[str, Any]:
        if not isinstance(token, str) or not token.isascii():
            raise SignInFailed("it sent no ID token")
        try:
            claims = await signed_claims(token, self._keys, issuer=self.issuer, audience=[self._client_id])
        except jwt.PyJWTError as error:
            raise SignInFailed(f"its ID token is not valid: {error}") from None
        if claims.get("nonce") != nonce:
            raise SignInFailed("its ID token is for another sign-in")
        if claims.get("azp", self._client_id) != self._client_id or not claims["sub"]:
            raise SignInFailed("its ID token is for another client, or names nobody")
        return claims

    async def _user_info(self, endpoint: str, access_token: object) -> dict[str, Any]:
        if not isinstance(access_token, str) or not (access_token.isascii() and access_token.isprintable()):
            raise SignInFailed("it sent no access token")
        return await self._provider.fetch(
            endpoint, headers={"authorization": f"Bearer {access_token.strip()}"}
        )

    async def _fetch_keys(self) -> dict[str, Any]:
        return await self._provider.fetch((await self._metadata())["jwks_uri"])

    async def _metadata(self) -> dict[str, Any]:
        if self._discovery is None or (self._discovery.done() and time.monotonic() >= self._rediscover_at):
            self._discovery = self._provider.share(self._discover())
        return await asyncio.shield(self._discovery)

    async def _discover(self) -> dict[str, Any]:
        # Only this document: a provider's plain OAuth one need not name the user info endpoint.
        url = self.issuer.rstrip("/") + "/.well-known/openid-configuration"
        try:
            metadata = await self._provider.fetch(url)
        finally:
            self._rediscover_at = time.monotonic() + RETRY_SECONDS
        if metadata.get("issuer") != self.issuer:
            raise VerifierUnavailable(
                f"{url} names the issuer {metadata.get('issuer')!r:.200},"
                " and SIGN_IN_ISSUER must be exactly that"
            )
        for name in _ENDPOINTS:
            if not is_secure_url(metadata.get(name)):
                raise VerifierUnavailable(f"{url} has no https {name}")
        self._rediscover_at = time.monotonic() + METADATA_SECONDS
        return metadata


def _merge(signed: dict[str, Any], fetched: dict[str, Any]) -> dict[str, Any]:
    if fetched.get("sub") != signed["sub"]:
        raise SignInFailed("its user info is about someone else")
    claims = fetched | signed
    # What either says of one address does not hold for another.
    verdicts = [
        source["email_verified"]
        for source in (signed, fetched)
        if "email_verified" in source and source.get("email") == claims.get("email")
    ]
    claims["email_verified"] = verdicts[0] if verdicts else False
    return claims
