"""Which record belongs to which call of `ctx.step`.

A step has a signature, from its name and arguments, and a seat: its branch, its name, and how many steps
of that name came before in the branch. When both match a record, all is as it was. The rest of this file
decides what it means when only one does.
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ferrule.errors import DefinitionError
from ferrule.runs.branches import Branch, in_loop
from ferrule.runs.journal import STEP, digest
from ferrule.runs.signatures import Signature

Seat = tuple[str, str, int]


class Record(NamedTuple):
    branch: str
    name: str
    position: int
    result: str = "[null]"
    error: dict[str, Any] | None = None
    cut_off: bool = False
    """The handler gave up waiting for it, and went on."""

    def dump(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))

    @classmethod
    def load(cls, text: str) -> "Record":
        return cls(**json.loads(text))


class Place(NamedTuple):
    key: str
    seat: Seat
    signature: Signature
    identity: str
    """What stays the same if the step is cut off or fails, and is tried again."""


class Replay:
    """Walks one attempt through the steps that earlier attempts recorded."""

    def __init__(self, steps: Mapping[str, str]) -> None:
        self._records = {key: Record.load(text) for key, text in steps.items()}
        self._seated: dict[Seat, str] = {}
        self._unclaimed: dict[str, dict[str, None]] = {}
        for key, record in self._records.items():
            self._seated[record.branch, record.name, record.position] = key
            self._unclaimed.setdefault(_digest_in(key), {})[key] = None
        self._positions: Counter[tuple[str, str]] = Counter()
        self._numbers: Counter[str] = Counter()
        self._assumed: set[tuple[str, str]] = set()
        self._unfinished: dict[tuple[str, str], Place] = {}

    def locate(self, name: str, signature: Signature, branch: Branch) -> tuple[Place, Record | None]:
        series = branch.path, name
        seat = (*series, self._positions[series])
        self._positions[series] += 1
        looping = in_loop()
        first = not (looping or branch.one_of_many or seat[2])
        lone = first and (*series, 1) not in self._seated
        if series in self._assumed:
            raise _changed(name)
        key = self._find(seat, signature, branch, looping=looping, lone=lone)
        if key is None:
            key = self._new_key(signature)
        else:
            del self._unclaimed[_digest_in(key)][key]

        earlier = self._unfinished.pop((branch.path, signature.digest), None)
        if earlier is not None and earlier.signature.is_same_call(signature):
            identity = earlier.identity
        else:
            # This must not depend on what is recorded, which differs from one run to the next.
            identity = key if signature.telling and not first else digest(seat)
        return Place(key, seat, signature, identity), self._records.get(key)

    def failed(self, place: Place) -> None:
        """It may have had its effect all the same, so a retry gets its idempotency key."""
        self._unfinished[place.seat[0], place.signature.digest] = place

    def _find(
        self, seat: Seat, signature: Signature, branch: Branch, *, looping: bool, lone: bool
    ) -> str | None:
        alike, sitting = self._unclaimed.get(signature.digest, {}), self._seated.get(seat)
        if sitting in alike:
            return sitting
        # Workers that share a queue take their items in another order each time.
        pooled = looping and bool(branch.path)
        reordered = signature.telling and (pooled or sitting is not None)
        # A record whose branch this code does not make was left by an earlier version of the handler.
        if key := next((k for k in alike if reordered or self._records[k].branch not in branch.family), None):
            return key
        if sitting is None or pooled or sitting not in self._unclaimed[_digest_in(sitting)]:
            return None
        # A step that stands alone is the same step, even if an argument such as a timestamp differs. In a
        # loop, other arguments may mean other work, and neither skipping it nor running it is safe.
        if not lone:
            raise _changed(seat[1])
        self._assumed.add(seat[:2])
        return sitting

    def _new_key(self, signature: Signature) -> str:
        while True:
            key = f"{STEP}{signature.digest}:{self._numbers[signature.digest]}"
            self._numbers[signature.digest] += 1
            if key not in self._records:
                return key


def _digest_in(key: str) -> str:
    return key.split(":")[1]


def _changed(name: str) -> DefinitionError:
    return DefinitionError(
        f"step {name!r}",
        "its arguments differ from those of the last run",
        "Get what a loop runs over from a step, and read the clock and random values inside the step",
    )
