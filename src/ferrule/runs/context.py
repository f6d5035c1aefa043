"""What a handler can see of its call, and do during it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

from mcp_types import (
    CreateMessageRequest,
    CreateMessageResultWithTools,
    ListRootsResult,
    Root,
    SamplingMessage,
)
from pydantic_core import to_jsonable_python

from ferrule.caller import Caller, load_caller
from ferrule.catalog import Injected, Tool, clean_text
from ferrule.errors import Declined, DefinitionError
from ferrule.event_loop import running_loop
from ferrule.runs.approvals import Approvals, ApprovalSchedule
from ferrule.runs.asking import NO_FALLBACK, Asker, form, read_yes_or_no
from ferrule.runs.attempt import Attempt, Refusal, current_step
from ferrule.runs.awaiting import Done, must_be_awaited, require_loop
from ferrule.runs.call import Call, ClientInfo, Trace
from ferrule.runs.clock import Duration, seconds_of
from ferrule.runs.forms import form_schema, read_form
from ferrule.runs.journal import digest
from ferrule.runs.outcomes import Detach, Stop
from ferrule.runs.questions import ANSWER_TYPES, YES_OR_NO
from ferrule.runs.retries import RetrySchedule, Step
from ferrule.runs.signals import channel_of, signal_adapter
from ferrule.runs.steps import Schedule, StepRunner
from ferrule.runs.waits import Waits, WaitSchedule

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F")

LogLevel = Literal["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]


class Context(Injected):
    """A handler gets one by declaring a parameter of this type."""

    def __init__(
        self,
        call: Call,
        attempt: Attempt,
        steps: StepRunner,
        waits: Waits,
        approvals: Approvals,
        call_tool: Callable[[str, Mapping[str, Any]], Awaitable[Any]],
        provider_token: Callable[[Caller | None], Awaitable[str]] | None,
    ) -> None:
        self._provider_token = provider_token
        self._steps = steps
        self._waits = waits
        self._approvals = approvals
        self._call_tool = call_tool
        self._call = call
        self._attempt = attempt
        self.arguments: dict[str, Any] = dict(call.arguments)
        """The arguments as sent. Middleware may change them: they are validated after it."""
        self.state: dict[str, Any] = {}
        """For middleware to pass values to the handler. Each run starts with it empty."""

    @property
    def method(self) -> str:
        """`tools/call`, `resources/read` or `prompts/get`."""
        return self._call.method

    @property
    def name(self) -> str:
        """The name of the tool or prompt, or the URI of the resource."""
        return self._call.name

    @property
    def caller(self) -> Caller | None:
        """Who the token says is calling, or None if there was no token."""
        self._call.personal = True
        return self._call.caller

    @property
    def client(self) -> ClientInfo:
        """What the client says about itself."""
        self._call.personal = True
        return self._call.requester.client

    @property
    def headers(self) -> Mapping[str, str]:
        """The HTTP headers, in any letter case. Empty on stdio. A task keeps all but credentials."""
        self._call.personal = True
        return self._call.requester.headers

    @property
    def params(self) -> Mapping[str, Any]:
        """The request's parameters as sent, `_meta` included, and unchecked. Empty in a task."""
        self._call.personal = True
        return self._call.requester.params

    @property
    def trace(self) -> Trace:
        """The W3C trace context that the client sent."""
        return self._call.requester.trace

    @property
    def task_id(self) -> str | None:
        """The id of the task that the handler runs as, if it does."""
        return self._call.task_id

    @property
    def cancelled(self) -> bool:
        """Whether the call was given up for good. False while it may go on, here or elsewhere."""
        self._attempt.may_have_undone |= self._attempt.cancelled
        return self._attempt.cancelled

    @property
    def elapsed(self) -> float:
        """Seconds since the request arrived, or since a worker took the task."""
        return time.monotonic() - self._call.received_at

    @property
    def input_responses(self) -> dict[str, Any] | None:
        """The client's answers to the `InputRequiredResult` that the handler returned last."""
        responses = self._attempt.run.questions.responses
        return {
            key: ANSWER_TYPES[response["method"]].model_validate(response["result"])
            for key, response in responses.items()
        } or None

    @property
    def request_state(self) -> str | None:
        """The `request_state` of that result. It travelled sealed, so it can be trusted."""
        return self._attempt.run.questions.state

    @property
    def idempotency_key(self) -> str:
        """Inside a step: a key that is the same if the step is cut off and runs again."""
        attempt, seed = current_step.get((None, ""))
        if attempt is not self._attempt:
            raise DefinitionError(
                "ctx.idempotency_key", "no step is running", "Read it inside the step's function"
            )
        return digest(self._attempt.run.id, seed)

    @overload
    def step(
        self, name: str | Step, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def step(
        self, name: str | Step, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...

    def step(
        self, name: str | Step, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        """Call `fn` and record its result. When the handler runs again, return the record instead."""
        require_loop("ctx.step")
        if not isinstance(name, Step):
            return self._take(name, fn, args, kwargs, None)
        schedule = RetrySchedule(name, self._waits.of(self._attempt, self._call))
        return self._take(name.name, fn, args, kwargs, schedule)

    def sleep(self, time: Duration) -> Coroutine[Any, Any, None]:
        """Wait for seconds or a `timedelta`, counted from the run's first arrival here. A task is parked."""
        require_loop("ctx.sleep")
        return self._wait("a sleep", seconds_of(time, "ctx.sleep"), None)[1]

    @overload
    def wait_for(
        self, name: str, type: type[T], *, timeout: Duration | None = None
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def wait_for(
        self, name: str, type: Any = ..., *, timeout: Duration | None = None
    ) -> Coroutine[Any, Any, Any]: ...

    def wait_for(
        self, name: str, type: Any = Any, *, timeout: Duration | None = None
    ) -> Coroutine[Any, Any, Any]:
        """The value of this run's next signal of this name, or `TimeoutError`. A task is parked."""
        require_loop("ctx.wait_for")
        adapter, seconds = signal_adapter(type), None if timeout is None else seconds_of(timeout, "timeout")
        schedule, step = self._wait(f"the signal {name!r}", seconds, channel_of(name), adapter)
        return schedule.value(step)

    @must_be_awaited
    async def provider_token(self) -> str:
        """The caller's own access token at the identity provider, refreshed when it is due."""
        if self._provider_token is None:
            fix = "Set SIGN_IN_PROVIDER_TOKENS=true and MCP_SECRET_KEYS"
            raise DefinitionError("ctx.provider_token", "the server keeps no provider tokens", fix)
        token = await self._provider_token(self.caller)
        self._attempt.mask.tokens.add(token)
        return token

    @must_be_awaited
    async def call_tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call another tool of this app as the same caller, through all its checks, and return its value.

        Its steps and questions are part of this run. What it raises is raised here.
        """
        self._attempt.refuse_inside_step("ctx.call_tool")
        return await self._call_tool(name, to_jsonable_python(arguments or {}, bytes_mode="base64"))

    @overload
    async def ask(
        self, model: type[T], message: str, *, key: str | None = None, via_model: bool = False
    ) -> T: ...

    @overload
    async def ask(self, model: type[T], message: str, *, key: str | None = None, fallback: F) -> T | F: ...

    @must_be_awaited
    async def ask(
        self,
        model: Any,
        message: str,
        *,
        key: str | None = None,
        fallback: Any = NO_FALLBACK,
        via_model: bool = False,
    ) -> Any:
        """Have the user fill in a form, or raise `Declined`.

        If the client cannot ask, this returns `fallback`. With none, a durable tool asks by link, and with
        `via_model` it also takes an answer that the model brings.
        """
        if isinstance(model, str):
            raise DefinitionError("ctx.ask", "the message came first", "Write ctx.ask(Model, message)")
        if model is bool:
            return await self._asker.elicit(
                form(message, YES_OR_NO), read_yes_or_no, key, fallback, via_model
            )
        return await self._asker.elicit(
            form(message, form_schema(model)),
            lambda content: read_form(model, content),
            key,
            fallback,
            via_model,
        )

    @must_be_awaited
    async def confirm(
        self, message: str, *, key: str | None = None, fallback: bool = NO_FALLBACK, via_model: bool = False
    ) -> bool:
        """Ask for a yes or no. Only a clear yes is True."""
        try:
            return await self._asker.elicit(
                form(message, YES_OR_NO), read_yes_or_no, key, fallback, via_model
            )
        except Declined:
            return False

    @must_be_awaited
    async def visit(
        self, url: str, message: str, *, key: str | None = None, fallback: bool = NO_FALLBACK
    ) -> bool:
        """Ask the user to open a page: True once they agree to, or raise `Declined`."""
        params = {"mode": "url", "message": clean_text(message), "url": url}
        return bool(await self._asker.elicit(params, lambda _: True, key, fallback))

    @must_be_awaited
    async def approval(self, message: str, *, scope: str, timeout: Duration | None = None) -> Caller:
        """Wait until a signed-in person who holds `scope`, and is not the caller, approves. Return them.

        Raise `Declined` if they refuse, and `TimeoutError` if nobody decides: by default within 7 days.
        """
        call, attempt = self._call, self._attempt
        with attempt.fatal():
            attempt.refuse_inside_step("ctx.approval")
            self._approvals.check(call, scope)
        if call.task_id is None:
            await attempt.stop_when_settled(Detach())
        default = self._waits.settings.task_input_timeout_seconds
        seconds, waits = (
            seconds_of(default if timeout is None else timeout, "timeout"),
            self._waits.of(attempt, call),
        )
        schedule = ApprovalSchedule(
            self._approvals, waits, call, clean_text(attempt.mask.hide(message)), scope.strip(), seconds
        )
        try:
            [approver] = await self._take(schedule.what, schedule.outcome, (schedule.turn,), {}, schedule)
        except Declined:
            attempt.refusal = Refusal(None, attempt.steps_taken)
            raise
        attempt.refusal = None
        return load_caller(approver)

    @must_be_awaited
    async def sample(
        self,
        messages: str | Sequence[SamplingMessage],
        *,
        max_tokens: int = 1024,
        key: str | None = None,
        fallback: Any = NO_FALLBACK,
        **options: Any,
    ) -> CreateMessageResultWithTools:
        """Ask the client's model. `options` are the request's own, such as `system_prompt`."""
        said: Any = messages
        if isinstance(messages, str):
            said = [{"role": "user", "content": {"type": "text", "text": clean_text(messages)}}]
        request = CreateMessageRequest.model_validate(
            {"params": {"messages": said, "max_tokens": max_tokens, **options}}
        ).model_dump(mode="json", by_alias=True, exclude_none=True)
        return await self._asker.answer(request, CreateMessageResultWithTools.model_validate, key, fallback)

    @must_be_awaited
    async def roots(self, *, key: str | None = None, fallback: list[Root] = NO_FALLBACK) -> list[Root]:
        """Ask the client which folders it works in."""
        request = {"method": "roots/list", "params": {}}
        return await self._asker.answer(
            request, lambda r: ListRootsResult.model_validate(r).roots, key, fallback
        )

    @must_be_awaited
    async def become_task(self) -> None:
        """In a tool with `ask_first=True`: go on as a task from here, if the client can follow one."""
        entry = self._call.entry
        if not isinstance(entry, Tool) or entry.task == "forbidden":
            raise DefinitionError(
                f"{entry.kind} {entry.name!r}",
                "it cannot become a task",
                'Declare task="optional", ask_first=True',
            )
        if self._call.may_detach:
            await self._attempt.stop_when_settled(Detach())

    def progress(
        self, done: float, total: float | None = None, message: str | None = None
    ) -> Coroutine[Any, Any, None]:
        """Say how far the work is. Await it; in a `def` that runs in a thread, just call it."""
        if not math.isfinite(done) or (total is not None and not math.isfinite(total)):
            raise ValueError("progress takes finite numbers")
        message = self._attempt.mask.hide(message)
        return self._send(self._call.requester.progress(done, total, message and clean_text(message)))

    def log(self, level: LogLevel, data: Any) -> Coroutine[Any, Any, None]:
        """Send a log message to the client, if it wants this level. Use it like `progress`."""
        if self._attempt.mask.tokens:
            data = self._attempt.mask.hide(to_jsonable_python(data, fallback=str))
        return self._send(
            self._call.requester.log(level, clean_text(data) if isinstance(data, str) else data)
        )

    @property
    def _asker(self) -> Asker:
        return Asker(self._call, self._attempt, self._approvals.links)

    def _take(
        self, name: str, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], schedule: Schedule | None
    ) -> Coroutine[Any, Any, Any]:
        handler = self._call.entry.handler.function
        return self._steps.take(self._attempt, self, handler, name, fn, args, kwargs, schedule)

    def _wait(
        self, what: str, seconds: float | None, channel: str | None, adapter: Any = None
    ) -> tuple[WaitSchedule, Coroutine[Any, Any, Any]]:
        self._call.personal = True
        with self._attempt.fatal():
            self._attempt.refuse_inside_step(f"the wait for {what}")
        schedule = WaitSchedule(self._waits.of(self._attempt, self._call), what, seconds, channel, adapter)
        return schedule, self._take(f"wait for {what}", schedule.outcome, (schedule.turn,), {}, schedule)

    def _send(self, sending: Coroutine[Any, Any, None]) -> Coroutine[Any, Any, None]:
        if running_loop() is self._attempt.loop:
            return sending
        if self._attempt.stop is None:
            asyncio.run_coroutine_threadsafe(sending, self._attempt.loop).result()
            return Done()
        sending.close()
        if current_step.get(None) is None or self._attempt.cancelled:
            # Nothing else can stop a thread whose call has ended.
            raise Stop("the call has ended")
        return Done()


Next = Callable[[Context], Awaitable[Any]]
"""The rest of the middleware, then the handler."""


def answerable(ctx: Context) -> Mapping[str, Any]:
    """The capabilities of the context's client, or none if a question has no way to reach it."""
    return ctx._call.requester.answerable
