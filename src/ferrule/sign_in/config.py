"""The authorization server's settings, public URLs, store and sealing."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

from ferrule.auth.policy import issuer_of
from ferrule.auth.presets import Preset, preset_for, preset_of
from ferrule.auth.provider import is_secure_url
from ferrule.errors import SettingsError
from ferrule.pages import Pages, same_url
from ferrule.settings import Auth, Settings, SignIn
from ferrule.sign_in.oauth import OAuthError, Parameters, digest
from ferrule.sign_in.redirects import NEVER, WELL_KNOWN_SCHEMES
from ferrule.store.base import RecordStore
from ferrule.store.sealing import BadSeal, Sealer

_AS_A_CLIENT = {
    *("client_id", "client_secret", "provider_scopes", "provider_tokens", "exchange_audience"),
    *("access_token_seconds", "lifetime_seconds", "max_grants"),
}


class ServerConfig:
    """Made once the app knows its prefix. Public URLs come from settings, never from a request."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        store: Callable[[], Awaitable[RecordStore]],
        sealer: Sealer,
        resource_uri: str,
        prefix: str,
    ) -> None:
        self.name, self.store, self.prefix = name, store, prefix
        self.settings, self.auth = settings.sign_in, settings.auth
        self.resource = resource_uri
        self._sealer = sealer
        if not is_secure_url(self.resource):
            raise SettingsError(
                f"Signing in needs RESOURCE_URI to be https, or else on loopback. It is {self.resource}."
            )
        parts = urlsplit(self.resource)
        path, endpoint = parts.path.rstrip("/"), settings.path.rstrip("/")
        # The public path may have a prefix that a proxy takes off.
        self.path = path.removesuffix(endpoint) if path.endswith(endpoint) else prefix
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.issuer = self.origin + self.path
        self.host = parts.netloc
        self.pages = Pages(self.origin)
        self.issues_tokens = issues_tokens(self.settings, self.auth)
        self.preset, self.provider_issuer = preset_and_issuer(self.settings, self.auth)
        self.provider_host = urlsplit(self.provider_issuer).netloc
        chosen = "provider_scopes" in self.settings.model_fields_set
        self.chosen_provider_scopes = list(self.settings.provider_scopes) if chosen else []
        """Without the default, which only OpenID Connect understands."""
        self.redirect_schemes = {*WELL_KNOWN_SCHEMES, *self.settings.redirect_schemes}
        self.keeps_provider_tokens = self.settings.recheck or self.settings.provider_tokens
        self.id = digest(f"{self.resource} {self.provider_issuer}")
        """Keeps what is made for one resource and provider from counting for another."""

    def url(self, endpoint: str) -> str:
        """The public URL of one of the server's endpoints."""
        return f"{self.issuer}/oauth/{endpoint}"

    def check_resource(self, parameters: Parameters) -> None:
        """Refuse a request for a token that is meant for another server."""
        if not same_url(parameters.get("resource", self.resource), self.resource):
            raise OAuthError("invalid_target", f"This server gives tokens only for {self.resource}.")

    async def seal(self, kind: str, data: Any, ttl: float | None = None) -> str:
        """JSON data as text that only this server can read, and only as this kind."""
        return await self._sealer.seal(f"sign-in {kind} {self.id}", data, ttl)

    async def unseal(self, kind: str, text: str | None) -> Any:
        """None if the text is absent, forged or expired."""
        try:
            return await self._sealer.unseal(f"sign-in {kind} {self.id}", text) if text else None
        except BadSeal:
            return None


def preset_and_issuer(settings: SignIn, auth: Auth) -> tuple[Preset, str]:
    """The identity provider that users sign in at."""
    if not issues_tokens(settings, auth):
        return preset_of(auth), str(issuer_of(auth))
    preset = preset_for(settings.provider, settings.issuer)
    return preset, settings.issuer or preset.default_issuer or ""


def issues_tokens(settings: SignIn, auth: Auth) -> bool:
    """False for a server that verifies another's tokens, and has settings here only as that one's client."""
    return not (issuer_of(auth) and settings.model_fields_set <= _AS_A_CLIENT)


def validate(settings: Settings) -> None:
    """Refuse settings with which nobody, or everybody, could sign in."""
    sign_in = settings.sign_in
    if sign_in.provider_tokens and not settings.secret_keys:
        raise SettingsError(
            "SIGN_IN_PROVIDER_TOKENS needs MCP_SECRET_KEYS, or whoever reads the store could use the tokens."
        )
    if not issues_tokens(sign_in, settings.auth):
        if not sign_in.client_id:
            raise SettingsError("Set SIGN_IN_CLIENT_ID to this server's own client id at its issuer.")
        if not is_secure_url(settings.auth.server_url or settings.auth.issuer):
            raise SettingsError("SIGN_IN_CLIENT_ID is set, so the server also needs AUTH_SERVER_URL.")
        return
    issuer = preset_and_issuer(sign_in, settings.auth)[1]
    if not issuer or not sign_in.client_id:
        raise SettingsError("Signing in needs SIGN_IN_ISSUER and SIGN_IN_CLIENT_ID.")
    if not is_secure_url(issuer) or "?" in issuer:
        raise SettingsError("SIGN_IN_ISSUER takes an https URL with no query, or an http one on loopback.")
    urls = sign_in.authorization_url, sign_in.token_url, sign_in.user_url
    if any(urls) and not all(map(is_secure_url, urls)):
        raise SettingsError(
            "A plain OAuth 2 provider needs SIGN_IN_AUTHORIZATION_URL, SIGN_IN_TOKEN_URL and"
            " SIGN_IN_USER_URL. Each takes an https URL, or an http one on loopback."
        )
    if not sign_in.allow:
        raise SettingsError(
            "Signing in needs SIGN_IN_ALLOW, to say who may: name@example.com, @example.com or CLAIM=VALUE."
            " With *, anyone who has an account at the provider may, which at a public one is everyone."
        )
    if unsafe := NEVER.intersection(sign_in.redirect_schemes):
        raise SettingsError(
            f"SIGN_IN_REDIRECT_SCHEMES cannot have {min(unsafe)}: it takes apps' own schemes."
        )
