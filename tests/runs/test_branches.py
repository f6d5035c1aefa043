"""Handlers as people write them: each effect happens once, and each item gets its own result."""

import asyncio
import contextlib
import dataclasses
import itertools
import uuid
from typing import Annotated

import pytest

from ferrule import App, Context, Depends
from ferrule.testing import Client
from tests.support.rounds import NO, YES, retry
from tests.support.wire import ASKABLE, text


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setattr("ferrule.runs.replay.CLAIM_SECONDS", 0.5)
    return App("branches")


@pytest.fixture
def effects():
    return []


@pytest.fixture
def finish(app, serve, connect):
    """Call a handler and answer every question with yes, on two replicas in turn."""

    def run(handler, *first_answers):
        app.tool(handler, name="tool")
        wire = connect(serve(app), serve(app), capabilities=ASKABLE)
        result, answers = wire.call("tool"), first_answers
        while "requestState" in result:
            result, answers = wire.result("tools/call", retry(result, *answers or [YES] * 9, name="tool")), ()
        return result if result.get("isError") else result.get("structuredContent")

    return run


def test_branches_keep_the_results_of_steps_that_look_alike(finish, effects):
    async def create(ctx, name, delay):
        await ctx.step("look up", asyncio.sleep, delay)
        new_id = await ctx.step("id", lambda: uuid.uuid4().hex)
        await ctx.step("create", effects.append, [name, new_id])
        return [name, new_id]

    async def tool(ctx: Context) -> list:
        made = await asyncio.gather(create(ctx, "slow", 0.1), create(ctx, "quick", 0))
        await ctx.confirm("Done?")
        return made

    assert finish(tool) == effects[::-1]


def test_branches_keep_their_answers_to_the_same_words(finish):
    async def ask(ctx, delay):
        await ctx.step("look up", asyncio.sleep, delay)
        return await ctx.confirm("Sure?")

    async def tool(ctx: Context) -> list:
        return await asyncio.gather(ask(ctx, 0.1), ask(ctx, 0))

    assert finish(tool, YES, NO) == [False, True]


def test_workers_that_share_a_queue_take_each_item_once(finish, effects):
    async def handle(item: int) -> int:
        await asyncio.sleep(0.1 if item == 0 else 0)
        effects.append(item)
        return item

    async def tool(ctx: Context) -> bool:
        items, right = iter(range(6)), []

        async def worker():
            for item in items:
                right.append(await ctx.step("handle", handle, item) == item)
                await asyncio.sleep(0)

        await asyncio.gather(worker(), worker())
        await ctx.confirm("Done?")
        return right == [True] * 6

    assert finish(tool) is True
    assert sorted(effects) == list(range(6))


def test_a_step_moved_into_a_branch_by_a_deploy_is_not_repeated(finish, effects):
    deploys = itertools.count()

    async def pay(ctx):
        await ctx.step("pay", effects.append, "A")

    async def tool(ctx: Context) -> None:
        await (asyncio.create_task(pay(ctx)) if next(deploys) == 0 else pay(ctx))
        await ctx.confirm("Done?")

    finish(tool)
    assert effects == ["A"]


def test_a_lone_step_in_a_lone_branch_fails_for_a_changed_argument(finish, effects):
    clock = itertools.count()

    async def pay(ctx):
        await ctx.step("pay", effects.append, next(clock))

    async def tool(ctx: Context) -> None:
        await asyncio.create_task(pay(ctx))
        await ctx.confirm("Done?")

    assert "arguments of step 'pay' differ" in text(finish(tool))
    assert effects == [0]


@pytest.mark.parametrize("style", ["while", "gather"])
def test_other_items_in_the_same_place_fail_whatever_the_handler_catches(finish, effects, caplog, style):
    batches = iter([["A"], ["B"]])

    async def settle(ctx, item):
        with contextlib.suppress(Exception):
            await ctx.step("settle", effects.append, item)

    async def tool(ctx: Context) -> None:
        pending = next(batches)
        if style == "gather":
            await asyncio.gather(*(settle(ctx, item) for item in pending))
        while pending and style == "while":
            await settle(ctx, pending.pop())
        await ctx.confirm("Done?")

    assert finish(tool)["isError"]
    assert effects == ["A"]
    assert "arguments of step 'settle' differ" in caplog.text


def test_a_dependency_that_changes_is_not_another_argument(finish, effects):
    @dataclasses.dataclass
    class Bank:
        calls: int = 0

    def pay(bank, item):
        bank.calls += 1
        effects.append(item)

    async def tool(ctx: Context, bank: Annotated[Bank, Depends(Bank)]) -> None:
        for item in "AB":
            await ctx.step("pay", pay, bank, item)
        await ctx.confirm("Done?")

    assert finish(tool) is None
    assert effects == ["A", "B"]


def test_a_step_that_the_handler_timed_out_stays_timed_out(finish, effects):
    delays = iter([60, 0])

    async def primary():
        await asyncio.sleep(next(delays))
        effects.append("primary")

    async def tool(ctx: Context) -> None:
        try:
            await asyncio.wait_for(ctx.step("primary", primary), 0.5)
        except TimeoutError:
            await ctx.step("backup", effects.append, "backup")
        await ctx.confirm("Done?")

    assert finish(tool) is None
    assert effects == ["backup"]


def test_the_key_of_a_failed_step_does_not_pass_to_another_item(finish, effects):
    async def tool(ctx: Context) -> None:
        for account in ("declined", "good"):

            def charge(account=account):
                effects.append(ctx.idempotency_key)
                return {"good": 1}[account]

            with contextlib.suppress(KeyError):
                await ctx.step("charge", charge)

    finish(tool)
    assert len(set(effects)) == 2


def test_middleware_that_retries_repeats_only_the_step_that_failed(app, finish, effects):
    @app.middleware
    async def again(ctx, call_next):
        try:
            return await call_next(ctx)
        except ConnectionError:
            return await call_next(ctx)

    def mail():
        effects.append("mail")
        if effects.count("mail") == 1:
            raise ConnectionError

    async def tool(ctx: Context) -> None:
        await ctx.step("pay", effects.append, "pay")
        await ctx.step("mail", mail)
        await ctx.confirm("Done?")

    assert finish(tool) is None
    assert effects == ["pay", "mail", "mail"]


def test_a_pause_lets_each_branch_clean_up(finish, effects):
    async def branch(ctx, name):
        try:
            await ctx.confirm(name)
        finally:
            await asyncio.sleep(0)
            effects.append(name)

    async def tool(ctx: Context) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(branch(ctx, "A"))
            group.create_task(branch(ctx, "B"))

    finish(tool)
    assert sorted(effects) == ["A", "A", "B", "B"]


def test_a_branch_that_polls_does_not_hold_a_question_back(app, serve, connect):
    async def poll(ctx):
        while True:
            await ctx.step("poll", asyncio.sleep, 0.05)

    @app.tool
    async def tool(ctx: Context) -> str:
        async with asyncio.TaskGroup() as group:
            poller = group.create_task(poll(ctx))
            await ctx.confirm("Stop?")
            poller.cancel()
        return "stopped"

    wire = connect(serve(app), capabilities=ASKABLE)
    assert text(wire.result("tools/call", retry(wire.call("tool"), YES, name="tool"))) == "stopped"


def test_a_step_that_was_cut_off_keeps_its_key_beside_a_recorded_namesake(app, effects):
    @app.tool(task="required")
    async def tool(ctx: Context) -> None:
        async def pay(item):
            effects.append((item, ctx.idempotency_key))
            if len(effects) == 1:
                await asyncio.sleep(0.3)

        await asyncio.gather(ctx.step("pay", pay, "A"), ctx.step("pay", pay, "B"))

    with Client(app) as client:
        client.call("tool", crash_after="pay")
    first, other, again = effects
    assert again == first
    assert other[1] != first[1]
