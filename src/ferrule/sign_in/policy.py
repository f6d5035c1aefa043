"""Who may sign in, and who may hold each scope."""

from collections.abc import Iterable, Mapping
from typing import Any

from ferrule.auth.presets import GitHub
from ferrule.caller import Caller
from ferrule.settings import Auth, SignIn
from ferrule.sign_in.config import issues_tokens, preset_and_issuer

Claims = Mapping[str, Any]


class AccessRules:
    """The rules in `SIGN_IN_ALLOW`, `SIGN_IN_DENY` and `SIGN_IN_SCOPES`.

    A server that only verifies tokens has none: its issuer has decided.
    """

    def __init__(self, settings: SignIn, auth: Auth) -> None:
        self._settings = settings
        self._implied = auth.implied_scopes
        self._tenant_claim = auth.tenant_claim
        self._in_force = issues_tokens(settings, auth)
        self._preset, self._issuer = preset_and_issuer(settings, auth)
        self.scopes = self.with_implied(settings.scopes)
        """Every scope that someone may hold."""
        self.claim_names = {*settings.claims, *filter(None, [auth.tenant_claim])}
        """The claims that are worth a further request to the provider."""
        for rules in (settings.allow, settings.deny, *settings.scopes.values()):
            self.claim_names.update(_claim_of(rule) for rule in rules if rule != "*")
            if rules is not settings.deny and any(rule != "*" and "=" not in rule for rule in rules):
                self.claim_names.add("email_verified")

    def caller(
        self, claims: Claims, asked: Iterable[str], client_id: str | None, expires_at: float | None
    ) -> Caller:
        """The user, with those of the scopes that the rules give, or else those that the issuer gave."""
        scopes = self.permitted(claims, asked) if self._in_force else str(claims.get("scope", "")).split()
        return Caller(
            str(claims["sub"]),
            self._issuer,
            self.tenant(claims),
            client_id,
            frozenset(scopes),
            claims,
            expires_at,
        )

    def objection(self, claims: Claims) -> str | None:
        """Why this user may not sign in, for the log."""
        if not self._in_force:
            return None
        # To keep someone out, an address need not be verified, and the case of no letter counts.
        loosely = {**claims, "email": str(claims.get("email", "")).lower(), "email_verified": True}
        for rule in self._settings.deny:
            if self._matches(rule, loosely):
                return "a rule in SIGN_IN_DENY matches"
            if gap := _gap(rule, claims):
                return f"{gap}, so the rule {rule} in SIGN_IN_DENY cannot be checked"
        if not self._gives(self._settings.allow, claims):
            return self._why_not(self._settings.allow, claims) or "no rule in SIGN_IN_ALLOW matches"
        if self._tenant_claim and not self.tenant(claims):
            return f"there is no {self._tenant_claim} claim, which MCP_TENANT_CLAIM names"
        return None

    def withheld(self, claims: Claims, asked: Iterable[str]) -> dict[str, str | None]:
        """The scopes that the user does not get, each with the reason if a rule might have matched."""
        missing = set(asked).difference(self.permitted(claims, asked))
        return {
            scope: self._why_not(
                [
                    r
                    for broad, rules in self._settings.scopes.items()
                    if scope in self.with_implied([broad])
                    for r in rules
                ],
                claims,
            )
            for scope in sorted(missing)
        }

    def tenant(self, claims: Claims) -> str | None:
        """The user's tenant, if the server has a claim for that."""
        return _as_text(claims.get(self._tenant_claim)) if self._tenant_claim else None

    def permitted(self, claims: Claims, asked: Iterable[str]) -> list[str]:
        """Those of the scopes that a rule gives to this user."""
        given = (scope for scope, rules in self._settings.scopes.items() if self._gives(rules, claims))
        return sorted(self.with_implied(given).intersection(asked))

    def with_implied(self, scopes: Iterable[str]) -> set[str]:
        """The scopes, and the narrower ones that they include."""
        found = set(scopes)
        while more := {narrow for broad in found for narrow in self._implied.get(broad, ())} - found:
            found |= more
        return found

    def _gives(self, rules: Iterable[str], claims: Claims) -> bool:
        return any(self._matches(r, claims) and not self._preset.exception_to(r, claims) for r in rules)

    def _why_not(self, rules: Iterable[str], claims: Claims) -> str | None:
        for rule in rules:
            if self._matches(rule, claims):
                return self._preset.exception_to(rule, claims)
            if self._matches(rule, {**claims, "email_verified": True}):
                return "the provider has not verified the address"
        return next(filter(None, (_gap(rule, claims) for rule in rules)), None)

    def _matches(self, rule: str, claims: Claims) -> bool:
        if rule == "*":
            return True
        name, equals, wanted = rule.partition("=")
        if not equals:
            return _has_address(rule, claims)
        value = claim(claims, name)
        values = map(_as_text, value if isinstance(value, list) else [value])
        if isinstance(self._preset, GitHub):  # Its names are the same in any letter case.
            return wanted.lower() in (text and text.lower() for text in values)
        return wanted in values


def claim(claims: Claims, name: str) -> Any:
    """The claim of that name, or else the one at that dotted path, such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def _claim_of(rule: str) -> str:
    return rule.partition("=")[0] if "=" in rule else "email"


def _gap(rule: str, claims: Claims) -> str | None:
    """Says so if the claim that a rule is about was not sent."""
    name = _claim_of(rule)
    if rule == "*" or claim(claims, name) not in (None, ""):
        return None
    if claim(claims, f"_claim_names.{name}") or (name == "groups" and claims.get("hasgroups")):
        return f"the provider left the {name} claim out, as it does for a user in too many (group overage)"
    return f"the provider sent no {name} claim"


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
