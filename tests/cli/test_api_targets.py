"""An OpenAPI document as the target of `run` and `dev`."""

import asyncio
import contextlib
import json
import sys

import httpx2
from mcp import Client, StdioServerParameters

from tests.sources.apis import Recorder, document, one, operation
from tests.support.ports import steady_port
from tests.support.wire import eventually


def test_the_official_client_calls_a_document_on_stdio(tmp_path):
    async def call():
        command = StdioServerParameters(command=sys.executable, args=["-m", "ferrule", "run", str(file)])
        async with Client(command) as client:
            return await client.call_tool("op", {"id": "a/b"})

    with Recorder().serving() as api:
        file = tmp_path / "api.json"
        file.write_text(json.dumps(one("/x/{id}", "delete") | {"servers": [{"url": api.url}]}))
        assert asyncio.run(call()).structured_content == {"ok": True}
    assert [(seen.method, seen.target) for seen in api.seen] == [("DELETE", "/x/a%2Fb")]


def test_dev_serves_each_save_of_a_document(start, connect, tmp_path):
    file, port = tmp_path / "api.json", steady_port()
    wire = connect(f"http://127.0.0.1:{port}/mcp")

    def save(name):
        file.write_text(json.dumps(document({"/x": {"get": operation(name)}})))

    def lists(name):
        with contextlib.suppress(httpx2.TransportError, AssertionError):
            return wire.result("tools/list")["tools"][0]["name"] == name

    save("first")
    start("dev", file, "--port", port)
    eventually(lambda: lists("first"))
    save("second")
    eventually(lambda: lists("second"))


def test_the_api_variables_are_read_as_settings_are(ferrule, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAPI_HEADERS", "")
    file = tmp_path / "api.json"
    with Recorder().serving() as api:
        file.write_text(json.dumps(one("/x", "get") | {"servers": [{"url": f"{api.url}/production"}]}))
        lines = f"openapi_base_url={api.url}/staging\nOPENAPI_HEADERS=" + '{"X-Key": "a${b}"}'
        (tmp_path / ".env").write_text(lines)
        ferrule("call", file, "op")
    assert [(seen.target, seen.headers["x-key"]) for seen in api.seen] == [("/staging/x", "a${b}")]


def test_a_fastapi_app_as_the_target_is_told_how_to_become_one(ferrule, write_app):
    file = write_app("import fastapi\napp = fastapi.FastAPI()")
    assert "App.from_fastapi(app)" in ferrule("list", file, code=1).output
