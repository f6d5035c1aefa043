"""What an operator can do with sign-ins, from any process: list them, revoke a user's, and reseal them."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Mapping
from typing import Any, get_args

from ferrule import audit
from ferrule.caller import Caller, owner_of
from ferrule.runs.task_record import load_call
from ferrule.runs.tasks.service import TaskService
from ferrule.sign_in import redirects
from ferrule.sign_in.clients import ClientRegistry
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.grants import Grant, GrantStore
from ferrule.sign_in.policy import AccessRules
from ferrule.store import FINISHED, Status, Task

SETTLE_SECONDS = 1
"""How long other replicas get to hear of a revocation, before tasks are looked for a second time."""

_PAGE = 500


@dataclasses.dataclass(frozen=True, slots=True)
class SignInSummary:
    """One sign-in, with nothing secret."""

    subject: str
    email: str | None
    tenant: str | None
    kind: str
    """`client`, `browser`, `enterprise` or `exchange`."""
    client: str | None
    """The host that the client's codes went to, or else its id."""
    scopes: list[str]
    created_at: float | None
    ends_at: float


@dataclasses.dataclass(frozen=True, slots=True)
class Revoked:
    """How much a revocation ended."""

    sign_ins: int
    tasks: int


class SignIns:
    """A `user` is an address, in any letter case, or a subject."""

    def __init__(
        self, config: ServerConfig, rules: AccessRules, grants: GrantStore, tasks: TaskService
    ) -> None:
        self._config = config
        self._rules = rules
        self._grants = grants
        self._tasks = tasks

    async def list(self, user: str | None = None) -> list[SignInSummary]:
        """Everyone's sign-ins, or one user's, newest first."""
        found = [
            self._summary(stored.grant)
            async for stored in self._grants.all()
            if user is None or _names(user, stored.grant.approval.claims)
        ]
        return sorted(found, key=lambda summary: -(summary.created_at or 0))

    async def revoke(self, user: str, by: Caller | None = None) -> Revoked:
        """End the user's sign-ins, codes, streams and unfinished tasks. `by` is for the audit trail."""
        subjects = {
            str(stored.grant.approval.claims["sub"])
            async for stored in self._grants.all()
            if _names(user, stored.grant.approval.claims)
        }

        def is_theirs(claims: Mapping[str, Any]) -> bool:
            return str(claims.get("sub")) in subjects or _names(user, claims)

        await self._grants.drop_codes(is_theirs)
        ended = [stored async for stored in self._grants.all() if is_theirs(stored.grant.approval.claims)]
        for stored in ended:
            await self._grants.remove(stored, "an operator revoked it", by)
        callers = [self._rules.caller(stored.grant.approval.claims, (), None, None) for stored in ended]
        owners, cancelled = set(map(owner_of, callers)), 0
        for pause in (0, SETTLE_SECONDS) if ended else (0,):
            await asyncio.sleep(pause)
            # With no sign-in left to say who the user is, each task's own record of its caller must.
            async for task in self._unfinished(owners or None):
                caller = load_call(task.request).caller
                if caller and caller.issuer == self._config.provider_issuer and is_theirs(caller.claims):
                    after = await self._tasks.cancel(task.id)
                    if after and after.status == "cancelled":
                        cancelled += 1
                        audit.record(
                            "revoked", caller, tool=task.tool, task=task.id[:8], by=by.subject if by else None
                        )
        return Revoked(len(ended), cancelled)

    async def reseal(self) -> int:
        """Seal each sign-in under the first key, and keep its client's registration. Return how many."""
        clients, count = ClientRegistry(self._config), 0
        async for stored in self._grants.all():
            await clients.keep(stored.grant.client_id)
            count += await self._grants.update(stored.key) is not None
        return count

    async def _unfinished(self, owners: set[str] | None) -> AsyncIterator[Task]:
        store = await self._tasks.store()
        for status in (status for status in get_args(Status) if status not in FINISHED):
            before = None
            while page := await store.list_tasks(owners=owners, status=status, before=before, limit=_PAGE):
                for task in page:
                    yield task
                before = page[-1].created_at, page[-1].id

    def _summary(self, grant: Grant) -> SignInSummary:
        request, claims = grant.approval.request, grant.approval.claims
        asked = self._rules.scopes if grant.kind == "browser" else request.scopes
        caller, email = self._rules.caller(claims, asked, None, None), claims.get("email")
        return SignInSummary(
            subject=caller.subject,
            email=email if isinstance(email, str) else None,
            tenant=caller.tenant,
            kind=grant.kind,
            client=redirects.destination(request.redirect_uri)[0]
            if request.redirect_uri
            else grant.client_id[:80] or None,
            scopes=sorted(caller.scopes),
            created_at=grant.created_at,
            ends_at=grant.ends_at,
        )


def _names(user: str, claims: Mapping[str, Any]) -> bool:
    user, email = user.strip(), claims.get("email")
    return user == str(claims.get("sub")) or (isinstance(email, str) and email.lower() == user.lower())
