"""Four equal periods, each an overload and then calm, under mixed traffic throughout."""

import asyncio
import collections
import contextlib
import dataclasses
import re
import sqlite3
import time

import psutil
import uvloop

from benchmarks import servers
from benchmarks.machine import SERVER_CORE
from benchmarks.soak.clients import KEY, PER_SECOND, SIGNED
from benchmarks.wire import Busy, call, connect, expect, text
from benchmarks.work import cases

PERIODS = 4
ANSWER_SECONDS = 30
_RETENTION_SECONDS = 5
_FLOOD_SECONDS, _HOLD_SECONDS = 3, 4


@dataclasses.dataclass
class Outcome:
    finished: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    failures: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    refusal_seconds: list[float] = dataclasses.field(default_factory=list)
    levels: list[dict[str, float]] = dataclasses.field(default_factory=list)
    """For each period, the lowest of its calm. Traffic moves the peaks, and a leak moves the floor."""


class Soak:
    def __init__(self, server, limit):
        self.server, self.limit, self.outcome = server, limit, Outcome()
        self._visits = set()
        self._floods = 0
        """Goes up as an overload starts and as it ends, so it is odd during one."""

    def _start(self, behave):
        visit = asyncio.create_task(self._visit(behave))
        self._visits.add(visit)
        visit.add_done_callback(self._visits.discard)
        return visit

    async def _visit(self, behave):
        floods, name = self._floods, behave.__name__.strip("_")
        try:
            async with asyncio.timeout(ANSWER_SECONDS), connect(self.server.port, SIGNED) as connection:
                await behave(connection)
            self.outcome.finished[name] += 1
        except Busy:
            if floods == self._floods and not floods % 2:
                self.outcome.failures[f"{name}: turned away with no overload"] += 1
        except TimeoutError:
            self.outcome.failures[f"{name}: no answer in {ANSWER_SECONDS} s"] += 1
        except Exception as error:
            self.outcome.failures[f"{name}: {error!r:.300}"] += 1

    async def _arrivals(self, behave, per_second):
        # Clients come on a clock, and do not wait for one another: a slow server gets no relief.
        due = time.monotonic()
        while True:
            self._start(behave)
            due += 1 / per_second
            await asyncio.sleep(due - time.monotonic())

    async def _overload(self, connection):
        started = time.monotonic()
        try:
            result = await connection.result(call("wait", {"seconds": _HOLD_SECONDS}))
            expect(text(result) == "waited", result)
        except Busy:
            self.outcome.refusal_seconds.append(time.monotonic() - started)

    async def _crowd(self, connection):
        add, ends = cases()["add"], time.monotonic() + _FLOOD_SECONDS
        while time.monotonic() < ends:
            result = await connection.result(add.request)
            expect(add.is_right(result), result)

    async def flood(self):
        """Twice as many slow calls as may be in flight, while quick ones keep the server's core busy."""
        self._floods += 1
        visits, started = [self._start(self._crowd) for _ in range(self.limit // 50)], time.monotonic()
        for number in range(2 * self.limit):
            visits.append(self._start(self._overload))
            await asyncio.sleep(started + _FLOOD_SECONDS * number / (2 * self.limit) - time.monotonic())
        await asyncio.wait(visits)
        self._floods += 1

    def sample(self):
        path = self.server.folder / "soak.db"
        with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
            # Events are a ring of fixed length, which takes minutes to fill. They show in the bytes.
            tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'events'")
            rows = sum(
                db.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0] for (name,) in tables.fetchall()
            )
            [(events,)] = db.execute("SELECT count(*) FROM events")
            [(used,)] = db.execute(
                "SELECT (page_count - freelist_count) * page_size"
                " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
            )
        return {
            "memory, MB": self.server.memory / 1e6,
            "descriptors": psutil.Process(self.server.pid).num_fds(),
            "store, rows": rows,
            "events": events,
            "pages in use, MB": used / 1e6,
            "write-ahead log, MB": path.with_name("soak.db-wal").stat().st_size / 1e6,
            "store, MB": sum(file.stat().st_size for file in path.parent.glob("soak.db*")) / 1e6,
        }

    async def run(self, seconds, periods, pace, show):
        arrivals = [
            asyncio.create_task(self._arrivals(behave, pace * rate)) for behave, rate in PER_SECOND.items()
        ]
        for _ in range(periods):
            ends = time.monotonic() + seconds / periods
            await asyncio.sleep(min(2, seconds / periods / 10))
            await self.flood()
            await asyncio.sleep((ends - time.monotonic()) / 2)
            samples = [self.sample()]
            while time.monotonic() < ends:
                await asyncio.sleep(0.3)
                samples.append(self.sample())
            self.outcome.levels.append({key: min(s[key] for s in samples) for key in samples[0]})
            show(self.outcome.levels[-1])
        for arrival in arrivals:
            arrival.cancel()
        await asyncio.gather(*self._visits)
        await self._start(self._nothing_left_running)

    async def _nothing_left_running(self, connection):
        while text(await connection.result(call("others_running"))) != "0":
            await asyncio.sleep(0.2)


def soak(seconds, *, periods=PERIODS, limit=1000, pace=1, cores=SERVER_CORE, show=lambda levels: None):
    kept = ("TASK_RETENTION", "TASK_INPUT_TIMEOUT", "REQUEST_STATE_TTL", "ANSWER_TIMEOUT")
    env = {
        "MCP_API_KEYS": f"soak:{KEY}",
        "MCP_STORE_URL": "sqlite:///soak.db",
        "MCP_MAX_CONCURRENT_REQUESTS": str(limit),
        **{f"MCP_{name}_SECONDS": str(_RETENTION_SECONDS) for name in kept},
    }
    with servers.ferrule(env, app="benchmarks.soak.app", cores=cores) as server:
        running = Soak(server, limit)
        uvloop.run(running.run(seconds, periods, pace, show))
        log = server.log
    for complaint in re.findall(r"^\S+ (?:ERROR|CRITICAL) +(.*)", log, re.MULTILINE):
        if "broken on purpose" not in complaint:
            running.outcome.failures[f"in the server's log: {complaint:.300}"] += 1
    return running.outcome, log
