"""What the store remembers: codes, grants, and what may be used only once.

Only a user who was admitted causes a write. Keys are digests, values are sealed, and all of it expires.
"""

import json
import time
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.oauth import OAuthError, digest, random_text, unavailable

CODE_SECONDS = 120
MAX_CODES = 10_000
MAX_GRANTS_PER_USER = 50
MAX_USES_PER_MINUTE = 120

CODES, GRANTS, USERS = "sign-in:codes", "sign-in:grants", "sign-in:users"
USED, RATES = "sign-in:used", "sign-in:rates"


class Record(BaseModel):
    """A value that is sealed into the store."""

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
    """The last use of a refresh token: its digest, what its successor derives from, and when."""

    spent: str
    salt: str
    at: float


class Access(Record):
    """What one access token allows."""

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
class StoredGrant:
    """A grant, with its key and the text that a swap must find there."""

    key: str
    grant: Grant
    text: str


class GrantStore:
    """Reads and writes the records of sign-ins."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._store = config.store

    async def first_use(self, approval: Approval, name: str, seconds: float) -> bool:
        """Whether this is the first call with that name. The rate limit is what bounds these records."""
        store, mark = await self._store(), random_text()
        if await store.increment(RATES, self._user(approval), 60) > MAX_USES_PER_MINUTE:
            raise OAuthError(
                "temporarily_unavailable", "This account signs in too often. Wait a minute.", 429
            )
        return await store.add(USED, digest(name), mark, seconds) == mark

    async def add_code(self, approval: Approval) -> str:
        """A new authorization code for this approval."""
        store, code = await self._store(), random_text()
        if (
            await store.count(CODES) >= MAX_CODES
            or await store.count(GRANTS) >= self._config.settings.max_grants
        ):
            raise unavailable("The server holds as many sign-ins as it may. See SIGN_IN_MAX_GRANTS.")
        key = digest(code)
        await store.add(CODES, key, await self._seal("code", key, approval), CODE_SECONDS)
        return code

    async def find_code(self, code: str) -> Approval | None:
        """What a live code stands for."""
        key = digest(code)
        data = await self._unseal("code", key, await (await self._store()).get(CODES, key))
        return Approval.model_validate(data) if data else None

    async def spend_code(self, code: str) -> bool:
        """Use a code up. Of racing calls, one gets True."""
        return await (await self._store()).take(CODES, digest(code)) is not None

    async def add(self, key: str, grant: Grant) -> list[str]:
        """Returns the keys of the user's oldest grants, if some must go to make room."""
        store, user = await self._store(), self._user(grant.approval)
        lifetime = self._config.settings.lifetime_seconds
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

    async def find(self, key: str) -> StoredGrant | None:
        """The live grant with this key."""
        text = await (await self._store()).get(GRANTS, key)
        data = await self._unseal("grant", key, text)
        return StoredGrant(key, Grant.model_validate(data), text) if data and text else None

    async def replace(self, old: StoredGrant, new: Grant) -> bool:
        """False if the grant changed or was revoked since it was read."""
        text = await self._seal("grant", old.key, new)
        return await (await self._store()).swap(GRANTS, old.key, old.text, text, _remaining(new))

    async def remove(self, key: str) -> bool:
        """Delete a grant. False if there was none."""
        return await (await self._store()).take(GRANTS, key) is not None

    def _user(self, approval: Approval) -> str:
        return digest(f"{self._config.id} {approval.claims['sub']}")

    # The key is sealed in, so that a record copied under another key is worthless.

    async def _seal(self, kind: str, key: str, record: Record) -> str:
        return await self._config.seal(kind, [key, record.model_dump()])

    async def _unseal(self, kind: str, key: str, text: str | None) -> Any:
        sealed = await self._config.unseal(kind, text)
        return sealed[1] if sealed and sealed[0] == key else None


def _remaining(grant: Grant) -> float:
    return max(grant.ends_at - time.time(), 1)
