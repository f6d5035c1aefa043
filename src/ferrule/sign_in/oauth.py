"""OAuth's building blocks: parameters, errors, random values and their digests, and signed assertions."""

import base64
import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl

import jwt

from ferrule.auth.claims import CLOCK_SKEW_SECONDS
from ferrule.auth.key_set import KeySet

MAX_REQUEST_BYTES = 16 * 1024
JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"
NO_STORE = {"cache-control": "no-store", "pragma": "no-cache"}


class OAuthError(Exception):
    """An OAuth error. The description is safe to show to anyone."""

    def __init__(self, error: str, description: str, status: int = 400) -> None:
        super().__init__(description)
        self.error = error
        # The characters that RFC 6749 allows.
        self.description = re.sub(r"[^ !#-\[\]-~]", "?", description)
        self.status = status


def unavailable(description: str) -> OAuthError:
    """For a request that may work when it is sent again."""
    return OAuthError("temporarily_unavailable", description, 503)


class Parameters(dict[str, str]):
    """A query or a form. An empty value counts as absent, and a repeated name is refused."""

    def __init__(self, encoded: bytes) -> None:
        if len(encoded) > MAX_REQUEST_BYTES:
            raise OAuthError("invalid_request", f"The request is larger than {MAX_REQUEST_BYTES} bytes.")
        try:
            pairs = parse_qsl(encoded.decode(), errors="strict")
        except ValueError:
            raise OAuthError("invalid_request", "The request is not URL-encoded UTF-8.") from None
        for name, value in pairs:
            # RFC 8707 lets `resource` repeat, but this server has only one.
            if name in self and (name, value) != ("resource", self[name]):
                error = "invalid_target" if name == "resource" else "invalid_request"
                raise OAuthError(error, f"The parameter {name[:40]} is given more than once.")
            self[name] = value

    def __missing__(self, name: str) -> str:
        raise OAuthError("invalid_request", f"The parameter {name} is missing.")


def random_text() -> str:
    """256 random bits, as URL-safe text."""
    return secrets.token_urlsafe(32)


def digest(text: str) -> str:
    """SHA-256 in the form that PKCE calls S256."""
    return _encode(hashlib.sha256(text.encode(errors="replace")).digest())


def derive(secret: str, label: str) -> str:
    """A value that only the holder of `secret` can compute, one for each label."""
    return _encode(hmac.digest(secret.encode(errors="replace"), label.encode(errors="replace"), "sha256"))


def same(one: str, other: str) -> bool:
    """Equality, in constant time."""
    return hmac.compare_digest(digest(one), digest(other))


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


async def signed_claims(token: str, keys: KeySet, *, issuer: str, audience: Sequence[str]) -> dict[str, Any]:
    """Raises `jwt.PyJWTError`, or `VerifierUnavailable` if the keys cannot be fetched."""
    try:
        decoded = jwt.decode_complete(
            token,
            issuer=issuer,
            audience=audience,
            leeway=CLOCK_SKEW_SECONDS,
            options={
                "require": ["exp", "sub"],
                "verify_signature": False,  # The key set does that below.
                "verify_iss": True,
                "verify_aud": True,
                "verify_exp": True,
                "verify_nbf": True,
                "verify_sub": True,
                "verify_jti": True,
            },
        )
    except (RecursionError, OverflowError, TypeError):
        raise jwt.DecodeError("It is malformed") from None
    if not await keys.signed(token, decoded["header"].get("kid")):
        raise jwt.InvalidSignatureError("Its signature fits no key")
    return dict(decoded["payload"])
