"""Each suite takes a `Plan` and returns a `Table`."""

from benchmarks.suites import calls, fleet, openapi, parked, startup, streams, tasks, waiting

SUITES = {
    "calls": calls.modern,
    "2025": calls.legacy,
    "scale": calls.scale,
    "confirm": calls.confirmation,
    "workers": calls.workers,
    "tasks": tasks.throughput,
    "fleet": fleet.scaling,
    "parked": parked.parked,
    "stored": tasks.stored,
    "idle": tasks.idle,
    "parked": waiting.parked,
    "streams": streams.listen,
    "startup": startup.stdio,
    "api-load": openapi.loading,
    "api-calls": openapi.calls,
}
