"""The audit trail: who did what, as log records on the logger `ferrule.audit`."""

import json
import logging
from typing import Literal

from ferrule.caller import Caller

logger = logging.getLogger("ferrule.audit")

Event = Literal[
    "called",
    "refused",
    "answered",
    "approved",
    "declined",
    "signed_in",
    "signed_out",
    "revoked",
    "retried",
    "cancelled",
    "signalled",
]

MAX_TEXT = 300


def record(event: Event, caller: Caller | None, **details: str | int | list[str] | None) -> None:
    """Write one record. Its fields are in its `audit` attribute, and as JSON in its message.

    `details` name what was acted on. They never hold arguments, answers, results or tokens.
    """
    if not logger.isEnabledFor(logging.INFO):
        return
    who = {}
    if caller is not None:
        email = caller.claims.get("email")
        who = {
            "subject": caller.subject,
            "email": email if isinstance(email, str) else None,
            "issuer": caller.issuer,
            "tenant": caller.tenant,
            # A registered client's id is long, and its start is enough to tell it from others.
            "client_id": caller.client_id and caller.client_id[:100],
        }
    fields = {
        name: value[:MAX_TEXT] if isinstance(value, str) else value
        for name, value in {"event": event, **who, **details}.items()
        if value is not None
    }
    logger.info("%s", json.dumps(fields, default=str), extra={"audit": fields})
