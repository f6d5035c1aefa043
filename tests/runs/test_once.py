"""Calls that repeat another: by `once_per`, by a client's key, or as a plain retry."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID, uuid4

import httpx2
import pytest
from pydantic import BaseModel, Field, SecretStr

from ferrule import App, Auth, Caller, Context, Declined, DefinitionError, ToolError
from ferrule.testing import Client, RequestError
from tests.support.wire import ASKABLE, LEGACY, MODERN, TASKS, eventually, text

YES = {"action": "accept", "content": {"confirm": True}}


class Reason(BaseModel):
    why: str


@pytest.fixture
def app():
    return App("once")


@pytest.fixture
def done():
    return []


MODES = {
    "rounds": ({}, {}),
    "open": ({}, {"era": "legacy"}),
    "task": ({"durable": True}, {}),
    "task 2025": ({"durable": True}, {"era": "legacy"}),
    "awaited": ({"durable": True}, {"tasks": False}),
    "awaited 2025": ({"durable": True}, {"tasks": False, "era": "legacy"}),
}


@pytest.fixture(params=MODES)
def desk(request, app, done):
    """A client of a refund tool whose mail fails while `down` has an item."""
    declared, connected = MODES[request.param]
    down = []

    def mail():
        if down:
            raise ConnectionError("503")
        done.append("mail")

    @app.tool(once_per=["order"], **declared)
    async def refund(order: str, ctx: Context, amount: int = 10) -> str:
        if amount > 100:
            raise ToolError("Too much")
        if not await ctx.confirm("Refund?"):
            return "Kept"
        await ctx.step("pay", done.append, f"pay {order} {amount}")
        await ctx.step("mail", mail)
        return f"Refunded to {ctx.caller.subject}"

    with Client(app, caller=Caller("ann"), replicas=2, **connected) as client:
        client.down = down
        yield client


def test_a_repeat_gets_the_outcome_and_other_arguments_are_refused(desk, done):
    assert desk.call("refund", {"order": "A"}, answers=[True]).text == "Refunded to ann"
    assert desk.call("refund", {"order": "A", "amount": "10"}).text == "Refunded to ann"
    refused = desk.call("refund", {"order": "A", "amount": 11})
    assert refused.is_error
    assert "this order and other arguments" in refused.text
    assert done == ["pay A 10", "mail"]
    assert (
        desk.as_caller(Caller("bob")).call("refund", {"order": "A"}, answers=[True]).text == "Refunded to bob"
    )
    assert desk.call("refund", {"order": "B"}, answers=[True]).text == "Refunded to ann"
    assert done.count("mail") == 3


class Line(BaseModel):
    item: int
    note: str = ""
    code: SecretStr | None = None
    made: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize(
    ("kind", "same", "other"),
    [
        (list[int], [[7, 8], ["7", 8], "[7, 8]"], [8, 7]),
        (set[str], [["a", "b"], ["b", "a"]], ["a"]),
        (dict[str, int], [{"a": 7}, {"a": "7"}], {"a": 8}),
        (Line, [{"item": 7}, {"item": "7", "note": ""}, '{"item": 7}'], {"item": 7, "note": "gift"}),
        (list[Line], [[{"item": 7, "code": "a"}], [{"item": "7", "code": "a"}]], [{"item": 7, "code": "b"}]),
    ],
)
def test_a_key_is_the_same_however_a_list_or_a_model_is_written(app, done, kind, same, other):
    @app.tool(once_per=["order"])
    def refund(order: kind) -> int:
        done.append(order)
        return len(done)

    with Client(app) as client:
        assert [client.call("refund", {"order": order}).value for order in same] == [1] * len(same)
        assert client.call("refund", {"order": other}).value == 2


def test_a_declined_call_frees_its_key_and_so_does_one_that_failed_before_any_step(desk, done):
    assert desk.call("refund", {"order": "A", "amount": 500}).text == "Too much"
    for amount in (10, 10, 20):
        assert desk.call("refund", {"order": "A", "amount": amount}, answers=[False]).text == "Kept"
    assert desk.call("refund", {"order": "A", "amount": 20}, answers=[True]).text == "Refunded to ann"
    assert done == ["pay A 20", "mail"]


def test_a_failed_call_goes_on_from_its_records(desk, done):
    desk.down.append(True)
    assert desk.call("refund", {"order": "A"}, answers=[True]).is_error
    assert "other arguments" in desk.call("refund", {"order": "A", "amount": 5}).text
    desk.down.clear()
    assert desk.call("refund", {"order": "A"}).text == "Refunded to ann"
    assert done == ["pay A 10", "mail"]


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("failing", ["pay", "mail"])
def test_a_repeat_that_fails_ahead_of_the_steps_does_not_free_the_key(app, done, durable, failing):
    down = {failing}

    def send(what):
        done.append(what)
        if what in down:
            raise TimeoutError

    @app.tool(once_per=["order"], durable=durable)
    async def refund(order: str, amount: int, ctx: Context) -> None:
        if "database" in down:
            raise ConnectionError
        await ctx.step("pay", send, "pay")
        await ctx.step("mail", send, "mail")

    with Client(app) as client:
        for _ in range(3):
            assert client.call("refund", {"order": "A", "amount": 5}).is_error
            down.add("database")
        down.clear()
        assert "other arguments" in client.call("refund", {"order": "A", "amount": 6}).text
    assert done.count("pay") == 1


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("undo", ["in a step", "by itself", None])
def test_a_call_that_timed_out_goes_on_only_if_it_has_undone_nothing(app, done, durable, undo):
    slow = [True]

    async def note(what):
        if what == "ship" and slow:
            await asyncio.Event().wait()
        done.append(what)

    @app.tool(once_per=[], durable=durable, timeout=0.3)
    async def sell(ctx: Context) -> None:
        await ctx.step("charge", note, "charge")
        try:
            await ctx.step("ship", note, "ship")
        except asyncio.CancelledError:
            if undo == "in a step":
                await ctx.step("refund", note, "refund")
            elif undo and ctx.cancelled:
                await note("refund")
            raise

    with Client(app) as client:
        assert "did not finish" in client.call("sell").text
        slow.clear()
        assert client.call("sell").is_error == bool(undo)
    assert done == ["charge", "refund" if undo else "ship"]


@pytest.mark.parametrize("durable", [False, True])
def test_a_call_that_ran_out_of_rounds_counts_as_failed(app, durable):
    @app.tool(once_per=[], durable=durable)
    async def survey(questions: int, ctx: Context) -> bool:
        return all([await ctx.confirm("Fine?") for _ in range(questions)])

    with Client(app, max_rounds=1) as client:
        assert "MCP_MAX_ROUNDS" in client.call("survey", {"questions": 2}, answers=[True]).text
        assert client.call("survey", {"questions": 1}, answers=[True]).value is True


def test_a_crash_repeats_no_step(desk, done):
    assert desk.call("refund", {"order": "A"}, answers=[True], crash_after="pay").text == "Refunded to ann"
    assert done == ["pay A 10", "mail"]


@pytest.mark.parametrize("durable", [False, True])
def test_a_no_never_makes_a_payment_happen_twice(app, done, durable):
    @app.tool(once_per="order", durable=durable)
    async def pay_first(order: str, ctx: Context) -> bool:
        await ctx.step("pay", done.append, "first")
        return await ctx.confirm("Send a receipt?")

    @app.tool(once_per="order", durable=durable)
    async def pay_anyway(order: str, ctx: Context) -> bool:
        wrapped = await ctx.confirm("Gift wrap?")
        await ctx.step("pay", done.append, "anyway")
        return wrapped

    @app.tool(once_per="order", durable=durable)
    async def undo(order: str, ctx: Context) -> str:
        await ctx.step("hold", done.append, "hold")
        try:
            return (await ctx.ask(Reason, "Why?")).why
        except ToolError:
            await ctx.step("release", done.append, "release")
            raise

    with Client(app) as client:
        for tool in ("pay_first", "pay_anyway"):
            values = [client.call(tool, {"order": "A"}, answers=[answer]).value for answer in (False, True)]
            assert values == [False, tool == "pay_first"]
        assert client.call("undo", {"order": "A"}, answers=[Declined]).is_error
        assert client.call("undo", {"order": "A"}, answers=[{"why": "late"}]).value == "late"
    assert done == ["first", "anyway", "hold", "release", "hold"]


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("error", [ConnectionError, ToolError])
def test_a_failure_while_a_no_is_handled_goes_on_from_its_records(app, done, durable, error):
    down = [True]

    def mail():
        if down:
            raise error("503")

    @app.tool(once_per="order", durable=durable)
    async def refund(order: str, ctx: Context) -> None:
        try:
            await ctx.ask(Reason, "A voucher instead?")
        except Declined:
            await ctx.step("pay", done.append, "pay")
            await ctx.step("mail", mail)

    with Client(app) as client:
        assert client.call("refund", {"order": "A"}, answers=[Declined]).is_error
        down.clear()
        assert not client.call("refund", {"order": "A"}, answers=[Declined]).is_error
    assert done == ["pay"]


def test_a_cancel_frees_the_key_only_if_no_step_can_have_run(app, done):
    go = threading.Event()

    def pay():
        done.append("pay")
        go.wait(30)

    @app.tool(once_per=[], durable=True)
    async def refund(ctx: Context) -> None:
        await ctx.confirm("Refund?")
        await ctx.step("pay", pay)

    with Client(app) as client:
        task = client.start("refund")
        task.until("input_required")
        task.cancel()
        task = client.start("refund")
        task.until("input_required")
        responses = dict.fromkeys(task.get()["inputRequests"], YES)
        client.request("tasks/update", {"taskId": task.id, "inputResponses": responses})
        eventually(lambda: done)
        task.cancel()
        go.set()
        with pytest.raises(RequestError, match="ancelled"):
            client.call("refund", answers=[True])
    assert done == ["pay"]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("slots", [1, 2, 3])
def test_a_call_that_failed_in_one_of_its_branches_goes_on_from_that_step(app, done, grouped, slots):
    down = [True]

    async def mail(number):
        await asyncio.sleep(0.02)
        if down and number == 0:
            raise ConnectionError("503")
        done.append(number)

    def pay():
        time.sleep(0.2)
        done.append("pay")

    @app.tool(once_per=[], durable=True)
    async def refund(ctx: Context) -> None:
        limit = asyncio.Semaphore(slots)

        async def one(number):
            async with limit:
                await ctx.step("mail", mail, number)

        branches = [ctx.step("pay", pay), *map(one, range(5))]
        if not grouped:
            await asyncio.gather(*branches)
            return
        async with asyncio.TaskGroup() as group:
            for branch in branches:
                group.create_task(branch)

    with Client(app) as client:
        assert client.call("refund").is_error
        down.clear()
        assert not client.call("refund").is_error
    assert sorted(done, key=str) == [0, 1, 2, 3, 4, "pay"]


@pytest.mark.parametrize("durable", [False, True])
def test_an_outcome_is_kept_for_the_retention(app, done, durable):
    @app.tool(once_per=[], durable=durable)
    def report() -> int:
        done.append(None)
        return len(done)

    with Client(app, task_retention_seconds=1) as client:
        assert client.call("report").value == 1
        time.sleep(1.1)
        assert client.call("report").value == 2


@pytest.mark.parametrize("version", [MODERN, LEGACY])
@pytest.mark.parametrize("durable", [False, True])
def test_racing_calls_on_two_replicas_are_one(app, done, serve, connect, version, durable):
    @app.tool(durable=durable)
    def pay(order: str) -> str:
        done.append(order)
        time.sleep(0.2)
        return f"payment {len(done)}"

    urls = [serve(app), serve(app)]

    def call(number, order="A"):
        wire = connect(urls[number % 2], version=version)
        if version == LEGACY:
            wire.initialize()
        params = {"name": "pay", "arguments": {"order": order}}
        if number % 3:
            return text(
                wire.result("tools/call", params, {"Idempotency-Key": '"k-1"' if number % 2 else "k-1"})
            )
        return text(wire.result("tools/call", {**params, "_meta": {"ferrule/idempotencyKey": "k-1"}}))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(call, range(8))) == {"payment 1"}
    assert "this idempotency key and other arguments" in call(1, "B")
    assert done == ["A"]
    error = connect(urls[0]).error("tools/call", {"name": "pay", "_meta": {"ferrule/idempotencyKey": ["x"]}})
    assert error["code"] == -32602


def test_a_client_with_no_tasks_joins_the_task_of_one_that_has(app, done, serve, connect):
    go = threading.Event()

    @app.tool(task="optional", once_per=["order"])
    def pay(order: str) -> int:
        done.append(go.wait(30))
        return 7

    url = serve(app, task_wait_seconds=0.01)
    ids = {connect(url, capabilities=TASKS).call("pay", order="A")["taskId"] for _ in range(2)}
    threading.Timer(0.2, go.set).start()
    assert connect(url).call("pay", order="A")["structuredContent"] == 7
    assert len(ids) == len(done) == 1


@pytest.mark.parametrize("version", [MODERN, LEGACY])
@pytest.mark.parametrize("options", [{"durable": True}, {"once_per": ["order"]}], ids=["retry", "once_per"])
@pytest.mark.parametrize("ended", [False, True])
def test_a_client_that_gave_up_and_calls_again_joins_its_first_call(
    app, done, serve, connect, version, options, ended
):
    go = threading.Event()

    @app.tool(**options)
    async def pay(order: str, ctx: Context) -> str:
        done.append("began")
        while not go.is_set():
            await asyncio.sleep(0.01)
        await ctx.progress(1)
        done.append("paid")
        return "paid"

    wire = connect(serve(app), version=version)
    if version == LEGACY:
        wire.initialize()
    patient, wire.http.timeout = wire.http.timeout, httpx2.Timeout(0.5)
    with pytest.raises(httpx2.TimeoutException):
        wire.call("pay", order="A")
    wire.http.timeout = patient
    eventually(lambda: done)
    time.sleep(0.1)
    if ended:
        go.set()
        eventually(lambda: "paid" in done)
        time.sleep(0.1)
    threading.Timer(0.2, go.set).start()
    assert text(wire.call("pay", order="A")) == "paid"
    assert done == ["began", "paid"]
    # The caller has had that result, so with no key the next call is a new one.
    wire.call("pay", order="A")
    assert done.count("paid") == (2 if "durable" in options else 1)


@pytest.mark.parametrize("era", ["auto", "legacy"])
@pytest.mark.parametrize("answered", [False, True])
def test_a_2025_client_that_hung_up_around_a_question_joins_its_task(
    app, done, serve, connect, era, answered
):
    go = threading.Event()

    @app.tool(durable=True)
    async def pay(ctx: Context) -> str:
        await ctx.step("hold", done.append, "hold")
        await ctx.confirm("Pay?")
        await ctx.step("pay", lambda: done.append(go.wait(30) and "paid"))
        return "paid"

    wire = connect(serve(app, protocol_era=era), version=LEGACY, capabilities=ASKABLE)
    wire.initialize()
    with wire.stream("tools/call", {"name": "pay"}) as messages:
        question = next(messages)
        if answered:
            wire.send({"id": question["id"], "result": YES})
        time.sleep(0.2 if answered else 1)
    time.sleep(0.2)
    go.set()
    if answered:
        eventually(lambda: "paid" in done)
        time.sleep(0.2)
    with wire.stream("tools/call", {"name": "pay"}) as messages:
        if "method" in (message := next(messages)):
            wire.send({"id": message["id"], "result": YES})
            message = next(messages)
    assert text(message["result"]) == "paid"
    assert done == ["hold", "paid"]


def test_a_client_that_gave_up_on_its_answer_and_calls_again_joins_its_task(app, done, serve, connect):
    go = threading.Event()

    @app.tool(durable=True)
    async def pay(ctx: Context) -> str:
        await ctx.confirm("Pay?")
        await ctx.step("pay", lambda: done.append(go.wait(30)))
        return "paid"

    wire = connect(serve(app), capabilities=ASKABLE)
    asked = wire.call("pay")
    answer = {"inputResponses": dict.fromkeys(asked["inputRequests"], YES)}
    patient, wire.http.timeout = wire.http.timeout, httpx2.Timeout(0.5)
    with pytest.raises(httpx2.TimeoutException):
        wire.result("tools/call", {"name": "pay", "requestState": asked["requestState"], **answer})
    wire.http.timeout = patient
    time.sleep(0.2)
    go.set()
    assert text(wire.call("pay")) == "paid"
    assert done == [True]


@pytest.mark.parametrize("name", ["X-User-Id", "X-Forwarded-Email"])
@pytest.mark.parametrize("key", ["k" * 32, None], ids=["shared key", "no auth"])
def test_a_gateways_call_for_another_user_is_no_retry(app, done, serve, connect, name, key):
    go = threading.Event()

    @app.tool(durable=True)
    async def my_orders(ctx: Context) -> str:
        done.append(ctx.headers[name])
        await asyncio.to_thread(go.wait, 30)
        return ctx.headers[name]

    url = serve(app, **({"auth": Auth(api_keys=f"gateway:{key}")} if key else {}))
    token = {"Authorization": f"Bearer {key}"} if key else {}
    ann, bob = (connect(url, headers={name: user, **token}) for user in ("ann", "bob"))
    ann.http.timeout = httpx2.Timeout(1.1)
    with pytest.raises(httpx2.TimeoutException):
        ann.call("my_orders")
    ann.http.timeout = bob.http.timeout
    go.set()
    assert [text(wire.call("my_orders")) for wire in (bob, ann)] == ["bob", "ann"]
    assert done == ["ann", "bob"]


def test_a_tool_has_its_own_wait_and_a_call_after_the_handle_is_a_new_one(app):
    @app.tool(durable=True, task_wait_seconds=0)
    async def slow() -> None:
        await asyncio.Event().wait()

    with Client(app, tasks=False, shutdown_grace_seconds=0.1) as client:
        assert len({client.call("slow").raw["structuredContent"]["task_id"] for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("options", "fix"),
    [({"once_per": ["ordr"]}, "its arguments: order"), ({"concurrency": 2}, "durable=True")],
)
def test_bad_options_are_refused(app, options, fix):
    def pay(order: str) -> None: ...

    with pytest.raises(DefinitionError, match=fix):
        app.tool(**options)(pay)


def test_another_tool_cannot_go_around_a_key(app, done):
    @app.tool(once_per=[])
    def pay() -> None:
        done.append(None)

    @app.tool
    async def outer(ctx: Context) -> None:
        await ctx.call_tool("pay")

    with Client(app) as client:
        assert client.call("outer").is_error
    assert not done
