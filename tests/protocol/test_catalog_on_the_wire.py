import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferrule import App, Context, Module
from ferrule.runs.threads import Threads
from ferrule.settings import Auth
from tests.support.http import Names, bearer
from tests.support.servers import in_thread
from tests.support.wire import LEGACY, MODERN, TASKS, eventually, text

BOTH_ERAS = pytest.mark.parametrize("version", [MODERN, LEGACY])


def loading_app():
    app, remote = App("loading"), Module("remote")

    @remote.loader
    async def fill():
        await asyncio.sleep(0.05)
        if "late" in remote.catalog.tools:
            remote.tool(lambda: "later", name="later")
            return
        remote.tool(lambda: "tool", name="late")
        remote.tool(lambda: "", name="guarded", scopes=["admin"])
        remote.prompt(lambda: "prompt", name="late")
        remote.resource("late://fixed", name="fixed")(lambda: "resource")

        @remote.resource("late://day/{day}")
        def day(day: bool) -> str:
            return ""

        @remote.tool
        async def count(ctx: Context) -> None:
            await ctx.progress(1)

    app.include(remote)
    return app


COMPLETE = {
    "ref": {"type": "ref/resource", "uri": "late://day/{day}"},
    "argument": {"name": "day", "value": ""},
}


@BOTH_ERAS
@pytest.mark.parametrize(
    ("method", "params", "expected"),
    [
        ("tools/list", {}, "guarded"),
        ("resources/templates/list", {}, "late://day"),
        ("tools/call", {"name": "late"}, "tool"),
        ("tools/call", {"name": "count", "_meta": {"progressToken": 1}}, "notifications/progress"),
        ("prompts/get", {"name": "late"}, "prompt"),
        ("resources/read", {"uri": "late://fixed"}, "resource"),
        ("completion/complete", COMPLETE, "values"),
    ],
)
def test_the_very_first_request_waits_for_the_loader(serve, connect, version, method, params, expected):
    response = connect(serve(loading_app()), version=version).post(method, params)
    assert '"result"' in response.text
    assert expected in response.text


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_discovery_and_the_handshake_wait_for_the_loader(serve, connect, era):
    wire = connect(serve(loading_app(), protocol_era=era), version=MODERN if era == "auto" else LEGACY)
    result = wire.result("server/discover") if era == "auto" else wire.initialize()
    assert "logging" in result["capabilities"]


def test_a_loaded_tool_gets_its_challenge_on_the_first_request(serve, connect):
    wire = connect(serve(loading_app(), auth=Auth(verifiers=[Names()])), headers=bearer("ann"))
    response = wire.post("tools/call", {"name": "guarded"})
    assert response.status_code == 403
    assert 'scope="admin"' in response.headers["www-authenticate"]


@BOTH_ERAS
def test_a_replayed_list_follows_a_reload(serve, connect, version):
    app = loading_app()
    wire = connect(serve(app), version=version)
    assert wire.result("tools/list") == wire.result("tools/list")
    app.reload()
    assert wire.result("tools/list")["tools"][-1]["name"] == "later"


def test_a_modules_lifespan_surrounds_its_requests(connect):
    app, module, events = App("living"), Module(), []

    @module.lifespan
    async def around():
        events.append("open")
        yield
        events.append("closed")

    module.tool(lambda: events.append("called"), name="note")
    app.include(module)
    with in_thread(lambda port: app.replica(port=port)) as origin:
        connect(f"{origin}/mcp").call("note")
    assert events == ["open", "called", "closed"]


@BOTH_ERAS
def test_an_unlisted_tool_can_be_called(serve, connect, version):
    app = App("quiet")
    app.tool(lambda: "shown", name="shown")
    app.tool(lambda: "unlisted", name="unlisted", listed=False)
    wire = connect(serve(app), version=version)
    assert [tool["name"] for tool in wire.result("tools/list")["tools"]] == ["shown"]
    assert text(wire.call("unlisted")) == "unlisted"


def test_durable_alone_makes_a_task_for_any_client(serve, connect):
    app = App("durable")
    app.tool(lambda: "done", name="job", durable=True)
    url = serve(app)
    assert connect(url, capabilities=TASKS).call("job")["resultType"] == "task"
    assert text(connect(url).call("job")) == "done"
    old = connect(url, version=LEGACY)
    assert old.result("tools/list")["tools"][0]["execution"] == {"taskSupport": "optional"}
    assert text(old.call("job")) == "done"


@BOTH_ERAS
def test_a_hidden_resource_under_a_visible_template_is_like_a_missing_one(serve, connect, version):
    def responses(with_hidden):
        app = App("files")

        @app.resource("files://{name}", subscribable=True)
        def file(name: str) -> str:
            return f"no {name} here"

        if with_hidden:
            hidden = app.resource("files://pay", name="pay", scopes=["hr"], visible=lambda caller: False)
            hidden(lambda: "salaries")
        wire = connect(serve(app, auth=Auth(verifiers=[Names()])), version=version, headers=bearer("ann"))
        complete = {**COMPLETE, "ref": {"type": "ref/resource", "uri": "files://pay"}}
        asked = [
            ("resources/read", {"uri": "files://pay"}),
            ("resources/list", {}),
            ("completion/complete", complete),
        ]
        got = [wire.post(method, params) for method, params in asked]
        return [(response.status_code, response.text.replace("private", "public")) for response in got]

    assert responses(True) == responses(False)
    assert "no pay here" in responses(True)[0][1]


def test_a_replica_whose_threads_all_hang_is_not_ready(serve, connect, monkeypatch, caplog):
    monkeypatch.setattr("ferrule.runtime.Threads", lambda limit: Threads(limit, stall_seconds=0.1))
    app, release = App("hung"), threading.Event()
    app.tool(lambda: release.wait(60), name="hang")
    url = serve(app, max_threads=1)
    wire = connect(url)
    with ThreadPoolExecutor() as pool:
        try:
            calls = [pool.submit(wire.call, "hang") for _ in range(2)]
            eventually(lambda: wire.http.get(f"{url}/ready").status_code == 503)
            assert wire.http.get(f"{url}/ready").json()["reason"] == "every thread is busy"
            eventually(lambda: "MCP_MAX_THREADS" in caplog.text)
        finally:
            release.set()
    assert [text(call.result()) for call in calls] == ["true", "true"]
    assert wire.http.get(f"{url}/ready").status_code == 200
