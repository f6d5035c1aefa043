"""Several processes on one socket. A worker that dies is replaced."""

import contextlib
import gc
import logging
import multiprocessing
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, cast

from uvicorn.loops.auto import auto_loop_factory

from ferrule.errors import SettingsError
from ferrule.runtime import Runtime
from ferrule.serving import logs
from ferrule.serving.exits import on_signals
from ferrule.serving.process import ServerProcess
from ferrule.settings import Settings
from ferrule.settings.exposure import refuse_exposure

logger = logging.getLogger("ferrule.serving")

_POLL_SECONDS = 0.2
_FIRST_DELAY_SECONDS = 0.5
_MAX_DELAY_SECONDS = 30


def refuse_unshared_state(settings: Settings) -> None:
    """Refuse what keeps state in one process."""
    if settings.transport != "http":
        reason = f"transport {settings.transport} has one client on one pair of pipes. Use --transport http"
    elif settings.protocol_era == "legacy":
        reason = "era legacy keeps each session in one process. Use era auto, which needs no sessions"
    elif settings.store_url and settings.store_url.get_secret_value().strip().lower().startswith("memory:"):
        reason = "processes cannot share a memory:// store. Set MCP_STORE_URL to SQLite or PostgreSQL"
    else:
        return
    raise SettingsError(f"--workers must be 1 here: {reason}.")


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    """The worker writes once it is ready, and stops when our end closes, as it does if we are killed."""
    delay: float | None
    """The wait before a replacement if it ends before it is ready. None for one of the first workers."""
    ready: bool = False


def supervise(
    make_runtime: Callable[[], Runtime], listener: socket.socket, count: int, on_ready: Callable[[], None]
) -> None:
    """Keep `count` workers running until a signal arrives. Exit if one of the first cannot start."""
    # A fork would copy whatever threads and connections the app made when it was imported.
    context = multiprocessing.get_context("spawn")
    workers: list[_Worker] = []
    planned: list[tuple[float, float | None]] = [(0, None)] * count
    stopping = announced = False

    def stop() -> None:
        nonlocal stopping
        stopping = True

    def start(delay: float | None) -> _Worker:
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_work, args=(make_runtime, listener, theirs))
            process.start()
        return _Worker(process, cast("Any", ours), delay)  # Windows has a connection class of its own.

    with on_signals(stop):
        try:
            while not stopping:
                now = time.monotonic()
                workers.extend(start(delay) for due, delay in planned if due <= now)
                planned = [(due, delay) for due, delay in planned if due > now]
                if starting := [worker.pipe for worker in workers if not worker.ready]:
                    wait(starting, _POLL_SECONDS)
                else:
                    time.sleep(_POLL_SECONDS)
                for worker in workers.copy():
                    if not _is_alive(worker) and not stopping:
                        workers.remove(worker)
                        worker.pipe.close()
                        planned.append(_plan_replacement(worker))
                if not announced and (announced := sum(worker.ready for worker in workers) == count):
                    on_ready()
        finally:
            listener.close()
            for worker in workers:
                worker.pipe.close()
            for worker in workers:
                worker.process.join()


def _plan_replacement(worker: _Worker) -> tuple[float, float]:
    """When to start the replacement of a worker that ended, and the replacement's own delay."""
    pid, status = worker.process.pid, worker.process.exitcode
    if worker.ready:
        logger.error("Worker %s ended with status %s. Starting another.", pid, status)
        return 0, _FIRST_DELAY_SECONDS
    if worker.delay is None:
        raise SystemExit(f"Worker {pid} could not start. Its error is above.")
    logger.error(
        "Worker %s ended with status %s as it started. Starting another in %g s.", pid, status, worker.delay
    )
    return time.monotonic() + worker.delay, min(worker.delay * 2, _MAX_DELAY_SECONDS)


def _is_alive(worker: _Worker) -> bool:
    try:
        if not worker.ready and worker.pipe.poll():
            worker.ready = worker.pipe.recv()
    except (EOFError, OSError):
        worker.process.join()
    return worker.process.is_alive()


def _work(make_runtime: Callable[[], Runtime], listener: socket.socket, pipe: Connection) -> None:
    with logs.held_back():  # The supervisor has logged these already.
        runtime = make_runtime()
    # A replacement reads the .env file again, and its auth settings may be gone.
    refuse_exposure(runtime.settings, protected=runtime.guard is not None and runtime.guard.protects)
    logs.configure_logging(runtime.settings)
    gc.freeze()

    def report_ready() -> None:
        with contextlib.suppress(OSError):
            pipe.send(True)

    def watch_supervisor() -> None:
        with contextlib.suppress(OSError):
            wait([pipe])
        process.stop()

    process = ServerProcess(runtime, listener=listener, on_ready=report_ready)
    threading.Thread(target=watch_supervisor, name="ferrule-supervisor", daemon=True).start()
    process.run(auto_loop_factory(use_subprocess=True))
