"""Each suite takes a `Plan` and returns a `Table`."""

from benchmarks.suites import (
    calls,
    console,
    fleet,
    large,
    openapi,
    parked,
    proxy,
    startup,
    steps,
    streams,
    tasks,
)

SUITES = {
    "calls": calls.modern,
    "2025": calls.legacy,
    "scale": calls.scale,
    "confirm": calls.confirmation,
    "workers": calls.workers,
    "tasks": tasks.throughput,
    "fleet": fleet.scaling,
    "parked": parked.parked,
    "console": console.task_list,
    "stored": tasks.stored,
    "idle": tasks.idle,
    "steps": steps.scaling,
    "large": large.result,
    "streams": streams.listen,
    "startup": startup.stdio,
    "api-load": openapi.loading,
    "api-calls": openapi.calls,
    "proxy": proxy.through,
}
