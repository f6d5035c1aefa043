"""No step gets the record of another, however its item reaches it."""

import asyncio
import dataclasses
from collections import deque
from types import MappingProxyType

import pytest
from pydantic import RootModel

from ferrule import App, Context
from ferrule.testing import Client


@dataclasses.dataclass
class Order:
    id: str

    def charge(self):
        return self.id


class Items(RootModel[list[str]]):
    def __iter__(self):
        return iter(self.root)


def through_a_helper(ctx, item):
    def helper(depth):
        return helper(depth - 1) if depth else item

    return ctx.step("step", lambda: helper(1))


COMPARED = {
    "bytearray": lambda ctx, item: ctx.step("step", bytearray.decode, bytearray(item.encode())),
    "deque": lambda ctx, item: ctx.step("step", min, deque([item])),
    "view": lambda ctx, item: ctx.step("step", min, {item: 1}.keys()),
    "proxy": lambda ctx, item: ctx.step("step", min, MappingProxyType({item: 1})),
    "iterable model": lambda ctx, item: ctx.step("step", min, Items([item])),
    "given lambda": lambda ctx, item: ctx.step("step", asyncio.to_thread, lambda: item),
    "helper": through_a_helper,
}
WAYS = {**COMPARED, "method": lambda ctx, item: ctx.step("step", Order(item).charge)}


def call(take, *runs):
    app, lists = App("identity"), iter(runs)

    @app.tool
    async def walk(ctx: Context) -> list[str]:
        results = [await take(ctx, item) for item in next(lists)]
        await ctx.confirm("Go on?")
        return results

    with Client(app) as client:
        return client.call("walk", answers=[True])


@pytest.mark.parametrize("way", COMPARED)
def test_another_item_is_an_error(way):
    assert "The arguments of step 'step' differ" in call(WAYS[way], "a", "b").text


def test_methods_of_objects_that_come_in_another_order_get_their_own_records():
    assert call(WAYS["method"], "ab", "ba").value == ["b", "a"]


@pytest.mark.parametrize("as_method", [False, True])
def test_an_object_that_changes_between_steps_does_not_reorder_their_records(as_method):
    class Bank:
        def status(self):
            return self.state

    app, bank = App("identity"), Bank()
    bank.state = "open"
    status = (bank.status,) if as_method else (Bank.status, bank)

    @app.tool
    async def pay(ctx: Context) -> list[str]:
        seen = [await ctx.step("status", *status)]
        await ctx.step("pay", setattr, bank, "state", "paid")
        for question in ("Look again?", "Go on?"):
            await ctx.confirm(question)
            seen.append(await ctx.step("status", *status))
        return seen

    with Client(app) as client:
        assert client.call("pay", answers=[True, True]).value == ["open", "paid", "paid"]
