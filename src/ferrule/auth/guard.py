"""Decides who is calling and whether they may, before any handler runs."""

import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp_types import PROTOCOL_VERSION_META_KEY
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.auth import policy
from ferrule.auth.api_keys import ApiKeys
from ferrule.auth.chain import Chain, issuer_verifiers
from ferrule.auth.expiry import serve_until
from ferrule.auth.provider import Provider
from ferrule.auth.rate_limit import RateLimit
from ferrule.auth.refusal import Refusal, unavailable
from ferrule.auth.resource_metadata import metadata_routes, metadata_url
from ferrule.auth.verifier import Verifier, VerifierUnavailable
from ferrule.caller import Caller, owner_of
from ferrule.errors import StoreError
from ferrule.protocol.exchange import EXCHANGE, Exchange, current_caller

if TYPE_CHECKING:
    from ferrule.runtime import Runtime
    from ferrule.sign_in import AuthorizationServer

logger = logging.getLogger("ferrule.auth")

META_KEY = "authorization"
_HTTP_HINT = "Send it in the header Authorization: Bearer."
_STDIO_HINT = f"Set MCP_STDIO_TOKEN, or send it in _meta.{META_KEY}."


class Guard:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._auth = auth = runtime.settings.auth
        signs_in = runtime.settings.sign_in.active
        policy.validate(auth, signs_in)
        self.protects = policy.protects(auth, signs_in)
        self._required = self.protects and auth.required is not False
        self._provider = Provider()
        self._rate_limit = RateLimit(auth.rate_limit, runtime.store) if auth.rate_limit else None
        self._own_verifiers: list[Verifier] = list(auth.verifiers)
        if auth.api_keys:
            self._own_verifiers.append(ApiKeys(auth.api_keys.get_secret_value()))
        self._sign_in: AuthorizationServer | None = None
        if signs_in:
            from ferrule import sign_in

            self._sign_in = sign_in.AuthorizationServer(
                runtime.name,
                runtime.settings,
                runtime.catalog,
                runtime.store,
                runtime.sealer,
                lambda: (runtime.resource_uri, runtime.prefix),
            )
            self._own_verifiers.append(self._sign_in)

    # The next two wait for first use, because mounting an app changes its address.

    @cached_property
    def _chain(self) -> Chain:
        # Our own come first, so that a key or token of ours is never sent out for introspection.
        others = issuer_verifiers(self._auth, self._runtime.resource_uri, self._provider)
        return Chain([*self._own_verifiers, *others], self._auth.implied_scopes)

    @cached_property
    def _servers(self) -> list[str]:
        servers = [self._sign_in.issuer if self._sign_in else None, policy.authorization_server(self._auth)]
        return [server for server in servers if server]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._provider.aclose)
            for problem in self._address_problems():
                logger.warning("%s", problem)
            if self._sign_in:
                await stack.enter_async_context(self._sign_in.running())
            yield

    def routes(self) -> list[Route]:
        if not self._servers:
            return []
        runtime = self._runtime
        routes = metadata_routes(
            runtime.resource_uri,
            runtime.name,
            self._servers,
            self._initial_scopes,
            owns_origin=not runtime.prefix,
        )
        return routes + (self._sign_in.routes() if self._sign_in else [])

    def _initial_scopes(self) -> Sequence[str]:
        if self._auth.initial_scopes or self._sign_in:
            return self._auth.initial_scopes
        # Told nothing, the official client asks for every scope that the provider has, for any service.
        listed = (entry for entry in self._runtime.catalog.entries() if entry.visible is None)
        return sorted({scope for entry in listed for scope in entry.scopes})

    async def check(self) -> list[str]:
        """What stands in the way of verifying a token now."""
        problems = self._address_problems() + (await self._sign_in.check() if self._sign_in else [])
        async with contextlib.aclosing(Provider()) as provider:
            for verifier in issuer_verifiers(self._auth, self._runtime.resource_uri, provider):
                try:
                    await verifier.check()
                except VerifierUnavailable as error:
                    problems.append(str(error))
        return problems

    def _address_problems(self) -> list[str]:
        settings = self._runtime.settings
        if policy.issuer_of(self._auth) and not settings.resource_uri and settings.host in ("0.0.0.0", "::"):
            return [f"Set RESOURCE_URI: no client can get a token for {self._runtime.resource_uri}."]
        return []

    def authenticate(self, app: ASGIApp) -> ASGIApp:
        """The layer that runs before the body is read."""
        if not self.protects:
            return app
        has_sessions = self._runtime.settings.protocol_era == "legacy"

        async def layer(scope: Scope, receive: Receive, send: Send) -> None:
            caller = None
            try:
                if (token := _bearer_token(scope)) is None:
                    self._admit_nobody(_HTTP_HINT)
                else:
                    caller = await self._chain.identify(token)
            except Refusal as refusal:
                return await self._response(refusal, scope[EXCHANGE])(scope, receive, send)
            scope[EXCHANGE].caller = caller
            current_caller.set(caller)
            if has_sessions:
                scope["user"] = _session_owner(caller)
            if scope["method"] == "GET" and caller and caller.expires_at is not None:
                return await serve_until(caller.expires_at, app, scope, receive, send)
            return await app(scope, receive, send)

        return layer

    def authorize(self, app: ASGIApp) -> ASGIApp:
        """The layer that runs after. It goes by the body, which is what runs, and by no routing header."""

        async def layer(scope: Scope, receive: Receive, send: Send) -> None:
            exchange: Exchange = scope[EXCHANGE]
            message = exchange.message
            if message and isinstance(message.get("method"), str):
                try:
                    # Answers and cancellations are free, or a caller at the limit could not finish a call.
                    if self._rate_limit and "id" in message:
                        await self._charge(
                            self._rate_limit, exchange.caller, (scope.get("client") or [""])[0]
                        )
                    if self.protects:
                        await self._check_scopes(message["method"], message.get("params"), exchange.caller)
                except Refusal as refusal:
                    return await self._response(refusal, exchange)(scope, receive, send)
            return await app(scope, receive, send)

        return layer

    async def identify(self, meta: Mapping[str, Any] | None) -> Caller | None:
        """The caller of one request on stdio."""
        token = (meta or {}).get(META_KEY)
        if token is None and self._auth.stdio_token:
            token = self._auth.stdio_token.get_secret_value()
        try:
            caller = None
            if self.protects:
                if token is None:
                    self._admit_nobody(_STDIO_HINT)
                else:
                    caller = await self._chain.identify(_without_scheme(token))
            if self._rate_limit:
                await self._charge(self._rate_limit, caller, "")
        except Refusal as refusal:
            raise refusal.as_error() from None
        return caller

    def _admit_nobody(self, hint: str) -> None:
        if self._required:
            raise Refusal(401, f"This server needs a token. {hint}")

    async def _charge(self, limit: RateLimit, caller: Caller | None, address: str) -> None:
        try:
            await limit.charge(caller, address)
        except StoreError as error:
            logger.warning("The rate limit cannot be checked: %s", error)
            raise unavailable("The rate limit") from None

    async def _check_scopes(self, method: str, params: Any, caller: Caller | None) -> None:
        needed = self._runtime.required_scopes(method, params, caller)
        if method.startswith("tasks/") or method == "subscriptions/listen":
            needed |= await self._task_scopes(method, params, caller)
        if caller is None:
            if needed:
                raise Refusal(401, f"This needs a token with the scope {_list(needed)}.", scopes=needed)
        elif not needed <= caller.scopes:
            message = f"The token lacks the scope {_list(needed - caller.scopes)}."
            raise Refusal(403, message, error="insufficient_scope", scopes=needed)

    async def _task_scopes(self, method: str, params: Any, caller: Caller | None) -> set[str]:
        listens = method == "subscriptions/listen"
        task_ids = _field(params, "notifications", "taskIds") if listens else [_field(params, "taskId")]
        needed: set[str] = set()
        if isinstance(task_ids, list):
            try:
                for task_id in task_ids[: self._runtime.settings.subscription_max_topics]:
                    if isinstance(task_id, str):
                        needed |= await self._runtime.task_scopes(task_id, caller)
            except StoreError:
                raise unavailable("The task") from None
        return needed

    def _response(self, refusal: Refusal, exchange: Exchange) -> Response:
        message = exchange.message or {}
        ask_for = set(self._auth.initial_scopes if refusal.status == 401 else ())
        if (
            refusal.status == 403
            and exchange.caller
            and not _field(message, "params", "_meta", PROTOCOL_VERSION_META_KEY)
        ):
            # A 2025 client asks for just what the challenge names, and would lose what it has.
            used = {scope for entry in self._runtime.catalog.entries() for scope in entry.scopes}
            ask_for = (used & exchange.caller.scopes) | set(self._auth.initial_scopes)
        url = metadata_url(self._runtime.resource_uri) if self._servers else None
        return refusal.as_response(message.get("id"), url, ask_for)


def _bearer_token(scope: Scope) -> str | None:
    headers = scope[EXCHANGE].headers
    if (value := headers.get(b"authorization")) is None:
        return None
    if (
        len(headers) != len(scope["headers"])
        and [name for name, _ in scope["headers"]].count(b"authorization") > 1
    ):
        raise Refusal(400, "The request has more than one Authorization header.", error="invalid_request")
    scheme, _, token = value.decode("latin-1").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _without_scheme(value: object) -> str:
    token = value.strip() if isinstance(value, str) else ""
    return token[7:].lstrip() if token[:7].lower() == "bearer " else token


def _session_owner(caller: Caller | None) -> AuthenticatedUser | None:
    """What the SDK compares to tie a session to whoever opened it."""
    if caller is None:
        return None
    owner = AccessToken(token="", client_id=caller.client_id or "", scopes=[], subject=owner_of(caller))
    return AuthenticatedUser(owner)


def _field(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(scopes: frozenset[str]) -> str:
    return " and ".join(sorted(scopes))
