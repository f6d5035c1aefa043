"""Random values, and values made from them that do not give them away."""

import base64
import hashlib
import hmac
import secrets


def random_text() -> str:
    return secrets.token_urlsafe(32)


def digest(text: str) -> str:
    """SHA-256 in the form that PKCE calls S256."""
    return _encode(hashlib.sha256(text.encode(errors="replace")).digest())


def derive(secret: str, label: str) -> str:
    return _encode(hmac.digest(secret.encode(errors="replace"), label.encode(errors="replace"), "sha256"))


def same(one: str, other: str) -> bool:
    return hmac.compare_digest(digest(one), digest(other))


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
