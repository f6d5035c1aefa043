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
    add("--write", action="store_true", help="put the results and the chart into docs/performance.md")
    add("--profile", choices=profiling.CASES, help="profile Ferrule in one case, and measure nothing")
    options = parser.parse_args()
    suites = set() if options.profile else set(options.only)
    if options.seconds < 1 or options.runs < 1 or options.stored < 2000:
        parser.error("--seconds and --runs take 1 or more, and --stored 2000 or more")
    if options.write and (
        suites != set(SUITES) or set(options.peers) != set(peers.PEERS) or options.runs < 3
    ):
        parser.error("--write replaces every table, so it needs every suite, every peer and 3 runs or more")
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


def method(plan):
    versions = [f"ferrule=={version('ferrule')}", *(peers.PEERS[peer] for peer in plan.peers)]
    return (
        f"Measured on {datetime.date.today()} with `python -m benchmarks --seconds {plan.seconds} "
        f"--runs {plan.runs}`.\nHardware: {machine.describe()}.\n"
        f"Versions: {', '.join(f'`{pin}`' for pin in versions)}."
    )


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
    tables = {}
    for name in options.only:
        started = time.monotonic()
        tables[name] = SUITES[name](plan)
        print(report.section(tables[name]), end="\n\n", flush=True)
        print(f"({name} took {time.monotonic() - started:.0f} s)\n", file=sys.stderr)
    if "calls" in tables:
        print(report.bars(tables["calls"]), end="\n\n")
    print(report.targets(tables.values()), method(plan), sep="\n\n")

    folder, results = PAGE.parent if options.write else peers.WORK, report.markdown(tables, method(plan))
    if "calls" in tables:
        (folder / report.CHART).write_text(report.svg(tables["calls"]), encoding="utf-8")
    if options.write:
        report.rewrite(PAGE, results)
    else:
        (folder / "results.md").write_text(results, encoding="utf-8")
    print(f"\nWritten to {PAGE if options.write else folder / 'results.md'}")


if __name__ == "__main__":
    main()
