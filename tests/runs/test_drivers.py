"""What must be the same wherever a suspended run waits: in rounds, in an open request or as a task."""

import asyncio

import pytest
from mcp.server.mcpserver.exceptions import ToolError as SdkToolError
from pydantic import BaseModel

from ferrule import App, Caller, Context, Module, ToolError
from ferrule.testing import Client, RequestError
from tests.support.rounds import YES, accept, ended, retry, task_in
from tests.support.wire import ASKABLE, LEGACY, TASKS, text


@pytest.fixture
def app():
    return App("drivers")


@pytest.fixture(params=["rounds", "open", "task"])
def driver(request):
    return request.param


@pytest.fixture
def client(app, driver):
    return lambda **options: Client(
        app, tasks=driver == "task", era="legacy" if driver == "open" else "modern", **options
    )


@pytest.fixture
def converse(app, driver, serve, connect):
    """Call `tool` on the raw wire with these responses. Gives the result and what was asked."""

    def run(*responses):
        given, asked, url = iter(responses), [], serve(app)

        def respond(request):
            asked.append(request["params"]["message"])
            return next(given)

        if driver == "open":
            wire = connect(url, version=LEGACY, capabilities=ASKABLE)
            wire.initialize()
            with wire.stream("tools/call", {"name": "tool"}) as stream:
                while "result" not in (message := next(stream)):
                    wire.send({"id": message["id"], "result": respond(message)})
            return message["result"], asked
        wire = connect(url, capabilities=ASKABLE | (TASKS if driver == "task" else {}))
        result = wire.call("tool")
        while "requestState" in result:
            result = wire.result(
                "tools/call", retry(result, *map(respond, result["inputRequests"].values()), name="tool")
            )
        if driver == "task":
            while requests := task_in(wire, result["taskId"], "input_required", "completed").get(
                "inputRequests"
            ):
                answers = {key: respond(request) for key, request in requests.items()}
                wire.result("tasks/update", {"taskId": result["taskId"], "inputResponses": answers})
            result = ended(wire, result["taskId"])["result"]
        return result, asked

    return run


@pytest.mark.parametrize("bad", [accept(), accept(confirm="maybe"), {"roots": []}])
@pytest.mark.parametrize(("tries", "value"), [(2, "true"), (3, "false")])
def test_an_answer_that_does_not_fit_is_asked_for_again_three_times_at_most(app, converse, bad, tries, value):
    @app.tool(task="optional")
    async def tool(ctx: Context) -> bool:
        return await ctx.confirm("Sure?")

    result, asked = converse(*[bad] * tries, YES)
    assert text(result) == value
    assert [message.partition(": ")[0] for message in asked] == ["Sure?"] + [
        "Sure?\n\nThe last answer was not accepted"
    ] * 2


def test_a_form_that_gets_no_valid_answer_says_why(app, converse):
    class Age(BaseModel):
        years: int

    @app.tool(task="optional")
    async def tool(ctx: Context) -> int:
        return (await ctx.ask(Age, "Age?")).years

    result, _ = converse(*[accept(years="old")] * 3)
    assert result["isError"]
    assert "put 3 times" in text(result)
    assert "years" in text(result)


@pytest.mark.parametrize(("letters", "fits"), [(400, True), (600, False)])
def test_a_result_is_measured_in_utf_8_against_one_limit(app, client, letters, fits):
    @app.tool(task="optional")
    async def tool(ctx: Context, asks: bool) -> str:
        if asks:
            await ctx.confirm("Sure?")
            return await ctx.step("write", lambda: "ж" * letters)
        return "ж" * letters

    with client(max_result_bytes=1000) as running:
        for asks in (True, False):
            reply = running.call("tool", {"asks": asks}, answers=[True])
            assert reply.text == "ж" * letters if fits else "over 1000 bytes" in reply.text


def test_six_megabytes_of_cyrillic_text_fit_the_default_limit(app, client):
    @app.tool(task="optional")
    async def tool(ctx: Context) -> str:
        await ctx.confirm("Sure?")
        return await ctx.step("write", lambda: "ж" * 3_000_000)

    with client() as running:
        assert len(running.call("tool", answers=[True]).text) == 3_000_000


def test_progress_increases_though_the_handler_runs_again(app):
    @app.tool
    async def tool(ctx: Context) -> None:
        await ctx.progress(1)
        await ctx.progress(2)
        await ctx.confirm("Sure?")
        await ctx.progress(3)

    with Client(app, era="legacy") as client:
        assert [done for done, *_ in client.call("tool", answers=[True]).progress] == [1, 2, 3]


@pytest.mark.parametrize(
    "kind", [SdkToolError, type("ToolError", (Exception,), {"__module__": "fastmcp.exceptions"})]
)
def test_the_tool_error_of_a_ported_server_reaches_the_model(app, client, kind):
    @app.tool(task="optional")
    def tool() -> None:
        raise kind("No such order.")

    with client() as running:
        reply = running.call("tool")
    assert (reply.is_error, reply.text) == (True, "No such order.")


def test_a_tool_calls_another_with_its_steps_questions_and_middleware(app, client):
    billing, seen = Module("billing", scopes=["pay"]), []

    @billing.middleware
    async def note(ctx, call_next):
        seen.append(ctx.name)
        return await call_next(ctx)

    @billing.tool(listed=False)
    async def pay(amount: int, ctx: Context) -> int:
        await ctx.step("hold", seen.append, amount)
        return amount if await ctx.confirm(f"Pay {amount}?") else 0

    @app.tool(task="optional")
    async def order(ctx: Context) -> list[int]:
        return [await ctx.call_tool("pay", {"amount": amount}) for amount in ("3", 4)]

    app.include(billing)
    with client(caller=Caller("ann", scopes=frozenset({"pay"}))) as running:
        assert [tool["name"] for tool in running.list_tools()] == ["order"]
        assert running.call("order", answers=[True, False]).value == [3, 0]
        assert [item for item in seen if item != "pay"] == [3, 4]
        assert "pay" in seen
        with pytest.raises(RequestError, match="needs the scopes: pay"):
            running.as_caller(Caller("bob")).call("order")


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("hidden", {}, "Unknown tool: 'hidden'"),
        ("missing", {}, "Unknown tool: 'missing'"),
        ("slow", {"nonsense": 1}, "nonsense: unknown name"),
        ("slow", {}, "slow did not finish within 0.05 seconds"),
        ("wrong", {}, "result"),
        ("relay", {"name": "relay", "arguments": {"name": "again", "arguments": {}}}, "16 levels deep"),
    ],
)
def test_a_call_from_a_tool_is_refused_as_a_clients_would_be(app, name, arguments, problem):
    app.tool(lambda: "secret", name="hidden", visible=lambda caller: False)

    @app.tool(timeout=0.05)
    async def slow() -> None:
        await asyncio.Event().wait()

    @app.tool
    def wrong() -> int:
        return "text"

    @app.tool
    async def again(ctx: Context) -> None:
        await ctx.call_tool("again")

    @app.tool
    async def relay(name: str, arguments: dict, ctx: Context) -> str:
        try:
            return await ctx.call_tool(name, arguments)
        except ToolError as error:
            return str(error)

    with Client(app) as client:
        assert problem in client.call("relay", {"name": name, "arguments": arguments}).text
