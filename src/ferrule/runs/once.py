"""Makes one call of those that repeat it: by `once_per`, a client's idempotency key, or a plain retry.

A key's record names a run. That run's journal holds its steps and a series of `_State`s, and whoever holds
its lease makes the next attempt. If the call becomes a task, the task's id comes from the key, so the key
lasts for as long as the task does.
"""

import asyncio
import contextlib
import dataclasses
import datetime
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

from mcp import MCPError
from mcp_types import INVALID_PARAMS
from pydantic_core import to_jsonable_python

from ferrule.caller import owner_of
from ferrule.catalog import Tool
from ferrule.errors import StoreError, ToolError
from ferrule.event_loop import Background
from ferrule.runs.asking import audit_answers
from ferrule.runs.attempt import Attempt
from ferrule.runs.call import Call, OpenRequest, canonical
from ferrule.runs.executor import Executor
from ferrule.runs.journal import Run, digest, step_entries
from ferrule.runs.leases import HeldLease, LeaseRenewer
from ferrule.runs.outcomes import (
    Abandoned,
    Cause,
    Completed,
    Crash,
    Detached,
    Failed,
    HandOver,
    Outcome,
    Suspended,
)
from ferrule.runs.questions import QuestionLog, missing_capability
from ferrule.runs.task_record import TaskDetail, load_call
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Settings
from ferrule.store import FINISHED, Store, Task

META_KEY = "ferrule/idempotencyKey"
MAX_KEY_LENGTH = 512
RETRY_SECONDS = 600
"""How long after its wait would have ended a plain retry still joins the task."""

_SPACE = "once"
_STATE = "state:"
_MARGIN_SECONDS = 3600
# Equal calls that are closer together than this were sent side by side, and neither is a retry.
_SIDE_BY_SIDE_SECONDS = 1
_SCALARS = (str, int, float, Decimal, UUID, Enum, datetime.date, datetime.time, type(None))
_PER_REQUEST = re.compile(r"mcp-|content-length|trace|baggage|request-id|correlation|forwarded|cf-ray|date$")
# A gateway may call for many people, with one token or none.
_FOR_WHOM = re.compile(r"user|email|principal|identity|tenant|account|org|workspace|team|project|customer")


class Key(NamedTuple):
    """What makes two calls one."""

    id: str
    """A digest of the caller, the tool and the key."""
    arguments: str
    """A digest of the arguments, which a repeat must have too."""
    sent: str | None = None
    """The id of the client's own key, where `once_per` gives the call another."""


class Asking(NamedTuple):
    """A keyed call waits for these answers."""

    run: str
    round: int
    requests: dict[str, Any]


class Answers(NamedTuple):
    """A client's responses to an `Asking`."""

    run: str
    round: int
    responses: Mapping[str, Any]


Found = Completed | Failed | Abandoned | Asking | Task


@dataclasses.dataclass
class _State:
    questions: QuestionLog = dataclasses.field(default_factory=QuestionLog)
    requests: dict[str, Any] = dataclasses.field(default_factory=dict)
    retries: int = 0
    took_steps: bool = False
    ended_at: float | None = None
    result: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    cause: Cause | None = None

    @classmethod
    def read(cls, text: str) -> "_State":
        state = cls(**(stored := json.loads(text)))
        state.questions = QuestionLog(**stored["questions"])
        state.cause = stored["cause"] and Cause(*stored["cause"])
        return state

    def outcome(self) -> Completed | Failed:
        return Failed(MCPError(**self.error)) if self.error else Completed(self.result or {})


def sent_key(call: Call) -> Any:
    """The idempotency key that the client sent, if any."""
    requester = call.requester
    meta = requester.params.get("_meta")
    key = meta.get(META_KEY) if isinstance(meta, Mapping) else None
    return requester.headers.get("idempotency-key") if key is None else key


@dataclasses.dataclass
class OnceDriver:
    """Finds or makes the one run or task that a call stands for."""

    settings: Settings
    executor: Executor
    leases: LeaseRenewer
    tasks: TaskService
    store: Callable[[], Awaitable[Store]]
    _background: Background = dataclasses.field(default_factory=Background)

    def key_of(self, call: Call, tool: Tool) -> Key | None:
        """None for a call that has no key."""
        if (sent := sent_key(call)) is None and tool.once_per is None:
            return None
        if sent is not None:
            # The header's own form is a quoted string, and most clients leave the quotes out.
            text = str(sent).strip().strip('"') if type(sent) in (str, int) else ""
            if not 0 < len(text) <= MAX_KEY_LENGTH:
                raise MCPError(
                    INVALID_PARAMS, f"An idempotency key is text of 1 to {MAX_KEY_LENGTH} characters."
                )
            sent = digest(owner_of(call.caller), tool.name, "sent", text)
        arguments = self._arguments(call, tool)
        if tool.once_per is None:
            return Key(sent, digest(arguments))
        named = {name: arguments.get(name) for name in tool.once_per}
        return Key(digest(owner_of(call.caller), tool.name, named), digest(arguments), sent)

    async def advance(self, call: Call, key: Key, answers: Answers | None, *, inline: bool) -> Found:
        """Take the keyed call as far as it goes. Unless `inline`, a new one becomes a task at once."""
        store, arrived_at = await self.store(), time.time()
        if key.sent and await store.add(_SPACE, key.sent, key.arguments, self._ttl) != key.arguments:
            return self._refusal(call, None)
        while True:
            record = await store.add(_SPACE, key.id, f"{Run().id} {key.arguments}", self._ttl)
            held = await self.leases.lock_run(store, record.partition(" ")[0], self._ttl)
            # The call goes on to its end when its client leaves, since that client is likely to call again.
            work = self._under_lease(call, key, record, held, answers, inline, arrived_at)
            if (found := await asyncio.shield(self._background.add(work))) is not None:
                return found

    async def await_task(
        self,
        call: Call,
        request: OpenRequest,
        run: Run,
        task: Task | None,
        wait: Callable[[Task], Awaitable[Outcome]],
    ) -> Outcome:
        """Wait for the task of a call with no key. If its caller hears no reply, the next such call gets it.

        With no `task` yet, that is a new one, or the one of an earlier call whose caller heard no reply.
        """
        tool = call.entry
        assert isinstance(tool, Tool)
        stable = {
            name: value
            for name, value in request.headers.items()
            if _FOR_WHOM.search(name) or not (call.caller or _PER_REQUEST.search(name))
        }
        key = digest(owner_of(call.caller), tool.name, "retry", self._arguments(call, tool), stable)
        store, ttl = await self.store(), self.tasks.wait_seconds(tool.name) + RETRY_SECONDS
        own = f"{task.id if task else self.tasks.id_of(run)} {time.time()!r}"
        record = await store.add(_SPACE, key, own, ttl)
        earlier, _, since = record.partition(" ")
        if task is not None:
            side_by_side = earlier != task.id
        else:
            side_by_side = record != own and time.time() - float(since) < _SIDE_BY_SIDE_SECONDS
            if record != own and not side_by_side and (task := await store.get_task(earlier)) is None:
                record = own if await store.swap(_SPACE, key, record, own, ttl) else record
        if side_by_side:
            return await wait(task or await self.tasks.create(call, run))
        outcome = None
        try:
            outcome = await wait(task or await self.tasks.create(call, run))
            return outcome
        finally:
            if outcome is None or request.disconnected:
                self._background.add(store.swap(_SPACE, key, record, f"{record.partition(' ')[0]} 0", ttl))
            elif request.modern or not isinstance(outcome, Suspended):  # A 2025 question is no reply.
                with contextlib.suppress(StoreError):
                    await store.take(_SPACE, key)

    async def close(self, timeout: float) -> None:
        """Wait for the calls whose clients have left."""
        await self._background.wait(timeout)

    @property
    def _ttl(self) -> float:
        return self.settings.task_retention_seconds + _MARGIN_SECONDS

    def _arguments(self, call: Call, tool: Tool) -> dict[str, Any]:
        """The same for `"7"` and `7` where the handler gets 7, and for a default that is sent or left out."""
        fields = tool.listing(True)["inputSchema"].get("properties") or {}
        ignored = self.settings.ignored_arguments
        arguments = {n: f["default"] for n, f in fields.items() if isinstance(f, dict) and "default" in f}
        arguments |= {name: value for name, value in call.own_arguments().items() if name not in ignored}
        with contextlib.suppress(Exception):  # Middleware may yet correct them.
            for name, value in tool.bind_as_listed(call.arguments, ignored).items():
                if name in arguments:
                    arguments[name] = _as_bound(arguments[name], value)
        return dict(canonical(arguments))

    def _refusal(self, call: Call, names: tuple[str, ...] | None) -> Completed | Failed:
        what = "this idempotency key" if names is None else f"this {' and '.join(names) or 'tool'}"
        problem = (
            f"You have already called {call.name} with {what} and other arguments, so nothing was done now. "
            "Call it with the first call's arguments to get that call's outcome."
        )
        return self.executor.failure(call, ToolError(problem))

    async def _under_lease(
        self,
        call: Call,
        key: Key,
        record: str,
        held: HeldLease,
        answers: Answers | None,
        inline: bool,
        arrived_at: float,
    ) -> Found | None:
        """None if the key now names another run."""
        store, attempt = held.store, Attempt(Run(held.lease.id, writer=held))

        async def lost() -> None:
            attempt.halt(HandOver())

        held.on_lost = lost
        try:
            if not await store.swap(_SPACE, key.id, record, record, self._ttl):
                return None
            if (task := await store.get_task(_task_id(store, key))) is not None:
                found: Found | None = await self._join_task(call, key, task, held, answers)
            else:
                same = record.partition(" ")[2] == key.arguments
                found = await self._join_run(call, key, attempt, held, answers, inline, same, arrived_at)
            if found is None:
                await store.swap(_SPACE, key.id, record, f"{Run().id} {key.arguments}", self._ttl)
            elif task is not None or isinstance(found, Task):
                # The task stands for the key.
                await store.take(_SPACE, key.id)
            return found
        except HandOver as stop:
            return Abandoned(stop)
        finally:
            self.leases.drop(held)
            if not isinstance(attempt.stop, Crash):
                await held.release()

    async def _join_task(
        self, call: Call, key: Key, task: Task, held: HeldLease, answers: Answers | None
    ) -> Found | None:
        store, same = held.store, load_call(task.request).keyed_arguments == key.arguments
        detail = TaskDetail.of(task)
        cause = detail.cause if task.status in FINISHED and answers is None else None
        # Only now is `attempts` final: a worker may claim the task between a cancel's read and its write.
        idle = task.status == "cancelled" and (detail.cancelled_idle or not task.attempts)
        if (idle and not await store.journal(task.id)) or (cause is not None and _frees_key(cause, same)):
            await store.update_task(task.id, self.tasks.lifecycle.forget)
            return None
        if not same:
            return self._refusal(call, getattr(call.entry, "once_per", None))
        return task if cause is None else await self.tasks.retry(task.id) or task

    async def _join_run(
        self,
        call: Call,
        key: Key,
        attempt: Attempt,
        held: HeldLease,
        answers: Answers | None,
        inline: bool,
        same: bool,
        arrived_at: float,
    ) -> Found | None:
        run, journal = attempt.run, await held.store.journal(attempt.run.id)
        states = [text for name, text in journal.items() if name.startswith(_STATE)]
        state = _State.read(states[-1]) if states else _State()

        async def save() -> None:
            states.append(json.dumps(dataclasses.asdict(state)))
            await held.append({f"{_STATE}{len(states)}": states[-1]})

        if answers is not None and answers.run != run.id:
            problem = "Invalid requestState: that call has ended. Start the call again."
            return Failed(MCPError(INVALID_PARAMS, problem, {"reason": "invalid_request_state"}))
        if state.ended_at is not None:
            # A last round that is sent again, or a call that waited for this one, starts nothing.
            if same and state.error is None and (answers is not None or state.ended_at >= arrived_at):
                return state.outcome()
            expired = time.time() - state.ended_at > self.settings.task_retention_seconds
            if expired or (state.cause is not None and _frees_key(state.cause, same)):
                return None
        if not same:
            return self._refusal(call, getattr(call.entry, "once_per", None))
        if state.ended_at is not None:
            if state.cause is None or not state.cause.resumable:
                return state.outcome()
            state.questions.forget(state.cause.question)
            state = _State(state.questions, retries=state.retries + 1, took_steps=state.cause.took_steps)
            await save()
        elif answers is not None and answers.round == state.questions.round and state.requests:
            audit_answers(call, state.questions, answers.responses)
            state.questions.receive(answers.responses)
            state.requests = {}
            await save()
        elif state.requests and inline and _can_answer(call, state.requests):
            return Asking(run.id, state.questions.round, state.requests)

        run.journal, run.questions = step_entries(journal), state.questions
        run.retries, run.took_steps = state.retries, state.took_steps
        outcome = await self.executor.execute(call, attempt) if inline else Detached()
        if isinstance(outcome, Abandoned):
            await self.executor.wind_down(call, attempt)
            return outcome
        if isinstance(outcome, Suspended):
            state.requests = state.questions.start_round(outcome.questions, outcome.state)
            await save()
            return Asking(run.id, state.questions.round, state.requests)
        if isinstance(outcome, Detached):
            return await self.tasks.create(call, run, _task_id(held.store, key), key.arguments)
        if isinstance(outcome, Failed):
            state.error, state.cause = outcome.error.error.model_dump(mode="json"), outcome.cause or Cause()
        else:
            state.result, state.cause = outcome.result, outcome.cause
        state.ended_at, state.requests = time.time(), {}
        await save()
        return outcome


def _as_bound(sent: Any, bound: Any) -> Any:
    """What was sent, with its plain parts as the handler gets them, and without a model's defaults."""
    if isinstance(bound, _SCALARS):
        return to_jsonable_python(bound.normalize() if type(bound) is Decimal else bound)
    if isinstance(sent, str) and sent.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            sent = json.loads(sent)
    if isinstance(bound, list | tuple | set | frozenset) and all(isinstance(p, _SCALARS) for p in bound):
        parts = [_as_bound(None, part) for part in bound]
        return parts if isinstance(bound, list | tuple) else sorted(parts, key=repr)
    if isinstance(bound, list | tuple) and isinstance(sent, list) and len(sent) == len(bound):
        return list(map(_as_bound, sent, bound))
    if not isinstance(sent, dict):
        return sent
    known = bound if isinstance(bound, dict) else getattr(bound, "__dict__", {})
    fields = getattr(type(bound), "__pydantic_fields__", None) or getattr(bound, "__dataclass_fields__", {})
    return {
        name: _as_bound(part, known[name]) if name in known else part
        for name, part in sent.items()
        if not (name in fields and name in known and known[name] == fields[name].default)
    }


def _task_id(store: Store, key: Key) -> str:
    return digest("task", store.id, key.id)


def _frees_key(cause: Cause, same_arguments: bool) -> bool:
    """Whether a call that ended so is forgotten. If not, a repeat goes on from its records where it can."""
    if cause.declined:
        return not (same_arguments and cause.resumable)
    return not (same_arguments or cause.took_steps)


def _can_answer(call: Call, requests: Mapping[str, Any]) -> bool:
    return not any(missing_capability(request, call.requester.answerable) for request in requests.values())
