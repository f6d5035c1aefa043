import pytest

from ferrule import App, Context, Module
from tests.support.wire import LEGACY, MODERN


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_pages_hold_across_replicas_and_changes(serve, connect, version):
    app = App("pages", page_size=2)
    for name in "edcba":
        app.tool(lambda: None, name=name)
    wire = connect(serve(app), serve(app), version=version)
    page = wire.result("tools/list")
    names = [tool["name"] for tool in page["tools"]]
    app.remove_tool("e")
    while "nextCursor" in page:
        page = wire.result("tools/list", {"cursor": page["nextCursor"]})
        names += [tool["name"] for tool in page["tools"]]
    assert names == list("edcba")
    assert wire.error("tools/list", {"cursor": "nonsense"})["code"] == -32602


def test_discover_names_only_what_the_app_has(serve, connect):
    app = App("small", version="2", instructions="Be kind.")
    app.resource("a://b", name="b", subscribable=True)(lambda: "")
    found = connect(serve(app)).result("server/discover")
    assert (found["capabilities"], found["instructions"]) == ({"resources": {"subscribe": True}}, "Be kind.")
    assert found["_meta"]["io.modelcontextprotocol/serverInfo"] == {"name": "small", "version": "2"}


def test_what_depends_on_the_caller_is_never_public(serve, connect):
    app = App("hints", cache_scope="public", cache_ttl_ms=5)
    app.resource("a://same", name="same", ttl_ms=9)(lambda: "")
    app.tool(lambda: None, name="hidden", visible=lambda caller: caller is not None)

    @app.resource("a://mine")
    def mine(ctx: Context) -> str:
        return ctx.headers.get("x-user", "")

    wire = connect(serve(app))

    def hints(method, **params):
        result = wire.result(method, params)
        return result["cacheScope"], result["ttlMs"]

    assert hints("resources/list") == ("public", 5)
    assert hints("resources/read", uri="a://same") == ("public", 9)
    assert hints("resources/read", uri="a://mine") == hints("tools/list") == ("private", 5)


def test_a_scoped_entry_is_refused_with_the_reason_where_no_token_is_checked(serve, connect):
    app = App("open")
    app.tool(lambda: "secret", name="guarded", scopes=["admin"])
    assert "AUTH_SERVER_URL" in connect(serve(app)).error("tools/call", {"name": "guarded"})["message"]


@pytest.mark.parametrize(
    "method", ["ping", "tasks/result", "tasks/list", "resources/subscribe", "logging/setLevel"]
)
def test_retired_methods_are_not_found(serve, connect, method):
    app = App("retired")
    app.tool(lambda: None, name="job", task="optional")
    response = connect(serve(app)).post(method, {"taskId": "a", "uri": "a", "level": "info"})
    assert (response.status_code, response.json()["error"]["code"]) == (404, -32601)


def test_a_module_whose_check_returns_a_coroutine_shows_nothing(serve, connect):
    async def never(caller):
        return False

    module = Module(visible=lambda caller: never(caller))
    module.tool(lambda: None, name="secret", visible=lambda caller: True)
    app = App("hidden")
    app.include(module)
    assert connect(serve(app)).result("tools/list")["tools"] == []
