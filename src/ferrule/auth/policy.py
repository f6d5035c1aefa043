"""Reads the settings as a whole: which ways of verifying they turn on, and what they leave out."""

from ferrule.auth.presets import preset_of
from ferrule.auth.provider import is_secure_url
from ferrule.errors import SettingsError
from ferrule.settings.auth import Auth
from ferrule.settings.fields import variable_of

_INTROSPECTION = ("introspection_url", "introspection_client_id", "introspection_client_secret")
_NEED_AN_ISSUER = (
    "jwks_uri",
    "token_secret",
    "introspection_url",
    "audience",
    "audience_claim",
    "provider",
    "scope_prefix",
)
_NEED_A_VERIFIER = ("required", "initial_scopes", "stdio_token", "implied_scopes")


def issuer_of(auth: Auth) -> str | None:
    """The `iss` that tokens from another server must have, if any are accepted."""
    return auth.issuer or auth.server_url


def discovery_url(auth: Auth) -> str | None:
    """The server whose metadata says where the keys are, unless tokens are checked some other way."""
    if auth.jwks_uri or auth.introspection_url:
        return None
    return auth.server_url or (None if auth.token_secret else auth.issuer)


def authorization_server(auth: Auth) -> str | None:
    """Where clients get a token. An issuer may be a mere name, and then they cannot be told."""
    return auth.server_url or (auth.issuer if is_secure_url(auth.issuer) else None)


def protects(auth: Auth, sign_in: bool) -> bool:
    """Whether the server has any way to verify a token."""
    return bool(sign_in or issuer_of(auth) or auth.api_keys or auth.verifiers)


def validate(auth: Auth, sign_in: bool) -> None:
    """Refuse settings that would leave a server more open, or more closed, than its owner believes."""

    def given(*fields: str) -> list[str]:
        return [field for field in fields if getattr(auth, field)]

    if discovery_url(auth) and not auth.server_url and not is_secure_url(auth.issuer):
        raise SettingsError(
            "TOKEN_ISSUER is not an https URL, so the server also needs JWKS_URI to find its keys."
        )
    for field in ("server_url", "jwks_uri", "introspection_url"):
        if (url := getattr(auth, field)) is not None and not is_secure_url(url):
            raise SettingsError(
                f"{_name(field)} takes an https URL with no password or fragment, or an http one on loopback."
            )
    for field in ("api_keys", "rate_limit"):
        if getattr(auth, field) is not None and not given(field):
            raise SettingsError(f"{_name(field)} is empty. Give it a value, or leave it out.")
    if (some := given(*_INTROSPECTION)) and len(some) < len(_INTROSPECTION):
        raise _missing(some, " and ".join(_name(field) for field in _INTROSPECTION if field not in some))
    if not issuer_of(auth) and (some := given(*_NEED_AN_ISSUER, *([] if sign_in else ["tenant_claim"]))):
        raise _missing(some, "TOKEN_ISSUER or AUTH_SERVER_URL")
    if auth.audience_claim not in (None, "aud") and not auth.audience:
        raise _missing(["audience_claim"], "TOKEN_AUDIENCE")
    if not protects(auth, sign_in) and (some := given(*_NEED_A_VERIFIER)):
        raise _missing(some, "a way to verify tokens, such as AUTH_SERVER_URL or MCP_API_KEYS")
    preset_of(auth).check(auth)
    for verifier in auth.verifiers:
        if not callable(getattr(verifier, "verify", None)):
            raise SettingsError(
                f"Auth(verifiers=) holds a {type(verifier).__name__}. "
                "It takes objects with the method `async def verify(token)`."
            )


def _name(field: str) -> str:
    return variable_of(Auth.model_fields[field]) or f"Auth({field}=)"


def _missing(fields: list[str], needed: str) -> SettingsError:
    return SettingsError(f"{_name(fields[0])} is set, so the server also needs {needed}.")
