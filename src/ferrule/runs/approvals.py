"""A second person's approval: a wait for a signal that only the approval page can send."""

import asyncio
import dataclasses
import inspect
import json
import logging
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any

from ferrule import audit
from ferrule.caller import Caller, dump_caller, load_caller, owner_of
from ferrule.catalog import Tool
from ferrule.catalog.coercion import shown_arguments
from ferrule.catalog.entry import read_scopes
from ferrule.catalog.handler import is_async
from ferrule.errors import Declined, DefinitionError, StoreError, ToolError
from ferrule.runs import faults
from ferrule.runs.call import Call
from ferrule.runs.journal import digest, note_key
from ferrule.runs.leases import retrying
from ferrule.runs.links import NO_SIGN_IN, Links
from ferrule.runs.outcomes import Fault, HandOver, Wait
from ferrule.runs.signals import Signals
from ferrule.runs.waits import PendingWaits, WaitSchedule, WaitTimeout
from ferrule.store import FINISHED

logger = logging.getLogger("ferrule.runs")

MAX_COMMENT = 2000
_HOOK_SECONDS = 30
_SPACE = "approvals"
_PAGE = 200


@dataclasses.dataclass(frozen=True)
class ApprovalRequest:
    """What an approver is asked. An `on_approval` hook gets one."""

    id: str
    url: str
    """The page on which to decide. It is no secret: the page asks for a sign-in."""
    message: str
    scope: str
    caller: Caller | None
    tool: str
    arguments: Mapping[str, Any]
    task_id: str
    asked_at: float
    expires_at: float


@dataclasses.dataclass(frozen=True)
class Decision:
    """An approver's yes or no."""

    approved: bool
    by: Caller
    comment: str
    at: float


class Refused(Declined):
    """An approver said no. `by` is their name."""

    def __init__(self, by: str, comment: str) -> None:
        super().__init__()
        self.by, self.comment = by, comment
        self.args = (f"{by} refused to approve this{f': {comment}' if comment else '.'}",)


def name_of(caller: Caller | None) -> str:
    """What to call a person on a page."""
    if caller is None:
        return "An anonymous caller"
    name, email = (caller.claims.get(claim) for claim in ("name", "email"))
    known = email if isinstance(email, str) and email else caller.subject
    # People choose their own names, so a name never stands alone.
    return f"{name} ({known})" if isinstance(name, str) and name and name != known else known


def may_see(request: ApprovalRequest, person: Caller) -> bool:
    """Whether the request exists for this person: they made it, or they are an approver in its tenant."""
    same_tenant = person.tenant == (request.caller.tenant if request.caller else None)
    return same_tenant and (request.scope in person.scopes or owner_of(person) == owner_of(request.caller))


def is_own(request: ApprovalRequest, person: Caller) -> bool:
    """Whether this person may have made the call. An address proves nothing, so this only ever refuses."""
    if (caller := request.caller) is None:
        return False
    mine, theirs = (str(each.claims.get("email") or "").casefold() for each in (person, caller))
    return person.subject == caller.subject or (mine == theirs != "")


@dataclasses.dataclass
class Approvals:
    """Opens, finds and decides approvals, from any process."""

    links: Links
    signals: Signals
    hooks: Sequence[Callable[[ApprovalRequest], Any]]

    def check(self, call: Call, scope: str) -> None:
        """Raise unless this call can wait for an approver with this scope."""
        if not isinstance(scope, str) or len(read_scopes(scope, "ctx.approval")) != 1:
            raise DefinitionError("ctx.approval", f"scope is {scope!r}", "Give one scope")
        if self.links.browsers() is None:
            logger.error("Tool %r cannot ask for an approval, since %s.", call.name, NO_SIGN_IN)
            raise ToolError("This needs a second person's approval, and this server has no sign-in for them.")
        if call.task_id is None and not call.may_detach:
            raise ToolError(
                f"{call.entry.name} needs an approval, so its author must declare it durable=True."
            )

    async def open(self, request: ApprovalRequest) -> None:
        """Give the request its page and its place in the inbox. Doing so again changes nothing."""
        store, text = await self.signals.store(), _dump(request)
        left = max(request.expires_at - self.signals.clock.now(), 1)
        await store.add(_SPACE, request.id, text, left + self.signals.settings.task_retention_seconds)
        # The inbox reads a page of requests at once, and does not show their arguments.
        listed = _dump(dataclasses.replace(request, arguments={}))
        await store.add(_inbox(request.caller), request.id, listed, left)

    async def announce(self, request: ApprovalRequest) -> None:
        """Call the hooks. The inbox has the request, so one that fails is only logged."""
        for hook in self.hooks:
            try:
                async with asyncio.timeout(_HOOK_SECONDS):
                    done = hook(request) if is_async(hook) else await asyncio.to_thread(hook, request)
                    if inspect.isawaitable(done):
                        await done
            except Exception as error:
                faults.report("An on_approval hook", error)

    async def find(self, approval_id: str) -> ApprovalRequest | None:
        """The request, whatever has become of it."""
        if not (approval_id.isascii() and approval_id.isalnum()):
            return None
        text = await (await self.signals.store()).get(_SPACE, approval_id)
        return None if text is None else _load(text)

    async def decision(self, request: ApprovalRequest) -> Decision | None:
        """The one that counts, if there is one."""
        signal = await self.signals.next(_channel(request.id), 0)
        return None if signal is None else _read_decision(signal.text)

    async def is_open(self, request: ApprovalRequest) -> bool:
        """Whether its task still waits for it."""
        task = await (await self.signals.store()).get_task(request.task_id)
        if task is None or task.status in FINISHED or self.signals.clock.now() > request.expires_at:
            return False
        return task.status == "working" or _channel(request.id) in task.signals

    async def decide(self, request: ApprovalRequest, by: Caller, approved: bool, comment: str) -> bool:
        """False if another decision came first. The page must have checked who may decide."""
        decision = {"approved": approved, "by": dump_caller(by), "comment": comment[:MAX_COMMENT]}
        decision["at"] = self.signals.clock.now()
        if first := await self.signals.send(_channel(request.id), decision, key="decision"):
            event: audit.Event = "approved" if approved else "declined"
            audit.record(event, by, tool=request.tool, task_id=request.task_id, approval=request.id)
        await (await self.signals.store()).take(_inbox(request.caller), request.id)
        return first

    async def of_others(self, person: Caller) -> AsyncGenerator[ApprovalRequest, None]:
        """The undecided requests of others in this person's tenant, for any scope, with no arguments."""
        store, space, after = await self.signals.store(), _inbox(person), ""
        while page := await store.list_records(space, after, _PAGE):
            after = page[-1][0]
            for request in (_load(text) for _, text in page):
                if not is_own(request, person):
                    yield request


class ApprovalSchedule(WaitSchedule):
    """Makes a step of one approval. Its notes in the journal say what was asked and what was decided."""

    def __init__(
        self, approvals: Approvals, waits: PendingWaits, call: Call, message: str, scope: str, seconds: float
    ) -> None:
        # An approval counts only for the words and the scope that were put.
        super().__init__(waits, f"approval {digest(message, scope)[:8]}", seconds)
        self._approvals = approvals
        self._call = call
        self._message, self._scope, self._length = message, scope, seconds
        self._id = digest(waits.attempt.run.id, self.what, self.turn, waits.attempt.run.retries)

    async def wait_until_due(self, key: str) -> None:
        """Ask, unless an earlier run has, and return when there is a decision or the time is up."""
        attempt, until = self._waits.attempt, self._waits.deadline(self.what, self.turn, self._length)
        if note_key(self._id, "asked") not in attempt.run.journal:
            attempt.track(attempt.loop.create_task(self._ask(until)))
        wait = Wait(f"approval by someone with {self._scope}", until, _channel(self._id), approval=self._id)
        self._signal = await self._waits.wait(wait)

    async def outcome(self, turn: int) -> list[Any] | None:
        """The approver, as the only item."""
        if self._signal is None:
            raise WaitTimeout("Nobody approved this in time.")
        decision = _read_decision(self._signal.text)
        shown = {**vars(decision), "by": name_of(decision.by)}
        await self._waits.attempt.write({note_key(self._id, "decided"): json.dumps(shown)})
        if not decision.approved:
            raise Refused(name_of(decision.by), decision.comment)
        return [dump_caller(decision.by)]

    async def _ask(self, until: float) -> None:
        call, approvals, now = self._call, self._approvals, self._waits.clock.now()
        schema = call.entry.input_schema if isinstance(call.entry, Tool) else {}
        request = ApprovalRequest(
            id=self._id,
            url=approvals.links.url({}, "approvals", self._id),
            message=self._message,
            scope=self._scope,
            caller=call.caller,
            tool=call.name,
            arguments=self._waits.attempt.mask.hide(shown_arguments(call.own_arguments(), schema)),
            task_id=call.task_id or "",
            asked_at=now,
            expires_at=until,
        )
        try:
            await retrying(lambda: approvals.open(request), approvals.signals.settings.lease_seconds)
        except StoreError as error:
            raise HandOver(error) from None
        except Exception as error:
            raise Fault(error) from None
        if (writer := self._waits.attempt.run.writer) is not None:
            await writer.confirm()
        await approvals.announce(request)
        asked = {"id": self._id, "message": self._message, "scope": self._scope, "at": now}
        await self._waits.attempt.write({note_key(self._id, "asked"): json.dumps(asked)})


def _channel(approval_id: str) -> str:
    return digest("approval", approval_id)


def _inbox(person: Caller | None) -> str:
    return f"inbox-{digest(person.tenant if person else None)}"


def _dump(request: ApprovalRequest) -> str:
    return json.dumps({**vars(request), "caller": request.caller and dump_caller(request.caller)})


def _load(text: str) -> ApprovalRequest:
    stored = json.loads(text)
    return ApprovalRequest(**{**stored, "caller": stored["caller"] and load_caller(stored["caller"])})


def _read_decision(text: str) -> Decision:
    stored = json.loads(text)
    return Decision(**{**stored, "by": load_caller(stored["by"])})
