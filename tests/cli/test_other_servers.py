"""What servers of other frameworks do over HTTP, and Ferrule's own never does."""

import pytest
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import EventMessage, EventStore
from starlette.responses import HTMLResponse, RedirectResponse, Response

from tests.support.servers import in_thread


class Events(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.events[int(last_event_id) - 1][0]
        for number, (each, message) in enumerate(self.events, 1):
            if each == stream and number > int(last_event_id) and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return stream


@pytest.fixture
def old_server():
    """The official server, behind a layer that redirects /old and knows nothing of 2026."""
    server, verbs = MCPServer("other", log_level="CRITICAL"), []

    @server.tool()
    async def slow(ctx: Context) -> str:
        await ctx.close_sse_stream()
        return "resumed"

    @server.tool()
    async def ask(ctx: Context) -> str:
        await ctx.session.send_ping()
        form = {"type": "object", "properties": {"name": {"type": "string"}}}
        # With no related request, the question goes out on the session's own stream.
        return (await ctx.session.elicit_form("Who?", form)).content["name"]

    inner = server.streamable_http_app(event_store=Events(), retry_interval=50)

    async def app(scope, receive, send):
        handler = inner
        if scope["type"] == "http":
            verbs.append(scope["method"])
            if scope["path"] == "/old":
                handler = RedirectResponse("/mcp")
            elif (b"mcp-method", b"server/discover") in scope["headers"]:
                handler = Response(status_code=400)
        await handler(scope, receive, send)

    with in_thread(lambda port: app) as origin:
        yield origin, verbs


def test_a_stream_that_is_closed_early_is_resumed_and_the_session_is_ended(ferrule, old_server):
    origin, verbs = old_server
    assert ferrule("call", f"{origin}/old", "slow").stdout == "resumed\n"
    assert verbs[-1] == "DELETE"


def test_a_question_on_the_sessions_own_stream_is_answered(ferrule, old_server):
    assert ferrule("call", f"{old_server[0]}/mcp", "ask", input="Ada\n").stdout == "Ada\n"


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (HTMLResponse("<p>Hello</p>"), "Is that the MCP endpoint?"),
        (Response("upstream is down", 502), "502 Bad Gateway. upstream is down"),
        (Response('{"jsonrpc": "2.0", "id": 1, "result": {}}'), "not valid MCP"),
        (Response(": bye\n\n", media_type="text/event-stream"), "ended with no result"),
    ],
)
def test_an_answer_that_is_not_mcp_is_explained(ferrule, response, message):
    with in_thread(lambda port: answering(response)) as origin:
        assert message in ferrule("list", origin, code=1).stderr


def test_a_redirect_to_another_origin_is_not_followed(ferrule, old_server):
    other, verbs = old_server
    with in_thread(lambda port: answering(RedirectResponse(f"{other}/mcp"))) as origin:
        assert f"It points to {other}/mcp" in ferrule("list", origin, code=1).stderr
    assert verbs == []


def answering(response):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await response(scope, receive, send)

    return app
