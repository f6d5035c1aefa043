"""Tools that are made from an OpenAPI document."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

from benchmarks import peers, servers
from benchmarks.apps.api_document import RECORD, document
from benchmarks.load import PATIENCE_SECONDS, Repeat
from benchmarks.machine import SERVER_CORE, cpu_seconds, on_cores
from benchmarks.plan import FASTMCP, FERRULE, Table, compared
from benchmarks.wire import call, expect, request, text
from benchmarks.work import Case
from tests.support.servers import in_thread

_ANSWER = json.dumps(RECORD).encode()


@contextlib.contextmanager
def _generated(resources):
    with servers.scratch() as folder:
        file = Path(folder) / "generated.json"
        file.write_text(json.dumps(document(resources)))
        yield file


def _load_and_list(python, module, file, _seconds):
    """CPU time after the framework's import, CPU time in all, peak memory, and the bytes of every page."""
    env = {"BENCH_DOCUMENT": str(file), "BENCH_API": "http://api.test"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with servers.scratch() as folder:
        with on_cores(SERVER_CORE):
            command = [python, "-m", f"benchmarks.apps.{module}"]
            process = subprocess.Popen(command, cwd=folder, env=servers.environment(folder, env), **pipes)
        patience = threading.Timer(PATIENCE_SECONDS, process.kill)
        patience.start()
        with process, contextlib.ExitStack() as ending:
            ending.callback(patience.cancel)
            ending.callback(process.kill)
            expect(imported_at := process.stdout.readline(), f"{module} did not load {file}")
            size, cursor = 0, None
            while cursor or not size:
                process.stdin.write(request("tools/list", cursor and {"cursor": cursor}).body + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
                expect(b'"inputSchema"' in line, line)
                size, cursor = size + len(line), json.loads(line)["result"].get("nextCursor")
            cpu = cpu_seconds(process.pid)
            peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
            return 1000 * (cpu - float(imported_at)), 1000 * cpu, peak * 1024 / 1e6, size / 1e3


def loading(plan):
    """Of our own document, or of the files in OPENAPI_DOCUMENTS, which FastMCP must be able to load."""
    given = [
        Path(name).resolve() for name in os.environ.get("OPENAPI_DOCUMENTS", "").split(os.pathsep) if name
    ]
    frameworks = {FERRULE: (sys.executable, "ferrule_api")}
    if "fastmcp" in plan.peers:
        frameworks[FASTMCP] = peers.python("fastmcp"), "fastmcp_api"
    with _generated(plan.tools // 40) as generated:
        files = given or [generated]
        rows = plan.interleave(
            {
                f"{file.name}, {name}": functools.partial(_load_and_list, *how, file)
                for file in files
                for name, how in frameworks.items()
            }
        )
    figures = [
        figure
        for name in (file.name for file in files)
        for n, what, target in [
            (0, "CPU ms to load and list", 0.33),
            (2, "Peak MB for", 1),
            (3, "kB to list", 0.2),
        ]
        for figure in compared(
            f"{what} `{name}`, against FastMCP",
            rows,
            f"{name}, {FERRULE}",
            f"{name}, {FASTMCP}",
            n,
            at_most=target,
        )
    ]
    unit = "From an OpenAPI document to the last page of `tools/list` on stdio"
    columns = ["CPU ms", "With the framework's import", "Peak MB", "List, kB"]
    return Table("Loading an API", unit, columns, rows, figures)


async def _api(scope, receive, send):
    if scope["type"] == "http":
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_ANSWER))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": _ANSWER})


def calls(plan):
    def is_right(result):
        return json.loads(text(result)) == RECORD

    cases = {
        "GET": Case(call("get0", {"id": "7", "expand": True}), is_right),
        "POST": Case(call("create0", {"name": "chisel", "price": 9.5, "tags": ["wood", "steel"]}), is_right),
    }
    with _generated(12) as file, in_thread(lambda port: _api) as url, contextlib.ExitStack() as stack:
        env = {"BENCH_DOCUMENT": str(file), "BENCH_API": url}
        running = {FERRULE: stack.enter_context(servers.ferrule(env, app="benchmarks.apps.ferrule_api"))}
        if "fastmcp" in plan.peers:
            running[FASTMCP] = stack.enter_context(
                servers.peer("fastmcp", env, factory="fastmcp_api:fastest")
            )
        rates = plan.in_short_turns(
            {(name, key): Repeat(server, cases[key]) for key in cases for name, server in running.items()}
        )
    rows = {name: tuple(rates[name, key][0] for key in cases) for name in running}
    figures = [
        figure
        for n, key in enumerate(cases)
        for figure in compared(
            f"{key} calls per CPU-second, against FastMCP", rows, FERRULE, FASTMCP, n, at_least=3
        )
    ]
    unit = "Calls per CPU-second of the MCP server. Ferrule alone makes a POST as a step"
    return Table("Calling an API", unit, list(cases), rows, figures)
