"""Who is calling."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

ANONYMOUS = "anonymous"


@dataclass(frozen=True, slots=True)
class Caller:
    """An identity that a verifier vouched for. It never holds the token."""

    subject: str
    issuer: str = ""
    tenant: str | None = None
    client_id: str | None = None
    scopes: frozenset[str] = frozenset()
    claims: Mapping[str, Any] = field(default_factory=dict, hash=False)
    expires_at: float | None = None
    """When the token ends, in seconds since the epoch."""


def owner_of(caller: Caller | None) -> str:
    """The name under which a caller's tasks and answers are kept. It outlasts tokens and clients."""
    return ANONYMOUS if caller is None else json.dumps([caller.issuer, caller.subject, caller.tenant])


def dump_caller(caller: Caller) -> dict[str, Any]:
    """The caller as JSON values."""
    plain = {each.name: getattr(caller, each.name) for each in fields(caller)}
    return {**plain, "scopes": sorted(caller.scopes), "claims": dict(caller.claims)}


def load_caller(stored: Mapping[str, Any]) -> Caller:
    """Undo `dump_caller`."""
    return Caller(**{**stored, "scopes": frozenset(stored["scopes"])})
