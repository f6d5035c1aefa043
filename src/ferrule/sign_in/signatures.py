"""Checking a JSON Web Token that the provider or a client signed."""

from collections.abc import Sequence
from typing import Any

import jwt

from ferrule.auth.claims import CLOCK_SKEW_SECONDS
from ferrule.auth.key_set import KeySet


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
