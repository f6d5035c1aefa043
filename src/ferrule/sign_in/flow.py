"""The steps that a browser takes: see the request, decide, and come back from the provider.

Until the provider has named an admitted user, all state travels sealed in the page and in cookies.
"""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ferrule import audit
from ferrule.sign_in import redirects
from ferrule.sign_in.clients import Client, ClientRegistry, has_document
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.grants import Approval, GrantStore, Request, approval_without_client
from ferrule.sign_in.identity_provider import IdentityProvider, SignInFailed
from ferrule.sign_in.oauth import OAuthError, Parameters, derive, digest, random_text, same
from ferrule.sign_in.policy import AccessRules
from ferrule.sign_in.sessions import BrowserSessions

logger = logging.getLogger("ferrule.sign_in")

STEP_SECONDS = 600
MAX_STATE_LENGTH = 1500
MAX_SCOPE_LENGTH = 1000
MAX_COOKIE_BYTES = 3900
MAX_OPEN_SIGN_INS = 3

_APPROVAL = "approval-"
_LOCAL_PATH = re.compile(rf"/(?![/\\])[!-~]{{0,{MAX_STATE_LENGTH - 1}}}")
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
        sessions: BrowserSessions,
        offered_scopes: Callable[[], Sequence[str]],
    ) -> None:
        self._config = config
        self._pages = config.pages
        self._policy = policy
        self._clients = clients
        self._grants = grants
        self._provider = provider
        self._sessions = sessions
        self._offered_scopes = offered_scopes

    async def authorize(self, http: HttpRequest) -> Response:
        """Show the consent page. It is shown every time: no earlier approval can stand in for this one."""
        query = Parameters(http.scope["query_string"])
        client = await self._clients.find(query["client_id"])
        uri, state = self._redirect_uri(client, query), query.get("state")
        try:
            request = self._read_request(client, uri, query)
            offered, asked = set(self._offered_scopes()), set(request.scopes)
            # To ask for nothing, or for all that is offered, is to ask for the scopes of hidden tools too.
            every = not self._config.auth.initial_scopes and (not asked or asked >= offered != set())
            flow = {
                "request": request.model_dump() | ({"scopes": []} if every else {}),
                "every": every,
                "state": state,
            }
            ticket = await self._config.seal(
                "consent", {**flow, "browser": self._pages.form_token(http)}, STEP_SECONDS
            )
            if len(state or "") > MAX_STATE_LENGTH or len(ticket) > MAX_COOKIE_BYTES:
                state = None
                raise OAuthError(
                    "invalid_request",
                    f"The state is over {MAX_STATE_LENGTH} characters, or the request is too large.",
                )
        except OAuthError as error:
            back = self._back(uri, state, error=error.error, error_description=error.description)
            # Anyone can register any site, so sending a browser there unasked would be an open redirect.
            return (
                self._pages.redirect(back) if redirects.is_loopback(uri) else self.failure(http, error, back)
            )
        host, on_device = redirects.destination(uri)
        shown = asked | offered if every else asked
        return self._pages.render(
            http,
            "consent.html",
            server=self._config.name,
            server_host=self._config.host,
            client=client.name,
            publisher=urlsplit(client.id).hostname if has_document(client.id) else None,
            redirect_uri=uri,
            host=host,
            on_device=on_device,
            scopes=sorted(shown),
            unnamed_scopes=every and shown != self._policy.scopes,
            provider=self._config.provider_host,
            provider_scopes=self._provider.scopes,
            acts_at_provider=self._config.settings.provider_tokens,
            ticket=ticket,
        )

    async def consent(self, http: HttpRequest) -> Response:
        """Take the user's decision, and send the browser on to the provider or back to the client."""
        form = Parameters(await http.body())
        flow = await self._config.unseal("consent", form.get("ticket"))
        if not flow or not self._pages.is_own_form(http, flow.pop("browser")):
            raise OAuthError("invalid_request", _START_AGAIN, 403)
        if form.get("decision") != "allow":
            return self._finish(flow, error="access_denied", error_description="The user said no.")
        return await self._to_provider(http, flow, offline=self._config.keeps_provider_tokens)

    async def sign_in(self, http: HttpRequest) -> Response:
        """Start a browser session. It gives no client anything, so there is nothing to consent to."""
        query = Parameters(http.scope["query_string"])
        path = query.get("next", "/")
        if not _LOCAL_PATH.fullmatch(path):
            raise OAuthError(
                "invalid_request", f"next must be a path here, of at most {MAX_STATE_LENGTH} characters."
            )
        if len(scope := query.get("scope", "")) > MAX_SCOPE_LENGTH:
            raise OAuthError("invalid_request", f"The scope is over {MAX_SCOPE_LENGTH} characters.")
        # Those of the session that this one replaces come too, as far as the cookie has room.
        scopes = list(dict.fromkeys([*scope.split(), *await self._sessions.asked_scopes(http)]))
        while len(" ".join(scopes)) > MAX_SCOPE_LENGTH:
            scopes.pop()
        flow = {"next": path, "scopes": scopes}
        offline = self._config.settings.recheck and self._config.preset.offline_sessions
        return await self._to_provider(http, flow, offline=offline, scopes=[*self._offered_scopes(), *scopes])

    async def sign_out(self, http: HttpRequest) -> Response:
        """End a browser session, at the request of one of our own pages."""
        if not self._pages.is_own_form(http, Parameters(await http.body()).get("form_token")):
            raise OAuthError("invalid_request", "This form has expired, or is from another site.", 403)
        return await self._sessions.sign_out(http)

    async def callback(self, http: HttpRequest) -> Response:
        """Go on only in the browser that began this very sign-in."""
        query = Parameters(http.scope["query_string"])
        state = query["state"]
        flow = await self._config.unseal("approval", self._pages.cookie(http, _APPROVAL + state))
        if not flow or not same(derive(flow["secret"], "state"), state):
            raise OAuthError("invalid_request", _START_AGAIN, 403)
        try:
            response = await self._conclude(http, flow, query)
        except SignInFailed as error:
            logger.warning("A sign-in failed at the provider: %s.", error)
            response = self._denied(http, flow, "The provider did not confirm who you are.")
        self._pages.set_cookie(response, _APPROVAL + state, "", 0)
        return response

    def failure(self, http: HttpRequest, error: OAuthError, back: str | None = None) -> Response:
        """The page for a sign-in that failed, with a link `back` to the client if it has one."""
        return self._pages.render(
            http,
            "notice.html",
            # A 401 would need a challenge, which a browser would turn into a password box.
            400 if error.status == 401 else error.status,
            label=error.error,
            heading="You are not signed in",
            text=str(error),
            link=back and (back, f"Return to the app at {redirects.destination(back)[0]}"),
        )

    async def _to_provider(
        self, http: HttpRequest, flow: dict[str, Any], *, offline: bool, scopes: Sequence[str] = ()
    ) -> Response:
        secret, prefix = random_text(), self._pages.cookie_prefix
        url = await self._provider.authorization_url(secret, offline=offline, scopes=scopes)
        response = self._pages.redirect(url)
        # Abandoned sign-ins would pile up until a proxy refuses the Cookie header. The oldest come first.
        others = [
            name for name in http.cookies if re.fullmatch(rf"{prefix}{_APPROVAL}[\w-]{{43}}", name, re.ASCII)
        ]
        for name in others[: 1 - MAX_OPEN_SIGN_INS]:
            self._pages.set_cookie(response, name.removeprefix(prefix), "", 0)
        approval = await self._config.seal("approval", {**flow, "secret": secret}, STEP_SECONDS)
        self._pages.set_cookie(response, _APPROVAL + derive(secret, "state"), approval, STEP_SECONDS)
        return response

    async def _conclude(self, http: HttpRequest, flow: dict[str, Any], query: Parameters) -> Response:
        await self._provider.check_origin(query.get("iss"))
        if query.get("error") == "access_denied" and "request" in flow:
            return self._finish(
                flow, error="access_denied", error_description="The provider refused the sign-in."
            )
        if "error" in query:
            raise SignInFailed(
                f"it answered {query['error']!r:.100}, {query.get('error_description')!r:.300}"
            )
        claims, tokens = await self._provider.redeem(query["code"], flow["secret"])
        if objection := self._policy.objection(claims):
            logger.warning("User %r may not sign in: %s.", claims["sub"], objection)
            audit.record("refused", self._policy.caller(claims, (), None, None), reason=objection)
            return self._denied(
                http, flow, f"This account may not use {self._config.name}. Ask whoever runs it."
            )
        approval = approval_without_client(claims, flow.get("scopes", ()))
        if not await self._grants.first_use(approval, query["state"], STEP_SECONDS):
            raise OAuthError("invalid_request", _START_AGAIN, 403)
        if "next" in flow:
            return await self._sessions.open(approval, tokens, flow["next"])
        every = {"scopes": sorted(self._policy.scopes)} if flow.get("every") else {}
        request = Request.model_validate(flow["request"] | every)
        for scope, reason in self._policy.withheld(claims, request.scopes).items():
            if reason:
                logger.warning("User %r does not get the scope %s: %s.", claims["sub"], scope, reason)
        return self._finish(
            flow, code=await self._grants.add_code(Approval(request=request, claims=claims), tokens)
        )

    def _redirect_uri(self, client: Client, query: Parameters) -> str:
        only = client.redirect_uris[0] if len(client.redirect_uris) == 1 else None
        uri = query.get("redirect_uri", only) or query["redirect_uri"]
        if not redirects.is_usable(uri, self._config.redirect_schemes):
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

    def _finish(self, flow: dict[str, Any], **values: str) -> Response:
        return self._pages.redirect(self._back(flow["request"]["redirect_uri"], flow["state"], **values))

    def _denied(self, http: HttpRequest, flow: dict[str, Any], description: str) -> Response:
        """A page, because few clients show the description of an error."""
        error, back = OAuthError("access_denied", description, 403), None
        if "request" in flow:
            uri = flow["request"]["redirect_uri"]
            back = self._back(uri, flow["state"], error=error.error, error_description=error.description)
        return self.failure(http, error, back)

    def _back(self, uri: str, state: str | None, **values: str) -> str:
        return redirects.with_query(uri, **values, state=state, iss=self._config.issuer)
