"""Calls that a proxy passes to another MCP server."""

import contextlib
import json
import sys

import psutil

from benchmarks import servers, work
from benchmarks.load import Repeat
from benchmarks.machine import CLIENT_CORES, cpu_seconds
from benchmarks.plan import FASTMCP, FERRULE, Table, compared

SHARED = "FastMCP, one session for all callers"
_CHILD = ["env", f"PYTHONPATH={servers.ROOT}", sys.executable, "-m", "benchmarks.apps.ferrule_app"]


def _of_the_proxy_alone(load):
    """`Repeat` also counts the time of a process's children, and here the child is the upstream server."""

    def in_children():
        return sum(cpu_seconds(child.pid) for child in psutil.Process(load.server.pid).children())

    def measure(seconds):
        total, children = cpu_seconds(load.server.pid), in_children()
        rate = load(seconds)
        total, children = cpu_seconds(load.server.pid) - total, in_children() - children
        return (rate.per_cpu_second * total / (total - children),)

    return measure


def _beside(plan, upstream):
    env, add = {"BENCH_UPSTREAM": json.dumps(upstream)}, work.cases()["add"]
    wanted = {FERRULE: servers.ferrule(env, app="benchmarks.apps.ferrule_proxy")}
    if "fastmcp" in plan.peers:
        wanted[FASTMCP] = servers.peer("fastmcp", env, factory="fastmcp_proxy:default")
        wanted[SHARED] = servers.peer("fastmcp", env, factory="fastmcp_proxy:fastest")
    with contextlib.ExitStack() as stack:
        loads = {name: Repeat(stack.enter_context(server), add) for name, server in wanted.items()}
        return plan.interleave({name: _of_the_proxy_alone(load) for name, load in loads.items()})


def through(plan):
    with servers.ferrule(cores=CLIENT_CORES) as upstream:
        columns = {"over HTTP": _beside(plan, f"http://127.0.0.1:{upstream.port}/mcp")}
    columns["over stdio"] = _beside(plan, _CHILD)
    rows = {name: tuple(rates[name][0] for rates in columns.values()) for name in columns["over HTTP"]}
    figures = [
        figure
        for name, label in ((FASTMCP, FASTMCP), (SHARED, "FastMCP with one shared session"))
        for n, column in enumerate(columns)
        for figure in compared(
            f"Calls per CPU-second {column}, against {label}", rows, FERRULE, name, n, at_least=3
        )
    ]
    unit = "Calls of `add` per CPU-second of the proxy alone. The upstream is the same Ferrule server for all"
    return Table("Through a proxy", unit, list(columns), rows, figures)
