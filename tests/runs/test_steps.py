import asyncio
import contextlib
import dataclasses
import datetime
import itertools
import math
import threading
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from ferrule import App, Context
from ferrule.testing import Client
from tests.support.rounds import YES, retry
from tests.support.wire import ASKABLE, eventually, text


class Hold(BaseModel):
    amount: Decimal = Field(alias="sum")
    until: datetime.date


@dataclasses.dataclass
class Point:
    x: float


@pytest.fixture
def app():
    return App("steps")


@pytest.fixture
def wire(app, serve, connect):
    return connect(serve(app), serve(app), capabilities=ASKABLE)


@pytest.fixture
def rerun(app, wire):
    """Run a body, pause, and run it again on the other replica."""

    def run(body):
        @app.tool
        async def twice(ctx: Context) -> str:
            value = await body(ctx)
            await ctx.confirm("Again?")
            return repr(value)

        asked = wire.call("twice")
        return (
            wire.result("tools/call", retry(asked, YES, name="twice")) if "requestState" in asked else asked
        )

    return run


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (Hold, Hold(sum=Decimal("1.10"), until=datetime.date(2027, 1, 1))),
        (list[Point], [Point(math.inf)]),
        (tuple[int, bytes], (2**70, b"\xff\0")),
        (dict[int, set[str]], {1: {"é\0"}}),
        (None, None),
    ],
)
def test_a_result_comes_back_typed_and_the_step_runs_once(rerun, declared, value):
    runs, seen = [], []

    def produce() -> declared:
        runs.append(threading.current_thread().name)
        return value

    async def body(ctx):
        seen.append(await ctx.step("produce", produce))

    rerun(body)
    assert seen == [value, value]
    assert [name.partition("_")[0] for name in runs] == ["ferrule"]


def test_an_undeclared_result_comes_back_as_it_went_in(rerun):
    seen = []

    async def body(ctx):
        seen.append(await ctx.step("pair", lambda: (1, Point(2))))

    rerun(body)
    assert seen == [(1, Point(2))] * 2


def test_steps_of_one_name_in_a_loop_and_under_gather(rerun):
    counter = itertools.count()

    async def tick(delay) -> int:
        await asyncio.sleep(delay)
        return next(counter)

    async def body(ctx):
        looped = [await ctx.step("tick", tick, 0) for _ in range(2)]
        return looped + await asyncio.gather(ctx.step("tick", tick, 0.2), ctx.step("tick", tick, 0))

    assert text(rerun(body)) == "[0, 1, 3, 2]"
    assert next(counter) == 4


def test_branches_get_their_own_results_whatever_order_they_run_in(rerun):
    saved = []

    def save(item) -> str:
        saved.append(item)
        return f"saved {item}"

    async def branch(ctx, item, delay):
        await ctx.step("fetch", asyncio.sleep, delay)
        return await ctx.step("save", save, item)

    async def body(ctx):
        return await asyncio.gather(branch(ctx, "slow", 0.2), branch(ctx, "quick", 0))

    assert text(rerun(body)) == "['saved slow', 'saved quick']"
    assert saved == ["quick", "slow"]


def test_a_lone_step_fails_if_an_argument_changed(rerun):
    counter = itertools.count()

    async def body(ctx):
        return await ctx.step("stamp", str, next(counter))

    assert "The arguments of step 'stamp' differ" in text(rerun(body))


@pytest.mark.parametrize(("before", "after"), [("ab", "cd"), ("a", "b")])
def test_a_loop_over_other_items_fails_rather_than_mix_results_up(rerun, caplog, before, after):
    batches, paid = iter([before, after]), []

    async def body(ctx):
        for item in next(batches):
            await ctx.step("pay", paid.append, item)

    assert rerun(body)["isError"]
    assert paid == list(before)
    assert "arguments of step 'pay' differ" in caplog.text


async def nested(ctx):
    async def outer():
        await ctx.confirm("Inside?")

    await ctx.step("outer", outer)


async def called_already(ctx):
    await ctx.step("sleep", asyncio.sleep(0))


async def not_json(ctx):
    with contextlib.suppress(Exception):
        await ctx.step("lock", lambda: threading.Lock())


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (nested, "Move it out of the step"),
        (called_already, "ctx.step(name, fn, *args)"),
        (not_json, "pydantic can write as JSON"),
    ],
)
def test_a_misused_step_tells_the_author_the_fix(rerun, caplog, body, advice):
    assert rerun(body)["isError"]
    assert advice in caplog.text


def test_a_step_that_raises_is_not_recorded_and_is_not_retried_for_the_same_answer(app, wire):
    tries = []

    @app.tool
    async def fail(ctx: Context) -> None:
        await ctx.confirm("Go?")
        await ctx.step("fail", lambda: tries.append(1) or 1 / 0)

    answer = retry(wire.call("fail"), YES, name="fail")
    assert wire.result("tools/call", answer) == wire.result("tools/call", answer)
    assert tries == [1]


@pytest.mark.parametrize("kind", ["async", "thread"])
def test_a_retry_after_a_disconnect_goes_on(app, wire, kind):
    keys, finished, ended, gate = [], [], [], threading.Event()

    @app.tool
    async def pay(ctx: Context) -> str:
        def blocking():
            keys.append(ctx.idempotency_key)
            gate.wait()

        async def waiting():
            keys.append(ctx.idempotency_key)
            while not gate.is_set():
                await asyncio.sleep(0.01)

        await ctx.confirm("Pay?")
        await ctx.step("first", lambda: finished.append(ctx.idempotency_key))
        await ctx.progress(1)
        try:
            await ctx.step("second", blocking if kind == "thread" else waiting)
        finally:
            ended.append(ctx.cancelled)
        return "paid"

    answer = {**retry(wire.call("pay"), YES, name="pay"), "_meta": {"progressToken": 1}}
    with wire.stream("tools/call", answer):
        eventually(lambda: keys)
    eventually(lambda: ended)
    gate.set()
    assert text(wire.result("tools/call", answer)) == "paid"
    assert ended == [False, False]
    assert len(keys) == 1
    assert len(finished) == 1
    assert finished[0] != keys[0]


def test_steps_alone_write_nothing(app, wire, tmp_path):
    @app.tool
    async def once(ctx: Context) -> int:
        return await ctx.step("one", int, "1")

    assert text(wire.call("once")) == "1"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("setting", "limit"), [("max_steps", 2), ("max_result_bytes", 10)])
def test_limits_are_named(app, serve, connect, setting, limit):
    @app.tool
    async def greedy(ctx: Context) -> None:
        for _ in range(3):
            await ctx.step("big", str, "x" * 20)

    assert f"MCP_{setting.upper()}" in text(connect(serve(app, **{setting: limit})).call("greedy"))


class CardDeclined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined: {code}")
        self.code = code


def test_a_failure_that_the_handler_went_past_is_raised_again_and_not_retried(rerun):
    tries = []

    def card():
        tries.append("card")
        if len(tries) == 1:
            raise CardDeclined(code=51)

    async def body(ctx):
        try:
            return await ctx.step("card", card)
        except CardDeclined as error:
            await ctx.step("bank", tries.append, "bank")
            return error.code, str(error)

    assert text(rerun(body)) == "(51, 'declined: 51')"
    assert tries == ["card", "bank"]


@pytest.mark.parametrize("orders", ["ABC", "AAA"])
def test_a_step_that_is_cut_off_keeps_its_key_though_another_changed_what_both_capture(app, orders):
    keys = []

    @app.tool(task="required")
    async def collect(ctx: Context) -> None:
        count = 0

        async def charge(order):
            nonlocal count
            keys.append(ctx.idempotency_key)
            await asyncio.sleep(0.2 if len(keys) == 2 else 0.01)
            count += 1

        await asyncio.gather(*(ctx.step("charge", charge, order) for order in orders[:2]))
        await ctx.step("charge", charge, orders[2])

    with Client(app) as client:
        assert not client.call("collect", crash_after="charge").is_error
    assert (len(keys), len(set(keys)), keys[1]) == (4, 3, keys[2])


@pytest.mark.parametrize("trouble", ["raises", "hangs"])
def test_a_retry_loop_keeps_one_key_and_is_not_run_again(rerun, trouble):
    keys = []

    async def pay(ctx):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            if trouble == "raises":
                raise TimeoutError
            await asyncio.Event().wait()

    async def body(ctx):
        for seconds in (0.2, 60):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await ctx.step("pay", pay, ctx)
        return "gave up"

    assert text(rerun(body)) == "None"
    assert keys == [keys[0]] * 2


def test_a_timeout_holds_in_a_later_round_though_a_thread_is_stuck(app, wire):
    gate = threading.Event()

    @app.tool(timeout=1)
    async def stuck(ctx: Context) -> None:
        await ctx.confirm("Go?")
        await ctx.step("stuck", gate.wait)

    try:
        assert "did not finish" in text(
            wire.result("tools/call", retry(wire.call("stuck"), YES, name="stuck"))
        )
    finally:
        gate.set()
