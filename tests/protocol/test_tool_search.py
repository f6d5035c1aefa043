"""A catalogue behind `search_tools` and `call_tool`."""

import json

import pytest

from ferrule import App, Auth, Caller, Context, Module
from ferrule.testing import Client, RequestError
from tests.support.http import Names, bearer


@pytest.fixture
def app():
    app = App("big", tool_search=True, max_result_tokens=5000)
    for number in range(200):
        app.tool(lambda: None, name=f"filler_{number}", description="Does nothing in particular.")

    @app.tool
    def getHTTPStatus(site: str) -> int:
        """Check whether a GitHub page is up. 检查网站状态"""
        return 200

    @app.tool(durable=True, once_per=["order"], scopes=["refunds"])
    async def refund_order(order: str, ctx: Context) -> str:
        """Give a customer their money back."""
        return f"refunded {order} in {ctx.task_id}" if await ctx.confirm("Sure?") else "kept"

    @app.tool(visible=lambda caller: caller is not None and caller.subject == "root")
    def erase_orders() -> str:
        return "erased"

    app.tool(lambda: "hello", name="greet", pinned=True)
    app.tool(lambda: "old", name="old_order", listed=False)
    return app


def names(client, query, **more):
    return [tool["name"] for tool in client.call("search_tools", {"query": query, **more}).value["tools"]]


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_the_list_is_short_and_a_search_finds_what_the_caller_may_see(app, era):
    with Client(app, era=era) as client:
        listed = client.list_tools()
        own = {"search_tools", "call_tool", "wait_for_task", "cancel_task", "read_result"}
        assert {tool["name"] for tool in listed} == {"greet", *own}
        assert len(json.dumps(listed, separators=(",", ":"))) < 3000
        for query in ("http statuses", " GETHTTPSTATUS ", "github", "git hub", "网站", 'site" OR NEAR(*'):
            assert names(client, query)[0] == "getHTTPStatus"
        [found] = client.call("search_tools", {"query": "refunding orders"}).value["tools"]
        assert found["inputSchema"]["required"] == ["order"]
        assert names(client.as_caller(Caller("root")), "erase order") == ["erase_orders", "refund_order"]
        assert len(names(client, "filler", limit=7)) == 7
        assert names(client, "filler_7")[0] == "filler_7"
        assert names(client, "the ?") == []
        app.remove_tool("getHTTPStatus")
        assert names(client, "status") == []


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_call_tool_is_a_direct_call(app, era):
    refund = {"name": "refund_order", "arguments": {"order": "A"}}
    with Client(app, era=era, caller=Caller("ann", scopes=frozenset({"refunds"}))) as client:
        refunded = client.call("call_tool", refund, answers=[True]).text
        assert refunded.startswith("refunded A in ")
        assert "None" not in refunded
        assert client.call("refund_order", {"order": "A"}).text == refunded
        assert client.call("call_tool", refund | {"arguments": '{"order": "A"}'}).text == refunded
        assert "order" in client.call("call_tool", {"name": "refund_order"}).text
        assert "site: unknown" in client.call("call_tool", {"name": "greet", "site": "x"}).text
        hidden, missing = (
            client.call("call_tool", {"name": name}) for name in ("erase_orders", "erase_orderz")
        )
        assert hidden.is_error
        assert hidden.text == missing.text.replace("z", "s")
        with pytest.raises(RequestError) as refused:
            client.as_caller(Caller("bob")).call("call_tool", refund)
    assert refused.value.status == 403


def test_a_loaders_tools_are_found_and_the_scope_is_asked_for(app, serve, connect):
    late = Module("late")

    @late.loader
    async def load(module):
        module.tool(lambda: "late", name="late_arrival", scopes=["rare"])

    app.include(late)
    wire = connect(serve(app, auth=Auth(verifiers=[Names()])), headers=bearer("ann"))
    refused = wire.post("tools/call", {"name": "call_tool", "arguments": {"name": "late_arrival"}})
    assert "rare" in refused.headers["www-authenticate"]
    assert (
        wire.call("search_tools", query="arrivals")["structuredContent"]["tools"][0]["name"] == "late_arrival"
    )


def test_a_search_gives_the_whole_tools_that_fit_the_budget_and_names_the_rest(app):
    with Client(app, max_result_tokens=1000) as client:
        reply = client.call("search_tools", {"query": "filler", "limit": 50})
        shown, named = reply.value.values()
        assert 2700 < len(reply.text) <= 3000
        assert len({*named, *(tool["name"] for tool in shown)}) == 50
        assert names(client, named[0])[0] == named[0]


def test_a_model_finds_a_tool_that_shares_no_word_with_the_query(app, caplog):
    with Client(app) as client:
        assert names(client, "reimburse the buyer") == []
    with Client(app, search_model="Xenova/all-MiniLM-L6-v2", timeout=200) as client:
        while not (found := names(client, "reimburse the buyer")):
            assert "did not load" not in caplog.text
    assert found[0] == "refund_order"


def test_with_a_model_that_does_not_load_the_search_goes_by_words(app, tmp_path, caplog):
    with Client(app, search_model=str(tmp_path)) as client:
        assert names(client, "refund") == ["refund_order"]
    assert "MCP_SEARCH_MODEL did not load" in caplog.text
