"""Sleeps, signals and retried steps, with time skipped by the test client."""

import asyncio
import contextlib
import gc
import random
import threading
import time
from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, SecretStr

from ferrule import App, Caller, Context, DefinitionError, Step, ToolError
from ferrule.testing import Client, RequestError
from tests.support.wire import eventually

DAY = 86_400


class Parcel(BaseModel):
    order: str
    weight: int


@pytest.fixture
def app():
    return App("waits")


@pytest.fixture
def done():
    return []


@pytest.mark.parametrize("tasks", [True, False])
@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_a_refund_that_waits_for_a_parcel_and_then_three_days(app, done, era, tasks):
    @app.tool(durable=True, once_per=["order"], concurrency=20)
    async def refund(order: str, ctx: Context) -> str:
        await ctx.step(Step("look up", attempts=5), done.append, "look up")
        if not await ctx.confirm("Refund?"):
            return "Kept"
        parcel = await ctx.wait_for(f"returned:{order}", Parcel, timeout=timedelta(days=14))
        await ctx.step("pay", done.append, f"pay {parcel.weight}")
        await ctx.sleep(timedelta(days=3))
        await ctx.step("survey", done.append, "survey")
        return "Refunded"

    with Client(app, era=era, tasks=tasks, replicas=2) as client:
        client.signal("returned:A", Parcel(order="A", weight=2))
        reply = client.call("refund", {"order": "A"}, answers=[True])
        if "Still working" in reply.text:
            assert "Waiting until" in reply.text
            client.skip(timedelta(days=3))
            reply = client.call("wait_for_task", {"task_id": reply.raw["structuredContent"]["task_id"]})
        assert reply.text == client.call("refund", {"order": "A"}).text == "Refunded"
    assert done == ["look up", "pay 2", "survey"]


def test_a_sleeping_task_holds_no_worker_and_skipping_stops_at_each_deadline(app, done):
    @app.tool(task="required")
    async def remind(who: str, ctx: Context) -> None:
        for day in range(5):
            await ctx.sleep(DAY)
            await ctx.step("remind", done.append, (who, day))

    with Client(app, task_concurrency=1) as client:
        first, _ = (client.start("remind", {"who": who}) for who in "ab")
        client.skip(2.5 * DAY)
        assert sorted(done) == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]
        assert first.get()["status"] == "working"
        first.cancel()
        client.skip(DAY)
        assert done[4:] == [("b", 2)]


def test_each_wait_gets_the_next_signal_and_a_repeat_wakes_nothing(app, done):
    @app.tool(task="required")
    async def collect(ctx: Context) -> list[int]:
        first = await ctx.wait_for("n", int)
        await ctx.step("got", done.append, first)
        return [first, *await asyncio.gather(ctx.wait_for("n", int), ctx.wait_for("n", int))]

    with Client(app) as client:
        tasks = [client.start("collect") for _ in range(2)]
        for value in (1, 1, 1, 2):
            client.signal("n", value)
        assert [task.get()["status"] for task in tasks] == ["working"] * 2
        client.signal("n", 2, key="event 9")
        assert [task.result().value for task in tasks] == [[1, 2, 2]] * 2
    assert done == [1, 1]


def test_a_timeout_is_recorded_and_a_late_signal_goes_to_the_next_wait(app):
    @app.tool(task="required")
    async def tool(ctx: Context) -> list[str]:
        try:
            first = await ctx.wait_for("x", str, timeout=DAY)
        except TimeoutError:
            first = "timeout"
        await ctx.sleep(DAY)
        return [first, await ctx.wait_for("x", str)]

    with Client(app) as client:
        task = client.start("tool")
        client.skip(1.5 * DAY)
        client.signal("x", "late")
        assert task.result().value == ["timeout", "late"]


def test_a_timeout_or_a_wrong_value_that_is_not_caught_is_told_to_the_model(app):
    @app.tool(task="required")
    async def tool(name: str, ctx: Context) -> Parcel:
        return await ctx.wait_for(name, Parcel, timeout=DAY)

    with Client(app) as client:
        assert "time ran out while waiting for the signal 'a'" in client.call("tool", {"name": "a"}).text
        client.signal("b", {"order": "A", "weight": "s3cret"})
        reply = client.call("tool", {"name": "b"})
    assert reply.is_error
    assert "signal 'b' does not fit" in reply.text
    assert "value.weight" in reply.text
    assert "s3cret" not in reply.text


class Label(BaseModel):
    scan: bytes = b""
    copies: int = Field(0, serialization_alias="Copies")
    pin: SecretStr | None = None


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (bytes, b"hi", b"hi"),
        (Label, {"scan": b"hi"}, Label(scan=b"hi")),
        (Label, Label(copies=2), Label(copies=2)),
        (Label, b'\xef\xbb\xbf{"copies": 2}\r\n', Label(copies=2)),
        (str, '{"copies": 2}', '{"copies": 2}'),
        (str, 123456, "123456"),
    ],
)
def test_a_signal_arrives_as_what_was_meant(app, kind, sent, expected):
    @app.tool(durable=True)
    async def tool(ctx: Context) -> str:
        return repr(await ctx.wait_for("x", kind))

    with Client(app) as client:
        client.signal("x", sent)
        assert client.call("tool").value == repr(expected)


def test_a_signal_that_would_arrive_changed_is_refused(app):
    with Client(app) as client:
        for value, cause in [([Label(pin="1234")], "a secret"), ({"scan": b"\xff"}, "not UTF-8")]:
            with pytest.raises(ValueError, match=cause):
                client.signal("x", value)


@pytest.mark.parametrize("values", [[0, 1, 2, 3], ["bad", 1, 2, 3]])
def test_waits_for_one_name_side_by_side_each_get_a_signal_of_their_own(app, values):
    @app.tool(durable=True)
    async def votes(ctx: Context) -> list[int | str]:
        first = await asyncio.gather(*(ctx.wait_for("vote", int) for _ in range(3)), return_exceptions=True)
        await ctx.sleep(DAY)
        return [*("bad" if isinstance(v, ValueError) else v for v in first), await ctx.wait_for("vote", int)]

    with Client(app) as client:
        task = client.start("votes")
        for value in values:
            client.signal("vote", value)
        assert task.result().value == values


@pytest.mark.parametrize("still_asked", [True, False])
def test_an_answer_that_comes_while_a_signal_has_woken_the_task_is_kept(app, done, still_asked):
    go = threading.Event()

    def remind():
        done.append("remind")
        go.wait(30)

    @app.tool(durable=True)
    async def ask(ctx: Context) -> bool:
        answer = asyncio.create_task(ctx.confirm("Go on?"))
        await ctx.wait_for("nudge")
        if not still_asked:
            answer.cancel()
        await ctx.step("remind", remind)
        await ctx.sleep(0 if still_asked else DAY)
        return still_asked and await answer

    with Client(app) as client:
        task = client.start("ask")
        task.until("input_required")
        [key] = task.get()["inputRequests"]
        nudge = threading.Thread(target=client.signal, args=("nudge", 1))
        nudge.start()
        eventually(lambda: done)
        yes = {"action": "accept", "content": {"confirm": True}}
        client.request("tasks/update", {"taskId": task.id, "inputResponses": {key: yes}})
        go.set()
        nudge.join()
        assert task.result().value is still_asked
    assert done == ["remind"]


def test_branches_that_nothing_awaits_park_with_no_error_in_the_log(app, caplog):
    @app.tool(durable=True)
    async def race(ctx: Context) -> None:
        branches = [asyncio.create_task(ctx.sleep(DAY)), asyncio.create_task(ctx.wait_for("reply"))]
        await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
        branches[1].cancel()

    with Client(app) as client:
        assert not client.call("race").is_error
    gc.collect()
    assert "never retrieved" not in caplog.text


@pytest.mark.parametrize("mended", ["signal", "type"])
def test_a_task_that_a_wrong_value_failed_can_be_retried(app, mended):
    kinds = [int]

    @app.tool(durable=True)
    async def weigh(ctx: Context) -> str:
        with contextlib.suppress(ValueError):
            await ctx.wait_for("weight", int)
        await ctx.sleep(DAY)
        return str(await ctx.wait_for("weight", kinds[-1]))

    with Client(app) as client:
        task = client.start("weigh")
        client.signal("weight", "light")
        client.signal("weight", "heavy")
        assert task.result().is_error
        if mended == "type":
            kinds.append(str)
        task.retry()
        client.signal("weight", 3)
        assert task.result().value == ("heavy" if mended == "type" else "3")


@pytest.mark.parametrize("seed", range(8))
def test_a_race_has_one_winner_on_every_run(app, seed):
    chance, seen = random.Random(seed), []
    winner = chance.choice(["a", "b", "sleep"])

    @app.tool(task="required")
    async def race(ctx: Context) -> str:
        waits = {"a": ctx.wait_for("a"), "b": ctx.wait_for("b"), "sleep": ctx.sleep(DAY)}
        names = {asyncio.create_task(wait): name for name, wait in waits.items()}
        first, others = await asyncio.wait(names, return_when=asyncio.FIRST_COMPLETED)
        for other in others:
            other.cancel()
        seen.append([names[task] for task in first])
        for _ in range(2):
            await ctx.step("after", len, seen[-1])
            await ctx.sleep(DAY)
        return seen[-1][0]

    with Client(app) as client:
        task = client.start("race")
        client.skip(1.2 * DAY if winner == "sleep" else 0)
        for name in [winner, *chance.sample("ab", 2)]:
            client.signal(name)
        assert task.result().value == winner
    assert seen == [[winner]] * 3


def test_signals_that_are_both_there_win_in_the_order_they_were_sent(app):
    @app.tool
    async def race(ctx: Context) -> list[str]:
        return [await next_ for next_ in asyncio.as_completed([ctx.wait_for(name) for name in "abc"])]

    with Client(app) as client:
        for name in "cab":
            client.signal(name, name)
        assert client.call("race").value == list("cab")


def test_branches_sleep_side_by_side_and_keep_their_own_deadlines(app, done):
    runs = []

    @app.tool(task="required")
    async def tool(ctx: Context) -> None:
        runs.append(None)

        async def branch(days):
            # The branches reach their sleeps in another order on each run.
            await asyncio.sleep(0.01 * ((days + len(runs)) % 3))
            await ctx.sleep(days * DAY)
            await ctx.step("wake", done.append, days)

        await asyncio.gather(*map(branch, (3, 1, 2)))

    with Client(app) as client:
        task = client.start("tool")
        for day in (1, 2, 3):
            client.skip(DAY + 1)
            assert done == list(range(1, day + 1))
        assert not task.result().is_error


def test_a_question_waits_for_a_branch_whenever_its_step_ends(app):
    async def take(turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    @app.tool(task="required")
    async def tool(turns: int, ctx: Context) -> str:
        async def work():
            await ctx.step("first", take, 0)
            await ctx.step("second", take, turns)

        asking, working = asyncio.create_task(ctx.confirm("Sure?")), asyncio.create_task(work())
        await asyncio.wait([asking, working], return_when=asyncio.FIRST_COMPLETED)
        asking.cancel()
        return "done without an answer"

    with Client(app) as client:
        for turns in range(30):
            assert client.start("tool", {"turns": turns}).result().value == "done without an answer"


def test_a_question_stays_open_beside_a_sleep_and_can_lose_a_race(app, done):
    @app.tool(task="required")
    async def tool(ctx: Context) -> str:
        async def nag():
            for day in range(3):
                await ctx.sleep(DAY)
                await ctx.step("nag", done.append, day)

        asking, nagging = asyncio.create_task(ctx.confirm("Sure?")), asyncio.create_task(nag())
        first, [other] = await asyncio.wait([asking, nagging], return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        await ctx.sleep(DAY)
        return "answered" if asking in first else "gave up"

    with Client(app) as client:
        task = client.start("tool")
        asked = task.until("input_required")["inputRequests"]
        client.skip(1.5 * DAY)
        assert task.until("input_required")["inputRequests"] == asked
        assert task.result(answers=[True]).value == "answered"
        assert done == [0]
        task = client.start("tool")
        client.skip(3.5 * DAY)
        assert task.result().value == "gave up"


def test_a_branch_that_was_stopped_for_a_question_goes_on_to_win_the_race(app, done):
    @app.tool(task="required")
    async def tool(ctx: Context) -> str:
        async def remind():
            await ctx.step("slow", asyncio.sleep, 1.1)
            for number in range(3):
                await ctx.step("remind", done.append, number)
            await ctx.sleep(DAY)

        asking, reminding = asyncio.create_task(ctx.confirm("Sure?")), asyncio.create_task(remind())
        first, [other] = await asyncio.wait([asking, reminding], return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        return "answered" if asking in first else "gave up"

    with Client(app) as client:
        task = client.start("tool")
        task.until("input_required")
        client.skip(2 * DAY)
        assert done == [0, 1, 2]
        assert task.result().value == "gave up"


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_inline_a_short_wait_waits_and_a_long_one_names_durable(app, done, era):
    @app.tool
    async def nap(seconds: float, ctx: Context) -> str:
        try:
            await ctx.sleep(seconds)
        except Exception:
            await ctx.step("after", done.append, "went on")
        return "awake" if await ctx.confirm("Up?") else "asleep"

    with Client(app, era=era) as client:
        assert client.call("nap", {"seconds": 20}, answers=[True]).value == "awake"
        reply = client.call("nap", {"seconds": DAY})
    assert reply.is_error
    assert "durable=True" in reply.text
    assert not done


def test_a_long_wait_makes_a_task_of_a_call_that_began_inline(app, done):
    @app.tool(task="optional", ask_first=True)
    async def tool(ctx: Context) -> str:
        await ctx.step("first", done.append, "first")
        await ctx.sleep(DAY)
        return ctx.task_id

    with Client(app) as client:
        reply = client.call("tool")
    assert reply.value == reply.task_id
    assert done == ["first"]


def test_a_short_wait_that_the_handler_timed_out_takes_the_same_path_again(app):
    @app.tool
    async def tool(ctx: Context) -> str:
        try:
            async with asyncio.timeout(0.001):
                await ctx.sleep(20)
        except TimeoutError:
            await ctx.step("next", time.time)
            return f"timed out, {await ctx.confirm('Sure?')}"
        return "slept"

    with Client(app) as client:
        assert client.call("tool", answers=[True]).value == "timed out, True"


def failing(times, calls, error=ConnectionError):
    def call(ctx):
        calls.append(ctx.idempotency_key)
        if len(calls) <= times:
            raise error("503")
        return len(calls)

    return call


def test_a_step_is_retried_under_one_key_and_a_long_backoff_parks(app):
    calls, runs = [], []
    call = failing(3, calls)

    @app.tool(task="required")
    async def tool(ctx: Context) -> int:
        runs.append(None)
        return await ctx.step(Step("call", attempts=4, backoff=600), call, ctx)

    with Client(app) as client:
        task = client.start("tool")
        # The delays are 600, 1200 and 2400 s, each with up to a quarter more.
        for skipped, made in ((590, 1), (170, 2), (1000, 2), (500, 3), (1900, 3), (1100, 4)):
            client.skip(skipped)
            assert len(calls) == made
        assert task.result().value == 4
    assert len(set(calls)) == 1
    assert len(runs) == 4


def test_a_step_whose_arguments_change_between_two_attempts_fails_the_call(app, done):
    def call(now):
        done.append(now)
        raise ConnectionError

    @app.tool(task="required")
    async def tool(ctx: Context) -> None:
        await ctx.confirm("Sure?")
        await ctx.step(Step("call", backoff=600), call, time.time())

    with Client(app) as client:
        assert "argument 'now'" in client.call("tool", answers=[True]).text
    assert len(done) == 1


@pytest.mark.parametrize(
    ("options", "error", "expected"),
    [
        ({}, ConnectionError, 3),
        ({}, ToolError, 1),
        ({"retry_on": ToolError}, ToolError, 3),
        ({"retry_on": [KeyError, OSError]}, ValueError, 1),
        ({"retry_on": lambda error: "503" in str(error), "attempts": 5}, ValueError, 5),
    ],
)
def test_the_last_exception_reaches_the_handler_and_is_recorded(app, options, error, expected):
    calls = []
    call = failing(99, calls, error)

    @app.tool
    async def tool(ctx: Context) -> bool:
        with pytest.raises(error, match="503"):
            await ctx.step(Step("call", **options), call, ctx)
        return await ctx.confirm("Go on?")

    with Client(app) as client:
        assert client.call("tool", answers=[True]).value is True
    assert len(calls) == expected


def test_an_attempt_that_runs_out_of_time_is_retried(app, done):
    async def hang():
        done.append(None)
        await asyncio.Event().wait()

    @app.tool
    async def tool(ctx: Context) -> None:
        await ctx.step(Step("hang", attempts=2, timeout=timedelta(milliseconds=10)), hang)

    with Client(app) as client:
        assert client.call("tool").text == "Step 'hang' did not finish within 0.01 seconds."
    assert len(done) == 2


@pytest.mark.parametrize("options", [{"attempts": 0}, {"backoff": -1}, {"retry_on": "ValueError"}])
def test_a_step_with_bad_options_is_refused(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        Step("pay", **options)


def test_an_exit_in_a_branch_does_not_end_the_test_client(app):
    async def branch():
        raise SystemExit

    @app.tool
    async def tool() -> None:
        await asyncio.gather(branch())

    with Client(app) as client:
        assert [client.call("tool").is_error for _ in range(2)] == [True, True]


def test_one_caller_with_many_slow_tasks_leaves_room_for_another(app, done):
    @app.tool(task="required")
    async def work(slow: bool) -> None:
        done.append(slow)
        if slow:
            await asyncio.Event().wait()

    with Client(app, caller=Caller("ann"), task_concurrency=10, shutdown_grace_seconds=0.1) as client:
        for _ in range(30):
            client.start("work", {"slow": True})
        for other in ("bob", "cy"):
            assert not client.as_caller(Caller(other)).call("work", {"slow": False}).is_error
    assert done.count(True) == 9


def test_parked_tasks_have_a_limit_of_their_own(app):
    @app.tool(task="required")
    async def nap(ctx: Context) -> None:
        await ctx.sleep(DAY)

    with Client(app, max_tasks=1, max_parked_tasks=3) as client:
        for _ in range(3):
            client.start("nap")
            client.skip(0)
        with pytest.raises(RequestError, match=r"3 waiting tasks \(MCP_MAX_PARKED_TASKS"):
            client.start("nap")


async def released(ctx, do, order):
    await ctx.step("hold", do, "hold", order)
    await ctx.sleep(DAY)
    await ctx.step("pay", do, "pay", order)
    await ctx.wait_for("go", timeout=5 * DAY)
    await ctx.step("mail", do, "mail", order)


async def later_steps_changed(ctx, do, order):
    await ctx.step("hold", do, "hold", order)
    await ctx.sleep(DAY)
    await ctx.step("pay", do, "pay", order)
    await ctx.wait_for("go", timeout=5 * DAY)
    await ctx.step("text", do, "text", order)


async def bodies_options_and_times_changed(ctx, do, order):
    await ctx.step(Step("hold", attempts=9), lambda *_: 1 / 0, "hold", order)
    await ctx.sleep(9 * DAY)
    await ctx.step("pay", do, "pay", order)
    await ctx.wait_for("go", timeout=1)
    await ctx.step("mail", do, "mail", order)


async def open_wait_removed(ctx, do, order):
    await ctx.step("hold", do, "hold", order)
    await ctx.sleep(DAY)
    await ctx.step("pay", do, "pay", order)
    await ctx.step("mail", do, "mail", order)


async def earlier_step_added(ctx, do, order):
    await ctx.step("check", do, "check", order)
    await released(ctx, do, order)


async def recorded_step_removed(ctx, do, order):
    await ctx.step("hold", do, "hold", order)
    await ctx.sleep(DAY)
    await ctx.wait_for("go", timeout=5 * DAY)


async def arguments_changed(ctx, do, order):
    await released(ctx, do, order.lower())


@pytest.mark.parametrize(
    ("deployed", "then"),
    [
        (later_steps_changed, ["text"]),
        (bodies_options_and_times_changed, ["mail"]),
        (open_wait_removed, ["mail"]),
        (earlier_step_added, None),
        (recorded_step_removed, None),
        (arguments_changed, None),
    ],
)
def test_a_deploy_while_a_task_waits(app, done, deployed, then):
    code = [released]

    def do(what, order):
        done.append(what)

    @app.tool(task="required")
    async def tool(ctx: Context) -> None:
        await code[-1](ctx, do, "A")

    def declare_a_new_argument():
        app.remove_tool("tool")

        @app.tool("tool", task="required")
        async def newer(ctx: Context, note: str = "") -> None:
            await tool(ctx)

    with Client(app) as client:
        task = client.start("tool")
        client.skip(2 * DAY)
        code.append(deployed)
        declare_a_new_argument()
        client.skip(DAY)
        client.signal("go")
        assert task.result().is_error == (then is None)
        assert done == ["hold", "pay", *(then or ())]
        if then is None:
            code.append(released)
            task.retry()
            assert not task.result().is_error
            assert done == ["hold", "pay", "mail"]


def test_any_hint_can_be_waited_for_and_a_time_in_its_place_is_named(app, caplog):
    @app.tool
    async def tool(ctx: Context, slip: bool = False) -> int:
        return await ctx.wait_for("n", timedelta(days=1) if slip else Annotated[int, {"unhashable": []}])

    with Client(app) as client:
        client.signal("n", 7)
        assert client.call("tool").value == 7
        assert client.call("tool", {"slip": True}).is_error
    assert "Write timeout=" in caplog.text
