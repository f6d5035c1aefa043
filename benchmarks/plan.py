"""What a run is to do, and the shapes of its results."""

import dataclasses
import math
import statistics
from typing import NamedTuple

from benchmarks.peers import PEERS

FERRULE, SDK, SDK_JSON = "Ferrule", "Official SDK", "Official SDK, JSON mode"
FASTMCP, LITESTAR = "FastMCP", "litestar-mcp"


@dataclasses.dataclass(frozen=True)
class Plan:
    seconds: int = 3
    runs: int = 3
    warm_up: bool = True
    peers: tuple[str, ...] = tuple(PEERS)
    tools: int = 5_000
    stored: int = 100_000
    streams: int = 10_000
    workers: tuple[int, ...] = (1, 2, 4, 8)
    signals: int = 100

    def in_short_turns(self, measures, times=1):
        """The same load in turns of one second. A shared machine's speed drifts by more than these gaps."""
        return self.interleave(measures, runs=times * self.runs * math.ceil(self.seconds), seconds=1)

    def interleave(self, measures, *, warm=True, runs=None, seconds=None):
        """Take each measure once a round, so that a slow minute falls on all alike. Return the medians.

        A measure takes the seconds to run for, and returns a tuple of numbers.
        """
        for measure in measures.values() if warm and self.warm_up else ():
            measure(1)
        samples = {key: [] for key in measures}
        for round_ in range(runs or self.runs):
            for key in reversed(measures) if round_ % 2 else measures:
                samples[key].append(measures[key](seconds or self.seconds))
        return {
            key: tuple(map(statistics.median, zip(*taken, strict=True))) for key, taken in samples.items()
        }


class Figure(NamedTuple):
    """A row of the published table. Its target is for the ratio, or else for the value."""

    name: str
    value: float
    against: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self):
        judged = self.value / (self.against or 1)
        return (self.at_least or 0) <= judged <= (self.at_most or math.inf)


class Table(NamedTuple):
    title: str
    unit: str
    columns: list[str]
    rows: dict[str, tuple[float, ...]]
    figures: list[Figure]


def compared(name, rows, ours, theirs, column=0, **target):
    """The figure for two rows of a table, in a list that is empty if the peer was not run."""
    return [Figure(name, rows[ours][column], rows[theirs][column], **target)] if theirs in rows else []
