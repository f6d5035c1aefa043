"""Makes one attempt at a handler, inside its middleware and dependencies, and says how it ended."""

import asyncio
import dataclasses
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS

from ferrule.caller import Caller
from ferrule.catalog import Tool, clean_text
from ferrule.errors import ArgumentError, DefinitionError, NotFound, StoreError, ToolError
from ferrule.event_loop import Background
from ferrule.runs import faults
from ferrule.runs.access import Access, has_context
from ferrule.runs.approvals import Approvals
from ferrule.runs.asking import Asker
from ferrule.runs.attempt import Attempt
from ferrule.runs.budgets import within_budget
from ferrule.runs.call import Call
from ferrule.runs.context import Context, Next
from ferrule.runs.dependencies import Dependencies
from ferrule.runs.outcomes import (
    Abandoned,
    Cancel,
    Completed,
    Detach,
    Detached,
    Failed,
    Fault,
    HandOver,
    Outcome,
    Pause,
    Rendered,
    Restart,
    Stop,
    Suspended,
    Wait,
)
from ferrule.runs.questions import MAX_TRIES
from ferrule.runs.replay import StepMismatch
from ferrule.runs.results import Results, with_cause
from ferrule.runs.steps import StepRunner
from ferrule.runs.threads import Threads, call_and_read
from ferrule.runs.transactions import transactions_in
from ferrule.runs.transfers import with_uploads
from ferrule.runs.waits import Waits
from ferrule.settings import Settings
from ferrule.telemetry import Telemetry

logger = logging.getLogger("ferrule.runs")

MAX_CALL_DEPTH = 16
_CLEAN_UP_SECONDS = 5
_RESUME_SECONDS = 5


@dataclasses.dataclass
class Executor:
    """Holds every limit and check on a run, so that none can differ between drivers."""

    settings: Settings
    access: Access
    threads: Threads
    dependencies: Dependencies
    steps: StepRunner
    waits: Waits
    approvals: Approvals
    results: Results
    telemetry: Telemetry
    provider_token: Callable[[Caller | None], Awaitable[str]] | None = None
    _stopping: Background = dataclasses.field(default_factory=Background)

    def is_plain(self, call: Call) -> bool:
        """Whether the call needs no attempt: it has no context, dependencies, middleware or timeout."""
        entry = call.entry
        return not (entry.timeout or entry.handler.dependencies or has_context(entry) or entry.takes_uploads)

    async def execute_plain(self, call: Call) -> Completed | Failed | Suspended:
        """Run a plain call in the caller's own asyncio task."""
        try:
            arguments = call.entry.bind(call.arguments, self.settings.ignored_arguments)
            return await self.results.outcome(call, await self._call(call, arguments))
        except BaseException as error:
            task = asyncio.current_task()
            cancelled = isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling()
            if cancelled or isinstance(error, GeneratorExit):
                raise
            return await self._raised(call, error)

    async def execute(self, call: Call, attempt: Attempt, body: Next | None = None) -> Outcome:
        """Run the handler, or `body` in its place. This raises only if it is cancelled itself.

        The handler has an asyncio task of its own, and is cancelled once: its `finally` blocks can await.
        """
        if attempt.stop is not None:
            return Abandoned(attempt.stop)
        timeout = None if body else call.entry.timeout
        task = attempt.task = attempt.loop.create_task(self._handle(call, attempt, body))
        try:
            if not await _ends_within(task, timeout):
                self._interrupt(attempt, task, Cancel())
                await asyncio.wait([task], timeout=_CLEAN_UP_SECONDS)
                late = ToolError(f"{call.name} did not finish within {timeout:g} seconds.")
                return with_cause(self.failure(call, late), attempt, late)
            if attempt.probing is not None:
                await attempt.probing
        except asyncio.CancelledError:
            # A stored run outlives its request: the client may send the round again.
            self._interrupt(attempt, task, Cancel() if attempt.run.writer is None else HandOver())
            raise
        if isinstance(attempt.stop, Restart):
            attempt.begin(verified=True)
            return await self.execute(call, attempt, body)
        try:
            outcome = await self._conclude(call, attempt, task)
        except Stop as stop:
            return Abandoned(stop)
        finally:
            attempt.halt(Stop("the call has ended"))
        if isinstance(outcome, Completed) and not attempt.running:
            attempt.release()
        return outcome

    async def wind_down(self, call: Call, attempt: Attempt) -> None:
        """Before another attempt may start: let the steps under way end, and give the clean-up a moment."""
        try:
            async with asyncio.timeout(call.entry.timeout or self.settings.request_state_ttl_seconds):
                await attempt.drain()
        except TimeoutError:
            attempt.interrupt(HandOver(), steps=True)
        if attempt.task is not None:
            await asyncio.wait([attempt.task], timeout=_CLEAN_UP_SECONDS)

    async def close(self) -> None:
        """Give the handlers that were stopped a moment for their clean-up."""
        await self._stopping.wait(_CLEAN_UP_SECONDS)

    def check_arguments(self, call: Call) -> Completed | Failed | None:
        """Refuse bad arguments ahead of a task, unless middleware, which runs in it, may correct them."""
        if not call.entry.middleware:
            try:
                call.entry.bind(call.arguments, self.settings.ignored_arguments)
            except Exception as error:
                return self.failure(call, error)
        return None

    def failure(self, call: Call, error: BaseException) -> Completed | Failed:
        """The error result of a tool or, for what has none, the protocol error."""
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, MCPError):
            return Failed(faults.sendable(error))
        if isinstance(error, StoreError):
            return Failed(faults.store_failed(error))
        if isinstance(error, faults.CannotAsk) and call.requester.modern:
            return Failed(faults.missing_capability(str(error), error.required))
        entry = call.entry
        subject = f"{entry.kind.capitalize()} {entry.name!r}"
        if isinstance(error, StepMismatch):
            logger.error("%s: %s", subject, error)
        if faults.is_for_the_model(error):
            text = clean_text(str(error)) or type(error).__name__
        else:
            text = (
                f"The {entry.kind} failed with an internal error. Reference: {faults.report(subject, error)}."
            )
        if entry.kind == "tool":
            return Completed(faults.tool_error(text))
        if isinstance(error, NotFound) and entry.kind == "resource":
            return Failed(faults.resource_not_found(call.name, call.requester.modern, text))
        code = INVALID_PARAMS if isinstance(error, ArgumentError | NotFound) else INTERNAL_ERROR
        return Failed(MCPError(code, text))

    async def call_tool(self, outer: Call, attempt: Attempt, name: str, arguments: Mapping[str, Any]) -> Any:
        """Run another tool as part of this attempt, with every check that a client's call gets."""
        if outer.depth >= MAX_CALL_DEPTH:
            raise ToolError(f"Tools call each other more than {MAX_CALL_DEPTH} levels deep.")
        try:
            tool = await self.access.usable_tool(name, outer.caller)
        except MCPError as error:
            raise ToolError(error.message) if error.code == INVALID_PARAMS else error from None
        if tool.once_per is not None or tool.concurrency is not None:
            problem = "once_per and concurrency hold only for a call of its own"
            raise DefinitionError(
                f"ctx.call_tool({name!r})", problem, "Share a function between the two tools"
            )
        if tool.task == "required" and outer.task_id is None:
            if not outer.may_detach:
                raise ToolError(f"The tool {name!r} runs only as a task.")
            await attempt.stop_when_settled(Detach())
        outer.personal = True
        call = dataclasses.replace(
            outer, entry=tool, method="tools/call", name=tool.name, arguments=arguments
        )
        call.depth += 1
        try:
            async with asyncio.timeout(tool.timeout) as limit:
                value = await self._chain(call, attempt)(self._context(call, attempt))
        except TimeoutError:
            if not limit.expired():
                raise
            raise ToolError(f"{name} did not finish within {tool.timeout:g} seconds.") from None
        self.results.check(call, value)
        return value

    async def _raised(self, call: Call, error: BaseException) -> Completed | Failed:
        """What a handler raised. Its text counts against the tool's budget, as a result does."""
        entry, failure = call.entry, self.failure(call, error)
        if (
            isinstance(failure, Completed)
            and isinstance(entry, Tool)
            and (tokens := self.access.budget(entry))
        ):
            return Completed(await within_budget(failure.result, call, tokens, self.results.files))
        return failure

    def _interrupt(self, attempt: Attempt, task: asyncio.Task[Any], reason: Stop) -> None:
        attempt.interrupt(reason, steps=isinstance(reason, Cancel))
        self._stopping.add(task)

    async def _conclude(self, call: Call, attempt: Attempt, task: asyncio.Task[Any]) -> Outcome:
        stop, log = attempt.stop, attempt.run.questions
        if isinstance(stop, Fault):
            error = attempt.mask.hide_in_error(stop.error)
            return with_cause(self.failure(call, error), attempt, error)
        if stop is not None and not isinstance(stop, Pause | Detach):
            return Abandoned(stop)
        outcome: Outcome | BaseException
        if stop is None:
            outcome = task.result()
        elif isinstance(stop, Pause):
            waits = attempt.waits.unfinished if attempt.waits else []
            if attempt.cut_short and call.task_id is not None:
                # That branch may be the one that ends the question's wait, as a timeout does.
                waits = [
                    *waits,
                    Wait("the time to go on with other steps", self.waits.clock.now() + _RESUME_SECONDS),
                ]
            outcome = Suspended(list(attempt.questions.values()), waits=waits)
        else:
            outcome = Detached()
        if isinstance(outcome, BaseException):
            return with_cause(await self._raised(call, outcome), attempt, outcome)
        if isinstance(outcome, Completed):
            return with_cause(outcome, attempt, None)
        await attempt.drain()
        await attempt.write_failures()
        if isinstance(outcome, Suspended) and (outcome.questions or not outcome.waits):
            if log.round >= (limit := self.settings.max_rounds):
                problem = f"No result after {limit} rounds of questions (MCP_MAX_ROUNDS)."
                return with_cause(self.failure(call, ToolError(problem)), attempt, None)
            for question in outcome.questions:
                if question.id is not None:
                    log.positions[question.id] = attempt.replay.position
                elif len(reasons := log.rejections.get(question.key, [])) >= MAX_TRIES:
                    problem = f"The client's answer was rejected: {reasons[-1]}."
                    return with_cause(self.failure(call, ToolError(problem)), attempt, None)
        return outcome

    async def _handle(self, call: Call, attempt: Attempt, body: Next | None) -> Outcome | BaseException:
        try:
            with self.telemetry.run(call.entry.name, attempt.run.trace, call.task_id):
                value = await (body or self._chain(call, attempt))(self._context(call, attempt))
                if body is not None and type(value) is Rendered:
                    return Completed(dict(value.result))
                return await self.results.outcome(
                    call, value, attempt.mask.hide if attempt.mask.tokens else None
                )
        except BaseException as error:
            # Even SystemExit: no handler ends the server.
            if isinstance(error, Stop):
                attempt.halt(error)
            return attempt.mask.hide_in_error(error)

    def _context(self, call: Call, attempt: Attempt) -> Context:
        return Context(
            call,
            attempt,
            self.steps,
            self.waits,
            self.approvals,
            functools.partial(self.call_tool, call, attempt),
            self.provider_token,
        )

    def _chain(self, call: Call, attempt: Attempt) -> Next:
        body: Next = functools.partial(self._invoke, call, attempt)
        for middleware in reversed(call.entry.middleware):
            body = functools.partial(_through, middleware, body)
        return body

    async def _invoke(self, call: Call, attempt: Attempt, ctx: Context) -> Any:
        """Call the handler within its dependencies."""
        handler = call.entry.handler
        arguments = call.entry.bind(ctx.arguments, self.settings.ignored_arguments)
        if call.entry.takes_uploads:
            asker = Asker(call, attempt, self.results.links)
            arguments = await with_uploads(arguments, asker, self.results.files)
        transactions: list[Any] = []
        async with AsyncExitStack() as stack:
            try:
                injected = await self.dependencies.resolve(handler, ctx, stack)
                attempt.injected.update((id(value), value) for value in (ctx, *injected.values()))
                if handler.dependencies:
                    per_call = (injected[n] for n, d in handler.dependencies.items() if d.scope == "call")
                    transactions += transactions_in(per_call)
                    attempt.transactions += transactions
                value = await self._call(call, {**arguments, **injected})
                if attempt.stop is not None or attempt.probing is not None:
                    # The handler caught what was to stop it. Its value counts for nothing.
                    raise attempt.stop or asyncio.CancelledError
            except BaseException as error:
                if call.depth == 0 and attempt.probing is None and not _only_stops(error):
                    await attempt.rewind()
                elif _only_stops(error):
                    await _end_as_after_success(attempt, stack, transactions)
                raise
        await _record_committed(attempt, transactions)
        return value

    async def _call(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        handler = call.entry.handler
        if handler.is_async or not handler.thread:
            value = handler.fn(**arguments)
        else:
            value = await self.threads.run(lambda: call_and_read(functools.partial(handler.fn, **arguments)))
        return await value if handler.is_async or inspect.isawaitable(value) else value


async def _ends_within(task: asyncio.Task[Any], timeout: float | None) -> bool:
    """Wait without cancelling the task. With no timeout, a bare future is cheaper than `asyncio.wait`."""
    if timeout is not None:
        return bool((await asyncio.wait([task], timeout=timeout))[0])
    ended = task.get_loop().create_future()
    task.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
    await ended
    return True


async def _end_as_after_success(attempt: Attempt, stack: AsyncExitStack, transactions: list[Any]) -> None:
    """Let the dependencies of a stopped handler commit, if the next attempt counts on what this one did."""
    if not attempt.cancelled:
        # A step may still be using a dependency.
        await attempt.drain()
    stop, writer = attempt.stop, attempt.run.writer
    if not isinstance(stop, Pause | Detach) and not (isinstance(stop, HandOver) and attempt.steps_recorded):
        return
    if attempt.uncommitted and writer is not None:
        # A successor that has taken over runs those steps again.
        await writer.confirm()
    try:
        await stack.aclose()
    except Exception as error:
        attempt.halt(Fault(error))
    else:
        await _record_committed(attempt, transactions)


async def _record_committed(attempt: Attempt, ended: list[Any]) -> None:
    if ended:
        ids = set(map(id, ended))
        attempt.transactions = [
            connection for connection in attempt.transactions if id(connection) not in ids
        ]
        await attempt.write_committed(lambda connection: id(connection) not in ids)


async def _through(middleware: Any, call_next: Next, ctx: Context) -> Any:
    inner = None

    async def remembering(ctx: Context) -> Any:
        nonlocal inner
        inner = await call_next(ctx)
        return inner

    if (value := await middleware(ctx, remembering)) is None and inner is not None:
        raise DefinitionError(
            f"middleware {middleware!r}", "it dropped the result", "Return what call_next returns"
        )
    return value


def _only_stops(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_stops, error.exceptions))
    return isinstance(error, Stop | asyncio.CancelledError)
