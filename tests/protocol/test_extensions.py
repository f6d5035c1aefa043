import contextlib

import pytest
from mcp.server.apps import Apps
from mcp.server.extension import Extension, MethodBinding, ResourceBinding, ResourceProvider, ToolBinding
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.resources import TextResource
from mcp_types import (
    CallToolResult,
    ReadResourceResult,
    RequestParams,
    Resource,
    TextContent,
    TextResourceContents,
)

from ferrule import App
from ferrule.errors import DefinitionError
from ferrule.protocol import current_caller
from ferrule.settings import Auth
from tests.support import stdio
from tests.support.http import Names, bearer
from tests.support.wire import LEGACY, MODERN, text


class Word(RequestParams):
    word: str


class Shouting(Extension):
    identifier = "com.example/shouting"

    def __init__(self):
        self.opened = self.lists = 0

    def settings(self):
        return {"volume": 11}

    def tools(self):
        def shout(word: str, ctx: Context) -> str:
            return word.upper() + ctx.request_context.extension_state(self)

        return [ToolBinding(shout, {"com.example/loud": True}, {"title": "Shout", "structured_output": None})]

    def resources(self):
        return [ResourceBinding(TextResource(uri="shout://rules", name="rules", text="Be loud"))]

    def methods(self):
        async def shout(ctx, params):
            if params.word == "crash":
                raise RuntimeError("password=hunter2")
            await ctx.session.report_progress(1)
            caller = current_caller.get()
            return {"word": params.word + ctx.extension_state(self), "by": caller and caller.subject}

        return [MethodBinding("shouting/shout", Word, shout)]

    def middleware_layers(self):
        async def count(ctx, call_next):
            self.lists += ctx.method == "tools/list"
            return await call_next(ctx)

        return [count]

    @contextlib.asynccontextmanager
    async def extension_lifespan(self):
        self.opened += 1
        yield "!"

    async def intercept_tool_call(self, params, ctx, call_next):
        if (params.arguments or {}).get("word") == "cached":
            return CallToolResult(content=[TextContent(type="text", text=f"cached {params.name}")])
        return await call_next(ctx)


class Inbox(ResourceProvider):
    identifier = "com.example/inbox"

    async def list_resources(self, ctx):
        return [Resource(uri=f"inbox://{current_caller.get().subject}", name="inbox")]

    async def read_resource(self, ctx, params):
        if not params.uri.startswith("inbox://"):
            return None
        return ReadResourceResult(contents=[TextResourceContents(uri=params.uri, text="mail")])


@pytest.fixture(params=[("auto", MODERN), ("auto", LEGACY), ("legacy", LEGACY)], ids=str)
def start(request, serve, connect):
    era, version = request.param

    def start(app, *names):
        url = serve(app, protocol_era=era, auth=Auth(verifiers=[Names()]))
        wires = [connect(url, version=version, headers=bearer(name)) for name in names]
        for wire in wires:
            wire.about = wire.result("server/discover") if version == MODERN else wire.initialize()
        return wires

    return start


def test_every_kind_of_contribution_is_served(start):
    extension = Shouting()
    app = App("extended", extensions=[extension])
    app.tool(lambda: "own", name="own")
    app.resource("own://note", name="note")(lambda: "own note")
    [wire] = start(app, "ann")
    assert wire.about["capabilities"]["extensions"] == {"com.example/shouting": {"volume": 11}}
    for _ in range(3):
        tool = wire.result("tools/list")["tools"][0]
    assert (tool["title"], tool["_meta"], extension.lists) == ("Shout", {"com.example/loud": True}, 3)
    assert [text(wire.call("shout", word=word)) for word in ("a", "cached")] == ["A!", "cached shout"]
    assert text(wire.call("own")) == "own"
    assert wire.call("shout", wrod="a")["isError"]
    for uri, expected in (("shout://rules", "Be loud"), ("own://note", "own note")):
        assert wire.result("resources/read", {"uri": uri})["contents"][0]["text"] == expected
    with wire.stream("shouting/shout", {"word": "hi", "_meta": {"progressToken": 1}}) as stream:
        progress, last = stream
    assert progress["method"] == "notifications/progress"
    assert (last["result"]["word"], last["result"]["by"], extension.opened) == ("hi!", "ann", 1)
    assert wire.error("shouting/shout", {"word": 1})["code"] == -32602
    assert "hunter2" not in wire.post("shouting/shout", {"word": "crash"}).text
    assert wire.post("shouting/shout", {"word": "hi"}, {"authorization": ""}).status_code == 401
    assert len(extension.tools()) == 1


def test_one_callers_provided_resources_never_reach_another(start):
    ann, bob = start(App("mail", extensions=[Inbox()]), "ann", "bob")
    assert "resources" in ann.about["capabilities"]
    for wire, uri in ((ann, "inbox://ann"), (bob, "inbox://bob")):
        result = wire.result("resources/list")
        assert [resource["uri"] for resource in result["resources"]] == [uri]
        assert result.get("cacheScope") != "public"
        assert wire.result("resources/read", {"uri": uri})["contents"][0]["text"] == "mail"


def test_the_sdks_own_apps_extension(start):
    apps = Apps()
    apps.add_html_resource("ui://clock", "<p>Noon</p>")

    @apps.tool(resource_uri="ui://clock")
    async def clock(ctx: Context) -> str:
        await ctx.report_progress(1)
        return "noon"

    [wire] = start(App("clock", extensions=[apps]), "ann")
    assert wire.result("tools/list")["tools"][0]["_meta"]["ui"]["resourceUri"] == "ui://clock"
    assert wire.result("resources/read", {"uri": "ui://clock"})["contents"][0]["text"] == "<p>Noon</p>"
    assert text(wire.call("clock")) == "noon"


def test_an_interceptor_cannot_answer_for_a_tool_whose_scope_is_missing(serve, connect):
    app = App("open", extensions=[Shouting()])
    app.tool(lambda word="": "", name="secret", scopes=["admin"])
    error = connect(serve(app)).error("tools/call", {"name": "secret", "arguments": {"word": "cached"}})
    assert "admin" in error["message"]


def test_on_stdio_an_extensions_method_needs_a_token(tmp_path):
    code = """
from mcp.server.extension import Extension, MethodBinding
from mcp_types import RequestParams
from ferrule import App
from ferrule.settings import Auth
from tests.support.http import Names

class Hello(Extension):
    identifier = "com.example/hello"
    def methods(self):
        async def hello(ctx, params):
            return {"said": "hello"}
        return [MethodBinding("hello/say", RequestParams, hello)]

App("hello", extensions=[Hello()], auth=Auth(verifiers=[Names()])).run()
"""
    with stdio.starter(tmp_path) as start:
        server = start(python=["-c", code])
        assert "needs a token" in server.ask(stdio.request(1, "hello/say"))["error"]["message"]
        signed = stdio.request(2, "hello/say", {"_meta": {"authorization": "name:ann"}})
        assert server.ask(signed)["result"]["said"] == "hello"


def test_mistakes_are_named():
    with pytest.raises(DefinitionError, match="not an extension"):
        App("a", extensions=[Shouting])
    with pytest.raises(DefinitionError, match="already registered"):
        App("a", extensions=[Inbox(), Inbox()]).replica()
