"""OpenTelemetry spans and metrics. With no provider set up, each hook returns at once."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from mcp import MCPError
from opentelemetry import context, metrics, propagate, trace

_OFF = contextlib.nullcontext()
# The boundaries that the MCP semantic conventions advise.
_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)


class Telemetry:
    """The spans and metrics of one replica."""

    def __init__(
        self, tracer_provider: trace.TracerProvider | None, meter_provider: metrics.MeterProvider | None
    ) -> None:
        self.tracing = self.metering = False
        self.queue: Mapping[str, float | None] = {}
        """The store's latest `QueueStats`. Empty while the store is down."""
        self._providers = tracer_provider, meter_provider

    def start(self, streams: Callable[[], int], running_tasks: Callable[[], int]) -> None:
        """Look for providers. Start-up hooks have run by now, and may have set the global ones."""
        tracers = self._providers[0] or trace.get_tracer_provider()
        meters = self._providers[1] or metrics.get_meter_provider()
        self.tracing, self.metering = _is_real(tracers), _is_real(meters)
        if not (self.tracing or self.metering):
            return
        self._tracer = tracers.get_tracer("ferrule")
        meter = meters.get_meter("ferrule")
        self._duration = meter.create_histogram(
            "mcp.server.operation.duration",
            "s",
            "Time to answer a request",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._finished = meter.create_counter(
            "ferrule.tasks.finished", "{task}", "Tasks that this process ended"
        )
        for name, unit, read in (
            ("ferrule.streams.open", "{stream}", streams),
            ("ferrule.tasks.running", "{task}", running_tasks),
            ("ferrule.tasks.queued", "{task}", lambda: self.queue.get("depth")),
            ("ferrule.tasks.oldest_wait", "s", lambda: self.queue.get("oldest_wait")),
            ("ferrule.tasks.parked", "{task}", lambda: self.queue.get("parked")),
            ("ferrule.tasks.failed", "{task}", lambda: self.queue.get("failed")),
        ):
            meter.create_observable_gauge(name, [_observer(read)], unit)

    def carrier(self) -> dict[str, str]:
        """The current trace, for a later round or a task to go on with."""
        carrier: dict[str, str] = {}
        if self.tracing:
            propagate.inject(carrier)
        return carrier

    def span(self, name: str) -> AbstractContextManager[Any]:
        """A span under the current one."""
        return self._span(name, {}) if self.tracing else _OFF

    def run(self, name: str, origin: Mapping[str, str], task_id: str | None) -> AbstractContextManager[Any]:
        """A span for a later round or a task, in the trace in which the call began."""
        if not self.tracing or not (origin or task_id):
            return _OFF
        request = trace.get_current_span().get_span_context()
        links = [trace.Link(request)] if request.is_valid and task_id is None else None
        # With no auth the whole id is the task's secret.
        attributes = {"ferrule.task.id_prefix": task_id[:8]} if task_id else {}
        kind = "task" if task_id else "resume"
        return self._span(f"{kind} {name}", attributes, propagate.extract(origin), links=links)

    def task_finished(self, tool: str, status: str) -> None:
        """Count a task that this process ran to its end."""
        if self.metering:
            self._finished.add(1, {"gen_ai.tool.name": tool, "ferrule.task.status": status})

    async def request(
        self,
        name: str,
        labels: dict[str, str],
        details: Mapping[str, str],
        parent: Mapping[str, str],
        serve: Callable[[], Awaitable[Any]],
    ) -> Any:
        """Serve a request under a span. `labels` have few values, and go on the metric too."""
        started = time.perf_counter()
        received = propagate.extract(parent, context.get_current())
        with self._span(name, {**labels, **details}, received, kind=trace.SpanKind.SERVER) as span:
            try:
                result = await serve()
                if isinstance(result, dict) and result.get("isError"):
                    labels["error.type"] = "tool_error"
                    span.set_status(trace.StatusCode.ERROR)
                span.set_attributes(labels)
                return result
            except Exception as error:
                labels.update(_error_labels(error))
                raise
            finally:
                self._duration.record(time.perf_counter() - started, labels)

    @contextlib.contextmanager
    def _span(
        self, name: str, attributes: Mapping[str, str], parent: context.Context | None = None, **options: Any
    ) -> Iterator[trace.Span]:
        # Attaching the parent makes its baggage current. Passing it to the tracer would not.
        token = context.attach(context.get_current() if parent is None else parent)
        try:
            # An exception's text may hold secrets, so a span gets only its type.
            with self._tracer.start_as_current_span(
                name, attributes=attributes, record_exception=False, set_status_on_exception=False, **options
            ) as span:
                try:
                    yield span
                except Exception as error:
                    span.set_attributes(_error_labels(error))
                    span.set_status(trace.StatusCode.ERROR)
                    raise
        finally:
            context.detach(token)


def _is_real(provider: object) -> bool:
    # The API's own providers are all placeholders, and one of them has no public name.
    return not type(provider).__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics"))


def _observer(
    read: Callable[[], float | None],
) -> Callable[[metrics.CallbackOptions], list[metrics.Observation]]:
    return lambda _: [] if (value := read()) is None else [metrics.Observation(value)]


def _error_labels(error: Exception) -> dict[str, str]:
    if isinstance(error, MCPError):
        return {"error.type": str(error.code), "rpc.response.status_code": str(error.code)}
    return {"error.type": type(error).__qualname__}
