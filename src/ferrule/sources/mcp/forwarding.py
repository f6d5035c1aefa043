"""One call through the proxy, from its first request to its result, through its questions and its task.

A handler runs again from its top after a question or a crash. So each request is two steps: the first
records that it is about to be sent, and the second what came back. A run that finds only the first does
not send. A call that has failed for certain is made anew when its run is retried.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from mcp import MCPError
from mcp.shared.dispatcher import CallOptions
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    CONNECTION_CLOSED,
    INVALID_REQUEST,
    LOG_LEVEL_META_KEY,
    PARSE_ERROR,
)

from ferrule.auth.guard import META_KEY as TOKEN_META_KEY
from ferrule.caller import owner_of
from ferrule.errors import ToolError
from ferrule.runs.context import Context, answerable
from ferrule.runs.faults import TASKS_EXTENSION
from ferrule.runs.questions import missing_capability
from ferrule.runs.relay import Relay
from ferrule.sources.mcp.exchange import Exchange, Json
from ferrule.sources.mcp.held import HeldQuestions
from ferrule.sources.mcp.links import Link, Links, Unavailable
from ferrule.sources.mcp.server import Server
from ferrule.sources.mcp.session import VIEWS, Session

MAX_ROUNDS = 100
OUTAGE_SECONDS = 300
_PROTOCOL = "io.modelcontextprotocol/"
_QUESTIONS = ("elicitation", "sampling", "roots")
_CALL_AGAIN_SECONDS = 0.25
_FIRST_POLL_SECONDS = 0.02
_CANCEL_SECONDS = 3
_FAILURE_CHARACTERS = 500
# The SDK's client gives these for a reply that it cannot read, which may have told of a success.
_UNREAD_REPLY = (PARSE_ERROR, INVALID_REQUEST, CONNECTION_CLOSED)


class _Once:
    """The two steps of a request. Only a run in which `begin` has really run may send it."""

    def __init__(
        self, connect: Callable[[], Awaitable[object]], send: Callable[[], Awaitable[Json]], retries: int
    ) -> None:
        self._connect, self._send, self._retries = connect, send, retries
        self._begun = False
        self._outcome: Json | None = None

    async def begin(self) -> int:
        if not self._begun:
            await self._connect()
        self._begun = True
        return self._retries

    async def finish(self) -> Json:
        if not self._begun:
            raise ToolError(
                "The call was interrupted and may have arrived, so it was not sent again. "
                "Find out whether it took effect before you repeat it."
            )
        if self._outcome is None:
            self._outcome = await self._send()
        return self._outcome


class Forwarding:
    """One attempt at a call."""

    def __init__(self, server: Server, links: Links, held: HeldQuestions, ctx: Context) -> None:
        self._server, self._links, self._held, self._ctx = server, links, held, ctx
        self._owner = owner_of(ctx.caller)
        self._relay = Relay(ctx)
        self._modern = self._relay.modern
        # A 2025 client answers on its open request, and so to this replica.
        self._mailbox = self._relay.mailbox() if self._modern or ctx.task_id else None
        self._requests = 0
        self._retries_when_sent = 0
        self._link: Link
        self._headers: Mapping[str, str]

    async def result(self, params: Json, mirrored: Mapping[str, str], as_task: bool = False) -> Json:
        """The server's final result. `mirrored` has the headers that repeat arguments."""
        while True:
            outcome = await self._call(params, mirrored, as_task)
            if not (self._requests and (failure := _certain_failure(outcome))):
                return _result_of(outcome)
            try:
                await self._ctx.step("check the outcome", self._raise_unless_retried, failure)
            except ToolError:
                return _result_of(outcome)

    async def _raise_unless_retried(self, failure: str) -> str:
        """As a step, this is not recorded if it ends the run, and so it is where a retry goes on."""
        if self._relay.retries == self._retries_when_sent:
            raise ToolError(failure)
        return "It failed, and is made again."

    async def _call(self, params: Json, mirrored: Mapping[str, str], as_task: bool) -> Json:
        ctx = self._ctx
        request = functools.partial(self._request, ctx.method, mirrored=mirrored)
        first = {**params, "task": {}} if as_task else params
        if "inputResponses" in ctx.params and "requestState" not in ctx.params:
            first = {**params, "inputResponses": ctx.params["inputResponses"]}
        outcome = await self._once(functools.partial(request, first))
        for _ in range(MAX_ROUNDS):
            if _is_final(outcome):
                return outcome
            result = outcome["result"]
            if result.get("resultType") == "task":
                return await self._follow(result["taskId"])
            send: Callable[[], Awaitable[Json]]
            if "task" in result:
                return await self._follow_2025(result["task"]["taskId"])
            answers = await self._answers(result)
            if "held" in outcome:
                send = functools.partial(self._held.answer, outcome["held"], answers[""], ctx, self._mailbox)
            else:
                state = {"requestState": result["requestState"]} if "requestState" in result else {}
                send = functools.partial(request, {**params, "inputResponses": answers, **state})
            outcome = await self._once(send, connect="held" not in outcome)
        raise ToolError(f"The server {self._server.name!r} still has questions after {MAX_ROUNDS} rounds.")

    async def _once(self, send: Callable[[], Awaitable[Json]], connect: bool = True) -> Json:
        once = _Once(self._connect if connect else lambda: asyncio.sleep(0), send, self._relay.retries)
        if self._relay.runs_only_once and not self._requests:
            await once.begin()
            if _is_final(outcome := await once.finish()):
                return outcome
        self._requests += 1
        self._retries_when_sent = await self._ctx.step("begin a request", once.begin)
        return await self._ctx.step("send a request", once.finish)

    async def _connect(self) -> None:
        self._headers = await self._server.headers_for(self._ctx)
        self._link = self._links.of(self._owner, self._headers)
        await self._link.session()

    async def _request(self, method: str, params: Json, mirrored: Mapping[str, str] | None = None) -> Json:
        ctx, sent = self._ctx, self._ctx.params.get("_meta") or {}
        exchange = Exchange(self._owner, self._headers, self._can_answer)
        options: CallOptions = {}
        if "progressToken" in sent or ctx.task_id:

            async def on_progress(progress: float, total: float | None, message: str | None) -> None:
                exchange.update("progress", progress, total, message)

            options["on_progress"] = on_progress

        def send(session: Session) -> Awaitable[Json]:
            meta = {key: value for key, value in sent.items() if _is_the_servers(key)}
            if (trace := ctx.trace).traceparent or trace.baggage:
                meta |= trace.headers()
            if session.modern:
                options["headers"] = dict(mirrored or {})
                meta[CLIENT_CAPABILITIES_META_KEY] = self._capabilities()
                if level := sent.get(LOG_LEVEL_META_KEY) if self._modern else "debug":
                    meta[LOG_LEVEL_META_KEY] = level
            return session.send(method, {**params, "_meta": meta}, options)

        exchange.start(functools.partial(self._link.send, exchange, send))
        return await self._held.outcome(exchange, ctx, self._mailbox)

    def _capabilities(self) -> Json:
        """The client's own. The proxy follows a 2026 task for a 2025 client, and from inside a task."""
        ctx = self._ctx
        declared: Json = {name: value for name, value in answerable(ctx).items() if name in _QUESTIONS}
        if self._relay.asks_by_link:
            declared.setdefault("elicitation", {"form": {}, "url": {}})
        follows = (
            ctx.task_id
            or not self._modern
            or TASKS_EXTENSION in ctx.client.capabilities.get("extensions", ())
        )
        return declared | {"extensions": {**VIEWS, **({TASKS_EXTENSION: {}} if follows else {})}}

    def _can_answer(self, request: Json) -> bool:
        return missing_capability(request, self._capabilities()) is None

    async def _answers(self, asked: Json) -> Json:
        requests = asked.get("inputRequests") or {}
        if not requests:
            await asyncio.sleep(_CALL_AGAIN_SECONDS)
        answers = await asyncio.gather(*(self._relay.ask(requests[key], key or None) for key in requests))
        return dict(zip(requests, answers, strict=True))

    async def _follow(self, task_id: str) -> Json:
        """Wait for a 2026 task. Looking at it changes nothing, so any replica goes on after a crash."""
        ctx, answered = self._ctx, list[str]()
        async with self._cancelling(task_id):
            while (task := await ctx.step("wait for the task", self._poll, task_id, answered))["asks"]:
                answers = await self._answers({"inputRequests": task["asks"]})
                await ctx.step(
                    "answer the task", self._about_task, "tasks/update", task_id, inputResponses=answers
                )
                answered = [*answered, *answers]
        return task

    async def _poll(self, task_id: str, answered: list[str]) -> Json:
        pause, polls = _FIRST_POLL_SECONDS, 0
        while True:
            task = await self._get_task(task_id)
            if asks := {
                key: ask for key, ask in (task.get("inputRequests") or {}).items() if key not in answered
            }:
                return {"asks": asks}
            if task["status"] in ("completed", "failed", "cancelled"):
                ended = {key: task[key] for key in ("result", "error") if task.get(key) is not None}
                return {"asks": None, **(ended or {"failure": f"The task is {task['status']}."})}
            numbers = (task.get("_meta") or {}).get("ferrule/progress") or {}
            if numbers or task.get("statusMessage"):
                done = numbers.get("done", polls := polls + 1)
                await self._ctx.progress(done, numbers.get("total"), task.get("statusMessage"))
            await asyncio.sleep(pause)
            pause = min(2 * pause, max((task.get("pollIntervalMs") or 1000) / 1000, _FIRST_POLL_SECONDS), 30)

    async def _get_task(self, task_id: str) -> Json:
        """A task may outlast a restart of its server, so the call does too."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            try:
                return await self._about_task("tasks/get", task_id)
            except Unavailable:
                if time.monotonic() > deadline:
                    problem = (
                        f"The server {self._server.name!r} has not been available for {OUTAGE_SECONDS} s."
                    )
                    raise ToolError(f"{problem} The call arrived, and may still be running there.") from None
            await asyncio.sleep(1)

    async def _follow_2025(self, task_id: str) -> Json:
        """`tasks/result` stays open until the task ends, and its questions come as during a call."""
        ctx = self._ctx
        async with self._cancelling(task_id):
            outcome = await ctx.step("wait for the task", self._wait_2025, task_id)
            while "held" in outcome:
                answer = (await self._answers(outcome["result"]))[""]
                send = functools.partial(self._held.answer, outcome["held"], answer, ctx, self._mailbox)
                outcome = await self._once(send, connect=False)
        return outcome

    async def _wait_2025(self, task_id: str) -> Json:
        await self._connect()
        outcome = await self._request("tasks/result", {"taskId": task_id})
        # Whatever kept this request from the server, its task may still be running.
        return outcome | {"in_doubt": True} if "failure" in outcome else outcome

    async def _about_task(self, method: str, task_id: str, **params: Any) -> Json:
        await self._connect()
        return _result_of(await self._request(method, {"taskId": task_id, **params}))

    @contextlib.asynccontextmanager
    async def _cancelling(self, task_id: str) -> AsyncIterator[None]:
        """Go on as a task if the client follows one, and cancel the server's task if the call is given up."""
        if self._relay.may_become_task:
            await self._ctx.become_task()
        try:
            yield
        finally:
            if self._ctx.cancelled:
                with contextlib.suppress(MCPError, ToolError, TimeoutError):
                    await asyncio.wait_for(self._about_task("tasks/cancel", task_id), _CANCEL_SECONDS)


def _is_the_servers(key: str) -> bool:
    """Whether a key of `_meta` is meant for the server. The rest are about one hop, or hold a token."""
    return not key.startswith(_PROTOCOL) and key not in ("progressToken", TOKEN_META_KEY)


def _is_final(outcome: Json) -> bool:
    result = outcome.get("result", {})
    is_2025_task = "task" in result and not result.get("content")
    return result.get("resultType") not in ("input_required", "task") and not is_2025_task


def _certain_failure(outcome: Json) -> str | None:
    """What went wrong, if the server has said that the call failed, or has not taken its request."""
    if error := outcome.get("error"):
        return (
            None if error["code"] in _UNREAD_REPLY else error["message"][:_FAILURE_CHARACTERS] or "An error"
        )
    if "failure" in outcome:
        return None if outcome.get("in_doubt") else str(outcome["failure"])
    if not outcome["result"].get("isError"):
        return None
    texts = (str(block.get("text", "")) for block in outcome["result"].get("content") or ())
    return " ".join(texts)[:_FAILURE_CHARACTERS] or "A tool error"


def _result_of(outcome: Json) -> Json:
    if "error" in outcome:
        raise MCPError(**outcome["error"])
    if "failure" in outcome:
        raise (Unavailable if outcome.get("unavailable") else ToolError)(outcome["failure"])
    result: Json = outcome["result"]
    return result
