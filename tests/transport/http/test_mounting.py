import asyncio
import contextlib
import json

import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from ferrule import Auth
from tests.support.http import Desk, request
from tests.support.servers import in_thread
from tests.support.wire import LEGACY, eventually, messages, text


@pytest.fixture
def events(desk):
    seen = []
    desk.app.on_startup(lambda: seen.append("app up"))
    desk.app.on_shutdown(lambda: seen.append("app down"))
    return seen


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
@pytest.mark.parametrize(("prefix", "path"), [("/ai", "/ai"), ("ai/v1/", "/ai/v1"), ("", "")])
def test_one_call_mounts_the_app_inside_the_parents_lifespan(
    connect, http, desk, events, framework, prefix, path
):
    @contextlib.asynccontextmanager
    async def lifespan(_):
        events.append("parent up")
        yield {"greeting": "hello"}
        events.append("parent down")

    parent = framework(lifespan=lifespan)
    parent.add_route("/{anything:path}", lambda request: PlainTextResponse(request.state.greeting))
    desk.app.mount(parent, prefix)
    with in_thread(lambda _: parent) as origin:
        for suffix in ("/mcp", "/mcp/"):
            assert text(connect(origin + path + suffix).call("add", a=1, b=2)) == "3"
        assert http.get(f"{origin}{path}/mcp/health").json()["era"] == "auto"
        assert http.get(f"{origin}{path}/other").text == "hello"
        assert http.get(f"{origin}/x{path}/mcp").text == "hello"
    assert events == ["parent up", "app up", "app down", "parent down"]


def test_well_known_routes_are_at_the_parents_root(connect, http):
    def parent(port):
        application = FastAPI()
        uri = f"http://127.0.0.1:{port}/ai/mcp"
        Desk(auth=Auth(server_url="http://127.0.0.1:1"), resource_uri=uri).app.mount(application, "/ai")
        return application

    with in_thread(parent) as origin:
        metadata = f"{origin}/.well-known/oauth-protected-resource/ai/mcp"
        assert metadata in connect(f"{origin}/ai/mcp").post("tools/list").headers["www-authenticate"]
        assert http.get(metadata).json()["resource"] == f"{origin}/ai/mcp"
        assert http.get(f"{origin}/openapi.json").status_code == 200


def test_the_old_transport_names_its_endpoint_under_the_prefix(http):
    parent = Starlette()
    Desk(protocol_era="legacy").app.mount(parent, "/ai")
    with in_thread(lambda _: parent) as origin, http.stream("GET", f"{origin}/ai/sse") as response:
        endpoint = next(line[6:] for line in response.iter_lines() if line.startswith("data: "))
    assert endpoint.startswith("/ai/mcp/messages?session_id=")


def test_a_plain_mount_starts_once_on_the_first_request(connect, desk, events):
    parent = FastAPI()
    parent.mount("/x", desk.app)
    with in_thread(lambda _: parent) as origin:
        assert events == []
        for wire in (connect(f"{origin}/x/mcp"), connect(f"{origin}/x/mcp", version=LEGACY)):
            assert text(wire.call("add", a=1, b=2)) == "3"
        assert events == ["app up"]
    assert events == ["app up", "app down"]


def test_a_plain_mount_that_cannot_start_says_so(connect, desk, caplog):
    @desk.app.on_startup
    def fail():
        raise RuntimeError("no database")

    parent = Starlette()
    parent.mount("/x", desk.app)
    with in_thread(lambda _: parent) as origin:
        assert [connect(f"{origin}/x/mcp").post("tools/list").status_code for _ in range(2)] == [503, 503]
    assert "no database" in caplog.text


def test_a_test_client_may_start_the_parent_again(desk, events):
    parent = FastAPI()
    desk.app.mount(parent, "/ai")
    headers, body = request("tools/call", {"name": "add", "arguments": {"a": 1, "b": 2}})
    for path in ("/ai/mcp", "/behind/ai/mcp"):
        with TestClient(parent, base_url="http://localhost", root_path="/behind") as client:
            assert text(list(messages(client.post(path, json=body, headers=headers)))[-1]["result"]) == "3"
    assert events == ["app up", "app down"] * 2
    unentered = TestClient(parent, base_url="http://localhost")
    assert [unentered.get("/ai/mcp/ready").status_code for _ in range(2)] == [200, 200]


def test_streams_and_disconnects_pass_through_the_parents_middleware(connect, desk, impatient):
    parent = FastAPI()

    @parent.middleware("http")
    async def passing(request, call_next):
        return await call_next(request)

    desk.app.mount(parent)
    with in_thread(lambda _: parent) as origin:
        wire = connect(f"{origin}/mcp")
        assert (
            len(list(messages(wire.post("tools/call", {"name": "count", "_meta": {"progressToken": 1}}))))
            == 3
        )
        with wire.stream("tools/call", {"name": "hold"}):
            pass
        assert eventually(lambda: desk.cancelled)


def test_a_middleware_that_replays_the_body_for_ever_does_not_block_the_loop(connect, desk):
    replayed, turns = [], set()

    async def reads_the_body(scope, receive, send):
        if scope["type"] != "http":
            return await desk.app(scope, receive, send)
        body = await Request(scope, receive).body()

        async def replay():
            replayed.append(len(turns))
            asyncio.get_running_loop().call_soon(turns.add, len(replayed))
            if len(replayed) == 4:
                desk.release.set()
                await asyncio.Future()
            return {"type": "http.request", "body": body}

        return await desk.app(scope, replay, send)

    with in_thread(lambda _: reads_the_body) as origin:
        assert text(connect(f"{origin}/mcp").call("hold")) == "released"
    assert replayed == [0, 1, 2, 3]


def test_keepalives_are_not_left_to_the_parents_compressor(http, desk, impatient):
    parent = Starlette()
    parent.add_middleware(GZipMiddleware)
    desk.app.mount(parent)
    headers, body = request("tools/call", {"name": "hold"})
    with (
        in_thread(lambda _: parent) as origin,
        http.stream("POST", f"{origin}/mcp", json=body, headers=headers) as response,
    ):
        desk.release.set()
        assert response.headers["content-encoding"] == "identity"
        assert text(json.loads(response.read())["result"]) == "released"
