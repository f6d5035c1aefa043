"""The three steps that a browser takes: see the request, decide, and come back from the provider.

Until the provider has named an admitted user, all state travels sealed in the page and in cookies.
"""

import logging
import re
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ferrule.sign_in import pages, redirects
from ferrule.sign_in.clients import Client, ClientRegistry, has_document
from ferrule.sign_in.config import ServerConfig, same_url
from ferrule.sign_in.grants import Approval, GrantStore, Request
from ferrule.sign_in.identity_provider import IdentityProvider, SignInFailed
from ferrule.sign_in.oauth import OAuthError, Parameters, derive, digest, random_text, same
from ferrule.sign_in.policy import AccessRules

logger = logging.getLogger("ferrule.sign_in")

STEP_SECONDS = 600
MAX_STATE_LENGTH = 1500
MAX_COOKIE_BYTES = 3900
MAX_OPEN_SIGN_INS = 3

_32_BYTES = re.compile(r"[\w-]{43}", re.ASCII)
_START_AGAIN = (
    "This sign-in has expired, was finished, or began in another browser. Start again from your app."
)


class AuthorizationFlow:
    """The endpoints that a user's browser visits."""

    def __init__(
        self,
        config: ServerConfig,
        policy: AccessRules,
        clients: ClientRegistry,
        grants: GrantStore,
        provider: IdentityProvider,
    ) -> None:
        self._config = config
        self._policy = policy
        self._clients = clients
        self._grants = grants
        self._provider = provider
        # The prefix keeps a neighbouring subdomain from planting a cookie. Plain http cannot have it.
        prefix = "__Host-" if config.secure else ""
        self._browser_cookie = f"{prefix}ferrule-browser"
        self._approval_cookie = f"{prefix}ferrule-approval-"

    async def authorize(self, http: HttpRequest) -> Response:
        """Show the consent page. It is shown every time: no earlier approval can stand in for this one."""
        query = Parameters(http.scope["query_string"])
        client = await self._clients.find(query["client_id"])
        uri, state = self._redirect_uri(client, query), query.get("state")
        try:
            request = self._read_request(client, uri, query)
            flow = {"request": request.model_dump(), "state": state}
            browser = http.cookies.get(self._browser_cookie, "")
            browser = browser if _32_BYTES.fullmatch(browser) else random_text()
            ticket = await self._config.seal("consent", {**flow, "browser": digest(browser)}, STEP_SECONDS)
            if len(state or "") > MAX_STATE_LENGTH or len(ticket) > MAX_COOKIE_BYTES:
                state = None
                raise OAuthError(
                    "invalid_request",
                    f"The state is over {MAX_STATE_LENGTH} characters, or the request is too large.",
                )
        except OAuthError as error:
            back = self._back(uri, state, error=error.error, error_description=error.description)
            # Anyone can register any site, so sending a browser there unasked would be an open redirect.
            return pages.redirect(back) if redirects.is_loopback(uri) else pages.failure(error, back)
        response = pages.consent(
            server=self._config.name,
            server_host=self._config.host,
            client=client.name,
            publisher=urlsplit(client.id).hostname if has_document(client.id) else None,
            redirect_uri=uri,
            scopes=request.scopes,
            provider=urlsplit(self._provider.issuer).netloc,
            provider_scopes=self._provider.scopes,
            ticket=ticket,
        )
        self._set_cookie(response, self._browser_cookie, browser)
        return response

    async def consent(self, http: HttpRequest) -> Response:
        """Take the user's decision, and send the browser on to the provider or back to the client."""
        form = Parameters(await http.body())
        flow = await self._config.unseal("consent", form.get("ticket"))
        browser = http.cookies.get(self._browser_cookie, "")
        if not flow or not same(flow.pop("browser"), digest(browser)) or not self._from_our_page(http):
            raise OAuthError("invalid_request", _START_AGAIN, 403)
        if form.get("decision") != "allow":
            return self._finish(flow, error="access_denied", error_description="The user said no.")
        secret = random_text()
        state = derive(secret, "state")
        response = pages.redirect(
            await self._provider.authorization_url(self._config.url("callback"), state, secret)
        )
        # Abandoned sign-ins would pile up until a proxy refuses the Cookie header. The oldest come first.
        others = [
            name
            for name in http.cookies
            if re.fullmatch(self._approval_cookie + r"[\w-]{43}", name, re.ASCII)
        ]
        for name in others[: 1 - MAX_OPEN_SIGN_INS]:
            self._set_cookie(response, name, "", seconds=0)
        approval = await self._config.seal("approval", {**flow, "secret": secret}, STEP_SECONDS)
        self._set_cookie(response, self._approval_cookie + state, approval)
        return response

    async def callback(self, http: HttpRequest) -> Response:
        """Go on only in the browser that approved this very request."""
        query = Parameters(http.scope["query_string"])
        state = query["state"]
        flow = await self._config.unseal("approval", http.cookies.get(self._approval_cookie + state))
        if not flow or not same(derive(flow["secret"], "state"), state):
            raise OAuthError("invalid_request", _START_AGAIN, 403)
        try:
            response = await self._conclude(flow, query)
        except SignInFailed as error:
            logger.warning("A sign-in failed at the provider: %s.", error)
            response = self._failure(flow, "The provider did not confirm who you are.")
        self._set_cookie(response, self._approval_cookie + state, "", seconds=0)
        return response

    async def _conclude(self, flow: dict[str, Any], query: Parameters) -> Response:
        await self._provider.check_origin(query.get("iss"))
        if query.get("error") == "access_denied":
            return self._finish(
                flow, error="access_denied", error_description="The provider refused the sign-in."
            )
        if "error" in query:
            raise SignInFailed(
                f"it answered {query['error']!r:.100}, {query.get('error_description')!r:.300}"
            )
        claims = await self._provider.identify(self._config.url("callback"), query["code"], flow["secret"])
        if objection := self._policy.objection(claims):
            logger.warning("User %r may not sign in: %s.", claims["sub"], objection)
            return self._failure(flow, f"This account may not use {self._config.name}. Ask whoever runs it.")
        request = Request.model_validate(flow["request"])
        scopes = self._policy.permitted(claims, request.scopes)
        approval = Approval(request=request.model_copy(update={"scopes": scopes}), claims=claims)
        if not await self._grants.first_use(approval, query["state"], STEP_SECONDS):
            raise OAuthError("invalid_request", _START_AGAIN, 403)
        code = await self._grants.add_code(approval)
        host = redirects.destination(request.redirect_uri)[0]
        logger.info(
            "User %r signed in for a client at %s, asked for %s and got %s.",
            claims["sub"],
            host,
            request.scopes,
            scopes,
        )
        return self._finish(flow, code=code)

    def _redirect_uri(self, client: Client, query: Parameters) -> str:
        only = client.redirect_uris[0] if len(client.redirect_uris) == 1 else None
        uri = query.get("redirect_uri", only) or query["redirect_uri"]
        if not redirects.is_usable(uri, self._config.settings.redirect_schemes):
            raise OAuthError("invalid_request", redirects.RULE)
        if not redirects.is_registered(uri, client.redirect_uris):
            raise OAuthError("invalid_request", "The redirect_uri is not one that the app registered.")
        return uri

    def _read_request(self, client: Client, uri: str, query: Parameters) -> Request:
        if query["response_type"] != "code":
            raise OAuthError("unsupported_response_type", "The response_type must be code.")
        if query.get("code_challenge_method") != "S256" or not _32_BYTES.fullmatch(query["code_challenge"]):
            raise OAuthError("invalid_request", "A code_challenge made with the method S256 is required.")
        self._config.check_resource(query)
        asked = query.get("scope", "").split() or self._config.auth.initial_scopes
        return Request(
            client=digest(client.id),
            client_signs=client.keys is not None,
            refreshes=client.refreshes,
            redirect_uri=uri,
            challenge=query["code_challenge"],
            # Unknown ones are dropped, since clients add such scopes as openid and offline_access unasked.
            scopes=sorted(self._policy.scopes.intersection(asked)),
        )

    def _from_our_page(self, http: HttpRequest) -> bool:
        """Cookies are shared among the ports of a host, so on loopback they alone prove little."""
        origin = http.headers.get("origin", self._config.origin)
        return http.headers.get("sec-fetch-site", "same-origin") == "same-origin" and same_url(
            origin, self._config.origin
        )

    def _finish(self, flow: dict[str, Any], **values: str) -> Response:
        return pages.redirect(self._back(flow["request"]["redirect_uri"], flow["state"], **values))

    def _failure(self, flow: dict[str, Any], description: str) -> Response:
        """A page, because few clients show the description of an error."""
        error = OAuthError("access_denied", description, 403)
        uri = flow["request"]["redirect_uri"]
        return pages.failure(
            error, self._back(uri, flow["state"], error=error.error, error_description=error.description)
        )

    def _back(self, uri: str, state: str | None, **values: str) -> str:
        return redirects.with_query(uri, **values, state=state, iss=self._config.issuer)

    def _set_cookie(self, response: Response, name: str, value: str, seconds: int = STEP_SECONDS) -> None:
        response.set_cookie(
            name, value, max_age=seconds, secure=self._config.secure, httponly=True, samesite="lax"
        )
