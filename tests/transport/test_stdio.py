import json
import os
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

from tests.support.needs import NODE_DIR, node
from tests.support.stdio import LISTEN, call, handshake, lines, request, starter, write_app
from tests.support.wire import ASKABLE, LEGACY, MODERN, eventually, text

NOISE_AT_BOTH_ENDS = """
import atexit
print("noise at import")
os.write(1, b"raw noise at import")
atexit.register(print, "noise at exit")
"""


@pytest.fixture
def start(tmp_path):
    with starter(tmp_path) as start:
        yield start


def cancel(id):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}


@pytest.mark.anyio
@pytest.mark.parametrize(("era", "version"), [("auto", MODERN), ("legacy", LEGACY)])
async def test_the_official_client_finds_the_era_and_calls_a_tool(tmp_path, era, version):
    arguments = ["-m", "ferrule", "run", str(write_app(tmp_path))]
    env = {**os.environ, "MCP_PROTOCOL_VERSION": era}
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=env)) as client:
        result = await client.call_tool("echo", {"text": "h\u00e9\u2028\U0001f600"})
        assert client.protocol_version == version
    assert result.content[0].text == "h\u00e9\u2028\U0001f600"


@pytest.mark.parametrize(("mode", "version"), [("auto", MODERN), ("legacy", LEGACY)])
def test_the_typescript_client_calls_tools_and_answers_a_question(tmp_path, store_url, mode, version):
    server = [sys.executable, "-m", "ferrule", "run", write_app(tmp_path)]
    env = {**os.environ, "MCP_STORE_URL": store_url}
    seen = subprocess.check_output([node(), NODE_DIR / "stdio.mjs", mode, *server], env=env)
    assert json.loads(seen) == {"version": version, "texts": ["''", "True"], "errors": []}


def test_auto_serves_discover_then_two_handshakes_then_both_eras(start):
    server = start()
    assert MODERN in server.ask(request(1, "server/discover"))["result"]["supportedVersions"]
    for id in (2, 3):
        assert server.ask(*handshake(id))["result"]["protocolVersion"] == LEGACY
    assert "resultType" not in server.ask(call(4, "echo", modern=False, text="old"))["result"]
    assert server.ask(call(5, "echo", text="new"))["result"]["resultType"] == "complete"

    server.ask(request(6, "resources/subscribe", {"uri": "note://today"}, modern=False))
    heard = [server.ask(call(7, "touch", modern=False)), server.read(), *server.finish()]
    assert [message["method"] for message in heard if "method" in message] == [
        "notifications/resources/updated"
    ]


def test_modern_refuses_a_handshake_by_naming_its_version_and_goes_on(start):
    server = start(env={"MCP_STATELESS": "true"})
    error = server.ask(*handshake())["error"]
    assert (error["code"], error["data"]) == (-32022, {"supported": [MODERN], "requested": LEGACY})
    assert MODERN in error["message"]
    assert server.ask(call(1, "echo", modern=False, text="old"))["error"]["code"] == -32602
    future = {"_meta": {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}}
    assert server.ask(request(2, "tools/list", future))["error"]["code"] == -32022
    assert server.ask(request(3, "ping"))["error"]["code"] == -32601
    assert text(server.ask(call(4, "echo", text="new"))["result"]) == "new"
    assert "era modern (source: mcp_stateless) on stdio" in server.log


def test_legacy_refuses_2026_requests_even_after_a_handshake(start):
    server = start(env={"MCP_PROTOCOL_VERSION": "2025"})
    assert server.ask(request(1, "server/discover"))["error"]["code"] == -32601
    assert "result" in server.ask(*handshake())
    assert server.ask(call(2, "echo", text="new"))["error"]["code"] == -32601


def test_a_2026_request_reports_progress_and_can_be_cancelled(start, tmp_path):
    server = start()
    progress = server.ask(request(1, "tools/call", {"name": "count", "_meta": {"progressToken": "p"}}))
    assert progress["params"] == {"progressToken": "p", "progress": 1, "total": 2, "message": "half"}
    assert server.read()["id"] == 1

    server.send(call(2, "held", name="a"))
    eventually((tmp_path / "a.waiting").exists)
    server.send(cancel(2))
    assert server.finish() == []
    assert (tmp_path / "a.cancelled").exists()


def test_nothing_else_reaches_the_protocol_streams(start):
    server = start(extra=NOISE_AT_BOTH_ENDS)
    assert text(server.ask(call(1, "noisy"))["result"]) == "''"
    assert server.finish() == []
    for noise in ("at import", "from print", "from a descriptor", "from a child ''", "at exit"):
        assert f"noise {noise}" in server.log


def test_app_run_diverts_what_was_printed_before_it_and_after_it(start, tmp_path):
    script = write_app(tmp_path, '\nprint("before")\napp.run()\nprint("after")\n')
    server = start(python=[script], env={"PYTHONUNBUFFERED": ""})
    assert text(server.ask(call(1, "echo", text="x"))["result"]) == "x"
    assert server.finish() == []
    assert {"before", "after"} <= set(server.log.split())


def test_requests_from_a_file_are_all_answered_however_slow(start, tmp_path):
    requests = [call(id, "held", name="slow") for id in range(4)]
    source = tmp_path / "requests.jsonl"
    source.write_bytes(
        b"\xef\xbb\xbf" + lines(*requests, b"", call(4, "echo", text="x"), end=b"\r\n").rstrip()
    )
    empty = tmp_path / "empty"
    empty.mkdir(mode=0o555)
    with source.open("rb") as stdin:
        server = start(stdin=stdin, cwd=empty, env={"MCP_SHUTDOWN_GRACE_SECONDS": "0.001"})
    assert server.read()["id"] == 4
    (tmp_path / "slow.go").touch()
    assert {reply["id"]: text(reply["result"]) for reply in server.finish()} == dict.fromkeys(
        range(4), "released"
    )
    assert (tmp_path / "shutdown.ran").exists()
    assert list(empty.iterdir()) == []


def test_a_file_longer_than_the_limit_on_open_requests_is_served_whole(start, tmp_path):
    source = tmp_path / "requests.jsonl"
    source.write_bytes(lines(*(call(id, "echo", text=str(id)) for id in range(500))))
    with source.open("rb") as stdin:
        replies = start(stdin=stdin, env={"MCP_MAX_CONCURRENT_REQUESTS": "2"}).finish()
    assert {reply["id"]: text(reply["result"]) for reply in replies} == {id: str(id) for id in range(500)}


def test_a_full_server_refuses_requests_but_still_hears_a_cancellation(start, tmp_path):
    server = start(env={"MCP_MAX_CONCURRENT_REQUESTS": "1"})
    refusal = server.ask(call(1, "held", name="a"), call(2, "echo", text="x"))
    assert (refusal["id"], refusal["error"]["code"]) == (2, -31000)
    assert "MCP_MAX_CONCURRENT_REQUESTS" in refusal["error"]["message"]
    server.send(cancel(1))
    eventually((tmp_path / "a.cancelled").exists)
    assert text(server.ask(call(3, "echo", text="x"))["result"]) == "x"


def test_a_bad_line_is_answered_and_the_next_is_served(start):
    server = start(env={"MCP_MAX_REQUEST_BYTES": "100000"})
    server.ask(*handshake())
    for line, code, id in [
        (b"\xff\xfe\x80", -32700, None),
        (b"[" * 10_000 + b"]" * 10_000, -32700, None),
        ([request(1, "tools/list"), request(2, "tools/list")], -32600, None),
        (call("big", "echo", text="x" * 300_000), -32600, "big"),
    ]:
        reply = server.ask(line)
        assert (reply["error"]["code"], reply["id"]) == (code, id)
    server.send(*({"jsonrpc": "2.0", "id": id, "method": "ping", "params": None} for id in (0, "0")))
    assert {reply["id"]: reply["result"] for reply in server.finish()} == {0: {}, "0": {}}


def test_a_listen_stream_carries_changes_and_ends_with_the_input(start):
    server = start()
    acknowledged = server.ask(request("s", "subscriptions/listen", LISTEN))
    assert acknowledged["method"] == "notifications/subscriptions/acknowledged"
    heard = [server.ask(call(1, "touch")), server.read()]
    assert "notifications/resources/updated" in [message.get("method") for message in heard]
    last, cancelled = server.finish()
    assert (cancelled["method"], cancelled["params"]["requestId"]) == ("notifications/cancelled", last["id"])
    assert (last["id"], last["result"]["resultType"]) == ("s", "complete")


def test_a_2025_client_subscribes_to_a_resource(start):
    server = start()
    server.ask(*handshake())
    assert (
        server.ask(request(1, "resources/subscribe", {"uri": "note://today"}, modern=False))["result"] == {}
    )
    heard = {m.get("method"): m for m in (server.ask(call(2, "touch", modern=False)), server.read())}
    assert heard["notifications/resources/updated"]["params"] == {"uri": "note://today"}


def test_a_2025_client_is_questioned_until_it_closes_its_input(start, tmp_path):
    server = start()
    server.ask(*handshake(capabilities=ASKABLE))
    question = server.ask(call(1, "confirm", modern=False))
    declined = server.ask({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "decline"}})
    assert declined["id"] == 1

    asked = server.ask(call(2, "confirm", modern=False), call(3, "confirm", modern=False, after="eof"))
    assert asked["method"] == "elicitation/create"
    server.popen.stdin.close()
    pending = server.read()
    (tmp_path / "eof.go").touch()
    [later] = server.finish()
    assert (pending["id"], later["id"]) == (2, 3)
    assert all("error" in reply or reply["result"]["isError"] for reply in (pending, later))


@pytest.mark.parametrize("tool", ["stuck_thread", "stuck_executor"])
def test_no_orphan_is_left_when_the_client_dies_during_a_stuck_call(start, tmp_path, tool):
    server = start(env={"MCP_SHUTDOWN_GRACE_SECONDS": "3600"})
    server.send(call(1, tool))
    eventually((tmp_path / "stuck.waiting").exists)
    server.popen.stdin.close()
    server.popen.stdout.close()
    assert server.wait() == 0
    assert (tmp_path / "shutdown.ran").exists()
    assert "Traceback" not in server.log


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_call_that_shutdown_cuts_off_gets_no_retired_error_code(start, tmp_path):
    server = start(env={"MCP_SHUTDOWN_GRACE_SECONDS": "0.1"})
    server.send(call(1, "held", name="a"))
    eventually((tmp_path / "a.waiting").exists)
    server.popen.terminate()
    assert server.read()["error"] == {"code": -31000, "message": "The server is shutting down."}
