"""What the layers assume of the SDK's HTTP transports, with no Ferrule code in the way."""

import contextlib
import json

import anyio
import pytest
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import CallToolResult, ListToolsResult
from sse_starlette.sse import AppStatus

from tests.support.http import request
from tests.support.wire import LEGACY, MODERN

pytestmark = pytest.mark.anyio

HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
TALK = {"name": "talk", "_meta": {"progressToken": 1}}
VERSIONS = pytest.mark.parametrize("version", [MODERN, LEGACY])


class Sdk:
    def __init__(self, **options):
        self.marks = []
        self.entered, self.left = anyio.Event(), anyio.Event()
        server = Server("bare", on_call_tool=self.call, on_list_tools=self.list_tools)
        self.manager = StreamableHTTPSessionManager(server, **options)

    async def list_tools(self, ctx, params):
        return ListToolsResult(tools=[])

    async def call(self, ctx, params):
        self.marks.append(ctx.request.scope["mark"])
        await ctx.session.report_progress(1, message="two\nlines")
        if params.name == "hold":
            self.entered.set()
            try:
                await anyio.sleep_forever()
            finally:
                self.left.set()
        return CallToolResult(content=[])

    async def send(self, headers, body, method="POST", mark=None):
        """The response's start, and each part of its body."""
        unread = [{"type": "http.request", "body": json.dumps(body).encode()}]
        sent = []

        async def receive():
            return unread.pop() if unread else await anyio.sleep_forever()

        async def send(message):
            sent.append(message)

        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.manager.asgi_app.app(
            {"type": "http", "method": method, "headers": pairs, "mark": mark}, receive, send
        )
        return (sent or [None])[0], [message["body"] for message in sent[1:]]

    async def open_session(self):
        start, _ = await self.send(*request("initialize", HELLO, LEGACY))
        return {"mcp-session-id": dict(start["headers"])[b"mcp-session-id"].decode()}


@contextlib.asynccontextmanager
async def running(**options):
    sdk = Sdk(**options)
    async with sdk.manager.run():
        yield sdk


async def test_the_era_goes_by_the_header_alone():
    headers, body = request("tools/list")
    del headers["mcp-protocol-version"]
    async with running(stateless=True, json_response=True) as sdk:
        _, [reply] = await sdk.send(headers, body)
    assert json.loads(reply)["result"] == {"tools": []}


@VERSIONS
async def test_streaming_mode_wants_both_types_accepted(version):
    headers, body = request("tools/list", version=version)
    async with running(stateless=True) as sdk:
        start, _ = await sdk.send(headers | {"accept": "application/json"}, body)
    assert start["status"] == 406


@VERSIONS
async def test_json_mode_sends_one_line_in_one_part_with_the_id_ahead_of_the_result(version):
    async with running(stateless=True, json_response=True) as sdk:
        start, [reply] = await sdk.send(*request("tools/call", TALK, version), mark="ours")
    assert dict(start["headers"])[b"content-type"] == b"application/json"
    assert reply.startswith(b'{"jsonrpc":"2.0","id":1,"result":')
    assert b"\n" not in reply
    assert sdk.marks == ["ours"]


@VERSIONS
async def test_each_part_of_a_stream_is_one_whole_event(version):
    async with running(stateless=True) as sdk:
        _, parts = await sdk.send(*request("tools/call", TALK, version))
    progress, result = filter(None, parts)
    assert progress.startswith(b'event: message\r\ndata: {"jsonrpc":"2.0","method"')
    for part in (progress, result):
        assert part.endswith(b"}\r\n\r\n")
        assert part.count(b"\n") == 3


@VERSIONS
@pytest.mark.parametrize("json_response", [True, False])
async def test_cancelling_a_request_with_no_session_cancels_its_handler(version, json_response):
    async with running(stateless=True, json_response=json_response) as sdk:
        async with anyio.create_task_group() as group:
            group.start_soon(sdk.send, *request("tools/call", {"name": "hold"}, version))
            await sdk.entered.wait()
            group.cancel_scope.cancel()
        with anyio.fail_after(60):
            await sdk.left.wait()


async def test_in_a_session_each_handler_sees_its_own_request():
    async with running() as sdk:
        headers, body = request("tools/call", TALK, LEGACY)
        headers |= await sdk.open_session()
        for mark in ("first", "second"):
            await sdk.send(headers, body, mark=mark)
    assert sdk.marks == ["first", "second"]


async def test_a_resuming_get_is_not_answered_without_an_event_store():
    async with running() as sdk:
        headers = {"accept": "text/event-stream", "last-event-id": "1", **await sdk.open_session()}
        assert await sdk.send(headers, None, "GET") == (None, [])


async def test_uvicorns_exit_cuts_2025_streams_unless_that_is_turned_off(monkeypatch):
    monkeypatch.setattr(AppStatus, "should_exit", False)
    monkeypatch.setattr(AppStatus, "original_handler", None)
    monkeypatch.setattr(AppStatus, "enable_automatic_graceful_drain", False)
    AppStatus.handle_exit()
    async with running(stateless=True) as sdk:
        assert b'"result"' in b"".join((await sdk.send(*request("tools/call", TALK, LEGACY)))[1])
        AppStatus.enable_automatic_graceful_drain_mode()
        async with anyio.create_task_group() as group:
            group.start_soon(sdk.send, *request("tools/call", {"name": "hold"}, LEGACY))
            await sdk.entered.wait()
            AppStatus.handle_exit()
        with anyio.fail_after(60):
            await sdk.left.wait()
