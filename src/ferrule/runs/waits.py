"""Waits for a time or a signal, and the choice between waiting in this process and parking the run.

A wait is a step that starts only once its time or its signal has come, so its end has a place in the order of
the run's records. Its deadline is a note in the journal, written when the run first reaches it.
"""

import asyncio
import dataclasses
import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ferrule.catalog.json_values import dotted
from ferrule.errors import StoreError, ToolError
from ferrule.runs import step_values
from ferrule.runs.attempt import Attempt
from ferrule.runs.call import Call
from ferrule.runs.clock import Clock, wait_until_set
from ferrule.runs.journal import Record, digest, note_key
from ferrule.runs.leases import retrying
from ferrule.runs.outcomes import Detach, Fault, HandOver, Pause, Stop, Wait
from ferrule.runs.replay import let_others_run
from ferrule.runs.signals import Received, Signals, read_value
from ferrule.settings import Settings
from ferrule.store import Event
from ferrule.store.events import EventBus

# Parking a task for less than this would cost more than its worker's slot is worth.
_NOT_WORTH_PARKING_SECONDS = 0.5
_LOOK_AHEAD = 1000


class WaitTimeout(TimeoutError, ToolError):
    """What a run waited for did not come in time."""


class InvalidSignal(ToolError, ValueError):
    """A signal's value does not fit the type that the handler waited for. The text holds no value."""

    number = 0
    """The signal's number."""


@dataclasses.dataclass
class Waits:
    """What the waits of every attempt in a process need."""

    settings: Settings
    clock: Clock
    signals: Signals
    events: EventBus

    def of(self, attempt: Attempt, call: Call) -> "PendingWaits":
        """The attempt's waits. They are made on first need, since most handlers have none."""
        if not isinstance(attempt.waits, PendingWaits):
            attempt.waits = PendingWaits(self, attempt, call)
        return attempt.waits


class PendingWaits:
    """The waits of one attempt. Those that are ready end in the order in which they became so."""

    def __init__(self, services: Waits, attempt: Attempt, call: Call) -> None:
        self.attempt = attempt
        self.clock = services.clock
        self.unfinished: list[Wait] = []
        """What was still waited for when the attempt stopped."""
        self.received: defaultdict[str, set[int]] = defaultdict(set)
        """By channel, the numbers of the signals that the handler has had."""
        self._services = services
        self._call = call
        self._pending: dict[asyncio.Future[Received | None], Wait] = {}
        self._in_branch = False
        self._unread: set[str] = set()
        self._topics: dict[Event, Callable[[Event], None]] = {}
        self._turns: Counter[str] = Counter()
        self._taken: set[tuple[str, int]] = set()
        self._changed = asyncio.Event()
        self._checked = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    def take_turn(self, name: str, seconds: float | None) -> int:
        """A wait is known by its name and turn. In branches, whose order may vary, its length counts too."""
        while (name, self._turns[name]) in self._taken:
            self._turns[name] += 1
        turn = self._turns[name]
        if not self.attempt.in_handler():
            for other in itertools.islice(itertools.count(turn), _LOOK_AHEAD):
                if (note := self.attempt.run.journal.get(self._note(name, other))) is None:
                    break
                if (name, other) not in self._taken and json.loads(note)["seconds"] == seconds:
                    turn = other
                    break
        self._taken.add((name, turn))
        return turn

    def deadline(self, name: str, turn: int, seconds: float) -> float:
        """The end of a wait, which is fixed when the run first reaches it."""
        attempt, key = self.attempt, self._note(name, turn)
        if key in attempt.run.journal:
            return float(json.loads(attempt.run.journal[key])["until"])
        until = self.clock.now() + seconds
        note = {key: json.dumps({"seconds": seconds, "until": until})}
        attempt.track(attempt.loop.create_task(attempt.write(note)))
        return until

    async def wait(self, wait: Wait) -> Received | None:
        """Return the signal once it has come, or None once the time is up or the attempt has stopped."""
        if self.attempt.stop is not None:
            return None
        ended: asyncio.Future[Received | None] = self.attempt.loop.create_future()
        self._pending[ended] = wait
        self._in_branch |= not self.attempt.in_handler()
        if wait.channel is not None:
            self._listen(wait.channel)
        self.look_again()
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            return await ended
        except asyncio.CancelledError:
            if wait.channel is not None and not ended.cancelled() and (signal := ended.result()):
                self.put_back(wait.channel, signal.number)
            raise
        finally:
            self._pending.pop(ended, None)
            self.look_again()

    def put_back(self, channel: str, number: int) -> None:
        """The handler gave up a wait before it saw the signal, so the next wait gets that one."""
        self.received[channel].discard(number)
        self._unread.add(channel)
        self.look_again()

    def look_again(self) -> None:
        """Something has happened that may end a wait, or leave the attempt with nothing else to do."""
        self._checked.clear()
        self._changed.set()

    async def wait_until_checked(self) -> None:
        """Return once every wait that is ready has ended."""
        if self._pending:
            await self._checked.wait()

    def close(self) -> None:
        """Let every wait go on, to find that the attempt has stopped."""
        for ended, wait in self._pending.items():
            if not ended.done():
                self.unfinished.append(wait._replace(after=self._last_received(wait.channel)))
                ended.set_result(None)
        self._pending.clear()
        self._checked.set()
        self._changed.set()
        while self._topics:
            self._services.events.discard(*self._topics.popitem())

    def abandon(self) -> None:
        """The handler has failed. End each branch that it left waiting."""
        for ended in self._pending:
            ended.cancel()
        self.close()

    def _note(self, name: str, turn: int) -> str:
        return note_key(digest(name), f"{self.attempt.run.retries}:{turn}")

    def _last_received(self, channel: str | None) -> int:
        return max(self.received.get(channel or "", ()), default=0)

    def _listen(self, channel: str) -> None:
        def arrived(_: Event) -> None:
            self._unread.add(channel)
            self.look_again()

        self._unread.add(channel)
        if (topic := Event("signal", channel)) not in self._topics:
            self._topics[topic] = arrived
            self._services.events.add(topic, arrived)

    async def _watch(self) -> None:
        try:
            while self._pending:
                self._changed.clear()
                await let_others_run()
                if await self._end_ready_waits():
                    await let_others_run()
                elif self._pending and not self._changed.is_set():
                    self._checked.set()
                    await self._wait_or_stop()
        except StoreError as error:
            self.attempt.halt(HandOver(error))
        except Exception as error:
            self.attempt.halt(Fault(error))
        finally:
            self._checked.set()

    async def _end_ready_waits(self) -> bool:
        unread, self._unread = self._unread, set()
        now = self.clock.now()
        ready: list[tuple[float, asyncio.Future[Received | None], str, Received | None]] = []
        after = {channel: self._last_received(channel) for channel in unread}
        for ended, wait in list(self._pending.items()):
            until = math.inf if wait.until is None else wait.until
            signal = None
            if wait.channel in after or (wait.channel is not None and until <= now):
                signal = await self._read(wait.channel, after.get(wait.channel))
            if wait.channel is not None and signal is not None and signal.sent_at <= until:
                after[wait.channel] = signal.number
                ready.append((signal.sent_at, ended, wait.channel, signal))
            elif until <= now:
                ready.append((until, ended, "", None))
        for _, ended, channel, signal in sorted(ready, key=lambda found: found[0]):
            if signal is not None:
                self._unread.add(channel)
            if not ended.done():
                if signal is not None:
                    self.received[channel].add(signal.number)
                ended.set_result(signal)
        return bool(ready)

    async def _read(self, channel: str, after: int | None) -> Received | None:
        services = self._services

        async def read() -> Received | None:
            await services.events.connect()
            return await services.signals.next(channel, after or self._last_received(channel))

        return await retrying(read, services.settings.lease_seconds)

    async def _wait_or_stop(self) -> None:
        attempt, call, clock = self.attempt, self._call, self.clock
        first = min(self._pending.values(), key=lambda wait: math.inf if wait.until is None else wait.until)
        until = math.inf if first.until is None else first.until
        left, inline_limit = until - clock.now(), self._services.settings.max_inline_wait_seconds
        stay = inline_limit if call.task_id is None else _NOT_WORTH_PARKING_SECONDS
        if attempt.running or attempt.questions:
            await wait_until_set(self._changed, left)
        elif left <= max(stay, clock.settle_seconds if self._in_branch else 0):
            await clock.idle(self._changed, until)
        elif not (self._in_branch and await wait_until_set(self._changed, clock.settle_seconds)):
            attempt.halt(self._reason_to_stop(first, inline_limit))

    def _reason_to_stop(self, first: Wait, inline_limit: float) -> Stop:
        if self._call.task_id is not None:
            return Pause()
        if self._call.may_detach:
            return Detach()
        return Fault(
            ToolError(
                f"{self._call.entry.name} would wait over {inline_limit:g} seconds for {first.what}, which "
                "only a task can do. Its author must declare it as a tool with durable=True."
            )
        )


class WaitSchedule:
    """Makes a step of one wait. `outcome` is the step's function."""

    def __init__(
        self,
        waits: PendingWaits,
        what: str,
        seconds: float | None,
        channel: str | None = None,
        adapter: TypeAdapter[Any] | None = None,
    ) -> None:
        self.what = what
        self.turn = waits.take_turn(what, seconds)
        self._waits = waits
        self._seconds = seconds
        self._channel = channel
        self._adapter = adapter
        self._signal: Received | None = None
        self._recorded: int | None = None

    def replayed(self, record: Record) -> None:
        """Keep the record's signal from a wait beside this one, which may start before this one returns."""
        if self._channel is None or record.cut_off:
            return
        if record.error is None:
            self._recorded = step_values.plain(record.value)[0]
        else:
            self._recorded = getattr(step_values.decode_error(record.error), "number", None)
        if self._recorded:
            self._waits.received[self._channel].add(self._recorded)

    async def wait_until_due(self, key: str) -> None:
        """Return when the time or the signal has come."""
        waits, seconds = self._waits, self._seconds
        until = None if seconds is None else waits.deadline(self.what, self.turn, seconds)
        while True:
            self._signal = await waits.wait(Wait(self.what, until, self._channel))
            if self._signal is None or not self._failed_the_call(self._signal):
                return

    async def call(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """A wait ends once."""
        return await function()

    async def outcome(self, turn: int) -> list[Any] | None:
        """The signal's number and value. `turn` is an argument so that it tells the step from others."""
        if self._channel is None:
            return None
        if self._signal is None:
            raise WaitTimeout(f"The time ran out while waiting for {self.what}.")
        number, attempt = self._signal.number, self._waits.attempt
        try:
            self._read(number, self._signal.text)
        except InvalidSignal:
            await attempt.write({self._refusal_note(number): str(attempt.run.retries)})
            raise
        return [number, self._signal.text]

    async def value(self, step: Awaitable[Any]) -> Any:
        """The signal's value, from the step that this schedules."""
        channel = self._channel or ""
        try:
            number, text = await step
        except asyncio.CancelledError:
            if self._waits.attempt.stop is None and (
                unseen := self._signal.number if self._signal else self._recorded
            ):
                self._waits.put_back(channel, unseen)
            raise
        except InvalidSignal as error:
            self._waits.received[channel].add(error.number)
            raise
        self._waits.received[channel].add(number)
        return self._read(number, text)

    def _read(self, number: int, text: str) -> Any:
        try:
            return self._adapter and read_value(self._adapter, text)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        problem = f"{dotted(('value', *first['loc']))}: {first['msg']}"
        invalid = InvalidSignal(f"The value of {self.what} does not fit its type. {problem}.")
        invalid.number = number
        raise invalid

    def _refusal_note(self, number: int) -> str:
        return note_key(self._channel or "", f"refused:{number}")

    def _failed_the_call(self, signal: Received) -> bool:
        """Whether the call was retried after this signal did not fit, and it still does not."""
        run = self._waits.attempt.run
        if int(run.journal.get(self._refusal_note(signal.number), run.retries)) < run.retries:
            try:
                self._read(signal.number, signal.text)
            except InvalidSignal:
                return True
        return False
