"""What the store remembers: codes, grants, and what may be used only once.

Only a user who was admitted causes a write. Keys are digests, values are sealed, and all of it expires.
"""

import json
import time
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from ferrule.sign_in.digests import digest, random_text
from ferrule.sign_in.messages import OAuthError, unavailable
from ferrule.sign_in.site import Site

CODE_SECONDS = 120
MAX_CODES = 10_000
MAX_GRANTS_PER_USER = 50
MAX_USES_PER_MINUTE = 120

CODES, GRANTS, USERS = "sign-in:codes", "sign-in:grants", "sign-in:users"
USED, RATES = "sign-in:used", "sign-in:rates"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Request(Record):
    """What a client asked for. It fits in a cookie, so it has only the digest of the client's id."""

    client: str
    client_signs: bool
    refreshes: bool
    redirect_uri: str
    challenge: str
    scopes: list[str]


class Approval(Record):
    """A request that a user agreed to, with its scopes cut down to what that user may hold."""

    request: Request
    claims: dict[str, Any]


class Rotation(Record):
    spent: str
    salt: str
    at: float


class Access(Record):
    scopes: list[str]
    expires_at: float


class Grant(Record):
    """One sign-in of one user with one client, and the digests of its live tokens."""

    approval: Approval
    client_id: str
    ends_at: float
    refresh: str
    rotation: Rotation | None = None
    access: dict[str, Access]


@dataclass(frozen=True, slots=True)
class Stored:
    key: str
    grant: Grant
    text: str


class Grants:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._store = site.runtime.store

    async def first_use(self, approval: Approval, name: str, seconds: float) -> bool:
        """Whether this is the first call with that name. The rate limit is what bounds these records."""
        store, mark = await self._store(), random_text()
        if await store.increment(RATES, self._user(approval), 60) > MAX_USES_PER_MINUTE:
            raise OAuthError(
                "temporarily_unavailable", "This account signs in too often. Wait a minute.", 429
            )
        return await store.add(USED, digest(name), mark, seconds) == mark

    async def add_code(self, approval: Approval) -> str:
        store, code = await self._store(), random_text()
        if (
            await store.count(CODES) >= MAX_CODES
            or await store.count(GRANTS) >= self._site.settings.max_grants
        ):
            raise unavailable("The server holds as many sign-ins as it may. See SIGN_IN_MAX_GRANTS.")
        key = digest(code)
        await store.add(CODES, key, await self._seal("code", key, approval), CODE_SECONDS)
        return code

    async def find_code(self, code: str) -> Approval | None:
        key = digest(code)
        data = await self._unseal("code", key, await (await self._store()).get(CODES, key))
        return Approval.model_validate(data) if data else None

    async def spend_code(self, code: str) -> bool:
        return await (await self._store()).take(CODES, digest(code)) is not None

    async def add(self, key: str, grant: Grant) -> list[str]:
        """Returns the keys of the user's oldest grants, if some must go to make room."""
        store, user = await self._store(), self._user(grant.approval)
        lifetime = self._site.settings.lifetime_seconds
        # Stored first, or a racing sign-in could drop it from the list as revoked.
        await store.add(GRANTS, key, await self._seal("grant", key, grant), _remaining(grant))
        while True:
            old = await store.add(USERS, user, "[]", lifetime)
            keys = json.loads(old)
            if len(keys) >= MAX_GRANTS_PER_USER:
                keys = [other for other in keys if await store.get(GRANTS, other)]
            keys.append(key)
            if await store.swap(USERS, user, old, json.dumps(keys[-MAX_GRANTS_PER_USER:]), lifetime):
                return list(keys[:-MAX_GRANTS_PER_USER])

    async def find(self, key: str) -> Stored | None:
        text = await (await self._store()).get(GRANTS, key)
        data = await self._unseal("grant", key, text)
        return Stored(key, Grant.model_validate(data), text) if data and text else None

    async def replace(self, old: Stored, new: Grant) -> bool:
        """False if the grant changed or was revoked since it was read."""
        text = await self._seal("grant", old.key, new)
        return await (await self._store()).swap(GRANTS, old.key, old.text, text, _remaining(new))

    async def remove(self, key: str) -> bool:
        return await (await self._store()).take(GRANTS, key) is not None

    def _user(self, approval: Approval) -> str:
        return digest(f"{self._site.id} {approval.claims['sub']}")

    # The key is sealed in, so that a record copied under another key is worthless.

    async def _seal(self, kind: str, key: str, record: Record) -> str:
        return await self._site.seal(kind, [key, record.model_dump()])

    async def _unseal(self, kind: str, key: str, text: str | None) -> Any:
        sealed = await self._site.unseal(kind, text)
        return sealed[1] if sealed and sealed[0] == key else None


def _remaining(grant: Grant) -> float:
    return max(grant.ends_at - time.time(), 1)
