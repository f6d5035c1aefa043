"""What is particular to each well-known identity provider."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from ferrule.auth.verifier import InvalidToken
from ferrule.errors import SettingsError
from ferrule.settings.auth import Auth

Claims = Mapping[str, Any]

_STANDARD_SCOPES = ("openid", "profile", "email", "phone", "offline_access")


class Preset:
    """A provider that follows the standards. Each subclass overrides what its provider does otherwise."""

    issuers: ClassVar[str] = "(?!)"
    """A pattern for its issuer URLs."""
    default_issuer: ClassVar[str | None] = None
    prefixes_scopes: ClassVar[bool] = False
    """Whether clients must put the API's identifier in front of a scope."""
    offline_parameters: ClassVar[Mapping[str, str] | None] = None
    """What makes it issue a refresh token, beside `offline_access`. None means what OpenID Connect says."""
    offline_sessions: ClassVar[bool] = False
    """Whether a browser's session asks for one too: it gets none unasked, and asking shows no page."""
    has_user_info: ClassVar[bool] = True
    """Whether its user info endpoint can add to the ID token."""

    def check(self, auth: Auth) -> None:
        """Raise `SettingsError` if verifying its tokens under these settings is unsafe, or cannot work."""

    def audience_claim(self, auth: Auth) -> str:
        """The claim that says whom an access token is for."""
        return "aud"

    def scopes(self, claims: Claims, granted: set[str]) -> set[str]:
        """The scopes that an access token really gives, or raise `InvalidToken`."""
        return granted

    def withholds(self, claims: Claims, scopes: Iterable[str]) -> bool:
        """Whether a token shows that its user cannot get these scopes by signing in again."""
        return False

    def exception_to(self, rule: str, claims: Claims) -> str | None:
        """Why a sign-in rule that matches these claims should not count."""
        return None


class Auth0(Preset):
    """With RBAC off, Auth0 grants whatever a client asks for. Only `permissions` shows that it is on."""

    issuers = r"https://[^/]+\.auth0\.com(/.*)?"
    offline_parameters: ClassVar[Mapping[str, str]] = {}
    offline_sessions = True

    def scopes(self, claims: Claims, granted: set[str]) -> set[str]:
        """A user holds only the scopes that are also permissions. An administrator chose a machine's."""
        return granted if self._is_machine(claims) else granted & _texts(claims.get("permissions"))

    def withholds(self, claims: Claims, scopes: Iterable[str]) -> bool:
        """`permissions` lists all that the user has, asked for or not."""
        return not self._is_machine(claims) and not _texts(claims.get("permissions")).issuperset(scopes)

    def _is_machine(self, claims: Claims) -> bool:
        return claims.get("sub") == f"{claims.get('azp') or claims.get('client_id')}@clients"


class Cognito(Preset):
    """Its scopes carry the resource server's identifier, and its access tokens name an app client."""

    issuers = r"https://(issuer-)?cognito-idp\.[\w-]+\.amazonaws\.com/.+"
    prefixes_scopes = True
    offline_parameters: ClassVar[Mapping[str, str]] = {}

    def audience_claim(self, auth: Auth) -> str:
        """An audience that is not a URL is an app client's id."""
        return "client_id" if auth.audience and "://" not in auth.audience[0] else "aud"


class Entra(Preset):
    """Any app in a tenant, and any guest, can get a token for an API. Only a role shows that it may."""

    issuers = r"https://(login\.microsoftonline\.(com|us)|sts\.windows\.net)/.+"
    prefixes_scopes = True
    offline_parameters: ClassVar[Mapping[str, str]] = {}
    offline_sessions = True
    has_user_info = False

    def check(self, auth: Auth) -> None:
        """A version 2 token's audience is never a URL."""
        if not auth.audience and str(auth.issuer or auth.server_url).endswith("/v2.0"):
            raise SettingsError("Entra's tokens name the API by its client id. Set TOKEN_AUDIENCE to that.")

    def scopes(self, claims: Claims, granted: set[str]) -> set[str]:
        """An app that acts for no user has its roles as its scopes."""
        roles = _texts(claims.get("roles"))
        if not granted and claims.keys().isdisjoint(("azp", "appid")):
            raise InvalidToken("The token is not an access token.")
        if not granted and not roles:
            raise InvalidToken("The token is an app's own, and the app has no role on this API.")
        if self._is_guest(claims) and not roles:
            raise InvalidToken("The token is a guest's, and the guest has no role on this API.")
        return granted or roles

    def exception_to(self, rule: str, claims: Claims) -> str | None:
        """A guest has the tenant's `tid` too."""
        if (rule == "*" or rule.startswith("tid=")) and self._is_guest(claims):
            return f"the user is a guest in the tenant, whom the rule {rule} does not cover"
        return None

    def _is_guest(self, claims: Claims) -> bool:
        if "acct" in claims:
            return str(claims["acct"]) != "0"
        return "idp" in claims and str(claims.get("tid")) not in str(claims["idp"])


class _SignInOnly(Preset):
    def check(self, auth: Auth) -> None:
        """Its tokens are for its own APIs."""
        raise SettingsError(
            f"{type(self).__name__} issues no access tokens for other servers. In place of AUTH_SERVER_URL,"
            f" sign users in: SIGN_IN_PROVIDER={type(self).__name__.lower()}."
        )


class GitHub(_SignInOnly):
    """Plain OAuth 2, with the user's organizations and teams read from its API."""

    issuers = r"https://github\.com/?"
    default_issuer = "https://github.com"


class Google(_SignInOnly):
    """A personal account can have a company's address, and outlive the job. Only `hd` tells them apart."""

    issuers = r"https://accounts\.google\.com/?"
    default_issuer = "https://accounts.google.com"
    offline_parameters: ClassVar[Mapping[str, str]] = {"access_type": "offline", "prompt": "consent"}

    def exception_to(self, rule: str, claims: Claims) -> str | None:
        """A rule for a domain covers the accounts that an organization manages."""
        if rule.startswith("@") and rule != "@gmail.com" and not claims.get("hd"):
            return f"it is a personal Google account, which the rule {rule} does not cover"
        return None


class Keycloak(Preset):
    """Nearly every token of a realm has the audience `account`."""

    issuers = r"https?://.+/realms/[^/]+/?"
    offline_parameters: ClassVar[Mapping[str, str]] = {}

    def check(self, auth: Auth) -> None:
        """That audience would admit the tokens of every other client."""
        if "account" in auth.audience:
            raise SettingsError(
                "TOKEN_AUDIENCE=account admits every token of a Keycloak realm. Add an Audience mapper for"
                " RESOURCE_URI, and leave TOKEN_AUDIENCE out."
            )


class Okta(Preset):
    """Only a custom authorization server issues tokens that others can verify."""

    issuers = r"https://[^/]+\.(okta|oktapreview|okta-emea)\.com(/.*)?"
    offline_parameters: ClassVar[Mapping[str, str]] = {}
    offline_sessions = True

    def check(self, auth: Auth) -> None:
        """The org's own server has no path."""
        if "/oauth2/" not in str(auth.issuer or auth.server_url) and not auth.introspection_url:
            raise SettingsError(
                "Only Okta can verify the tokens of an org's own authorization server. Set AUTH_SERVER_URL"
                " to a custom one, https://DOMAIN/oauth2/ID, or sign users in with SIGN_IN_ISSUER."
            )


_PRESETS = {kind.__name__.lower(): kind for kind in (Auth0, Cognito, Entra, GitHub, Google, Okta, Keycloak)}


def preset_for(name: str | None, issuer: str | None) -> Preset:
    """The preset of that name, or else the one whose URLs look like the issuer's."""
    if name is not None:
        return _PRESETS.get(name, Preset)()
    fitting = (kind for kind in _PRESETS.values() if re.fullmatch(kind.issuers, issuer or "", re.IGNORECASE))
    return next(fitting, Preset)()


def preset_of(auth: Auth) -> Preset:
    """The preset for the issuer whose tokens a server verifies."""
    return preset_for(auth.provider, auth.issuer or auth.server_url)


def scope_prefix(auth: Auth, resource_uri: str) -> str:
    """What stands in front of a scope's name at the provider. Empty at most of them."""
    prefix = auth.scope_prefix or (resource_uri if preset_of(auth).prefixes_scopes else "")
    return prefix and prefix.rstrip("/") + "/"


def long_names(scopes: Iterable[str], prefix: str) -> list[str]:
    """The scopes as a client must ask for them."""
    return sorted({name if "/" in name or name in _STANDARD_SCOPES else prefix + name for name in scopes})


def _texts(value: object) -> set[str]:
    return {item for item in value if isinstance(item, str)} if isinstance(value, list) else set()
