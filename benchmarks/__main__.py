"""Measure Ferrule beside other MCP frameworks, on loopback. A wrong answer ends the run."""

import argparse
import datetime
import os
import shutil
import signal
import sys
import time
from importlib.metadata import version

from benchmarks import machine, peers, profiling, report
from benchmarks.plan import Plan
from benchmarks.servers import ROOT
from benchmarks.suites import SUITES
from tests.support.postgres import NoPostgres, binaries

PAGE = ROOT / "docs" / "performance.md"


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SUITES, default=list(SUITES), metavar="SUITE", help=", ".join(SUITES))
    add(
        "--peers",
        nargs="*",
        choices=peers.PEERS,
        default=list(peers.PEERS),
        help="with no name, Ferrule alone",
    )
    add("--seconds", type=int, default=Plan.seconds, help="of load in each run (default: %(default)s)")
    add("--runs", type=int, default=Plan.runs, help="to take the median of (default: %(default)s)")
    add("--stored", type=int, default=Plan.stored, help="tasks in a full store (default: %(default)s)")
    add("--write", action="store_true", help="replace these suites' rows in docs/performance.md")
    add("--profile", choices=profiling.CASES, help="profile Ferrule in one case, and measure nothing")
    options = parser.parse_args()
    suites = set() if options.profile else set(options.only)
    if options.seconds < 1 or options.runs < 1 or options.stored < 2000:
        parser.error("--seconds and --runs take 1 or more, and --stored 2000 or more")
    if options.write and (set(options.peers) != set(peers.PEERS) or options.runs < 3):
        parser.error("--write needs every peer, and 3 runs or more")
    if len(machine.CORES) < 2:
        parser.error("needs two cores: one for the server and one for its clients")
    needs_redis = "fastmcp" in options.peers and suites & {"tasks", "idle"}
    for program in ["wrk", "redis-server"] if needs_redis else ["wrk"]:
        if not shutil.which(program):
            parser.error(f"needs {program}")
    try:
        if suites & {"tasks", "idle", "stored", "fleet", "parked", "console"}:
            binaries()
    except NoPostgres as missing:
        parser.error(str(missing))
    return options


def versions(plan):
    pins = [f"ferrule=={version('ferrule')}", *(peers.PEERS[peer] for peer in plan.peers)]
    return f"Hardware: {machine.describe()}.\nVersions: {', '.join(pins)}."


def main():
    options = parse()
    # Unwind, so that no server or database outlives the run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    machine.allow_many_sockets()
    os.sched_setaffinity(0, machine.CLIENT_CORES)
    if options.profile:
        profiling.profile(options.profile, options.seconds)
        return
    plan = Plan(options.seconds, options.runs, peers=tuple(options.peers), stored=options.stored)
    for peer in plan.peers:
        peers.install(peer)
    busy = ", busy" if machine.is_busy() else ""
    tables, run = {}, f"{datetime.date.today()}, {plan.runs} x {plan.seconds} s{busy}"
    for name in options.only:
        started = time.monotonic()
        table = tables[name] = SUITES[name](plan)
        print(report.section(table), end="\n\n", flush=True)
        print(f"({name} took {time.monotonic() - started:.0f} s)\n", file=sys.stderr)
        # At once, so that a run that is cut short keeps what it has measured.
        if options.write:
            report.rewrite(PAGE, {name: table}, run, SUITES)
            if name == "calls":
                PAGE.with_name(report.CHART).write_text(report.svg(table), encoding="utf-8")
    if "calls" in tables:
        print(report.bars(tables["calls"]), end="\n\n")
    print(report.figures(tables, run), versions(plan), sep="\n\n")


if __name__ == "__main__":
    main()
