import asyncio
import contextvars
import re
import sys
import threading
import time

import pytest

from ferrule import App, Context, NotFound, ToolError
from tests.support.wire import LEGACY, MODERN, eventually, messages, text

PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def app():
    return App("context")


@pytest.fixture(params=[(MODERN, "auto"), (LEGACY, "auto"), (LEGACY, "legacy")], ids=str)
def wire(request, app, serve, connect):
    version, era = request.param
    wire = connect(serve(app, protocol_era=era), version=version)
    if version == LEGACY:
        wire.initialize()
    return wire


def test_progress_and_logs_come_before_the_result_from_a_thread_too(app, wire):
    @app.tool
    async def on_loop(ctx: Context) -> None:
        await ctx.progress(1, 2, "half")
        await ctx.log("debug", "too quiet")
        await ctx.log("error", {"n": None})

    @app.tool
    def in_thread(ctx: Context) -> None:
        ctx.progress(1, 2, "half")
        ctx.log("error", {"n": None})

    meta = {"progressToken": "p", "io.modelcontextprotocol/logLevel": "info"}
    for name in ("on_loop", "in_thread"):
        progress, log, result = messages(wire.post("tools/call", {"name": name, "_meta": meta}))
        assert progress["params"] == {"progressToken": "p", "progress": 1, "total": 2, "message": "half"}
        assert log["params"] == {"level": "error", "data": {"n": None}}
        assert not result["result"].get("isError")


def test_headers_client_and_trace(app, wire):
    @app.tool
    def look(ctx: Context) -> dict:
        return {"shop": ctx.headers["X-Shop"], "version": ctx.client.protocol_version, **ctx.trace.headers()}

    def seen(meta, **headers):
        return wire.result("tools/call", {"name": "look", "_meta": meta}, {"x-shop": "7", **headers})[
            "structuredContent"
        ]

    plain = {"shop": "7", "version": wire.version}
    trace = {"traceparent": PARENT, "tracestate": "a=1", "baggage": "b=2"}
    assert seen(trace) == seen({}, **trace) == {**plain, **trace}
    assert seen({"traceparent": "nonsense", "baggage": "a=1\r\nInjected: yes"}) == plain


def raise_(error):
    raise error


@pytest.mark.parametrize("with_context", [False, True])
@pytest.mark.parametrize("thread", [False, True])
def test_no_handler_leaks_its_error_or_ends_the_server(app, wire, caplog, thread, with_context):
    errors = [
        RuntimeError,
        SystemExit,
        KeyboardInterrupt,
        StopIteration,
        asyncio.CancelledError,
        BaseException,
    ]

    def plain(n: int) -> None:
        raise errors[n]("password=hunter2")

    def contextual(n: int, ctx: Context) -> None:
        plain(n)

    app.tool(contextual if with_context else plain, name="fail", thread=thread)
    for n in range(len(errors)):
        result = wire.call("fail", n=n)
        assert result["isError"]
        assert "hunter2" not in text(result)
        assert re.search(r"Reference: (\w+)", text(result))[1] in caplog.text
    assert "hunter2" in caplog.text


def test_a_step_cannot_end_the_server(app, wire):
    async def leave():
        sys.exit(1)

    @app.tool
    async def fail(ctx: Context) -> None:
        await ctx.step("leave", leave)

    assert wire.call("fail")["isError"]


def test_errors_of_resources_and_prompts_are_protocol_errors(app, wire):
    app.resource("a://missing", name="missing")(lambda: raise_(NotFound("No such thing.")))
    app.resource("a://broken", name="broken")(lambda: raise_(RuntimeError("hunter2")))
    app.prompt(lambda: raise_(ToolError("Not today.")), name="refusing")
    for uri in ("a://missing", "a://unknown"):
        error = wire.error("resources/read", {"uri": uri})
        assert (error["code"], error["data"]) == (-32602 if wire.version == MODERN else -32002, {"uri": uri})
    assert "hunter2" not in str(wire.error("resources/read", {"uri": "a://broken"}))
    assert wire.error("prompts/get", {"name": "refusing"})["message"] == "Not today."
    assert wire.error("tools/call", {"name": "nothing"})["code"] == -32602


def test_a_timeout_stops_the_handler_and_lets_it_clean_up(app, wire):
    cleaned = []

    @app.tool(timeout=0.05)
    async def slow() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    assert "0.05 seconds" in text(wire.call("slow"))
    assert cleaned


def test_a_disconnect_stops_a_thread_at_its_next_report(app, serve, connect):
    stopped = threading.Event()

    @app.tool
    def endless(ctx: Context) -> None:
        try:
            while True:
                ctx.progress(time.monotonic())
                time.sleep(0.01)
        finally:
            stopped.set()

    with connect(serve(app)).stream(
        "tools/call", {"name": "endless", "_meta": {"progressToken": 1}}
    ) as stream:
        next(stream)
    eventually(stopped.is_set)


def test_middleware_wraps_the_call_and_its_variables_reach_a_thread(app, wire):
    shop = contextvars.ContextVar("shop")

    @app.middleware
    async def choose_shop(ctx, call_next):
        shop.set(ctx.arguments.pop("shop"))
        return f"{ctx.method} {ctx.name}: {await call_next(ctx)}"

    @app.tool
    def where() -> str:
        return shop.get()

    assert text(wire.call("where", shop="Oslo")) == "tools/call where: Oslo"


def test_middleware_that_drops_the_result_is_an_error(app, wire, caplog):
    @app.middleware
    async def forgetful(ctx, call_next):
        await call_next(ctx)

    app.tool(fn=lambda: "value", name="one")
    assert wire.call("one")["isError"]
    assert "Return what call_next returns" in caplog.text


def test_a_hook_may_take_the_app(app, serve):
    seen = []

    @app.lifespan
    async def around(given):
        seen.append(given)
        yield

    app.on_startup(seen.append)
    serve(app)
    assert seen == [app, app]
