"""One pass through a handler, from its top until it returns or has to stop."""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

from ferrule.errors import DefinitionError
from ferrule.runs.journal import Record, Run, digest
from ferrule.runs.outcomes import Cancel, Crash, Fault, Pause, Restart, Stop, Wait
from ferrule.runs.questions import Question
from ferrule.runs.replay import Replay, StepMismatch, let_others_run
from ferrule.runs.token_mask import TokenMask

# After this, a question waits only for the steps that are under way.
_SETTLE_SECONDS = 1

current_step: contextvars.ContextVar[tuple["Attempt", str]] = contextvars.ContextVar("ferrule.step")
"""The attempt of the step that is running, and the seed of its idempotency key."""


class Waiting(Protocol):
    """The waits of an attempt, as `waits.PendingWaits` keeps them."""

    unfinished: list[Wait]

    def look_again(self) -> None:
        """A step has ended, or a question was withdrawn."""

    async def wait_until_checked(self) -> None:
        """Return once every wait that is ready has ended."""

    def close(self) -> None:
        """The attempt has stopped."""

    def abandon(self) -> None:
        """The handler has failed."""


class Refusal(NamedTuple):
    """A person said no."""

    question: str | None
    steps_before: int


class Attempt:
    """What the handler's task, its branches and their steps share. `stop` alone says whether they go on."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.mask = TokenMask(run.id)
        self.loop = asyncio.get_running_loop()
        self.begin()

    def begin(self, *, verified: bool = False) -> None:
        """Start from the handler's top. `verified` says that the run has just matched all its records."""
        self.task: asyncio.Task[Any] | None = None
        """The asyncio task of the handler itself. Any other is a branch."""
        self.stop: Stop | None = None
        self.started_at = self.loop.time()
        self.questions: dict[str, Question] = {}
        self.injected: dict[int, Any] = {}
        """The context and the dependencies, by id."""
        self.transactions: list[Any] = []
        """What the handler's per-call dependencies gave that can hold a transaction."""
        self.running: set[asyncio.Task[Any]] = set()
        self.steps_started = 0
        self.steps_recorded = 0
        self.failures: dict[str, str] = {}
        """Entries for steps that raised. They are written only if the handler goes past them."""
        self.uncommitted: list[tuple[Record, list[Any]]] = []
        """Records that wait for transactions to end."""
        self.probing: asyncio.Task[None] | None = None
        self.waits: Waiting | None = None
        self.steps_taken = 0
        """Those that were replayed too."""
        self.raised: tuple[str, BaseException] | None = None
        """The last step that raised, and its exception."""
        self.refusal: Refusal | None = None
        """Set while the last answer was a no."""
        self.may_have_undone = False
        """The handler was told that the run is over for good, or took a step in its clean-up."""
        self.cut_short = False
        """It paused for a question while another branch was still taking steps."""
        self._stopping_branches = 0
        self._verified = verified
        self._replay: Replay | None = None
        self._asked: defaultdict[str, int] = defaultdict(int)
        self._settling: asyncio.Task[None] | None = None
        self._interrupted = False

    @property
    def replay(self) -> Replay:
        """Made on first need, since most handlers take no step."""
        if self._replay is None:
            self._replay = Replay(self.run, self, verified=self._verified)
        return self._replay

    @property
    def cancelled(self) -> bool:
        """Whether the run will not be resumed."""
        return isinstance(self.stop, Cancel)

    def in_handler(self) -> bool:
        """Whether the running asyncio task is the handler's own."""
        return asyncio.current_task(self.loop) is self.task

    async def rewind(self) -> None:
        """The handler failed. Middleware may call it again, and it then skips what is recorded."""
        if self.waits is not None:
            self.waits.abandon()
            self.waits = None
        if self._replay is not None:
            self._replay.abandon()
            await self.drain()
        self._replay = None
        for collected in (self.failures, self.uncommitted, self.transactions, self._asked):
            collected.clear()

    def halt(self, reason: Stop) -> None:
        """Let no further step or question start."""
        if self.stop is None or reason.rank > self.stop.rank:
            self.stop = reason
        if self._replay is not None:
            self._replay.close()
        if self.waits is not None:
            self.waits.close()

    def interrupt(self, reason: Stop, *, steps: bool = False) -> None:
        """Halt, and cancel the handler unless it is on its way out: its clean-up must be able to await.

        The steps under way go on and are recorded, unless `steps` says to cancel them too.
        """
        self.halt(reason)
        if not self._interrupted and self.task is not None:
            self._interrupted = True
            self.task.cancel()
        if steps:
            for step in self.running:
                if not step.cancelling():
                    step.cancel()

    def fatal(self) -> "_Fatal":
        """An exception in this block ends the call, whatever the handler catches."""
        return _Fatal(self)

    def release(self) -> None:
        """The call has its result. Undo the cycles that would keep it in memory until a collection."""
        self.injected.clear()
        self._replay = None

    def stalled(self, error: StepMismatch, *, certain: bool) -> None:
        """The replay cannot go on."""
        if self.questions:
            # The records that are left may come after the answer.
            self.halt(Pause())
        elif certain:
            self.halt(Fault(error))
        else:
            self.probing = asyncio.create_task(self._probe(error))

    def track(self, step: asyncio.Task[Any]) -> None:
        """Count a step as under way until its task ends."""
        self.steps_started += 1
        self.running.add(step)
        step.add_done_callback(self._forget)

    async def drain(self) -> None:
        """Wait until the steps that are under way are recorded."""
        while self.running:
            await asyncio.wait(self.running)

    async def write(self, entries: dict[str, str]) -> None:
        """Add to the run's journal, in the store too if the run is kept there."""
        if entries and self.run.writer is not None:
            await self.run.writer.append(entries)
        self.run.journal.update(entries)

    async def write_failures(self) -> None:
        """Record the steps that raised, since the handler has gone past them."""
        failures, self.failures = self.failures, {}
        await self.write(failures)

    async def write_committed(self, is_open: Callable[[Any], bool]) -> None:
        """Record the steps whose transactions have ended."""
        entries, waiting = {}, []
        for record, transactions in self.uncommitted:
            if any(map(is_open, transactions)):
                waiting.append((record, transactions))
            else:
                entries.update(record.entry(revision=True))
        self.uncommitted = waiting
        await self.write(entries)

    async def checkpoint(self) -> None:
        """Raise if the attempt has been stopped."""
        if self.stop is None:
            return
        if not isinstance(self.stop, Crash | Cancel):
            await self.drain()
        if self.in_handler():
            self._interrupted = True
        else:
            # Cancelling the handler ends all its branches, each with one signal, and keeps `gather` from
            # returning the stop as a value. Only a branch that nothing awaits gets past this.
            self.interrupt(self.stop)
            if branch := asyncio.current_task():
                # Else asyncio logs the stop as an error that nobody retrieved.
                branch.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            await let_others_run()
        raise self.stop

    def identify(self, request: dict[str, Any], key: str | None) -> Question:
        """A question is known by its content, and its turn among those that are alike."""
        self.refuse_inside_step("a question")
        content = digest(request, key, "")
        id_ = digest(content, self._asked[content])
        self._asked[content] += 1
        return Question(key or f"q-{id_[:8]}", request, id_)

    async def pause_for(self, question: Question) -> NoReturn:
        """Stop until the client has answered."""
        await self.checkpoint()
        if self.questions.setdefault(question.key, question) is not question:
            problem = "it is asked twice at once"
            raise DefinitionError(f"question {question.key!r}", problem, "Give each its own key")
        try:
            await self.stop_when_settled(Pause())
        except asyncio.CancelledError:
            if self.stop is None:
                del self.questions[question.key]
                if self.waits is not None:
                    self.waits.look_again()
            raise

    async def stop_when_settled(self, reason: Stop) -> NoReturn:
        """End the attempt once its branches have gone as far as they can."""
        self.refuse_inside_step("a pause")
        if self._settling is None:
            self._settling = self.loop.create_task(self._settle(reason))
        self._stopping_branches += 1
        try:
            await asyncio.shield(self._settling)
        except asyncio.CancelledError:
            self._stopping_branches -= 1
            if self.stop is None and not self._stopping_branches and self._settling is not None:
                # The handler has given up every branch that wanted to stop, as after a race.
                self._settling.cancel()
                self._settling = None
            raise
        await self.checkpoint()
        raise reason

    def refuse_inside_step(self, subject: str) -> None:
        """Raise if the running code is a step of this attempt."""
        if current_step.get((None, ""))[0] is self:
            problem = "it is inside a step, which a re-run skips"
            raise DefinitionError(subject, problem, "Move it out of the step")

    async def _settle(self, reason: Stop) -> None:
        mark, deadline = None, self.loop.time() + _SETTLE_SECONDS
        while self.stop is None and mark != (mark := self._progress()):
            await self.drain()
            await let_others_run()
            if self.waits is not None:
                await self.waits.wait_until_checked()
            if self._replay is not None and await self._replay.wait_until_idle():
                mark = None
                await let_others_run()
            if self.steps_started and self.loop.time() > deadline:
                self.cut_short = mark != self._progress()
                break
        if self.task is not None and not self.task.done():
            self.halt(reason)

    def _progress(self) -> tuple[int, int, int]:
        """Changes whenever a branch has gone on."""
        return self.steps_started, len(self.questions), self._replay.releases if self._replay else 0

    async def _probe(self, error: StepMismatch) -> None:
        self.halt(Restart() if await self.replay.probe() else Fault(error))

    def _forget(self, step: asyncio.Task[Any]) -> None:
        self.running.discard(step)
        if self.waits is not None:
            self.waits.look_again()
        if not step.cancelled() and isinstance(error := step.exception(), Stop):
            self.halt(error)


class _Fatal:
    """A class, since each step enters three and a generator costs four times as much."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._attempt.halt(Fault(error))
