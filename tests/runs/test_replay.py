"""The rule for steps: none runs twice, none gets another's record, and a run that differs fails first."""

import asyncio
import contextlib
import functools
import itertools
import random
import time
import uuid
from collections import Counter

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import App, Context
from ferrule.testing import Client

YES = [True] * 20


@pytest.fixture
def effects():
    return []


@pytest.fixture
def run(monkeypatch):
    """Call a handler through one of the drivers, and say yes to everything."""
    monkeypatch.setattr("ferrule.runs.replay.CLAIM_SECONDS", 0.5)

    def call(handler, driver="rounds", **options):
        app = App("replay")
        app.tool(handler, name="tool", task="optional")
        with Client(app, tasks=driver == "task", era="legacy" if driver == "open" else "modern") as client:
            return client.call("tool", answers=YES, **options)

    return call


DRIVERS = pytest.mark.parametrize("driver", ["rounds", "open", "task"])


@DRIVERS
def test_a_pool_whose_arguments_hold_the_clock_fails_with_no_second_effect(run, effects, driver):
    def handle(item, at):
        effects.append(item)

    async def tool(ctx: Context) -> None:
        items = iter(range(9))

        async def worker():
            for item in items:
                await ctx.step("handle", handle, item, time.time())

        await asyncio.gather(worker(), worker(), worker())
        await ctx.confirm("Done?")

    reply = run(tool, driver)
    assert "The arguments of step 'handle' differ from its record's: argument 'at'." in reply.text
    assert sorted(effects) == list(range(9))


def by_argument(ctx, pay, item):
    return ctx.step("pay", pay, item)


def by_partial(ctx, pay, item):
    return ctx.step("pay", functools.partial(pay, item=item))


def by_lambda(ctx, pay, item):
    return ctx.step("pay", lambda: pay(item))


def by_default(ctx, pay, item):
    return ctx.step("pay", lambda item=item: pay(item))


def by_local_function(ctx, pay, item):
    def work():
        return pay(item)

    return ctx.step("pay", work)


async def by_recursion(ctx, pay, item, rest=("x", "y")):
    return await ctx.step("pay", pay, item) + (
        await by_recursion(ctx, pay, rest[0], rest[1:]) if rest else ""
    )


WAYS = [by_argument, by_partial, by_lambda, by_default, by_local_function]


@pytest.mark.parametrize("way", [*WAYS, by_recursion])
@pytest.mark.parametrize(
    "items", [("a", "b"), ({"id": 1}, {"id": "1"}), ([0] * 100, [0] * 99 + [1])], ids=type
)
def test_another_item_never_gets_the_first_ones_record(run, effects, way, items):
    batch = iter(items)

    def pay(item):
        effects.append(item)
        return str(item)

    async def tool(ctx: Context) -> str:
        result = await way(ctx, pay, next(batch))
        await ctx.confirm("Done?")
        return result

    reply = run(tool)
    assert reply.is_error
    assert "step 'pay' differ" in reply.text
    assert "'item'" in reply.text
    assert items[1] not in effects


def test_the_end_of_a_long_argument_is_compared_too(run):
    last = itertools.count()

    async def tool(ctx: Context) -> None:
        await ctx.step("sum", sum, [*range(50_000), next(last)])
        await ctx.confirm("Done?")

    assert "step 'sum' differ" in run(tool).text


@pytest.mark.parametrize(
    ("after", "problem"), [("a", "does not take it"), ("cab", "arguments"), ("", "does not")]
)
def test_a_run_that_leaves_a_record_over_fails_before_its_next_step(run, effects, after, problem):
    batches = iter(["ab", after])

    async def tool(ctx: Context) -> None:
        for item in next(batches):
            await ctx.step("hold", effects.append, item)
        await ctx.confirm("Pay?")
        await ctx.step("pay", effects.append, "paid")

    assert problem in run(tool).text
    assert effects == ["a", "b"]


def test_a_counter_that_the_step_keeps_is_not_an_argument(run):
    async def tool(ctx: Context) -> bool:
        tries, keys = 0, set()

        def flaky():
            nonlocal tries
            tries += 1
            keys.add(ctx.idempotency_key)
            return 1 // (tries - 1) and len(keys)

        while True:
            with contextlib.suppress(ZeroDivisionError):
                distinct = await ctx.step("flaky", flaky)
                break
        await ctx.confirm("Done?")
        return distinct == 1

    assert run(tool).value is True


class Row:
    """Like an ORM's: loaded afresh on each run, and changed by the step."""

    def __init__(self, id):
        self.id = id


def test_rows_that_cannot_be_compared_keep_their_results_in_any_order(run, effects):
    delays = iter([0, 0.05, 0.1, 0.1, 0.05, 0])

    def save(row):
        effects.append(row.id)
        return row.id

    async def tool(ctx: Context) -> list:
        async def one(row):
            await asyncio.sleep(next(delays))
            return await ctx.step("save", save, row)

        saved = await asyncio.gather(*(one(Row(n)) for n in range(3)))
        await ctx.confirm("Done?")
        return saved

    assert run(tool).value == [0, 1, 2]
    assert sorted(effects) == [0, 1, 2]


def test_a_row_whose_attributes_changed_is_matched_by_its_turn(run, effects):
    versions = itertools.count()

    async def tool(ctx: Context) -> None:
        for _ in range(2):
            await ctx.step("save", lambda row: effects.append(row.id), Row(next(versions)))
        await ctx.confirm("Done?")

    assert not run(tool).is_error
    assert effects == [0, 1]


def test_a_race_has_the_same_winner_on_every_run(run):
    winners = []

    async def tool(ctx: Context) -> None:
        rivals = [
            asyncio.create_task(ctx.step("wait", asyncio.sleep, delay, delay)) for delay in (0.2, 0.01, 60)
        ]
        done, pending = await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.result() for task in done])
        await rivals[0]
        rivals[2].cancel()
        await asyncio.wait(pending)
        await ctx.confirm("Done?")

    assert not run(tool).is_error
    assert winners == [[0.01], [0.01]]


def test_a_deadline_that_cut_a_step_off_does_so_again(run):
    seen = []

    async def tool(ctx: Context) -> None:
        with anyio.move_on_after(0.4) as scope:
            await ctx.step("slow", asyncio.sleep, 60)
        seen.append(scope.cancelled_caught)
        await ctx.confirm("Done?")

    assert not run(tool).is_error
    assert seen == [True, True]


def test_unrecorded_steps_may_reach_a_semaphore_first_after_a_crash(run, effects):
    runs = itertools.count()

    async def tool(ctx: Context) -> list:
        turnstile, later = asyncio.Semaphore(1), next(runs)

        async def one(n):
            await asyncio.sleep(0.03 * (2 - n if later else n))
            async with turnstile:
                return await ctx.step("pay", lambda: effects.append(n) or n)

        return await asyncio.gather(*map(one, range(3)))

    assert run(tool, "task", crash_after="pay").value == [0, 1, 2]
    assert sorted(effects) == [0, 1, 2]


def test_nothing_is_installed_on_the_event_loop(run):
    async def tool(ctx: Context) -> bool:
        await asyncio.gather(ctx.step("one", int), ctx.step("two", int))
        return asyncio.get_running_loop().get_task_factory() is None

    assert run(tool).value is True


SHAPES = ["loop", "gather", "group", "semaphore", "as_completed", "pool"]
LEAVES = st.one_of(st.sampled_from(range(len(WAYS))), st.sampled_from(["retry", "twin", "ask"]))
PROGRAMS = st.tuples(
    st.sampled_from(SHAPES),
    st.lists(
        st.recursive(
            LEAVES,
            lambda part: st.tuples(st.sampled_from(SHAPES), st.lists(part, min_size=2, max_size=4)),
            max_leaves=5,
        ),
        min_size=2,
        max_size=4,
    ),
)


class World:
    """Runs a generated program as a handler, and keeps what its steps did and what it saw."""

    def __init__(self, program, seed):
        self.program, self.random = program, random.Random(seed)
        self.keys, self.seen, self.faults, self.tries = {}, {}, [], Counter()

    async def work(self, ctx, item, fails=0):
        if item in self.seen:
            self.faults.append(f"{item} ran after the handler had its result")
        if self.keys.setdefault(item, ctx.idempotency_key) != ctx.idempotency_key:
            self.faults.append(f"{item} got another key")
        await asyncio.sleep(self.random.choice([0, 0, 0.001, 0.004]))
        self.tries[item] += 1
        if self.tries[item] <= fails:
            raise ConnectionError(item)
        return [item, uuid.uuid4().hex]

    def see(self, item, result):
        if result[0] != item or self.seen.setdefault(item, result) != result:
            self.faults.append(f"{item} got {result}")

    async def leaf(self, ctx, kind, path):
        work = functools.partial(self.work, ctx)
        if kind == "ask":
            assert await ctx.confirm(f"{path}?")
        elif kind == "retry":
            while True:
                with contextlib.suppress(ConnectionError):
                    return self.see(path, await ctx.step("flaky", work, path, 2))
        elif kind == "twin":
            # Every branch takes this step with the same arguments, so only the order tells them apart.
            self.see(path, await ctx.step("pay", work, path))
            self.see(f"{path} id", [f"{path} id", await ctx.step("id", uuid.uuid4)])
        else:
            self.see(path, await WAYS[kind](ctx, lambda item: work(item), path))
        return None

    async def run(self, ctx, node, path=""):
        if not isinstance(node, tuple):
            return await self.leaf(ctx, node, path)
        shape, parts = (
            node[0],
            [functools.partial(self.run, ctx, n, f"{path}/{i}") for i, n in enumerate(node[1])],
        )
        if shape == "loop":
            for part in parts:
                await part()
        elif shape == "gather":
            await asyncio.gather(*(part() for part in parts))
        elif shape == "group":
            async with asyncio.TaskGroup() as group:
                for part in parts:
                    group.create_task(part())
        elif shape == "semaphore":
            turnstile = asyncio.Semaphore(2)

            async def limited(part):
                async with turnstile:
                    await part()

            await asyncio.gather(*map(limited, parts))
        elif shape == "as_completed":

            async def numbered(number):
                await parts[number]()
                return number

            tasks = [asyncio.create_task(numbered(number)) for number in range(len(parts))]
            try:
                order = [await next_done for next_done in asyncio.as_completed(tasks)]
            finally:
                for task in tasks:
                    task.cancel()
            await ctx.step("order", list, [path, order])
        else:
            queue = iter(parts)

            async def worker():
                for part in queue:
                    await part()

            await asyncio.gather(worker(), worker())
        return None


@settings(max_examples=120)
@given(
    PROGRAMS,
    st.integers(),
    st.sampled_from(["rounds", "open", "task"]),
    st.sampled_from(["pay", "flaky", "id", "order"]),
)
def test_generated_handlers_keep_the_rule_through_questions_and_a_crash(program, seed, driver, crash_after):
    app, world = App("generated"), World(program, seed)

    @app.tool(task="optional")
    async def tool(ctx: Context) -> str:
        await ctx.confirm("Begin?")
        await world.run(ctx, program)
        await ctx.confirm("End?")
        for name in ("pay", "flaky", "id", "order"):
            await ctx.step(name, str, "so that there is a step to crash after")
        return "done"

    options = {"tasks": driver == "task", "era": "legacy" if driver == "open" else "modern"}
    with Client(app, task_poll_interval_ms=5, **options) as client:
        # An open request is not stored, so its crash would begin a new call.
        reply = client.call("tool", answers=YES * 5, crash_after=None if driver == "open" else crash_after)
    assert (reply.text, world.faults) == ("done", [])
    assert len(set(world.keys.values())) == len(world.keys)
