"""Each suite takes a `Plan` and returns a `Table`."""

from benchmarks.suites import calls, fleet, startup, streams, tasks

SUITES = {
    "calls": calls.modern,
    "2025": calls.legacy,
    "scale": calls.scale,
    "confirm": calls.confirmation,
    "workers": calls.workers,
    "tasks": tasks.throughput,
    "fleet": fleet.scaling,
    "stored": tasks.stored,
    "idle": tasks.idle,
    "streams": streams.listen,
    "startup": startup.stdio,
}
