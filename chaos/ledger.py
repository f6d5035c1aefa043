"""The outside world: a file to which the tools append what they do. It shares nothing with the store.

Each entry is one write in append mode, so the file's order is the order of events across processes.

    started   a step's function was entered
    recorded  `ctx.step` returned this value, so Ferrule has promised not to run the step again
    answered  `ctx.ask` returned this value
    frozen    the run is about to stop this process
"""

import json
import os
import sys
from typing import NamedTuple


class Entry(NamedTuple):
    kind: str
    pid: int
    order: str = ""
    name: str = ""
    value: str = ""


class Ledger:
    def __init__(self, path):
        self.path = path
        self._entries = []
        self._offset = 0

    def write(self, entry):
        with open(self.path, "ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def note(self, kind, order, name, value=""):
        self.write(Entry(kind, os.getpid(), order, name, value))

    def read(self):
        with open(self.path, "a+b") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        self._entries += [_entry(*json.loads(line)) for line in whole.splitlines()]
        return self._entries


def _entry(kind, pid, *texts):
    """A long run has millions, with the same few words."""
    return Entry(sys.intern(kind), pid, *map(sys.intern, texts))
