"""What a token must say, once we know that its issuer said it."""

import sys
from collections.abc import Mapping
from typing import Any

from ferrule.auth import presets
from ferrule.auth.verifier import InvalidToken
from ferrule.caller import Caller
from ferrule.settings.auth import Auth

CLOCK_SKEW_SECONDS = 60
"""How far the issuer's clock may run ahead. Expiry gets no such allowance."""

EXPIRED = "The token has expired."

# Providers mark ID and refresh tokens in one of these claims, and sign them with the same keys.
_KIND_CLAIMS = ("token_use", "token_type", "typ")
_OTHER_KINDS = frozenset({"id", "id_token", "refresh", "refresh_token", "offline", "logout"})


class ClaimRules:
    """The checks on the claims of one issuer's tokens."""

    def __init__(self, issuer: str, auth: Auth, resource_uri: str) -> None:
        self.issuer = issuer
        self._preset = presets.preset_of(auth)
        self._scope_prefix = presets.scope_prefix(auth, resource_uri)
        audiences = auth.audience or [resource_uri]
        self._audiences = {_canonical(audience) for audience in audiences}
        self._audience_claim = auth.audience_claim or self._preset.audience_claim(auth)
        self._wrong_audience = f"The token's {self._audience_claim} claim is not {' or '.join(audiences)}."
        self._tenant_claim = auth.tenant_claim

    def check_issuer(self, claims: Mapping[str, Any]) -> None:
        """Raise `InvalidToken` unless the claims name this issuer."""
        if claims.get("iss") != self.issuer:
            raise InvalidToken(f"The token's iss claim is not exactly {self.issuer}.")

    def caller(self, claims: Mapping[str, Any], now: float) -> Caller:
        """The caller that the claims describe, or raise `InvalidToken`."""
        self.check_issuer(claims)
        if self._audiences.isdisjoint(map(_canonical, _texts(claims.get(self._audience_claim)))):
            raise InvalidToken(self._wrong_audience)
        expires_at = _time(claims, "exp")
        if expires_at <= now:
            raise InvalidToken(EXPIRED)
        if "nbf" in claims and _time(claims, "nbf") > now + CLOCK_SKEW_SECONDS:
            raise InvalidToken("The token is not valid yet.")
        if any(kind.lower() in _OTHER_KINDS for name in _KIND_CLAIMS for kind in _texts(claims.get(name))):
            raise InvalidToken("The token is not an access token.")
        if claims.get("cnf"):
            raise InvalidToken("The token is bound to a key, and only bearer tokens are accepted.")
        clients = (claims.get(name) for name in ("client_id", "azp", "cid", "appid"))
        texts = _texts(claims.get("scope")) + _texts(claims.get("scp"))
        granted = {scope for text in texts for scope in text.split(" ") if scope}
        if self._scope_prefix:
            granted |= {scope.removeprefix(self._scope_prefix) for scope in granted}
        return Caller(
            subject=_name(claims, "sub"),
            issuer=self.issuer,
            tenant=_name(claims, self._tenant_claim) if self._tenant_claim else None,
            client_id=next((client for client in clients if isinstance(client, str)), None),
            scopes=frozenset(self._preset.scopes(claims, granted)),
            claims=claims,
            expires_at=expires_at,
        )


def _texts(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _name(claims: Mapping[str, Any], claim: str) -> str:
    # With no fallback: callers who lack the claim would otherwise share one identity.
    value = claims.get(claim)
    if type(value) not in (str, int) or value == "":
        raise InvalidToken(f"The token has no usable {claim} claim.")
    return str(value)


def _time(claims: Mapping[str, Any], claim: str) -> float:
    value: Any = claims.get(claim)
    if type(value) not in (int, float) or not abs(value) < sys.float_info.max:
        raise InvalidToken(f"The token has no usable {claim} claim.")
    return float(value)


def _canonical(audience: str) -> str:
    """In a web address, the case of the scheme and host does not count, nor does a lone slash."""
    scheme, _, rest = audience.partition("://")
    if scheme.lower() not in ("http", "https"):
        return audience
    host, _, path = rest.partition("/")
    return f"{scheme.lower()}://{host.lower()}/{path}"
