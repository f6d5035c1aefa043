import pytest
from opentelemetry import baggage
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ferrule import App, Context
from tests.support.rounds import YES, ended, retry
from tests.support.wire import ASKABLE, TASKS, eventually, text

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def spans():
    return InMemorySpanExporter()


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def app(spans, reader):
    tracers = TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    app = App("seen", list_changed=True, tracer_provider=tracers, meter_provider=MeterProvider([reader]))

    @app.tool(task="optional", ask_first=True)
    async def refund(ctx: Context) -> None:
        await ctx.step("hold", int)
        await ctx.confirm("Sure?")
        await ctx.step("pay", int)
        await ctx.become_task()
        await ctx.step("mail", int, "hunter2")

    return app


def test_one_trace_runs_from_the_client_through_rounds_steps_and_the_task(app, serve, connect, spans):
    wire = connect(serve(app), serve(app), capabilities={**ASKABLE, **TASKS})
    asked = wire.result("tools/call", {"name": "refund", "_meta": {"traceparent": f"00-{TRACE}-{PARENT}-01"}})
    ended(wire, wire.result("tools/call", retry(asked, YES, name="refund"))["taskId"])

    traced = {
        span.name: span for span in spans.get_finished_spans() if span.context.trace_id == int(TRACE, 16)
    }
    assert set(traced) == {
        "tools/call refund",
        "step hold",
        "resume refund",
        "step pay",
        "task refund",
        "step mail",
    }
    assert traced["tools/call refund"].parent.span_id == int(PARENT, 16)
    assert traced["tools/call refund"].attributes["gen_ai.tool.name"] == "refund"
    assert traced["step mail"].attributes["error.type"] == "ValueError"
    assert "hunter2" not in "".join(span.to_json() for span in spans.get_finished_spans())


def test_a_call_through_call_tool_is_known_by_the_tool_inside(app, serve, connect, spans):
    app.tool(lambda: "Open", name="status")
    connect(serve(app, tool_search=True)).result(
        "tools/call", {"name": "call_tool", "arguments": {"name": "status"}}
    )
    [span] = eventually(lambda: [s for s in spans.get_finished_spans() if s.name.startswith("tools/call")])
    assert (span.name, span.attributes["gen_ai.tool.name"]) == ("tools/call status", "status")


def test_metrics_count_calls_errors_the_queue_and_streams(app, serve, connect, reader):
    app.tool(lambda: None, name="job", task="required")
    wire = connect(serve(app, run_tasks=False), capabilities=TASKS)

    def points(name):
        (resource,) = reader.get_metrics_data().resource_metrics
        metrics = [metric for scope in resource.scope_metrics for metric in scope.metrics]
        return [point for metric in metrics if metric.name == name for point in metric.data.data_points]

    wire.call("job")
    wire.call("job", wrong=1)
    wire.error("tools/call", {"name": "made-up"})
    counted = {
        (point.attributes.get("gen_ai.tool.name"), point.attributes.get("error.type")): point.count
        for point in points("mcp.server.operation.duration")
    }
    assert counted == {("job", None): 1, ("job", "tool_error"): 1, (None, "-32602"): 1}
    with wire.stream("subscriptions/listen", {"notifications": {"toolsListChanged": True}}) as stream:
        next(stream)
        assert [point.value for point in points("ferrule.streams.open")] == [1]
    eventually(lambda: [point.value for point in points("ferrule.tasks.queued")] == [1])
    [[wait], [parked], [failed]] = (
        points(f"ferrule.tasks.{name}") for name in ("oldest_wait", "parked", "failed")
    )
    assert (wait.value > 0, parked.value, failed.value) == (True, 0, 0)


@pytest.mark.parametrize("parent", [{}, {"traceparent": f"00-{TRACE}-{PARENT}-01"}])
def test_the_clients_baggage_is_current_in_a_handler_and_in_its_task(app, serve, connect, parent):
    app.tool(lambda: str(baggage.get_baggage("tenant")), name="tenant", task="optional")
    url, params = serve(app), {"name": "tenant", "_meta": {"baggage": "tenant=acme", **parent}}
    inline, follower = connect(url), connect(url, capabilities=TASKS)
    assert text(inline.result("tools/call", params)) == "acme"
    assert text(inline.call("tenant")) == "None"
    assert text(ended(follower, follower.result("tools/call", params)["taskId"])["result"]) == "acme"


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_a_handshake_is_recorded_under_the_version_that_it_agreed(app, serve, connect, spans, era):
    params = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    connect(serve(app, protocol_era=era), version="2025-03-26").result("initialize", params)
    [span] = spans.get_finished_spans()
    assert (span.name, span.attributes["mcp.protocol.version"]) == ("initialize", "2025-06-18")
