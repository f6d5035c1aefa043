"""One pass through a handler, from its top until it returns or has to stop."""

import asyncio
import contextlib
import contextvars
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ferrule.errors import DefinitionError
from ferrule.runs.branches import Branch, current_branch
from ferrule.runs.dialogue import Question
from ferrule.runs.journal import Run, digest
from ferrule.runs.replay import Replay
from ferrule.runs.signals import Crash, Detach, Pause, Stop
from ferrule.runs.threads import Threads
from ferrule.settings import Settings
from ferrule.telemetry import Telemetry

# Turns of the event loop in which sibling branches can reach their own question or step.
_SETTLE_TURNS = 10
# After this, a question waits only for the steps that are under way.
_SETTLE_SECONDS = 1

current_step: contextvars.ContextVar[tuple["Attempt", str]] = contextvars.ContextVar("ferrule.step")
"""The attempt and idempotency key of the step that is running."""


@dataclass(slots=True)
class Workshop:
    """What every attempt in a process shares."""

    settings: Settings
    threads: Threads
    telemetry: Telemetry
    after_step: Callable[[str], None]


class Attempt:
    def __init__(self, run: Run, workshop: Workshop) -> None:
        self.run = run
        self.workshop = workshop
        self.loop = asyncio.get_running_loop()
        self.line: asyncio.Task[Any] | None = None
        """The asyncio task of the handler itself. Any other is a branch."""
        self.questions: dict[str, Question] = {}
        self.stopped: Stop | None = None
        self.over = False
        """Nobody waits for the handler any more."""
        self.cancelled = False
        """The run will not be resumed."""
        self.spoiled: Exception | None = None
        """A fault that ends the call whatever the handler catches: going on could repeat or lose work."""
        self.injected: set[int] = set()
        """The ids of the context and the dependencies."""
        self.running: set[asyncio.Task[Any]] = set()
        self.steps_started = 0
        self.steps_recorded = 0
        self.failures: dict[str, str] = {}
        """Records of steps that raised. They are written only if the handler goes past them."""
        self._unwinding = False
        self._settling: asyncio.Task[None] | None = None
        self._asked: Counter[str] = Counter()

    @functools.cached_property
    def _idle(self) -> asyncio.Event:
        return asyncio.Event()

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay(self.run.steps)

    def rewind(self) -> None:
        """The handler failed, and middleware may call it again: it then skips what is recorded."""
        vars(self).pop("replay", None)
        self.failures.clear()
        self._asked.clear()
        if branch := current_branch.get():
            branch.rewind()

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.spoiled = self.spoiled or error
            self.halt(Stop("the call has failed"))
            raise

    @property
    def keeps_its_work(self) -> bool:
        """Whether a handler that is being stopped has done something that the next attempt counts on."""
        if self.cancelled or self.spoiled or isinstance(self.stopped, Crash):
            return False
        if isinstance(self.stopped, Pause | Detach):
            return True
        return self.steps_recorded > 0 and (self.stopped is not None or self.over)

    def halt(self, reason: Stop) -> None:
        """Let no further step or question start. A pause gives way to any other reason."""
        if self.stopped is None or isinstance(self.stopped, Pause):
            self.stopped = reason

    def interrupt(self) -> None:
        """Cancel the handler, unless it is on its way out already: its clean-up must be able to await."""
        if not self._unwinding and self.line is not None:
            self._unwinding = True
            self.line.cancel()

    def track(self, work: asyncio.Task[Any]) -> None:
        self.steps_started += 1
        self.running.add(work)
        self._idle.clear()
        work.add_done_callback(self._forget)

    async def drain(self) -> None:
        """Wait until the steps that are under way are recorded."""
        while self.running:
            await self._idle.wait()

    async def write(self, entries: dict[str, str]) -> None:
        if entries and self.run.keeper is not None:
            await self.run.keeper.append(entries)
        self.run.steps.update(entries)

    async def write_failures(self) -> None:
        failures, self.failures = self.failures, {}
        await self.write(failures)

    async def checkpoint(self) -> None:
        """Raise if the attempt has been stopped."""
        if self.stopped is None:
            if self.over:
                raise Stop("the call has ended")
            return
        if not isinstance(self.stopped, Crash):
            await self.drain()
        if asyncio.current_task() is self.line:
            self._unwinding = True
        else:
            # Cancelling the handler ends all its branches, each with one signal, and keeps `gather` from
            # returning the stop as a value. Only a branch that nothing awaits gets past this.
            self.interrupt()
            await _let_others_run()
        raise self.stopped

    def identify(self, request: dict[str, Any], key: str | None) -> Question:
        self.refuse_inside_step("a question")
        content = digest(request, key, (current_branch.get() or Branch()).path)
        id_ = digest(content, self._asked[content])
        self._asked[content] += 1
        return Question(key or f"q-{id_[:8]}", request, id_)

    async def pause_for(self, question: Question) -> NoReturn:
        await self.checkpoint()
        if self.questions.setdefault(question.key, question) is not question:
            problem = "it is asked twice at once"
            raise DefinitionError(f"question {question.key!r}", problem, "Give each its own key")
        await self.stop(Pause())

    async def stop(self, reason: Stop) -> NoReturn:
        """End the attempt once its branches have gone as far as they can."""
        self.refuse_inside_step("a pause")
        if self._settling is None:
            self._settling = self.loop.create_task(self._settle(reason))
        await asyncio.shield(self._settling)
        await self.checkpoint()
        raise reason

    def refuse_inside_step(self, subject: str) -> None:
        if current_step.get((None, ""))[0] is self:
            problem = "it is inside a step, which a re-run skips"
            raise DefinitionError(subject, problem, "Move it out of the step")

    async def _settle(self, reason: Stop) -> None:
        mark, deadline = None, self.loop.time() + _SETTLE_SECONDS
        while self.stopped is None and mark != (mark := (self.steps_started, len(self.questions))):
            await self.drain()
            await _let_others_run()
            if self.loop.time() > deadline:
                break
        if self.stopped is None and not (self.over or (self.line and self.line.done())):
            self.stopped = reason

    def _forget(self, work: asyncio.Task[Any]) -> None:
        self.running.discard(work)
        if not self.running:
            self._idle.set()
        if not work.cancelled() and isinstance(error := work.exception(), Stop):
            self.halt(error)


async def _let_others_run() -> None:
    for _ in range(_SETTLE_TURNS):
        await asyncio.sleep(0)
