"""Matches the steps of one attempt to the records of earlier ones.

A step gets the record with its name, its arguments and its turn among steps that are alike. Records go
back in the order in which they were made, so concurrent branches interleave as they did before. A step
with no record waits until every record has been claimed; if that does not happen, the run fails.
"""

import asyncio
import heapq
import itertools
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, Protocol

from ferrule.errors import ToolError
from ferrule.runs import format_1
from ferrule.runs.clock import wait_until_set
from ferrule.runs.journal import Record, Run, read_pending, read_records, step_key
from ferrule.runs.step_identity import StepIdentity, identity_of

ORDER_SECONDS = 1.0
"""How much later than before a branch may reach its step, before records go back in any order."""
CLAIM_SECONDS = 3.0
"""How much later than before it may reach it, before its record counts as left over."""

_LOOP_TURNS = 10


class StepMismatch(ToolError):
    """A run does not take the steps that it recorded. The text holds names, and no values."""


class Observer(Protocol):
    """The attempt, as a replay needs it."""

    def in_handler(self) -> bool:
        """Whether the running asyncio task is the handler's own."""

    def stalled(self, error: StepMismatch, *, certain: bool) -> None:
        """Nothing claims the records that are left. If not `certain`, blocked branches may be the cause."""


@dataclass(slots=True)
class Place:
    """Where one step stands in its run."""

    identity: StepIdentity
    key: str
    seed: str
    """What its idempotency key is made from."""
    record: Record | None


@dataclass(order=True, slots=True)
class _Waiter:
    order: float
    arrival: int
    released: asyncio.Future[None] = field(compare=False)
    place: Place | None = field(compare=False)
    """None for an answer."""
    in_handler: bool = field(compare=False)


class Replay:
    """The records of a run, and the steps and answers that wait for their turn."""

    def __init__(self, run: Run, observer: Observer, *, verified: bool = False) -> None:
        """`verified` says that an attempt just before this one claimed every record."""
        records = read_records(run.journal) if run.journal else []
        self.next_order = records[-1].order + 1 if records else 0
        self.abandoned = False
        self.releases = 0
        """How many steps and answers have gone on after waiting for their turn."""
        self._observer = observer
        self._unreturned: OrderedDict[str, Record] = OrderedDict()
        for record in records:
            self._unreturned[record.key] = record
        records += read_pending(run, self.next_order) if run.journal else ()
        self._ignored = {label for record in records for label in record.changed}
        self._ignored_so_far: set[str] = set()
        """Those of the records that have gone back, which at any step are the same on every run."""
        self._keys = {record.key for record in records}
        self._key_turns: dict[str, int] = {}
        self._unclaimed: OrderedDict[str, Record] = OrderedDict()
        self._namesakes: defaultdict[str, int] = defaultdict(int)
        self._by_turn: dict[tuple[str, int], Record] = {}
        self._by_fingerprint: dict[tuple[str, str], deque[tuple[int, Record]]] = {}
        for record in records:
            self._unclaimed[record.key] = record
            self._namesakes[record.name] += 1
            self._index(record)
        self._turns: defaultdict[str, int] = defaultdict(int)
        self._taken: set[tuple[str, int]] = set()
        self._guessed: set[tuple[str, str]] = set()
        self._first_calls: dict[tuple[Any, ...], StepIdentity] = {}
        self._failed: dict[tuple[Any, ...], Place] = {}
        self._format_1 = format_1.StepKeys() if run.format == 1 else None

        self._verified = verified
        self._in_order = not verified
        self._probing = False
        self._waiters: list[_Waiter] = []
        self._arrivals = itertools.count()
        self._changed = asyncio.Event()
        self._releasing: asyncio.Task[None] | None = None

    @property
    def position(self) -> int:
        """The order of the first record that the handler has not reached."""
        return next((record.order for record in self._unclaimed.values()), self.next_order)

    def claim(self, identity: StepIdentity, injected: Container[int]) -> Place:
        """Give a step its place, with its record if it has one."""
        alike = identity_of(identity.name, identity.arguments, self._ignored)
        # One object is one argument, however its attributes change from step to step.
        first = (
            self._first_calls.setdefault(self._same_call(identity), identity)
            if identity.objects
            else identity
        )
        identity.fingerprint = first.fingerprint
        turn, record = self._find(alike, identity, again=first is not identity)
        self._taken.add((alike, turn))
        if not self._ignored.isdisjoint(identity.arguments):
            # A step that a crash cut off must get the key that it had before later records were made.
            alike = identity_of(identity.name, identity.arguments, self._ignored_so_far)
            turn = self._key_turns.get(alike, 0)
        while record is None and step_key(alike, turn) in self._keys:
            turn += 1
        key = seed = step_key(alike, turn)
        self._key_turns[alike] = turn + 1
        self._keys.add(key)
        if self._format_1 is not None:
            in_handler = self._observer.in_handler()
            old_key, seed = self._format_1.next(identity.name, identity.call, injected, in_handler=in_handler)
            record = record or self._unclaimed.get(old_key)
        if record is not None:
            key, identity.fingerprint = record.key, record.fingerprint
            self._unclaimed.pop(key, None)
            self._changed.set()
            if record.pending:
                seed, record = key, None
        if self._failed and (earlier := self._failed.pop(self._same_call(identity), None)):
            seed = earlier.seed
        return Place(identity, key, seed, record)

    def add(self, place: Place, record: Record) -> None:
        """Note the record that a step has just made."""
        place.record = record
        self._ignored.update(record.changed)
        if record.order == self.next_order:
            self.next_order += 1
            self._unreturned[record.key] = record._replace(lead_time=math.inf)

    def failed(self, place: Place) -> None:
        """The step may have had its effect all the same, so the same call again gets its idempotency key."""
        self._failed[self._same_call(place.identity)] = place

    def returned(self, place: Place) -> None:
        """The handler has the step's record, or has stopped waiting for it."""
        if place.record is not None:
            self._ignored_so_far.update(place.record.changed)
        if self._unreturned.pop(place.key, None):
            self._changed.set()

    async def wait_for_turn(self, place: Place) -> None:
        """Return when the step's record is the next or, if it has none, when no record is left."""
        record = place.record
        if self.abandoned:
            raise asyncio.CancelledError
        if record is None:
            if self._unclaimed and not self._verified:
                await self._wait(math.inf, place)
        elif self._waiters or not record.alone or next(iter(self._unreturned), None) != record.key:
            await self._wait(record.order, place)

    async def wait_for_position(self, position: int) -> None:
        """Return once the records that came before an answer have gone back."""
        await self._wait(position - 0.5, None)

    async def wait_until_idle(self) -> bool:
        """Return once nothing waits for its turn, and say whether anything did."""
        if self._releasing is None or self._releasing.done():
            return False
        await asyncio.wait([self._releasing])
        return True

    async def probe(self) -> bool:
        """Cancel the steps with no record, and say whether every record is then claimed.

        Such a step may hold a semaphore that a recorded one waits for, if they queued in another order.
        """
        self._probing = True
        for waiter in self._waiters:
            waiter.released.cancel()
        while self._unclaimed:
            if not await self._changes_within(CLAIM_SECONDS):
                return False
        return True

    def abandon(self) -> None:
        """The handler has failed. End each branch that it left behind when that reaches a step."""
        self.abandoned = True
        for waiter in self._waiters:
            waiter.released.cancel()
        self.close()

    def close(self) -> None:
        """Let every waiter go on, to find that the attempt has stopped."""
        self._verified, self._in_order = True, False
        while self._waiters:
            self._release()
        self._changed.set()

    def _index(self, record: Record) -> None:
        if record.arguments is None:
            return
        alike = identity_of(record.name, record.arguments, self._ignored)
        turn = int(record.key.rpartition(":")[2])
        while (alike, turn) in self._by_turn:
            turn += 1
        self._by_turn[alike, turn] = record
        if record.fingerprint:
            self._by_fingerprint.setdefault((alike, record.fingerprint), deque()).append((turn, record))

    def _find(self, alike: str, identity: StepIdentity, *, again: bool) -> tuple[int, Record | None]:
        while (alike, self._turns[alike]) in self._taken:
            self._turns[alike] += 1
        turn = self._turns[alike]
        record = self._by_turn.get((alike, turn))
        if record is not None and record.fingerprint == identity.fingerprint:
            return turn, record
        # Steps that differ only in objects that cannot be compared may have come in another order.
        same_attributes = self._by_fingerprint.get((alike, identity.fingerprint))
        while same_attributes:
            other_turn, other = same_attributes.popleft()
            if other.key in self._unclaimed:
                return other_turn, other
        if not again and (alike, identity.fingerprint) in self._guessed:
            raise StepMismatch(
                f"Step {identity.name!r} is told from others of its name only by an object that cannot be "
                "compared, and they came in another order than before. Pass the object's id as well."
            )
        if record is not None:
            self._guessed.add((alike, record.fingerprint))
        return turn, record

    def _same_call(self, identity: StepIdentity) -> tuple[Any, ...]:
        fn = identity.call.func
        return (
            identity_of(identity.name, identity.arguments, self._ignored),
            *map(id, (getattr(fn, "__self__", None), *identity.objects)),
        )

    async def _wait(self, order: float, place: Place | None) -> None:
        if self._probing:
            if place is not None and place.record is None:
                raise asyncio.CancelledError
            return
        released = asyncio.get_running_loop().create_future()
        waiter = _Waiter(order, next(self._arrivals), released, place, self._observer.in_handler())
        heapq.heappush(self._waiters, waiter)
        self._changed.set()
        if self._releasing is None or self._releasing.done():
            self._releasing = asyncio.create_task(self._release_in_order())
        await released

    async def _release_in_order(self) -> None:
        while self._waiters:
            # What one record sets off must get as far as it can before the next goes back.
            await let_others_run()
            while self._waiters and self._waiters[0].released.done():
                heapq.heappop(self._waiters)
            if not self._waiters:
                return
            first = self._waiters[0]
            if first.place is not None and first.place.record is not None:
                await self._release_record(first)
            elif self._verified or not self._unclaimed or (not first.place and self.position > first.order):
                self._release()
                while first.place and self._waiters:
                    self._release()
            elif not await self._await_claims(first):
                return

    async def _release_record(self, first: _Waiter) -> None:
        earlier = next(iter(self._unreturned.values()), None)
        if earlier is None or earlier.order >= first.order or not self._in_order:
            self._release()
        elif not await self._changes_within(ORDER_SECONDS + earlier.lead_time * 1.5):
            self._in_order = False

    async def _await_claims(self, first: _Waiter) -> bool:
        """Wait for the records before a new step or an answer. False if the replay has stalled."""
        missing = next(iter(self._unclaimed.values()))
        certain = first.in_handler and missing.in_handler
        if not certain and await self._changes_within(CLAIM_SECONDS + missing.lead_time * 1.5):
            return True
        if missing.arguments is None and self._settle_format_1(missing):
            return True
        self._observer.stalled(self._mismatch(missing), certain=certain)
        return False

    def _settle_format_1(self, missing: Record) -> bool:
        """Format 1 passed over records that no step claimed, and gave a lone step its record by name."""
        blocked = [w for w in self._waiters if w.place and w.place.identity.name == missing.name]
        if blocked and (len(blocked) > 1 or self._namesakes[missing.name] > 1):
            return False
        del self._unclaimed[missing.key], self._unreturned[missing.key]
        if blocked and (place := blocked[0].place):
            place.key, place.record = missing.key, missing
            blocked[0].released.set_result(None)
        return True

    def _mismatch(self, missing: Record) -> StepMismatch:
        places = [waiter.place for waiter in sorted(self._waiters) if waiter.place]
        steps = [place.identity for place in places if place.record is None]
        problem = f"Step {missing.name!r} is recorded, but this run " + (
            f"takes step {steps[0].name!r} without it" if steps else "does not take it"
        )
        if step := next((step for step in steps if step.name == missing.name), None):
            recorded = missing.arguments
            what = "" if recorded is None else step.describe_difference(recorded, self._ignored)
            problem = f"The arguments of step {step.name!r} differ from its record's{what and f': {what}'}"
        return StepMismatch(
            f"{problem}. The call was stopped before any new step. A handler must take the same steps on "
            "every run: read the clock, random values and what a loop runs over inside a step."
        )

    def _release(self) -> None:
        self.releases += 1
        released = heapq.heappop(self._waiters).released
        if not released.done():
            released.set_result(None)

    async def _changes_within(self, seconds: float) -> bool:
        self._changed.clear()
        return await wait_until_set(self._changed, seconds)


async def let_others_run() -> None:
    """Give other tasks the turns of the event loop that a result needs to pass through a few `gather`s."""
    for _ in range(_LOOP_TURNS):
        await asyncio.sleep(0)
