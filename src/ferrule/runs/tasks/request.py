"""The call that a task stands for, as it is stored."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers

from ferrule.caller import Caller
from ferrule.runs.call import Call, ClientInfo, Trace

FORMAT = 1

_CREDENTIAL = re.compile(r"auth|cookie|token|key|secret|session|pass|signature|jwt|assertion|credential|oidc")
_BEARER = re.compile(r"(?i:\b(bearer|basic) )|\beyJ[\w-]+\.")


@dataclasses.dataclass(frozen=True)
class StoredCall:
    run_id: str
    arguments: Mapping[str, Any]
    caller: Caller | None
    client: ClientInfo
    modern: bool
    answerable: Mapping[str, Any]
    headers: Mapping[str, str]
    trace: Trace
    origin: dict[str, str]
    """The span that created the task."""


def dump_call(call: Call, run_id: str, origin: Mapping[str, str]) -> str:
    peer, caller = call.peer, call.caller
    client = peer.client
    stored = {
        "format": FORMAT,
        "run": run_id,
        "arguments": call.own_arguments(),
        "caller": caller
        and {
            "subject": caller.subject,
            "issuer": caller.issuer,
            "tenant": caller.tenant,
            "client_id": caller.client_id,
            "scopes": sorted(caller.scopes),
            "claims": dict(caller.claims),
            "expires_at": caller.expires_at,
        },
        "client": [client.protocol_version, client.name, client.version, client.capabilities],
        "modern": peer.modern,
        "answerable": peer.answerable,
        "headers": {
            name: value
            for name, value in peer.headers.items()
            if not _CREDENTIAL.search(name) and not _BEARER.search(value)
        },
        "trace": peer.trace.headers(),
        "origin": origin,
    }
    return json.dumps(stored, separators=(",", ":"))


def load_call(text: str) -> StoredCall:
    stored = json.loads(text)
    if stored["format"] > FORMAT:
        raise ValueError("it was stored by a newer version of Ferrule")
    caller = stored["caller"]
    return StoredCall(
        run_id=stored["run"],
        arguments=stored["arguments"],
        caller=caller and Caller(**{**caller, "scopes": frozenset(caller["scopes"])}),
        client=ClientInfo(*stored["client"]),
        modern=stored["modern"],
        answerable=stored["answerable"],
        headers=Headers(stored["headers"]),
        trace=Trace(**stored["trace"]),
        origin=stored["origin"],
    )
