"""Runs a step and records it, or returns what an earlier attempt recorded."""

import asyncio
import dataclasses
import functools
import inspect
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from ferrule.catalog.handler import is_async
from ferrule.errors import DefinitionError, ToolError
from ferrule.runs import step_results
from ferrule.runs.attempt import Attempt, current_step
from ferrule.runs.branches import Branch, current_branch
from ferrule.runs.journal import digest
from ferrule.runs.replay import Place, Record
from ferrule.runs.signals import Crash, Stop
from ferrule.runs.signatures import sign
from ferrule.runs.step_results import StepResult

_CUT_OFF_SECONDS = 0.25


@dataclasses.dataclass(slots=True)
class _Step:
    name: str
    fn: functools.partial[Any]
    result: StepResult
    place: Place
    interruptible: bool = True
    """False while it is in a thread, which cannot be stopped, and once it has a result to write."""
    finished: bool = False


class Steps:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def take(
        self, name: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Coroutine[Any, Any, Any]:
        # Not a coroutine function: a step takes its place when it is written, not when it is scheduled.
        attempt = self._attempt
        with attempt.refusing():
            if not isinstance(name, str) or not callable(fn):
                if inspect.iscoroutine(fn):
                    fn.close()
                raise DefinitionError(
                    f"step {name!r}", "it needs a name, then a function", "Write ctx.step(name, fn, *args)"
                )
            attempt.refuse_inside_step(f"step {name!r}")
            bound, branch = functools.partial(fn, *args, **kwargs), current_branch.get() or Branch()
            place, record = attempt.replay.locate(name, sign(name, bound, attempt.injected), branch)
            step = _Step(name, bound, StepResult(name, fn), place)
        if attempt.cancelled and branch.is_cleaning_up():
            return self._clean_up(step)
        return self._run(step) if record is None else self._recall(step, record)

    async def _recall(self, step: _Step, record: Record) -> Any:
        await self._attempt.checkpoint()
        if record.error is None and not record.cut_off:
            with self._attempt.refusing():
                return step.result.load(record.result)
        self._attempt.replay.failed(step.place)
        if record.error is not None:
            raise step_results.load_error(record.error)
        # If it lost a race, it is cancelled again at once. If it timed out, the whole wait would be wasted.
        await asyncio.sleep(_CUT_OFF_SECONDS)
        raise TimeoutError(f"step {step.name!r} was cut off in an earlier run")

    async def _clean_up(self, step: _Step) -> Any:
        """A cancelled run is never resumed, so a step that undoes its work needs no record."""
        entered = self._enter(step)
        try:
            return step.result.load(await self._call(step))
        finally:
            current_step.reset(entered)

    async def _run(self, step: _Step) -> Any:
        attempt = self._attempt
        await attempt.checkpoint()
        limit = attempt.workshop.settings.max_steps
        if len(attempt.run.steps) + len(attempt.running) >= limit:
            raise ToolError(f"This call has taken more than {limit} steps (MCP_MAX_STEPS).")
        work = attempt.loop.create_task(self._perform(step))
        attempt.track(work)
        try:
            text = await asyncio.shield(work)
        except asyncio.CancelledError:
            if attempt.stopped is None and not attempt.over and not step.finished:
                self._fail(step, Record(*step.place.seat, cut_off=True))
            if step.interruptible:
                work.cancel()
                await asyncio.wait([work])
            raise
        except Stop as stop:
            attempt.halt(stop)
        await attempt.checkpoint()
        return step.result.load(text)

    async def _perform(self, step: _Step) -> str:
        attempt = self._attempt
        self._enter(step)
        current_branch.set(None)
        await attempt.write_failures()
        if attempt.run.keeper is not None:
            await attempt.run.keeper.confirm()
        if attempt.stopped is not None or attempt.over:
            raise attempt.stopped or Stop("the call has ended")
        try:
            text = await self._call(step)
        except Exception as error:
            self._fail(step, Record(*step.place.seat, error=step_results.dump_error(error)))
            raise
        if step.finished:
            return text
        step.finished = True
        if isinstance(attempt.stopped, Crash):
            raise attempt.stopped
        await attempt.write({step.place.key: Record(*step.place.seat, text).dump()})
        attempt.steps_recorded += 1
        attempt.workshop.after_step(step.name)
        return text

    def _fail(self, step: _Step, record: Record) -> None:
        """The first way that a step ends is the one that the handler saw."""
        if not step.finished:
            step.finished = True
            self._attempt.replay.failed(step.place)
            self._attempt.failures[step.place.key] = record.dump()

    def _enter(self, step: _Step) -> Any:
        return current_step.set((self._attempt, digest(self._attempt.run.id, step.place.identity)))

    async def _call(self, step: _Step) -> str:
        workshop = self._attempt.workshop
        with workshop.telemetry.span(f"step {step.name}"):
            step.interruptible = is_async(step.fn)
            value = step.fn() if step.interruptible else await workshop.threads.run(step.fn)
            if inspect.isawaitable(value):
                step.interruptible = True
                try:
                    value = await value
                except (SystemExit, KeyboardInterrupt) as error:
                    raise RuntimeError(f"step {step.name!r} raised {error!r}") from error
            step.interruptible = False
        with self._attempt.refusing():
            text = step.result.dump(value)
            if len(text.encode()) > (limit := workshop.settings.max_result_bytes):
                raise ToolError(
                    f"The result of step {step.name!r} is over {limit} bytes (MCP_MAX_RESULT_BYTES)."
                )
        return text
