"""Runs a handler once, inside its middleware and dependencies, and says how it ended."""

import asyncio
import functools
import inspect
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, InputRequiredResult

from ferrule.catalog import Resource, clean_text
from ferrule.errors import ArgumentError, DefinitionError, NotFound, StoreError, ToolError
from ferrule.runs import faults
from ferrule.runs.attempt import Attempt, Workshop
from ferrule.runs.branches import own_line
from ferrule.runs.call import Call
from ferrule.runs.context import Context, Next
from ferrule.runs.dependencies import Dependencies
from ferrule.runs.dialogue import Asking, Question, lacking
from ferrule.runs.journal import Run
from ferrule.runs.signals import Detach, Pause, Stop

# 2025 revisions have a code of their own for this.
_RESOURCE_NOT_FOUND = -32002
_CLEAN_UP_SECONDS = 5

Outcome = dict[str, Any] | Asking


class Rendered(NamedTuple):
    """A handler's value that is a wire result already."""

    result: dict[str, Any]


class Runner:
    def __init__(self, workshop: Workshop, dependencies: Dependencies) -> None:
        self._workshop = workshop
        self._dependencies = dependencies
        self._ignored = workshop.settings.ignored_arguments
        self._lingering: set[asyncio.Task[Any]] = set()

    def begin(self, run: Run) -> Attempt:
        return Attempt(run, self._workshop)

    async def run_plain(self, call: Call) -> Outcome:
        """The short way, for a handler that has no context, dependencies, middleware or timeout."""
        try:
            value = await self._call(call, call.entry.bind(call.arguments, self._ignored))
            return self._render(call, value)
        except BaseException as error:
            if isinstance(error, GeneratorExit) or (
                isinstance(error, asyncio.CancelledError) and _cancelling()
            ):
                raise
            return self.failure(call, error)

    async def run(self, call: Call, attempt: Attempt, body: Next | None = None) -> Outcome:
        """Return the result or the questions. Raise `MCPError`, or the `Stop` that ended the attempt.

        The handler has an asyncio task of its own, and is cancelled once: its `finally` blocks can await.
        """
        line = attempt.line = asyncio.create_task(self._line(call, attempt, body))
        timeout = None if body else call.entry.timeout
        try:
            if not (await asyncio.wait([line], timeout=timeout))[0]:
                attempt.cancelled = True
                self._abandon(attempt, line)
                await asyncio.wait([line], timeout=_CLEAN_UP_SECONDS)
                return self.failure(
                    call, ToolError(f"{call.name} did not finish within {timeout:g} seconds.")
                )
        except asyncio.CancelledError:
            # A stored run outlives its request: the client may send the round again.
            attempt.cancelled = attempt.cancelled or attempt.run.keeper is None
            self._abandon(attempt, line)
            raise
        attempt.over = True
        if attempt.spoiled is not None:
            return self.failure(call, attempt.spoiled)
        if isinstance(attempt.stopped, Pause | Detach):
            await attempt.drain()
            await attempt.write_failures()
        if isinstance(attempt.stopped, Pause):
            return self._counted(call, attempt, Asking(list(attempt.questions.values())))
        if attempt.stopped is not None:
            raise attempt.stopped
        outcome: Outcome | BaseException = line.result()
        if isinstance(outcome, BaseException):
            return self.failure(call, outcome)
        if isinstance(outcome, Asking):
            await attempt.write_failures()
            return self._counted(call, attempt, outcome)
        return outcome

    async def wind_down(self, attempt: Attempt) -> None:
        """Before another attempt may start: wait for the steps under way, and a moment for the clean-up."""
        await attempt.drain()
        if attempt.line is not None:
            await asyncio.wait([attempt.line], timeout=_CLEAN_UP_SECONDS)

    def _abandon(self, attempt: Attempt, line: asyncio.Task[Any]) -> None:
        attempt.over = True
        attempt.interrupt()
        self._lingering.add(line)
        line.add_done_callback(self._lingering.discard)

    async def close(self) -> None:
        if self._lingering:
            await asyncio.wait(self._lingering, timeout=_CLEAN_UP_SECONDS)

    def failure(self, call: Call, error: BaseException) -> dict[str, Any]:
        """The error result of a tool. For what has none, raise the protocol error."""
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, MCPError):
            raise error
        if isinstance(error, StoreError):
            raise faults.store_failed(error)
        if isinstance(error, faults.CannotAsk) and call.peer.modern:
            raise faults.missing_capability(str(error), error.required)
        entry = call.entry
        if isinstance(error, ToolError):
            text = clean_text(str(error)) or type(error).__name__
        else:
            reference = faults.report(f"{entry.kind.capitalize()} {entry.name!r}", error)
            text = f"The {entry.kind} failed with an internal error. Reference: {reference}."
        if entry.kind == "tool":
            return faults.tool_error(text)
        if isinstance(error, NotFound) and entry.kind == "resource":
            raise resource_not_found(call.name, call.peer.modern, text)
        raise MCPError(
            INVALID_PARAMS if isinstance(error, ArgumentError | NotFound) else INTERNAL_ERROR, text
        )

    def _counted(self, call: Call, attempt: Attempt, asking: Asking) -> Outcome:
        if attempt.run.dialogue.round < (limit := self._workshop.settings.max_rounds):
            return asking
        return self.failure(call, ToolError(f"No result after {limit} rounds of questions (MCP_MAX_ROUNDS)."))

    async def _line(self, call: Call, attempt: Attempt, body: Next | None) -> Outcome | BaseException:
        if body is None:
            body = functools.partial(self._invoke, call, attempt)
            for middleware in reversed(call.entry.middleware):
                body = functools.partial(_through, middleware, body)
        try:
            with own_line(), self._workshop.telemetry.run(call.entry.name, attempt.run.trace, call.task_id):
                return self._render(call, await body(Context(call, attempt)))
        except BaseException as error:
            # Even SystemExit: no handler ends the server.
            if isinstance(error, Stop):
                attempt.halt(attempt.stopped or error)
            return error

    async def _invoke(self, call: Call, attempt: Attempt, ctx: Context) -> Any:
        await attempt.drain()
        arguments = call.entry.bind(ctx.arguments, self._ignored)
        async with AsyncExitStack() as stack:
            try:
                injected = await self._dependencies.resolve(call.entry.handler, ctx, stack)
                attempt.injected.update(map(id, (ctx, *injected.values())))
                return await self._call(call, {**arguments, **injected})
            except BaseException as error:
                if not _only_stops(error):
                    attempt.rewind()
                    raise
                if not attempt.cancelled:
                    # A step in a thread may still be using a dependency.
                    await attempt.drain()
                if attempt.keeps_its_work:
                    try:
                        await stack.aclose()
                    except Exception as failure:
                        attempt.spoiled = failure
                raise

    async def _call(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        handler = call.entry.handler
        if handler.is_async or not handler.thread:
            value = handler.fn(**arguments)
        else:
            value = await self._workshop.threads.run(functools.partial(handler.fn, **arguments))
        return await value if handler.is_async or inspect.isawaitable(value) else value

    def _render(self, call: Call, value: Any) -> Outcome:
        if type(value) is Rendered:
            return value.result
        if type(value) is InputRequiredResult:
            requests = value.model_dump(mode="json", by_alias=True, exclude_none=True).get(
                "inputRequests", {}
            )
            for request in requests.values():
                if required := lacking(request, call.peer.answerable):
                    raise faults.CannotAsk(required)
            return Asking([Question(key, request) for key, request in requests.items()], value.request_state)
        entry = call.entry
        return entry.render(value, call.name) if isinstance(entry, Resource) else entry.render(value)


def resource_not_found(uri: str, modern: bool, message: str = "Resource not found") -> MCPError:
    return MCPError(INVALID_PARAMS if modern else _RESOURCE_NOT_FOUND, message, {"uri": uri})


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


def _cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
