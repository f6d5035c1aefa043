import asyncio
import time

import pytest
from mcp_types import ElicitRequestURLParams
from pydantic import BaseModel

from ferrule import App, Context, Declined, InputRequiredResult
from ferrule.store.sqlite import writer
from tests.support.rounds import NO, YES, accept, prompts, retry
from tests.support.sqlite import outsider
from tests.support.wire import ASKABLE, LEGACY, eventually, text

KEY, OTHER_KEY = "k" * 32, "o" * 32


class Name(BaseModel):
    name: str


@pytest.fixture
def done():
    return []


@pytest.fixture
def app(done):
    app = App("questions")

    @app.tool
    async def greet(ctx: Context, greeting: str = "Hello") -> str:
        try:
            user = await ctx.ask(Name, "Who?")
        except Declined as declined:
            return declined.action
        except Exception:
            return "swallowed"
        done.append(user.name)
        return f"{greeting}, {user.name}"

    @app.tool
    async def sure(ctx: Context) -> bool:
        return await ctx.confirm("Sure?")

    @app.tool
    async def pay(ctx: Context, hold: bool = True) -> str:
        if hold:
            await ctx.step("hold", done.append, "hold")
        await ctx.confirm("Pay?")
        await ctx.step("pay", done.append, "pay")
        return "paid"

    return app


@pytest.fixture
def wire(app, serve, connect):
    return connect(serve(app), serve(app), capabilities=ASKABLE)


def test_a_question_passes_except_exception_and_is_answered_on_another_replica(wire):
    asked = wire.call("greet")
    assert asked["resultType"] == "input_required"
    assert text(wire.result("tools/call", retry(asked, accept(name="Ann"), name="greet"))) == "Hello, Ann"


@pytest.mark.parametrize("action", ["decline", "cancel"])
def test_a_refusal_raises_declined(wire, action):
    assert (
        text(wire.result("tools/call", retry(wire.call("greet"), {"action": action}, name="greet"))) == action
    )


@pytest.mark.parametrize(("response", "value"), [(YES, True), (NO, False), ({"action": "cancel"}, False)])
def test_only_a_clear_yes_confirms(wire, response, value):
    assert (
        wire.result("tools/call", retry(wire.call("sure"), response, name="sure"))["structuredContent"]
        is value
    )


@pytest.mark.parametrize("tool", ["greet", "sure"])
@pytest.mark.parametrize(
    "response", [{"action": "accept"}, accept(), accept(name=3, confirm="yes"), {"roots": []}]
)
def test_an_empty_or_invalid_answer_is_not_consent(wire, tool, response):
    asked = wire.call(tool)
    (again,) = prompts(wire.result("tools/call", retry(asked, response, name=tool)))
    assert again.startswith(f"{prompts(asked)[0]}\n\nThe last answer was not accepted: ")


def test_an_answer_with_no_state_is_not_taken(wire):
    answer = retry(wire.call("greet"), accept(name="Ann"), name="greet")
    del answer["requestState"]
    assert prompts(wire.result("tools/call", answer)) == ["Who?"]


def test_an_answer_does_not_count_for_a_question_that_changed(app, wire):
    prices = iter([10, 99, 99])

    @app.tool
    async def buy(ctx: Context) -> bool:
        return await ctx.confirm(f"Pay {next(prices)}?", key="price")

    again = wire.result("tools/call", retry(wire.call("buy"), YES, name="buy"))
    assert prompts(again) == ["Pay 99?"]
    assert wire.result("tools/call", retry(again, YES, name="buy"))["structuredContent"] is True


def test_a_repeated_answer_gets_the_first_outcome_even_with_no_steps(wire, done):
    asked = wire.call("greet")
    results = [
        wire.result("tools/call", retry(asked, accept(name=name), name="greet")) for name in ("Ann", "Bob")
    ]
    assert results[0] == results[1]
    assert done == ["Ann"]


def test_the_same_question_in_a_loop_is_asked_each_time(app, wire):
    @app.tool
    async def twice(ctx: Context) -> list[bool]:
        return [await ctx.confirm("More?") for _ in range(2)]

    second = wire.result("tools/call", retry(wire.call("twice"), YES, name="twice"))
    assert wire.result("tools/call", retry(second, NO, name="twice"))["structuredContent"] == [True, False]


@pytest.mark.parametrize("style", ["gather", "gather that keeps exceptions", "task group"])
def test_concurrent_questions_share_a_round_and_let_a_running_step_finish(app, wire, done, style):
    async def slow():
        await asyncio.sleep(0.05)
        done.append("step")

    @app.tool
    async def many(ctx: Context) -> list[bool | None]:
        parts = [ctx.confirm("A?"), ctx.visit("https://example.com/pay", "B?"), ctx.step("slow", slow)]
        if style != "task group":
            values = await asyncio.gather(*parts, return_exceptions=style != "gather")
            assert not any(isinstance(value, BaseException) for value in values) or done.append("went on")
            return values
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in parts]
        return [task.result() for task in tasks]

    asked = wire.call("many")
    assert prompts(asked) == ["A?", "B?"]
    partly = wire.result("tools/call", retry(asked, NO, name="many"))
    assert prompts(partly) == ["B?"]
    result = wire.result("tools/call", retry(partly, {"action": "accept"}, name="many"))
    assert result["structuredContent"] == [False, True, None]
    assert done == ["step"]


def test_a_resource_can_ask_and_is_then_never_public(app, wire):
    @app.resource("secret://x", cache_scope="public")
    async def secret(ctx: Context) -> str:
        return (await ctx.ask(Name, "Who?")).name

    answer = retry(wire.result("resources/read", {"uri": "secret://x"}), accept(name="Ann"), name=None)
    read = wire.result("resources/read", {**answer, "uri": "secret://x"})
    assert (read["contents"][0]["text"], read["cacheScope"]) == ("Ann", "private")


def by_hand(ctx: Context):
    if ctx.input_responses:
        return f"{ctx.request_state} {ctx.input_responses['where'].roots[0].uri}"
    return InputRequiredResult(input_requests={"where": {"method": "roots/list"}}, request_state="my-state")


def test_the_low_level_form_gets_its_state_back_sealed(app, wire):
    app.tool(by_hand)
    asked = wire.call("by_hand")
    assert "my-state" not in asked["requestState"]
    answer = retry(asked, {"roots": [{"uri": "file:///a"}]}, name="by_hand")
    assert text(wire.result("tools/call", answer)) == "my-state file:///a"
    del answer["requestState"]
    assert wire.result("tools/call", answer)["resultType"] == "input_required"


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_the_low_level_form_works_for_a_2025_client(app, serve, connect, era):
    app.tool(by_hand)
    wire = connect(serve(app, protocol_era=era), version=LEGACY, capabilities=ASKABLE)
    wire.initialize()
    with wire.stream("tools/call", {"name": "by_hand"}) as stream:
        wire.send({"id": next(stream)["id"], "result": {"roots": [{"uri": "file:///a"}]}})
        assert text(next(stream)["result"]) == "my-state file:///a"


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_a_2025_client_is_sent_to_a_page(app, serve, connect, era):
    @app.tool
    async def link(ctx: Context) -> bool:
        return await ctx.visit("https://example.com/link", "Link your account")

    wire = connect(serve(app, protocol_era=era), version=LEGACY, capabilities=ASKABLE)
    wire.initialize()
    with wire.stream("tools/call", {"name": "link"}) as stream:
        question = next(stream)
        params = ElicitRequestURLParams.model_validate(question["params"])
        assert (params.url, params.message) == ("https://example.com/link", "Link your account")
        assert params.elicitation_id
        wire.send({"id": question["id"], "result": {"action": "accept"}})
        assert text(next(stream)["result"]) == "true"


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_the_wait_for_a_2025_client_is_bounded(app, serve, connect, era):
    wire = connect(
        serve(app, protocol_era=era, answer_timeout_seconds=0.1), version=LEGACY, capabilities=ASKABLE
    )
    wire.initialize()
    assert "MCP_ANSWER_TIMEOUT_SECONDS" in text(wire.call("sure"))


@pytest.mark.parametrize("capabilities", [{}, {"elicitation": {"url": {}}}])
def test_a_client_that_cannot_be_asked_is_told_at_once(app, serve, connect, capabilities):
    @app.tool
    async def lenient(ctx: Context) -> str:
        return (await ctx.ask(Name, "Who?", fallback=Name(name="anyone"))).name

    url = serve(app)
    modern, legacy = (
        connect(url, capabilities=capabilities),
        connect(url, version=LEGACY, capabilities=capabilities),
    )
    legacy.initialize()
    refused = modern.post("tools/call", {"name": "sure"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, -32021)
    assert refused.json()["error"]["data"] == {"requiredCapabilities": {"elicitation": {"form": {}}}}
    assert legacy.call("sure")["isError"]
    assert text(modern.call("lenient")) == text(legacy.call("lenient")) == "anyone"


def test_endless_questions_end_at_the_limit(app, serve, connect):
    wire = connect(serve(app, max_rounds=2), capabilities=ASKABLE)
    result = wire.call("sure")
    for _ in range(2):
        result = wire.result("tools/call", retry(result, accept(), name="sure"))
    assert "MCP_MAX_ROUNDS" in text(result)


def test_state_is_bound_to_its_call(app, wire, serve, connect):
    asked = wire.call("greet")
    answer = retry(asked, accept(name="Ann"), name="greet")
    state = asked["requestState"]
    twin = App("another app")
    twin.include(app)
    for client, params in [
        (wire, {**answer, "requestState": state[:40] + ("A" if state[40] != "A" else "B") + state[41:]}),
        (wire, {**answer, "requestState": "é"}),
        (wire, {**answer, "arguments": {"greeting": "Bye"}}),
        (wire, {**answer, "name": "sure"}),
        (connect(serve(twin), capabilities=ASKABLE), answer),
    ]:
        assert client.error("tools/call", params)["data"] == {"reason": "invalid_request_state"}
    assert text(wire.result("tools/call", answer)) == "Hello, Ann"


def test_state_expires(app, serve, connect):
    wire = connect(serve(app, request_state_ttl_seconds=0.05), capabilities=ASKABLE)
    answer, asked_at = retry(wire.call("sure"), YES, name="sure"), time.time()
    eventually(lambda: time.time() > asked_at + 0.05)
    assert "expired" in wire.error("tools/call", answer)["message"]


def test_keys_rotate(app, serve, connect):
    old, both, new = (
        connect(serve(app, secret_keys=keys), capabilities=ASKABLE)
        for keys in ([KEY], [OTHER_KEY, KEY], [OTHER_KEY])
    )
    from_old = retry(old.call("sure"), YES, name="sure")
    assert "MCP_SECRET_KEYS" in new.error("tools/call", from_old)["message"]
    assert text(both.result("tools/call", from_old)) == "true"
    assert text(new.result("tools/call", retry(both.call("sure"), YES, name="sure"))) == "true"


def test_questions_alone_need_no_shared_storage(app, serve, connect):
    wire = connect(
        *(serve(app, store_url="memory://", secret_keys=[KEY]) for _ in range(2)), capabilities=ASKABLE
    )
    assert text(wire.result("tools/call", retry(wire.call("sure"), YES, name="sure"))) == "true"


@pytest.mark.parametrize("hold", [True, False])
@pytest.mark.parametrize("keys", [[], [KEY]])
@pytest.mark.parametrize("url", ["memory://", "sqlite:///{}.db"])
def test_steps_never_run_on_a_replica_that_cannot_see_the_run(
    app, serve, connect, done, tmp_path, url, keys, hold
):
    urls = [serve(app, store_url=url.format(tmp_path / name), secret_keys=keys) for name in "ab"]
    wire = connect(*urls, capabilities=ASKABLE)
    answer = retry(wire.call("pay", hold=hold), YES, name="pay", hold=hold)
    assert "MCP_STORE_URL" in wire.error("tools/call", answer)["message"]
    assert text(wire.result("tools/call", answer)) == "paid"
    assert done == ["hold", "pay"][not hold :]


def test_a_store_that_cannot_be_used_is_named_without_its_path(app, serve, connect, tmp_path):
    (tmp_path / "bad.db").write_text("not a database" * 100)
    wire = connect(serve(app, store_url=f"sqlite:///{tmp_path / 'bad.db'}"), capabilities=ASKABLE)
    message = wire.error("tools/call", {"name": "sure"})["message"]
    assert "MCP_STORE_URL" in message
    assert "bad.db" not in message


def test_an_answer_that_meets_a_locked_store_can_be_sent_again(wire, done, store_url, monkeypatch):
    answer = retry(wire.call("pay"), YES, name="pay")
    path = store_url.removeprefix("sqlite:///")
    with monkeypatch.context() as patch, outsider(path) as database:
        patch.setattr(writer, "LOCK_TIMEOUT", 0.05)
        database.execute("BEGIN IMMEDIATE")
        error = wire.error("tools/call", answer)
    assert "locked" in error["message"]
    assert (error["data"], done) == ({"retryable": True}, ["hold"])
    assert text(wire.result("tools/call", answer)) == "paid"
    assert done == ["hold", "pay"]


@pytest.mark.parametrize("thread", [True, False])
def test_a_question_that_is_not_awaited_is_not_a_yes(app, wire, done, caplog, thread):
    @app.tool(thread=thread)
    def careless(ctx: Context) -> None:
        if ctx.confirm("Delete?"):
            done.append("deleted")

    assert wire.call("careless")["isError"]
    assert done == []
    assert "ctx.confirm: " in caplog.text
