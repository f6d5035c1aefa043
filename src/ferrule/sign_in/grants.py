"""What the store remembers: codes, grants, and what may be used only once.

Only a user who was admitted causes a write. Keys are digests, values are sealed, and all of it expires.
The provider's tokens are also locked with a key that derives from a secret which the store never sees.
"""

import json
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mcp.server.request_state import AESGCMRequestStateCodec
from pydantic import BaseModel, ConfigDict

from ferrule import audit
from ferrule.caller import Caller
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.identity_provider import ProviderTokens
from ferrule.sign_in.oauth import OAuthError, derive, digest, random_text, unavailable
from ferrule.sign_in.policy import AccessRules
from ferrule.store import Event
from ferrule.store.events import EventBus

CODE_SECONDS = 120
MAX_CODES = 10_000
MAX_GRANTS_PER_USER = 50
MAX_USES_PER_MINUTE = 120
TASK_GRACE_SECONDS = 30 * 86_400
"""How long after a sign-in has run out its provider tokens still serve the user's tasks."""

CODES, GRANTS, USERS = "sign-in:codes", "sign-in:grants", "sign-in:users"
USED, RATES = "sign-in:used", "sign-in:rates"
REVOKED = "revoked"
"""The kind of event for a grant that was removed. It is sent with the grant's key, and with none."""

_PAGE = 500


class Record(BaseModel):
    """A value that is sealed into the store."""

    model_config = ConfigDict(frozen=True)


class Request(Record):
    """What a client asked for. It fits in a cookie, so it has only the digest of the client's id."""

    client: str
    client_signs: bool
    refreshes: bool
    redirect_uri: str = ""
    challenge: str = ""
    scopes: list[str]


class Approval(Record):
    """A request that a user agreed to, and that user's claims."""

    request: Request
    claims: dict[str, Any]


class Code(Approval):
    """What an authorization code stands for."""

    provider: str | None = None
    """The provider's tokens, locked."""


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
    kind: Literal["client", "browser", "enterprise", "exchange"] = "client"
    client_id: str = ""
    created_at: float | None = None
    ends_at: float
    refresh: str = ""
    rotation: Rotation | None = None
    access: dict[str, Access] = {}

    provider: str | None = None
    """The provider's tokens, locked."""
    provider_key: str | None = None
    """What unlocks them. It is kept only for tools, and then `MCP_SECRET_KEYS` seals the whole grant."""
    checked_at: float = 0
    """When the provider was last asked."""
    renewer: str = ""
    renewing_until: float = 0
    refused: str | None = None
    """The digest of a caller's token that the provider would not exchange."""


@dataclass(frozen=True, slots=True)
class StoredGrant:
    """A grant, with its key and the text that a swap must find there."""

    key: str
    grant: Grant
    text: str


class GrantStore:
    """Reads and writes the records of sign-ins."""

    def __init__(self, config: ServerConfig, rules: AccessRules, events: EventBus) -> None:
        self.events = events
        self._rules = rules
        self._config = config
        self._store = config.store

    async def first_use(self, approval: Approval, name: str, seconds: float) -> bool:
        """Whether this is the first call with that name. The rate limit is what bounds these records."""
        store, mark = await self._store(), random_text()
        if await store.increment(RATES, self._user(approval.claims["sub"]), 60) > MAX_USES_PER_MINUTE:
            raise OAuthError(
                "temporarily_unavailable", "This account signs in too often. Wait a minute.", 429
            )
        return await store.add(USED, digest(name), mark, seconds) == mark

    async def check_room(self) -> None:
        """Refuse a new sign-in if the store holds as many as it may."""
        store = await self._store()
        if (
            await store.count(CODES) >= MAX_CODES
            or await store.count(GRANTS) >= self._config.settings.max_grants
        ):
            raise unavailable("The server holds as many sign-ins as it may. See SIGN_IN_MAX_GRANTS.")

    async def add_code(self, approval: Approval, tokens: ProviderTokens) -> str:
        """A new authorization code for this approval."""
        await self.check_room()
        code = random_text()
        locked = lock(tokens, provider_key(code)) if self._config.keeps_provider_tokens else None
        record = Code(request=approval.request, claims=approval.claims, provider=locked)
        await (await self._store()).add(
            CODES, digest(code), await self._seal("code", digest(code), record), CODE_SECONDS
        )
        return code

    async def find_code(self, code: str) -> Code | None:
        """What a live code stands for."""
        key = digest(code)
        data = await self._unseal("code", key, await (await self._store()).get(CODES, key))
        return Code.model_validate(data) if data else None

    async def drop_codes(self, chosen: Callable[[Mapping[str, Any]], bool]) -> None:
        """Delete the codes of the users whose claims are chosen."""
        async for key, data, _ in self._scan(CODES, "code"):
            if chosen(data["claims"]):
                await (await self._store()).take(CODES, key)

    async def spend_code(self, code: str) -> bool:
        """Use a code up. Of racing calls, one gets True."""
        return await (await self._store()).take(CODES, digest(code)) is not None

    def with_provider_tokens(self, grant: Grant, tokens: ProviderTokens, key: str) -> Grant:
        """The grant with these tokens in it, locked with `key`, if the server has a use for them."""
        if not self._config.keeps_provider_tokens:
            return grant
        for_tools = self._config.settings.provider_tokens and grant.kind != "browser"
        return grant.model_copy(
            update={
                "provider": lock(tokens, key),
                "provider_key": key if for_tools else None,
                "checked_at": time.time(),
            }
        )

    async def put(self, key: str, grant: Grant) -> None:
        """Store a new grant. The user's oldest are removed if they must make room."""
        store, user = await self._store(), self._user(grant.approval.claims["sub"])
        text = await self._seal("grant", key, grant.model_copy(update={"created_at": time.time()}))
        # Stored first, or a racing sign-in could drop it from the list as revoked.
        while (old := await store.add(GRANTS, key, text, _remaining(grant))) != text:
            if await store.swap(GRANTS, key, old, text, _remaining(grant)):
                break
        settings = self._config.settings
        grace = TASK_GRACE_SECONDS if settings.provider_tokens else 0
        ttl = max(settings.lifetime_seconds + grace, _remaining(grant))
        while True:
            old = await store.add(USERS, user, "[]", ttl)
            keys = [other for other in json.loads(old) if other != key]
            if len(keys) >= MAX_GRANTS_PER_USER:
                keys = [other for other in keys if await store.get(GRANTS, other)]
            keys.append(key)
            if await store.swap(USERS, user, old, json.dumps(keys[-MAX_GRANTS_PER_USER:]), ttl):
                break
        for other in keys[:-MAX_GRANTS_PER_USER]:
            if oldest := await self.find(other):
                await self.remove(oldest, f"the user has {MAX_GRANTS_PER_USER} newer sign-ins")

    async def of_user(self, subject: str) -> AsyncIterator[StoredGrant]:
        """The user's grants, newest first."""
        for key in reversed(json.loads(await (await self._store()).get(USERS, self._user(subject)) or "[]")):
            if stored := await self.find(key):
                yield stored

    async def all(self) -> AsyncIterator[StoredGrant]:
        """Every grant of this server, in no order."""
        async for key, data, text in self._scan(GRANTS, "grant"):
            yield StoredGrant(key, Grant.model_validate(data), text)

    async def find(self, key: str) -> StoredGrant | None:
        """The live grant with this key."""
        text = await (await self._store()).get(GRANTS, key)
        data = await self._unseal("grant", key, text)
        return StoredGrant(key, Grant.model_validate(data), text) if data and text else None

    async def replace(self, old: StoredGrant, new: Grant) -> bool:
        """False if the grant changed or was revoked since it was read."""
        text = await self._seal("grant", old.key, new)
        return await (await self._store()).swap(GRANTS, old.key, old.text, text, _remaining(new))

    async def update(self, key: str, renewer: str | None = None, /, **changes: Any) -> StoredGrant | None:
        """Change some fields, unless another than `renewer` renews it now. Return the grant as it then is."""
        while (stored := await self.find(key)) and renewer in (None, stored.grant.renewer):
            if await self.replace(stored, stored.grant.model_copy(update=changes)):
                return await self.find(key)
        return stored

    async def remove(self, stored: StoredGrant, reason: str | None, by: Caller | None = None) -> None:
        """Delete a grant and tell every replica. With a `reason`, the audit trail calls it revoked."""
        if await (await self._store()).take(GRANTS, stored.key) is None:
            return
        if reason:
            caller = self._rules.caller(
                stored.grant.approval.claims, (), stored.grant.client_id or None, None
            )
            audit.record("revoked", caller, reason=reason, by=by.subject if by else None)
        self.events.deliver(Event(REVOKED))
        for event in (Event(REVOKED), Event(REVOKED, stored.key)):
            await self.events.publish(event)

    def _user(self, subject: object) -> str:
        return digest(f"{self._config.id} {subject}")

    async def _scan(self, space: str, kind: str) -> AsyncIterator[tuple[str, Any, str]]:
        store, after = await self._store(), ""
        while page := await store.list_records(space, after, _PAGE):
            after = page[-1][0]
            for _, text in page:
                if sealed := await self._config.unseal(kind, text):
                    yield sealed[0], sealed[1], text

    # The key is sealed in, so that a record copied under another key is worthless.

    async def _seal(self, kind: str, key: str, record: Record) -> str:
        return await self._config.seal(kind, [key, record.model_dump()])

    async def _unseal(self, kind: str, key: str, text: str | None) -> Any:
        sealed = await self._config.unseal(kind, text)
        return sealed[1] if sealed and sealed[0] == key else None


def approval_without_client(claims: dict[str, Any], scopes: Iterable[str] = ()) -> Approval:
    """For a grant that no MCP client can use at the token endpoint."""
    request = Request(client="", client_signs=False, refreshes=False, scopes=list(scopes))
    return Approval(request=request, claims=claims)


def provider_key(secret: str) -> str:
    """The key that locks the provider's tokens for whoever holds this code, token family or cookie."""
    return derive(secret, "provider tokens")


def lock(tokens: ProviderTokens, key: str) -> str:
    """The tokens, encrypted."""
    return AESGCMRequestStateCodec([key.encode()]).seal(json.dumps(tokens.model_dump()).encode())


def unlock(text: str, key: str) -> ProviderTokens:
    """Undo `lock`."""
    return ProviderTokens.model_validate(json.loads(AESGCMRequestStateCodec([key.encode()]).unseal(text)))


def _remaining(grant: Grant) -> float:
    return max(grant.ends_at + (TASK_GRACE_SECONDS if grant.provider_key else 0) - time.time(), 1)
