"""The authorization server's routes, and how each kind of failure is answered."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import unquote

from mcp.server.transport_security import RequestBodyLimitMiddleware
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ferrule.auth.chain import OUTAGE_LOG_SECONDS
from ferrule.auth.key_set import ALGORITHMS
from ferrule.auth.verifier import VerifierUnavailable
from ferrule.errors import StoreError
from ferrule.sign_in import enterprise
from ferrule.sign_in.clients import ClientRegistry
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.credentials import ClientAuthenticator, Credentials
from ferrule.sign_in.flow import AuthorizationFlow
from ferrule.sign_in.grants import GrantStore
from ferrule.sign_in.oauth import JWT_BEARER, MAX_REQUEST_BYTES, NO_STORE, OAuthError, Parameters, unavailable
from ferrule.sign_in.policy import AccessRules
from ferrule.sign_in.provider_access import ProviderAccess
from ferrule.sign_in.providers import OpenIdProvider, provider_for
from ferrule.sign_in.sessions import BrowserSessions
from ferrule.sign_in.tokens import TokenService
from ferrule.store.events import EventBus

logger = logging.getLogger("ferrule.sign_in")

WELL_KNOWN = "/.well-known/oauth-authorization-server"
_AUTH_METHODS = ("none", "client_secret_basic", "client_secret_post", "private_key_jwt")

Endpoint = Callable[[Request], Awaitable[Response]]


class Endpoints:
    """The parts of the authorization server, and the routes that reach them."""

    def __init__(
        self,
        config: ServerConfig,
        policy: AccessRules,
        events: EventBus,
        offered_scopes: Callable[[], Sequence[str]],
    ) -> None:
        self.config = config
        self.grants = grants = GrantStore(config, policy, events)
        self._offered_scopes = offered_scopes
        self._provider = provider = provider_for(config, policy.claim_names)
        self._clients = clients = ClientRegistry(config)
        self._authenticator = authenticator = ClientAuthenticator(config, clients, grants)
        self.provider_access = ProviderAccess(config, policy, grants, provider)
        self.sessions = BrowserSessions(config, policy, grants, self.provider_access)
        self.tokens = tokens = TokenService(config, policy, grants, authenticator, self.provider_access)
        self._flow = AuthorizationFlow(
            config, policy, clients, grants, provider, self.sessions, offered_scopes
        )
        self._grant_types = {"authorization_code": tokens.redeem, "refresh_token": tokens.refresh}
        if isinstance(provider, OpenIdProvider):
            grant = enterprise.EnterpriseGrant(
                config, policy, provider, clients, authenticator, grants, tokens
            )
            self._grant_types[JWT_BEARER] = grant.redeem
        self._logged_at = -math.inf

    async def aclose(self) -> None:
        """Close the connections to other servers."""
        await self.provider_access.finish()
        await self._provider.aclose()
        await self._authenticator.aclose()

    def routes(self) -> list[Route]:
        """The routes, with paths that count from the root of the origin."""
        base, flow = f"{self.config.prefix}/oauth", self._flow
        routes = [
            self._route("GET", f"{base}/sign-in", flow.sign_in, flow.failure),
            self._route("POST", f"{base}/sign-out", flow.sign_out, flow.failure),
            self._route("GET", f"{base}/callback", flow.callback, flow.failure),
        ]
        if not self.config.issues_tokens:
            return routes
        routes += [
            Route(WELL_KNOWN + unquote(self.config.path), self._metadata),
            self._route("GET", f"{base}/authorize", flow.authorize, flow.failure),
            self._route("POST", f"{base}/consent", flow.consent, flow.failure),
            self._route("POST", f"{base}/token", self._token, _as_json),
            self._route("POST", f"{base}/revoke", self._revoke, _as_json),
        ]
        if self.config.settings.dynamic_registration:
            routes.append(self._route("POST", f"{base}/register", self._register, _as_json))
        return routes

    def _route(
        self, method: str, path: str, endpoint: Endpoint, show: Callable[[Request, OAuthError], Response]
    ) -> Route:
        async def answer(request: Request) -> Response:
            try:
                return await endpoint(request)
            except OAuthError as refusal:
                error = refusal
            except (StoreError, VerifierUnavailable) as outage:
                if time.monotonic() - self._logged_at >= OUTAGE_LOG_SECONDS:
                    self._logged_at = time.monotonic()
                    logger.error("Signing in is unavailable: %s", outage)
                error = unavailable("The server cannot sign anyone in just now. Try again in a moment.")
            response = show(request, error)
            if error.status in (429, 503):
                response.headers["retry-after"] = "60" if error.status == 429 else "5"
            return response

        limit = Middleware(RequestBodyLimitMiddleware, MAX_REQUEST_BYTES)
        return Route(path, answer, methods=[method], middleware=[limit])

    async def _metadata(self, request: Request) -> Response:
        # A plain dict, because the SDK's model would tidy the issuer, which clients compare as text.
        config = self.config
        document: dict[str, Any] = {
            "issuer": config.issuer,
            "authorization_endpoint": config.url("authorize"),
            "token_endpoint": config.url("token"),
            "revocation_endpoint": config.url("revoke"),
            "response_types_supported": ["code"],
            "response_modes_supported": ["query"],
            "grant_types_supported": list(self._grant_types),
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
            "client_id_metadata_document_supported": config.settings.client_documents,
        }
        for endpoint in ("token_endpoint", "revocation_endpoint"):
            document[f"{endpoint}_auth_methods_supported"] = _AUTH_METHODS
            document[f"{endpoint}_auth_signing_alg_values_supported"] = sorted(ALGORITHMS)
        if config.settings.dynamic_registration:
            document["registration_endpoint"] = config.url("register")
        if JWT_BEARER in self._grant_types:
            document["authorization_grant_profiles_supported"] = [enterprise.PROFILE]
        if scopes := self._offered_scopes():
            document["scopes_supported"] = scopes
        return JSONResponse(document, headers={"cache-control": "max-age=300"})

    async def _token(self, request: Request) -> Response:
        credentials, form = await self._read(request)
        if not (issue := self._grant_types.get(form["grant_type"])):
            raise OAuthError(
                "unsupported_grant_type", f"The grant_type must be {' or '.join(self._grant_types)}."
            )
        self.config.check_resource(form)
        answer = await issue(credentials, form)
        return JSONResponse(answer.model_dump(exclude_none=True), headers=NO_STORE)

    async def _revoke(self, request: Request) -> Response:
        credentials, form = await self._read(request)
        await self.tokens.revoke(credentials, form["token"])
        return Response(headers=NO_STORE)

    async def _register(self, request: Request) -> Response:
        return JSONResponse(await self._clients.register(await request.body()), 201, NO_STORE)

    async def _read(self, request: Request) -> tuple[Credentials, Parameters]:
        if (
            not request.headers.get("content-type", "")
            .lower()
            .startswith("application/x-www-form-urlencoded")
        ):
            raise OAuthError("invalid_request", "The body must be application/x-www-form-urlencoded.")
        form = Parameters(await request.body())
        return await self._authenticator.read(form, request.headers.get("authorization", "")), form


def _as_json(request: Request, error: OAuthError) -> Response:
    challenge = {"www-authenticate": 'Basic realm="client"'} if error.status == 401 else {}
    body = {"error": error.error, "error_description": error.description}
    return JSONResponse(body, error.status, NO_STORE | challenge)
