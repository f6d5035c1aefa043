import json
import subprocess

import anyio
import pytest
from mcp import Client, MCPError
from mcp.client.sse import sse_client
from mcp_types import ElicitResult

from ferrule import App, Context
from tests.support.needs import NODE_DIR, node
from tests.support.wire import LEGACY, MODERN

CASES = pytest.mark.parametrize(
    ("era", "mode", "version"),
    [
        ("auto", "auto", MODERN),
        ("auto", "legacy", LEGACY),
        ("modern", "auto", MODERN),
        ("legacy", "auto", LEGACY),
        ("legacy", "legacy", LEGACY),
        ("legacy", "sse", LEGACY),
    ],
)


@pytest.fixture
def app(desk, impatient):
    @desk.app.tool
    async def slow() -> str:
        await anyio.sleep(0.4)
        return "done"

    return desk.app


@CASES
@pytest.mark.anyio
async def test_python(serve, app, era, mode, version):
    url = serve(app, protocol_era=era)
    progress = []

    async def accept(context, params):
        return ElicitResult(action="accept", content={"confirm": True})

    async def note(done, total, message):
        progress.append(done)

    server = sse_client(url.replace("/mcp", "/sse")) if mode == "sse" else url
    async with Client(server, mode=mode.replace("sse", "legacy"), elicitation_callback=accept) as client:
        assert client.protocol_version == version
        assert "add" in [tool.name for tool in (await client.list_tools()).tools]
        results = [
            await client.call_tool(name, progress_callback=note) for name in ("count", "slow", "confirm")
        ]
    assert [result.content[0].text for result in results] == ["counted", "done", "yes"]
    assert progress == [1, 2]


@pytest.mark.parametrize(("era", "mode"), [("auto", "auto"), ("auto", "legacy"), ("legacy", "legacy")])
@pytest.mark.parametrize("keepalive", [15, 0.2])
@pytest.mark.anyio
async def test_a_slow_result_may_be_larger_than_an_event(serve, desk, era, mode, keepalive):
    @desk.app.tool
    async def large(ctx: Context) -> str:
        await anyio.sleep(1.5 if keepalive == 15 else 0.6)
        return "x" * 2_000_000

    url = serve(desk.app, protocol_era=era, subscription_keepalive_seconds=keepalive)
    async with Client(url, mode=mode) as client:
        assert len((await client.call_tool("large")).content[0].text) == 2_000_000


@pytest.mark.anyio
async def test_a_2025_python_client_learns_what_a_modern_server_speaks(serve, app):
    with pytest.RaisesGroup(
        pytest.RaisesExc(MCPError, match=MODERN), flatten_subgroups=True, allow_unwrapped=True
    ):
        async with Client(serve(app, protocol_era="modern"), mode="legacy"):
            pass


@pytest.mark.anyio
async def test_a_listen_stream_that_the_server_ends_is_not_taken_for_lost(serve):
    async with Client(serve(App("fixed"))) as client, client.listen(tools_list_changed=True) as changes:
        assert [change async for change in changes] == []


@CASES
def test_typescript(serve, app, era, mode, version):
    command = [node(), NODE_DIR / "http.mjs", serve(app, protocol_era=era), mode]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == {"version": version, "texts": ["counted", "done", "yes"], "errors": []}
