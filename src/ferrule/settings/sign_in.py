"""Settings for the authorization server."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, SecretStr, StringConstraints

from ferrule.settings.auth import CLAIM, PROVIDERS, URL, ProviderName
from ferrule.settings.fields import Flag, Folded, Group, Split, Words, setting

RULES = "rules separated by commas, each one of: name@example.com, @example.com, CLAIM=VALUE, *"

_ADDRESS = r"(?i:email\s*=\s*)?(?:\*(?=@))?([\w.!#$%&'+/?^`{|}~-]*@[\w-]+(?:\.[\w-]+)*)"
_CLAIM = r"([\w.:/#$-]+)\s*=\s*([^\s=].*)"
# It holds a second rule or value, or it is in quotes or brackets.
_MISTYPED_VALUE = r""";|\s[^\s=@]*[=@]|^["'\[].*["'\]]$"""


def _split_rules(value: object) -> object:
    # Not on spaces, since the name of a group may have some.
    return [part for part in re.split(r"[,\r\n]", value) if part.strip()] if isinstance(value, str) else value


def _tidy_rule(rule: str) -> str:
    """Strict, because a mistyped rule would never match, which in a deny list lets people in."""
    rule = rule.strip()
    if rule == "*":
        return rule
    if address := re.fullmatch(_ADDRESS, rule):
        return address[1].lower()
    found = re.fullmatch(_CLAIM, rule)
    if found and found[1].lower() != "email" and not re.search(_MISTYPED_VALUE, found[2]):
        return f"{found[1]}={found[2]}"
    raise ValueError(f"{rule!r} is not a rule")


def _split_grants(value: object) -> object:
    if not isinstance(value, str):
        return value
    grants: dict[str, str] = {}
    for entry in filter(None, map(str.strip, re.split(r"[;\r\n]", value))):
        found = re.fullmatch(r"(\S+)\s+for\s+(.+)", entry, re.IGNORECASE)
        if not found:
            raise ValueError(f"{entry!r} does not have the form SCOPE for RULE")
        grants[found[1]] = f"{grants.get(found[1], '')},{found[2]}"
    return grants


Rules = Annotated[tuple[Annotated[str, AfterValidator(_tidy_rule)], ...], BeforeValidator(_split_rules)]
Scope = Annotated[str, StringConstraints(pattern=r"^[!#-\[\]-~]+$")]
Scheme = Annotated[str, Folded, StringConstraints(pattern=r"^[a-z][a-z0-9+.-]*$")]


class SignIn(Group):
    """An authorization server in front of an identity provider."""

    provider: ProviderName | None = setting(None, "SIGN_IN_PROVIDER", PROVIDERS)
    issuer: str | None = setting(None, "SIGN_IN_ISSUER", "the provider's issuer URL", pattern="^https?://.")
    client_id: str | None = setting(None, "SIGN_IN_CLIENT_ID", "this server's client id at the provider")
    client_secret: SecretStr | None = setting(None, "SIGN_IN_CLIENT_SECRET", "that client's secret")
    provider_scopes: Words = setting(
        ("openid", "email", "profile"), "SIGN_IN_PROVIDER_SCOPES", "scopes, separated by commas"
    )
    claims: Words = setting((), "SIGN_IN_CLAIMS", "names of claims, separated by commas")

    authorization_url: str | None = setting(None, "SIGN_IN_AUTHORIZATION_URL", URL)
    token_url: str | None = setting(None, "SIGN_IN_TOKEN_URL", URL)
    user_url: str | None = setting(None, "SIGN_IN_USER_URL", URL)
    subject_claim: str = setting("id", "SIGN_IN_SUBJECT_CLAIM", CLAIM, min_length=1)

    recheck: Flag = setting(True, "SIGN_IN_RECHECK", "true or false")
    provider_tokens: Flag = setting(False, "SIGN_IN_PROVIDER_TOKENS", "true or false")
    exchange_audience: str | None = setting(None, "SIGN_IN_EXCHANGE_AUDIENCE", "the other API's audience")

    allow: Rules = setting((), "SIGN_IN_ALLOW", RULES)
    deny: Rules = setting((), "SIGN_IN_DENY", RULES)
    scopes: Annotated[Mapping[Scope, Rules], BeforeValidator(_split_grants)] = setting(
        {}, "SIGN_IN_SCOPES", f"entries like 'SCOPE for RULES', separated by semicolons, with {RULES}"
    )

    access_token_seconds: int = setting(
        900, "SIGN_IN_ACCESS_TOKEN_SECONDS", "a whole number of seconds above 0", gt=0
    )
    lifetime_seconds: int = setting(
        7 * 86_400, "SIGN_IN_LIFETIME_SECONDS", "a whole number of seconds above 0", gt=0
    )
    refresh_grace_seconds: float = setting(
        30, "SIGN_IN_REFRESH_GRACE_SECONDS", "a number of seconds from 0 to 300", ge=0, le=300
    )
    max_grants: int = setting(100_000, "SIGN_IN_MAX_GRANTS", "a whole number above 0", gt=0)

    dynamic_registration: Flag = setting(True, "SIGN_IN_DYNAMIC_REGISTRATION", "true or false")
    client_documents: Flag = setting(True, "SIGN_IN_CLIENT_DOCUMENTS", "true or false")
    redirect_schemes: Annotated[tuple[Scheme, ...], Split] = setting(
        (), "SIGN_IN_REDIRECT_SCHEMES", "names of URL schemes without ://, separated by commas"
    )
    client_resolver: Any = None
    """A `ferrule.auth.client_metadata.ClientMetadataResolver` to use in place of the default one."""

    @property
    def active(self) -> bool:
        """Whether any sign-in setting is given."""
        return bool(self.model_fields_set)
