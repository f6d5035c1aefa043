"""`module.edit`."""

import json

import pytest

from ferrule import App, Caller, Context, DefinitionError, Module
from ferrule.testing import Client
from tests.support.servers import in_thread

OPEN = {"type": "object", "properties": {"q": {"type": "string"}, "tenant": {"type": "string"}}}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def app(paid):
    app = App("test")

    @app.tool(scopes=["a"])
    def pay(amt: int, tenant: str, force: bool = False) -> list:
        """Pay."""
        paid.append(amt)
        return [amt, tenant, force]

    return app


def as_ann(app, scopes=("a",), **options):
    return Client(app, caller=Caller("ann", scopes=frozenset(scopes)), **options)


def test_arguments_are_renamed_described_fixed_and_hidden(app):
    changes = {"rename": {"amt": "amount"}, "describe": {"amt": "Cents"}, "fixed": {"tenant": "t"}}
    app.edit("pay", name="charge", description="Charge.", hide="force", **changes)
    with as_ann(app) as client:
        [tool] = client.list_tools()
        assert (tool["name"], tool["description"]) == ("charge", "Charge.")
        assert tool["inputSchema"]["properties"] == {"amount": {"type": "integer", "description": "Cents"}}
        assert tool["inputSchema"]["required"] == ["amount"]
        assert client.call("charge", {"amount": "5"}).value == [5, "t", False]
        for name in ("tenant", "force", "amt", "other"):
            assert client.call("charge", {"amount": 5, name: 1}).text.endswith(
                f"- {name}: unknown name; valid names: amount"
            )
        assert "- amount: " in client.call("charge", {"amount": "x"}).text


def test_an_open_schema_is_closed_so_that_no_other_spelling_gets_through():
    app = App("test", ignored_arguments=["sessionId"])
    app.tool(lambda **arguments: arguments, name="find", input_schema=OPEN)
    app.edit("find", fixed={"tenant": "t"})
    with Client(app) as client:
        assert client.call("find", {"q": "x", "sessionId": 1}).value == {"q": "x", "tenant": "t"}
        assert client.call("find", {"Tenant": "other"}).is_error


def test_the_authors_code_sees_its_own_names_and_other_apps_see_no_edit():
    theirs, seen = Module("theirs"), []

    @theirs.middleware
    async def note(ctx, call_next):
        seen.append(dict(ctx.arguments))
        return await call_next(ctx)

    @theirs.tool
    def find(q: str, tenant: str, ctx: Context) -> str:
        return ctx.arguments["tenant"]

    app = App("test")
    app.include(theirs, prefix="p")
    app.edit("p_find", rename={"q": "text"}, name="first")
    app.edit("p_find", rename={"text": "words"}, fixed={"tenant": "t"})
    with Client(app) as client:
        assert client.call("first", {"words": "x"}).value == "t"
    assert seen == [{"q": "x", "tenant": "t"}]
    assert list(theirs.catalog.tools["find"].listing(True)["inputSchema"]["properties"]) == ["q", "tenant"]


def test_scopes_are_added(app):
    app.edit("pay", scopes=["b"])
    assert app.catalog.tools["pay"].scopes == {"a", "b"}


@pytest.mark.parametrize(
    ("confirm", "message"),
    [(True, "Run pay?\nn: 5"), ("Pay {n}?", "Pay 5?"), (lambda given: f"{given}?", "{'n': 5}?")],
)
def test_a_confirmation_shows_no_fixed_value_and_is_not_asked_in_vain(app, paid, confirm, message):
    app.edit("pay", rename={"amt": "n"}, fixed={"tenant": "secret"}, confirm=confirm)
    with as_ann(app) as client:
        assert client.call("pay", {"n": "x"}).is_error
        assert client.call("pay", {"n": 5}, answers=[False]).questions[0].message == message
        assert not paid
        assert client.call("pay", {"n": 5}, answers=[True]).value == [5, "secret", False]


def test_a_confirmations_text_shows_what_the_tool_will_get(app):
    with pytest.raises(DefinitionError, match=r"confirm has \{amt\}.* Use one of: n,"):
        app.edit("pay", rename={"amt": "n"}, confirm="Pay {amt}?")
    app.edit("pay", fixed={"tenant": "acme"}, confirm="Pay {amt} for {tenant}, force: {force}?")
    with as_ann(app) as client:
        [question] = client.call("pay", {"amt": 5}, answers=[False]).questions
    assert question.message == "Pay 5 for acme, force: false?"


def test_a_confirmations_text_stays_true_under_a_later_edit(app):
    app.edit("pay", confirm="Pay {amt}, force: {force}?")
    app.edit("pay", rename={"amt": "cents"}, fixed={"force": True})
    with as_ann(app) as client:
        [question] = client.call("pay", {"cents": 5, "tenant": "t"}, answers=[False]).questions
    assert question.message == "Pay 5, force: true?"


def test_an_approval(app, paid):
    app.edit("pay", approval="boss")
    with as_ann(app) as client:
        task = client.start("pay", {"amt": 5, "tenant": "t"})
        assert not paid
        client.as_caller(Caller("bob", scopes=frozenset(["boss"]))).approve(task)
        assert json.loads(task.result().text) == [5, "t", False]


def test_once_per_follows_a_renamed_argument(app, paid):
    app.edit("pay", once_per=["amt", "tenant"], rename={"amt": "n"}, fixed={"tenant": "t"})
    with as_ann(app) as client:
        for n in (5, "5", 6):
            client.call("pay", {"n": n})
    assert paid == [5, 6]


def test_a_tool_that_a_loader_lists_later_and_again(caplog):
    app, schemas = App("test"), [OPEN, OPEN, {"type": "object"}]

    @app.loader
    async def load():
        if app.catalog.tools:
            app.remove_tool("find")
        app.tool(lambda **arguments: arguments, name="find", input_schema=schemas.pop(0))

    app.edit("find", name="search", fixed={"tenant": "t"})
    app.edit("unknown", scopes=["a"])
    app.edit("serach", scopes=["a"])
    with Client(app) as client:
        for _ in range(2):
            assert [tool["name"] for tool in client.list_tools()] == ["search"]
            assert client.call("search").value == {"tenant": "t"}
            app.reload()
        assert client.list_tools() == []
        assert "not available" in client.call("search", {"tenant": "other"}).text
    assert "there is no argument 'tenant'" in caplog.text
    unused = {(r.levelname, r.getMessage()) for r in caplog.records if "changes nothing" in r.getMessage()}
    problem = "changes nothing: no loader has listed that name."
    assert unused == {
        ("WARNING", f"The edit of tool 'unknown' {problem}"),
        ("ERROR", f"The edit of tool 'serach' {problem} Did you mean search?"),
    }


@pytest.mark.parametrize(
    ("tool", "options", "problem"),
    [
        ("pai", {}, "Did you mean pay"),
        ("pay", {"hide": ["amt"]}, "is required"),
        ("pay", {"fixed": {"nope": 1}}, "no argument 'nope'"),
        ("pay", {"fixed": {"tenant": print}}, "JSON"),
        ("pay", {"rename": {"amt": "force"}}, "share a name"),
        ("pay", {"name": "other"}, "declared twice"),
        ("pay", {"colour": "red"}, "no option"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(app, tool, options, problem):
    app.tool(lambda: 1, name="other")
    before = app.catalog.tools["pay"].listing(True)
    with pytest.raises(DefinitionError, match=problem):
        app.edit(tool, **options)
    assert app.catalog.tools["pay"].listing(True) == before


def test_a_rename_cannot_undo_the_edit_of_a_module_above(app):
    outer = App("outer")
    outer.include(app)
    outer.edit("pay", scopes=["b"])
    with pytest.raises(DefinitionError, match="Rename it before"):
        app.edit("pay", name="charge")


def test_a_tool_of_another_server():
    app = App("back")
    with in_thread(lambda port: app.replica()) as url:
        app.tool(lambda **arguments: arguments, name="find", input_schema=OPEN)
        front = App("front")
        front.include(Module.from_server(f"{url}/mcp"))
        front.edit("find", name="search", rename={"q": "text"}, fixed={"tenant": "t"}, confirm=True)
        with Client(front) as client:
            assert client.call("search", {"text": "x"}, answers=[True]).value == {"q": "x", "tenant": "t"}
            assert client.call("search", {"tenant": "other"}).is_error


def test_an_edit_of_a_name_that_no_loader_can_bring_is_refused():
    module = Module("later")

    @module.loader
    async def load(): ...

    with pytest.raises(DefinitionError, match="no tool can have that name"):
        module.edit("get env", scopes=["admin"])
