"""Who may sign in, and who may hold each scope."""

from collections.abc import Iterable, Mapping
from typing import Any

from ferrule.settings import Auth, SignIn

Claims = Mapping[str, Any]


class AccessRules:
    """The rules in `SIGN_IN_ALLOW`, `SIGN_IN_DENY` and `SIGN_IN_SCOPES`."""

    def __init__(self, settings: SignIn, auth: Auth) -> None:
        self._settings = settings
        self._implied = auth.implied_scopes
        self._tenant_claim = auth.tenant_claim
        self.scopes = self._with_implied(settings.scopes)
        """Every scope that someone may hold."""
        self.claim_names = {"email", *filter(None, [auth.tenant_claim])}
        """The claims that are worth asking the provider for."""
        for rules in (settings.allow, settings.deny, *settings.scopes.values()):
            for name, equals, _ in (rule.partition("=") for rule in rules if rule != "*"):
                self.claim_names.add(name if equals else "email_verified")

    def objection(self, claims: Claims) -> str | None:
        """Why this user may not sign in, for the log."""
        # To keep someone out, an address need not be verified, and the case of no letter counts.
        email = str(claims.get("email", "")).lower()
        if _any_matches(self._settings.deny, {**claims, "email": email, "email_verified": True}):
            return "a rule in SIGN_IN_DENY matches"
        for rule in self._settings.deny:
            name = rule.partition("=")[0] if "=" in rule else "email"
            if claim(claims, name) is None:
                return (
                    f"the provider sent no {name} claim, so the rule {rule} in SIGN_IN_DENY cannot be checked"
                )
        if not _any_matches(self._settings.allow, claims):
            unverified = _any_matches(self._settings.allow, {**claims, "email_verified": True})
            return (
                "the provider has not verified the address"
                if unverified
                else "no rule in SIGN_IN_ALLOW matches"
            )
        if self._tenant_claim and not self.tenant(claims):
            return f"there is no {self._tenant_claim} claim, which MCP_TENANT_CLAIM names"
        return None

    def tenant(self, claims: Claims) -> str | None:
        """The user's tenant, if the server has a claim for that."""
        return _as_text(claims.get(self._tenant_claim)) if self._tenant_claim else None

    def permitted(self, claims: Claims, asked: Iterable[str]) -> list[str]:
        """Those of the scopes that a rule gives to this user."""
        given = (scope for scope, rules in self._settings.scopes.items() if _any_matches(rules, claims))
        return sorted(self._with_implied(given).intersection(asked))

    def _with_implied(self, scopes: Iterable[str]) -> set[str]:
        found = set(scopes)
        while more := {narrow for broad in found for narrow in self._implied.get(broad, ())} - found:
            found |= more
        return found


def claim(claims: Claims, name: str) -> Any:
    """The claim of that name, or else the one at that dotted path, such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def _any_matches(rules: Iterable[str], claims: Claims) -> bool:
    return any(_matches(rule, claims) for rule in rules)


def _matches(rule: str, claims: Claims) -> bool:
    if rule == "*":
        return True
    name, equals, wanted = rule.partition("=")
    if not equals:
        return _has_address(rule, claims)
    value = claim(claims, name)
    return wanted in map(_as_text, value if isinstance(value, list) else [value])


def _has_address(rule: str, claims: Claims) -> bool:
    email = claims.get("email")
    # Cognito sends "true" as text.
    if not isinstance(email, str) or _as_text(claims.get("email_verified")) != "true":
        return False
    # ASCII only, since some other letters turn into ASCII ones in lower case.
    email = "".join(letter.lower() if letter.isascii() else letter for letter in email)
    return email.endswith(rule) if rule.startswith("@") else email == rule


def _as_text(value: object) -> str | None:
    if isinstance(value, int):
        return str(value).lower()
    return value if isinstance(value, str) else None
