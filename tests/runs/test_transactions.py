"""A step's effect is never recorded while a transaction can still roll it back."""

import contextlib
import sqlite3
from typing import Annotated

import pytest

from ferrule import App, Context, Depends
from ferrule.testing import Client


@pytest.fixture
def database(tmp_path):
    def connect():
        with contextlib.closing(sqlite3.connect(tmp_path / "shop.db", check_same_thread=False)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS rows (name)")
            yield db

    def rows():
        with contextlib.contextmanager(connect)() as db:
            return [name for (name,) in db.execute("SELECT name FROM rows")]

    connect.rows = rows
    return connect


def insert(db, name):
    return db.execute("INSERT INTO rows VALUES (?)", [name]).lastrowid


class Repository:
    def __init__(self, db):
        self.db = db

    def add(self, name):
        return insert(self.db, name)


def insert_and_commit(db, name):
    with db:
        return insert(db, name)


WAYS = {
    "argument": lambda ctx, db, name: ctx.step("insert", insert, db, name),
    "lambda": lambda ctx, db, name: ctx.step("insert", lambda: insert(db, name)),
    "cursor": lambda ctx, db, name: ctx.step("insert", insert, db.cursor(), name),
    "repository": lambda ctx, db, name: ctx.step("insert", Repository(db).add, name),
    "commits itself": lambda ctx, db, name: ctx.step("insert", insert_and_commit, db, name),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("crash_after", ["insert", "pay", "mail"])
@pytest.mark.parametrize("tasks", [True, False])
def test_a_crash_neither_loses_nor_doubles_a_steps_rows(database, way, crash_after, tasks):
    app, effects = App("shop"), []

    @app.tool(task="optional")
    async def order(ctx: Context, db: Annotated[sqlite3.Connection, Depends(database)]) -> list:
        await ctx.confirm("Order?")
        ids = [await WAYS[way](ctx, db, name) for name in "ab"]
        await ctx.step("pay", effects.append, "pay")
        await ctx.confirm("Mail?")
        await ctx.step("mail", effects.append, "mail")
        return ids

    with Client(app, tasks=tasks) as client:
        assert client.call("order", answers=[True, True], crash_after=crash_after).value == [1, 2]
    assert (database.rows(), effects) == (["a", "b"], ["pay", "mail"])


def test_a_step_with_dependencies_of_its_own_commits_before_it_is_recorded(database):
    app, runs = App("shop"), []

    def save(name: str, ctx: Context, db: Annotated[sqlite3.Connection, Depends(database)]) -> None:
        runs.append(ctx.idempotency_key)
        insert(db, name)

    @app.tool(task="required")
    async def order(ctx: Context) -> None:
        await ctx.step("save", save, "a")

    with Client(app) as client:
        assert not client.call("order", crash_after="save").is_error
    assert (database.rows(), len(runs)) == (["a"], 1)


def test_a_step_that_was_given_a_client_is_recorded_at_once():
    app, paid = App("shop"), []

    class Bank:
        def pay(self):
            paid.append(True)

    def open_bank():
        yield Bank()

    @app.tool(task="required")
    async def order(ctx: Context, bank: Annotated[Bank, Depends(open_bank)]) -> None:
        await ctx.step("pay", bank.pay)

    with Client(app) as client:
        client.call("order", crash_after="pay")
    assert paid == [True]


def test_middleware_that_retries_after_a_rollback_writes_the_rows_again(database):
    app, failures = App("shop"), [ConnectionError()]

    @app.middleware
    async def again(ctx, call_next):
        with contextlib.suppress(ConnectionError):
            return await call_next(ctx)
        return await call_next(ctx)

    @app.tool
    async def order(ctx: Context, db: Annotated[sqlite3.Connection, Depends(database)]) -> None:
        await ctx.step("insert", insert, db, "a")
        if failures:
            raise failures.pop()

    with Client(app) as client:
        assert not client.call("order").is_error
    assert database.rows() == ["a"]
