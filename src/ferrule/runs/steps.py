"""Runs a step and records it, or returns what an earlier attempt recorded."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import to_json

from ferrule.catalog import clean_text
from ferrule.catalog.handler import Dependency, Handler, is_async
from ferrule.catalog.json_pieces import is_large, pieces
from ferrule.errors import DefinitionError, ToolError
from ferrule.runs import format_1, step_values, token_mask
from ferrule.runs.attempt import Attempt, current_step
from ferrule.runs.dependencies import Dependencies
from ferrule.runs.journal import Record, pending_key
from ferrule.runs.outcomes import Crash, Stop
from ferrule.runs.replay import Place, Replay, let_others_run
from ferrule.runs.step_identity import StepIdentity
from ferrule.runs.step_types import Classes, classes_in, return_type
from ferrule.runs.threads import Threads, call_and_read
from ferrule.runs.transactions import is_open, transactions_in
from ferrule.settings import Settings
from ferrule.telemetry import Telemetry

_last_step_ended: contextvars.ContextVar[float] = contextvars.ContextVar("ferrule.last_step_ended")
_cleaning_up: contextvars.ContextVar[bool] = contextvars.ContextVar("ferrule.cleaning_up", default=False)


class Schedule(Protocol):
    """Decides when a step's function is called, and how often."""

    def replayed(self, record: Record) -> None:
        """The step has this record, so nothing is to be scheduled. No new step has started yet."""

    async def wait_until_due(self, key: str) -> None:
        """Return when the step with this journal key may run, or the attempt has stopped."""

    async def call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """Call the function once. Raise `TryAgain` to be asked again when the step is due."""


class TryAgain(Exception):
    """A step's function failed, and the step is not over."""


@dataclass(slots=True)
class _Step:
    attempt: Attempt
    replay: Replay
    place: Place
    context: Any
    declared: Any
    classes: Classes
    in_handler: bool
    lead_time: float
    schedule: Schedule | None
    started_at: float = 0
    steps_before: int | None = None
    """How many steps had started with this one, if no other was under way then."""
    in_thread: bool = False
    """A thread cannot be stopped."""
    record: Record | None = None
    """How it ended in this attempt. The first way that a step ends is the one that the handler saw."""
    raised: BaseException | None = None


@dataclass
class StepRunner:
    """Takes the steps of every attempt in a process."""

    settings: Settings
    threads: Threads
    dependencies: Dependencies
    telemetry: Telemetry
    after_step: Callable[[str], None]

    def take(
        self,
        attempt: Attempt,
        context: Any,
        handler: Callable[..., Any],
        name: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        schedule: Schedule | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Not a coroutine function: a step takes its turn when it is written, not when it is scheduled."""
        with attempt.fatal():
            if not isinstance(name, str) or not callable(fn):
                if inspect.iscoroutine(fn):
                    fn.close()
                raise DefinitionError(
                    f"step {name!r}", "it needs a name, then a function", "Write ctx.step(name, fn, *args)"
                )
            attempt.refuse_inside_step(f"step {name!r}")
            declared = return_type(fn)
            with _Recording(name):
                classes = classes_in(declared)
            identity = StepIdentity(
                name, functools.partial(fn, *args, **kwargs), handler, attempt.injected, attempt.mask.hide
            )
            place = attempt.replay.claim(identity, attempt.injected)
            if schedule is not None and place.record is not None:
                schedule.replayed(place.record)
        lead_time = attempt.loop.time() - max(_last_step_ended.get(0), attempt.started_at)
        step = _Step(
            attempt,
            attempt.replay,
            place,
            context,
            declared,
            classes,
            attempt.in_handler(),
            lead_time,
            schedule,
        )
        attempt.steps_taken += 1
        if attempt.cancelled and (
            _cleaning_up.get() or isinstance(sys.exception(), asyncio.CancelledError | Stop)
        ):
            _cleaning_up.set(True)
            attempt.may_have_undone = True
            return self._take_unrecorded(step)
        return self._take(step)

    async def _take(self, step: _Step) -> Any:
        attempt, place, replay = step.attempt, step.place, step.replay
        try:
            await attempt.checkpoint()
            if place.record is None or not place.record.cut_off:
                await replay.wait_for_turn(place)
                await attempt.checkpoint()
            if place.record is None or place.record.uncommitted:
                step.started_at = attempt.loop.time()
                while step.record is None:
                    if step.schedule is not None:
                        await step.schedule.wait_until_due(place.key)
                        await attempt.checkpoint()
                    await self._run(step)
                    await attempt.checkpoint()
                await replay.wait_for_turn(place)
                await attempt.checkpoint()
        except asyncio.CancelledError:
            if attempt.stop is None and step.started_at and not replay.abandoned:
                self._cut_off(step)
            raise
        finally:
            replay.returned(place)
            _last_step_ended.set(attempt.loop.time())
        assert place.record is not None
        return await self._hand_back(step, place.record)

    async def _hand_back(self, step: _Step, record: Record) -> Any:
        """The handler sees only what the record holds, on the first run too."""
        attempt, old = step.attempt, record.arguments is None
        if record.error is None and not record.cut_off:
            value = record.value
            if record.held_token:
                value = token_mask.replace(
                    value, attempt.mask.placeholder, await step.context.provider_token()
                )
            with attempt.fatal(), _Recording(record.name):
                if old:
                    return format_1.read_value(record, step.declared)
                return step_values.decode(value, step.classes)
        step.replay.failed(step.place)
        if record.cut_off:
            # The handler gave up on it after about this long, and is about to do so again.
            await asyncio.sleep(record.seconds * 1.5 + 1)
            raise TimeoutError(f"step {record.name!r} was cut off in an earlier run")
        error = format_1.read_error(record) if old else step_values.decode_error(record.error, step.classes)
        _copy_tracebacks(step.raised, error)
        attempt.raised = record.name, error
        raise error

    async def _take_unrecorded(self, step: _Step) -> Any:
        """A cancelled run is never resumed, so a step that undoes its work needs no record."""
        entered = _enter(step)
        try:
            return await self._call(step)
        finally:
            current_step.reset(entered)

    async def _run(self, step: _Step) -> None:
        attempt = step.attempt
        if step.replay.next_order + len(attempt.running) >= (limit := self.settings.max_steps):
            raise ToolError(f"This call has taken more than {limit} steps (MCP_MAX_STEPS).")
        if not attempt.running and attempt.in_handler():
            step.steps_before = attempt.steps_started + 1
        work = attempt.loop.create_task(self._perform(step))
        attempt.track(work)
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            # If the whole attempt is stopped, the attempt decides whether the step goes on.
            if attempt.stop is None and step.record is None and not work.cancelled():
                self._cut_off(step)
                if not step.in_thread:
                    work.cancel()
                    await asyncio.wait([work])
            elif attempt.cancelled:
                await asyncio.wait([work])
            raise
        except Stop as stop:
            attempt.halt(stop)

    async def _perform(self, step: _Step) -> None:
        attempt, name = step.attempt, step.place.identity.name
        _enter(step)
        if attempt.failures:
            await _let_failures_arrive(step)
            await attempt.write_failures()
        if attempt.uncommitted:
            await attempt.write_committed(is_open)
        if attempt.run.writer is not None:
            await attempt.run.writer.confirm()
        if attempt.stop is not None:
            raise attempt.stop
        open_before = [id(connection) for connection in attempt.transactions if is_open(connection)]
        try:
            call = functools.partial(self._call, step)
            value = await (call() if step.schedule is None else step.schedule.call(call))
        except TryAgain:
            step.in_thread = False
            if (key := pending_key(step.place.key, attempt.run.retries)) not in attempt.run.journal:
                [text] = _record_of(step, pending=True).entry().values()
                await attempt.write({key: text})
            return
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError):
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                error = RuntimeError(f"step {name!r} awaited something that was cancelled")
            if step.record is None:
                step.raised = error
                encoded, step.classes = step_values.encode_error(error)
                attempt.failures |= self._end(step, error=attempt.mask.hide(encoded))
            return
        if step.record is not None:
            if not step.replay.abandoned or attempt.failures.pop(step.place.key, None) is None:
                return
            # Its thread ran on, and the handler has failed without going past it. A retry needs the result.
            step.record = step.place.record = None
        with attempt.fatal(), _Recording(name):
            encoded, step.classes = step_values.encode(value)
            if json_size(encoded) > (limit := self.settings.max_result_bytes):
                raise ToolError(
                    f"Step {name!r} ran, but its result is over {limit} bytes (MCP_MAX_RESULT_BYTES)."
                )
        if isinstance(attempt.stop, Crash):
            raise attempt.stop
        masked = attempt.mask.hide(encoded, attempt.mask.placeholder) if attempt.mask.tokens else encoded
        entry = self._end(step, value=masked, held_token=masked is not encoded and masked != encoded)
        if (record := step.place.record) and (used := _open_transactions(step, open_before)):
            attempt.uncommitted.append((record, used))
            placeholder = record._replace(value=None, uncommitted=True)
            entry = {} if record.key in attempt.run.journal else placeholder.entry()
        await attempt.write(entry)
        if attempt.uncommitted:
            await attempt.write_committed(is_open)
        attempt.steps_recorded += 1
        self.after_step(name)

    async def _call(self, step: _Step) -> Any:
        """Call the function. Dependencies that it declares itself end before this returns."""
        identity = step.place.identity
        with self.telemetry.span(f"step {identity.name}"):
            if (needs := _own_dependencies(identity.call)) is None:
                return await self._call_with(step, identity.call)
            async with contextlib.AsyncExitStack() as stack:
                made = await self.dependencies.resolve(needs, step.context, stack)
                return await self._call_with(step, functools.partial(identity.call, **made))

    async def _call_with(self, step: _Step, call: functools.partial[Any]) -> Any:
        step.in_thread = not is_async(call)
        value = await self.threads.run(lambda: call_and_read(call)) if step.in_thread else call()
        step.in_thread = False
        try:
            return await value if inspect.isawaitable(value) else value
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(f"step {step.place.identity.name!r} raised {error!r}") from error

    def _cut_off(self, step: _Step) -> None:
        """The handler stopped waiting for the step, so it must not get its result on a later run either."""
        if step.record is None or not step.record.cut_off:
            step.attempt.failures.pop(step.place.key, None)
            step.attempt.failures |= self._end(step, cut_off=True)
            step.replay.failed(step.place)

    def _end(self, step: _Step, **ending: Any) -> dict[str, str]:
        """Give the step its record and its place in the order, and return the journal entry."""
        place, earlier = step.place, step.place.record
        record = step.record = _record_of(step, **ending)
        step.replay.add(place, record)
        return record.entry(revision=earlier is not None and earlier.error is None)


def json_size(data: Any) -> int:
    """The bytes that JSON values take in UTF-8."""
    try:
        return sum(map(len, pieces(data))) if is_large(data) else len(to_json(data))
    except ValueError:  # Half a surrogate pair, which a record keeps as it is.
        return len(clean_text(repr(data)).encode())


async def _let_failures_arrive(step: _Step) -> None:
    """A step that records an exception on its way to end the handler would make every retry fail."""
    seen = 0
    while seen < (seen := len(step.attempt.failures)):
        await step.replay.wait_until_idle()
        await let_others_run()
    if step.replay.abandoned:
        raise asyncio.CancelledError


def _record_of(step: _Step, **ending: Any) -> Record:
    attempt, identity, earlier = step.attempt, step.place.identity, step.place.record
    return Record(
        step.place.key,
        identity.name,
        step.replay.next_order if earlier is None else earlier.order,
        identity.arguments,
        identity.changed_variables(),
        identity.fingerprint,
        step.in_handler,
        alone=step.steps_before == attempt.steps_started,
        lead_time=round(step.lead_time, 2),
        seconds=round(attempt.loop.time() - step.started_at, 3),
        ended_at=round(time.time(), 3),
        **ending,
    )


def _own_dependencies(call: functools.partial[Any]) -> Handler | None:
    """The function as a handler, if the step leaves parameters for `Depends` or the context to fill."""
    undecorated = not hasattr(call.func, "__wrapped__")
    if (code := getattr(call.func if undecorated else inspect.unwrap(call.func), "__code__", None)) is None:
        return None
    given = len(call.args) + len(call.keywords) + inspect.ismethod(call.func)
    if given >= code.co_argcount + code.co_kwonlyargcount:
        return None
    # A decorator may fill a parameter itself, so there only `Depends` counts.
    for parameter in inspect.signature(call).parameters.values():
        marks = (parameter.default, *getattr(parameter.annotation, "__metadata__", ()))
        unfilled = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
        if any(isinstance(mark, Dependency) for mark in marks) or (unfilled and undecorated):
            return Handler.of_dependency(call)
    return None


def _enter(step: _Step) -> Any:
    return current_step.set((step.attempt, step.place.seed))


def _open_transactions(step: _Step, open_before: list[int]) -> list[Any]:
    """The handler's open transactions that the step began, or was given."""
    if not (still_open := list(filter(is_open, step.attempt.transactions))):
        return []
    given = set(map(id, transactions_in(step.place.identity.given())))
    return [
        connection
        for connection in still_open
        if id(connection) in given or id(connection) not in open_before
    ]


def _copy_tracebacks(original: BaseException | None, copy: BaseException | None) -> None:
    """So that the log shows where a step raised."""
    while original is not None and copy is not None:
        copy.__traceback__ = original.__traceback__
        for pair in zip(getattr(original, "exceptions", ()), getattr(copy, "exceptions", ()), strict=False):
            if all(isinstance(member, BaseException) for member in pair):
                _copy_tracebacks(*pair)
        original, copy = original.__cause__, copy.__cause__


class _Recording:
    """Names the step whose result cannot be recorded."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ValueError):
            fix = "Return what pydantic can write as JSON: plain values, models or dataclasses"
            raise DefinitionError(
                f"step {self._name!r}", f"its result is refused, since {error}", fix
            ) from error
