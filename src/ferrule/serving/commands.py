"""The ways to run an app until it is told to stop."""

import contextlib
import contextvars
import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ferrule.serving import logs
from ferrule.serving.process import ServerProcess
from ferrule.settings.exposure import refuse_exposure
from ferrule.transport.stdio.descriptors import Descriptors

if TYPE_CHECKING:
    from ferrule.runtime import Runtime

logger = logging.getLogger("ferrule.serving")

MakeRuntime = Callable[..., "Runtime"]
"""Takes settings as keywords, which win over every other source. The first call may import the app."""

_refusal = contextvars.ContextVar[Exception | None]("ferrule.serving.refusal", default=None)


@contextlib.contextmanager
def refusing_to_serve(error: Exception) -> Iterator[None]:
    """Make `serve` raise `error` within the block, such as while an app's file is imported."""
    token = _refusal.set(error)
    try:
        yield
    finally:
        _refusal.reset(token)


def serve(make_runtime: MakeRuntime, flags: Mapping[str, Any], workers: int = 1) -> None:
    """Serve until told to stop. With several workers, `make_runtime` is pickled and sent to each."""
    if error := _refusal.get():
        raise error
    # The app may choose its own transport, and may print before we can ask it.
    descriptors = None if flags.get("transport") == "http" else Descriptors()
    runtime = _prepare(make_runtime, flags)
    settings = runtime.settings
    if descriptors is not None and settings.transport == "http":
        descriptors.give_back()
        descriptors = None
    if workers > 1:
        from ferrule.serving.workers import refuse_unshared_state

        refuse_unshared_state(settings)
    if settings.transport == "stdio":
        ServerProcess(runtime, descriptors=descriptors, on_ready=partial(_announce, runtime)).run()
        return

    from uvicorn.loops.auto import auto_loop_factory

    from ferrule.serving import http

    refuse_exposure(settings, protected=runtime.guard is not None and runtime.guard.protects)
    http.raise_descriptor_limit(settings)
    with http.bind(settings) as listener:
        port = listener.getsockname()[1]
        make_runtime = partial(make_runtime, **{**flags, "host": settings.host, "port": port})
        if settings.port == 0:
            with logs.held_back():  # They were logged the first time.
                runtime = make_runtime()
        if workers > 1:
            from ferrule.serving.workers import supervise

            supervise(
                make_runtime, listener, workers, partial(_announce, runtime, f" with {workers} workers")
            )
        else:
            announce = partial(_announce, runtime)
            process = ServerProcess(runtime, descriptors=descriptors, listener=listener, on_ready=announce)
            process.run(auto_loop_factory())


def run_tasks(make_runtime: MakeRuntime) -> None:
    """Run the app's tasks and serve no client."""
    runtime = _prepare(make_runtime, {"run_tasks": True})
    announce = partial(logger.info, "Running the tasks of %s %s.", runtime.name, runtime.version)
    ServerProcess(runtime, on_ready=announce).run()


def _prepare(make_runtime: MakeRuntime, flags: Mapping[str, Any]) -> "Runtime":
    # Importing makes almost no garbage, and a tenth of its time would go on looking for some.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with logs.held_back() as records:
            runtime = make_runtime(**flags)
        # What was imported lives as long as the process. Each full collection would spend 50 ms walking it.
        gc.freeze()
        # Python's default, 700 or 2,000 new objects, is less than a busy server has in flight, so most
        # collections would find nothing. Zero turns collection off.
        young = gc.get_threshold()[0]
        gc.set_threshold(young and max(young, 5000))
    finally:
        if collecting:
            gc.enable()
    logs.configure_logging(runtime.settings)
    logs.release(records)
    if runtime.settings.transport == "stdio" and (flags.get("host") or flags.get("port")):
        logger.warning("The host and port have no use on stdio. Add --transport http to listen on them.")
    return runtime


def _announce(runtime: "Runtime", workers: str = "") -> None:
    settings = runtime.settings
    fields: dict[str, str] = {
        "transport": settings.transport,
        "era": settings.protocol_era,
        "era_source": settings.era_source,
    }
    places = [] if settings.transport == "http" else ["stdio"]
    if settings.transport != "stdio":
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = fields["url"] = f"http://{host}:{settings.port}{settings.path}"
        places.append(f"{url} (public URL {settings.resource_uri})" if settings.resource_uri else url)
    logger.info(
        "Serving %s %s in era %s (source: %s)%s on %s",
        runtime.name,
        runtime.version,
        settings.protocol_era,
        settings.era_source,
        workers,
        " and ".join(places),
        extra=fields,
    )
