"""Cores, clocks and limits. These are Linux's."""

import contextlib
import os
import platform
import re
import resource
import time
from pathlib import Path

import psutil

CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORES = CORES[:1], CORES[1:] or CORES


@contextlib.contextmanager
def on_cores(cores):
    """Keep this thread, and each process that it starts meanwhile, to these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def cpu_seconds(pid):
    """User and system time of a process and all its descendants."""
    root, total = psutil.Process(pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            # The id that clock_getcpuclockid(3) gives. /proc counts only in ticks of 10 ms.
            own = time.clock_gettime(~process.pid << 3 | 2)
            times = process.cpu_times()
            total += own + times.children_user + times.children_system
    return total


def allow_many_sockets():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_busy():
    """Whether other work takes over a quarter of the machine."""
    return psutil.cpu_percent(1) > 25


def describe():
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{model[1] if model else platform.machine()}, {len(CORES)} cores, {memory:.0f} GiB, "
        f"Linux {platform.release().split('-')[0]}, Python {platform.python_version()}"
    )
