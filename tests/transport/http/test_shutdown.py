import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import httpx2
import pytest

from tests.support.http import request
from tests.support.ports import steady_port
from tests.support.servers import in_thread
from tests.support.wire import LEGACY, eventually, messages, text

HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}

SERVER = """
    import pathlib, anyio
    from fastapi import FastAPI
    from sse_starlette import EventSourceResponse
    from ferrule import App, Context

    app = App("desk", list_changed=True)

    @app.tool
    async def hold(ctx: Context) -> str:
        await ctx.progress(1)
        while not pathlib.Path("release").exists():
            await anyio.sleep(0.01)
        # Longer than sse-starlette takes to notice that uvicorn is exiting.
        await anyio.sleep(0.7)
        return "released"

    mounted, plain = FastAPI(), FastAPI()
    app.mount(mounted)
    plain.mount("/", app)

    @mounted.get("/ticker")
    def ticker():
        async def forever():
            await anyio.sleep_forever()
            yield

        return EventSourceResponse(forever())
"""


@pytest.fixture
def closable(store_url, impatient):
    """Serves a replica, and gives its URL and a function that begins its shutdown."""
    with contextlib.ExitStack() as stack:

        def start(app, **settings):
            loops = []

            @app.on_startup
            async def note_loop():
                loops.append(asyncio.get_running_loop())

            replica = app.replica(store_url=store_url, **settings)
            url = stack.enter_context(in_thread(lambda _: replica)) + "/mcp"
            return url, lambda: loops[0].call_soon_threadsafe(replica.runtime.begin_shutdown)

        yield start


def test_idle_streams_end_while_calls_drain(closable, connect, http, desk):
    url, close = closable(desk.app, protocol_era="legacy")
    origin = url.removesuffix("/mcp")
    wire = connect(url, version=LEGACY)
    wire.initialize()
    with (
        http.stream("GET", url, headers=wire.headers) as idle,
        http.stream("GET", f"{origin}/sse") as idle_old,
        http.stream("GET", f"{origin}/sse") as busy_old,
        wire.stream("tools/call", {"name": "hold"}) as call,
    ):
        data = (line[6:] for line in busy_old.iter_lines() if line.startswith("data: "))
        endpoint = origin + next(data)
        http.post(endpoint, json=request("initialize", HELLO, LEGACY)[1])
        next(data)
        http.post(endpoint, json=request("tools/call", {"name": "hold"}, LEGACY)[1])
        close()
        assert list(messages(idle)) == []
        assert b"event: message" not in idle_old.read()
        assert http.get(f"{url}/ready").status_code == 503
        assert http.get(f"{url}/health").status_code == 200
        assert http.get(f"{origin}/sse").status_code == 503
        desk.release.set()
        assert [text(reply["result"]) for reply in call] == ["released"]
        assert ["released" in line for line in data] == [True]


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_a_call_that_outlasts_the_grace_period_is_still_answered(closable, connect, desk, era):
    url, close = closable(desk.app, protocol_era=era, shutdown_grace_seconds=0.1)
    wire = connect(url, version=LEGACY)
    wire.initialize()
    with wire.stream("tools/call", {"name": "hold_with_context"}) as call:
        close()
        assert [(reply["id"], reply["error"]["data"]) for reply in call] == [(2, {"retryable": True})]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.parametrize("target", ["app", "mounted", "plain"])
def test_under_plain_uvicorn_sigterm_ends_streams_and_drains_2025_calls(connect, http, tmp_path, target):
    (tmp_path / "server.py").write_text(textwrap.dedent(SERVER))
    port = steady_port()
    url = f"http://127.0.0.1:{port}/mcp"
    command = [sys.executable, "-m", "uvicorn", f"server:{target}", "--port", str(port)]

    def healthy():
        assert process.poll() is None
        with contextlib.suppress(httpx2.TransportError):
            return http.get(f"{url}/health").is_success

    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=os.environ))
        stack.callback(process.kill)
        eventually(healthy)
        if target == "mounted":
            stack.enter_context(http.stream("GET", url.replace("/mcp", "/ticker")))
        listen = {"notifications": {"toolsListChanged": True}}
        changes = stack.enter_context(connect(url).stream("subscriptions/listen", listen))
        hold = {"name": "hold", "_meta": {"progressToken": 1}}
        call = stack.enter_context(connect(url, version=LEGACY).stream("tools/call", hold))
        next(changes), next(call)

        process.terminate()
        assert all("error" not in message for message in changes)
        (tmp_path / "release").touch()
        assert [text(reply["result"]) for reply in call] == ["released"]
        assert process.wait(60) in (0, -signal.SIGTERM)
