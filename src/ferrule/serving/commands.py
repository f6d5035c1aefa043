"""The ways to run an app until it is told to stop."""

import gc
import logging
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ferrule.errors import SettingsError
from ferrule.serving import logs
from ferrule.serving.process import Process
from ferrule.serving.target import load_app, refuse_while_importing
from ferrule.transport.stdio.descriptors import Descriptors

if TYPE_CHECKING:
    from ferrule.app import App
    from ferrule.runtime import Runtime

logger = logging.getLogger("ferrule.serving")


def serve(app: "App", **flags: Any) -> None:
    """Serve `app`. A bad setting ends the program with its message and no traceback."""
    refuse_while_importing()
    try:
        runtime = _prepare(app, flags)
        _serve(app, runtime, flags, None if runtime.settings.transport == "http" else Descriptors())
    except SettingsError as error:
        raise SystemExit(str(error)) from error


def run_target(target: str, *, workers: int = 1, **flags: Any) -> None:
    """Import `target` and serve it. Raises `TargetError` or `SettingsError`."""
    if workers < 1:
        raise SettingsError(f"--workers is {workers}. It takes a whole number above 0.")
    # The app may choose its own transport, and may print before we can ask it.
    descriptors = None if flags.get("transport") == "http" else Descriptors()
    # Importing makes almost no garbage, and a tenth of its time would go on looking for some.
    gc.disable()
    try:
        app = load_app(target)
        runtime = _prepare(app, flags)
    finally:
        gc.enable()
    if descriptors is not None and runtime.settings.transport == "http":
        descriptors.give_back()
        descriptors = None
    if workers == 1:
        _serve(app, runtime, flags, descriptors)
        return

    from ferrule.serving import http
    from ferrule.serving.workers import check, supervise

    check(runtime.settings)
    http.raise_descriptor_limit(runtime.settings)
    with http.bind(runtime.settings) as listener:
        flags = {**flags, "port": listener.getsockname()[1]}
        announce = partial(_announce, _rebuild(app, flags), f" with {workers} workers")
        supervise(target, flags, listener, workers, announce)


def work(app: "App", **flags: Any) -> None:
    """Run the app's tasks and serve no client."""
    refuse_while_importing()
    runtime = _prepare(app, {**flags, "run_tasks": True})
    announce = partial(logger.info, "Running the tasks of %s %s.", runtime.name, runtime.version)
    Process(runtime, on_ready=announce).run()


def _prepare(app: "App", flags: Mapping[str, Any]) -> "Runtime":
    # What was imported lives as long as the process. Each full collection would spend 50 ms walking it.
    gc.freeze()
    with logs.held_back() as records:
        runtime = app.runtime(**flags)
    logs.configure_logging(runtime.settings)
    logs.release(records)
    if runtime.settings.transport == "stdio" and (flags.get("host") or flags.get("port")):
        logger.warning("The host and port have no use on stdio. Add --transport http to listen on them.")
    return runtime


def _rebuild(app: "App", flags: Mapping[str, Any]) -> "Runtime":
    with logs.held_back():  # They were logged the first time.
        return app.runtime(**flags)


def _serve(app: "App", runtime: "Runtime", flags: Mapping[str, Any], descriptors: Descriptors | None) -> None:
    if runtime.settings.transport == "stdio":
        Process(runtime, descriptors=descriptors, on_ready=partial(_announce, runtime)).run()
        return

    from uvicorn.loops.auto import auto_loop_factory

    from ferrule.serving import http

    http.raise_descriptor_limit(runtime.settings)
    with http.bind(runtime.settings) as listener:
        if runtime.settings.port == 0:
            runtime = _rebuild(app, {**flags, "port": listener.getsockname()[1]})
        announce = partial(_announce, runtime)
        Process(runtime, descriptors=descriptors, listener=listener, on_ready=announce).run(
            auto_loop_factory()
        )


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
