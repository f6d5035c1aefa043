"""Enterprise-managed authorization: a client trades the provider's assertion (an ID-JAG) for a token."""

import json
import time

import jwt
from mcp.shared.auth import OAuthToken

from ferrule import audit
from ferrule.auth import presets
from ferrule.auth.claims import CLOCK_SKEW_SECONDS
from ferrule.pages import same_url
from ferrule.sign_in.clients import ClientRegistry
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.credentials import MAX_ASSERTION_SECONDS, ClientAuthenticator, Credentials
from ferrule.sign_in.grants import Approval, GrantStore, Request
from ferrule.sign_in.identity_provider import SignInFailed, kept_claims
from ferrule.sign_in.oauth import OAuthError, Parameters, digest, random_text, signed_claims
from ferrule.sign_in.policy import AccessRules
from ferrule.sign_in.providers import OpenIdProvider
from ferrule.sign_in.tokens import TokenService

PROFILE = "urn:ietf:params:oauth:grant-profile:id-jag"


class EnterpriseGrant:
    """The provider's administrator has approved the client, so no browser or consent page is involved."""

    def __init__(
        self,
        config: ServerConfig,
        rules: AccessRules,
        provider: OpenIdProvider,
        clients: ClientRegistry,
        authenticator: ClientAuthenticator,
        grants: GrantStore,
        tokens: TokenService,
    ) -> None:
        self._config = config
        self._rules = rules
        self._provider = provider
        self._clients = clients
        self._authenticator = authenticator
        self._grants = grants
        self._tokens = tokens

    async def redeem(self, credentials: Credentials, form: Parameters) -> OAuthToken:
        """An access token with no refresh token: the provider decides again for each."""
        config, assertion = self._config, form["assertion"]
        try:
            if str(jwt.get_unverified_header(assertion).get("typ")).lower() != "oauth-id-jag+jwt":
                raise _invalid("Its typ is not oauth-id-jag+jwt")
            signed = await signed_claims(
                assertion,
                self._provider.keys,
                issuer=config.provider_issuer,
                audience=[config.issuer, config.issuer + "/"],
            )
            claims = kept_claims(signed)
        except (jwt.PyJWTError, RecursionError, SignInFailed) as error:
            raise _invalid(str(error)) from None
        if claims.pop("client_id", None) != credentials.client_id:
            raise _invalid("It was issued to another client")
        resources = claims.pop("resource", config.resource)
        if not any(
            same_url(str(r), config.resource) for r in (resources if type(resources) is list else [resources])
        ):
            raise OAuthError("invalid_target", f"This server gives tokens only for {config.resource}.")
        seconds = int(signed["exp"]) - time.time()
        if not signed.get("jti") or not signed["sub"] or seconds > MAX_ASSERTION_SECONDS + CLOCK_SKEW_SECONDS:
            raise _invalid(
                f"It needs a jti and a sub, and must expire within {MAX_ASSERTION_SECONDS} seconds"
            )
        client = await self._clients.find(credentials.client_id)
        if not client.secret and not client.keys:
            raise OAuthError(
                "unauthorized_client", "Only a client with a secret or a key may use this grant."
            )

        scopes = self._rules.scopes
        if (approved := claims.pop("scope", None)) is not None:
            words = " ".join(map(str, approved)) if isinstance(approved, list) else str(approved)
            scopes = self._rules.with_implied(words.split()) & scopes
        scopes = scopes.intersection(form.get("scope", "").split() or scopes)
        if "email" in claims and not isinstance(config.preset, presets.Entra):
            # The format has no such claim. The address is from the directory of whoever approved the client.
            claims.setdefault("email_verified", True)
        request = Request(
            client=digest(client.id),
            client_signs=client.keys is not None,
            refreshes=False,
            scopes=sorted(scopes),
        )
        approval = Approval(request=request, claims=claims)
        await self._authenticator.prove(credentials, approval)
        if objection := self._rules.objection(claims):
            audit.record("refused", self._rules.caller(claims, (), client.id, None), reason=objection)
            raise OAuthError("invalid_grant", f"This account may not use {config.name}.")
        name = json.dumps([config.provider_issuer, signed["jti"]])
        if not await self._grants.first_use(approval, name, seconds + 2 * CLOCK_SKEW_SECONDS):
            raise _invalid("It was used before")
        await self._grants.check_room()
        return await self._tokens.start("enterprise", approval, client.id, random_text(), None)


def _invalid(reason: str) -> OAuthError:
    return OAuthError("invalid_grant", f"The assertion is not valid. {reason}.")
