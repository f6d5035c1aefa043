"""Settings for protecting a server."""

from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr

from ferrule.settings.fields import Flag, Folded, Group, Words, setting

URL = "an https URL"
CLAIM = "the name of a claim"
PROVIDERS = "auth0, cognito, entra, github, google, keycloak, okta or generic"

ProviderName = Annotated[
    Literal["auth0", "cognito", "entra", "github", "google", "keycloak", "okta", "generic"], Folded
]


class Auth(Group):
    """Whose tokens a server accepts, and how often a caller may call."""

    server_url: str | None = setting(None, "AUTH_SERVER_URL", URL)
    jwks_uri: str | None = setting(None, "JWKS_URI", URL)
    issuer: str | None = setting(None, "TOKEN_ISSUER", "the exact text of the iss claim", min_length=1)
    audience: Words = setting((), "TOKEN_AUDIENCE", "audiences, separated by commas")
    required: Flag | None = setting(None, "OAUTH_REQUIRED", "true or false")

    provider: ProviderName | None = setting(None, "MCP_AUTH_PROVIDER", PROVIDERS)
    scope_prefix: str | None = setting(
        None, "MCP_SCOPE_PREFIX", "the API's identifier at the provider", pattern=r"^[!#-\[\]-~]+$"
    )
    audience_claim: str | None = setting(None, "MCP_AUDIENCE_CLAIM", CLAIM, min_length=1)
    tenant_claim: str | None = setting(None, "MCP_TENANT_CLAIM", CLAIM, min_length=1)
    initial_scopes: Words = setting((), "MCP_INITIAL_SCOPES", "scopes, separated by commas or spaces")

    token_secret: SecretStr | None = setting(None, "MCP_TOKEN_SECRET", "32 characters or more", min_length=32)
    introspection_url: str | None = setting(None, "MCP_INTROSPECTION_URL", URL)
    introspection_client_id: str | None = setting(None, "MCP_INTROSPECTION_CLIENT_ID", "a client id")
    introspection_client_secret: SecretStr | None = setting(
        None, "MCP_INTROSPECTION_CLIENT_SECRET", "a client secret"
    )
    api_keys: SecretStr | None = setting(
        None, "MCP_API_KEYS", "NAME:KEY or NAME:KEY:SCOPE SCOPE, with commas between keys"
    )

    stdio_token: SecretStr | None = setting(None, "MCP_STDIO_TOKEN", "a token or an API key")
    rate_limit: str | None = setting(
        None, "MCP_RATE_LIMIT", "a count per second, minute, hour or day, such as 100/minute"
    )

    verifiers: tuple[Any, ...] = ()
    """Objects with the method of `ferrule.auth.Verifier`. They are tried first."""
    implied_scopes: dict[str, Words] = Field(default_factory=dict)
    """For a broad scope, the narrower ones that it includes."""

    @property
    def active(self) -> bool:
        """Whether anything here is set that needs a guard."""
        return any(value not in (None, False, (), {}) for _, value in self)
