# ruff: noqa: B008
from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

import anyio
import pytest

from ferrule import App, Context, DefinitionError, Depends, ToolError
from ferrule.testing import Client


@pytest.fixture
def app():
    return App("dependencies")


def opener(style, events):
    @contextlib.contextmanager
    def transaction():
        events.append("open")
        try:
            yield "db"
        except BaseException as error:
            events.append(f"rollback {type(error).__name__}")
            raise
        events.append("commit")

    def blocking():
        with transaction() as db:
            yield db

    async def awaiting():
        with transaction() as db:
            try:
                yield db
            finally:
                await asyncio.sleep(0)

    return {
        "generator": blocking,
        "async generator": awaiting,
        "context manager": transaction,
        "async context manager": contextlib.asynccontextmanager(awaiting),
    }[style]


STYLES = pytest.mark.parametrize(
    "style", ["generator", "async generator", "context manager", "async context manager"]
)


def test_a_value_is_made_once_for_each_call(app):
    counter = iter(range(10))

    def number():
        return next(counter)

    async def label(n: Annotated[int, Depends(number)], ctx: Context, unit="#"):
        return f"{ctx.name}{unit}{n}"

    @app.tool
    def show(text: Annotated[str, Depends(label)], n: int = Depends(number)) -> str:
        return f"{text} {n}"

    with Client(app) as client:
        assert [client.call("show").text for _ in range(2)] == ["show#0 0", "show#1 1"]


def test_classes_and_callable_objects_are_dependencies(app):
    @dataclass
    class Limit:
        size: int

        def __call__(self):
            return self.size

    limit = Limit(3)

    class Pager:
        def __init__(self, size: Annotated[int, Depends(limit)]):
            self.size = size

    @app.resource("x://size")
    def size(pager: Annotated[Pager, Depends()]) -> str:
        return str(pager.size)

    with Client(app) as client:
        assert client.read("x://size").text == "3"


@STYLES
def test_clean_up_sees_how_the_handler_ended(app, style):
    events = []

    @app.tool
    async def work(end: str, db=Depends(opener(style, events))):
        events.append(db)
        if end == "fail":
            raise ToolError("No.")
        if end == "cancel":
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    with Client(app) as client:
        for end, last in (
            ("ok", "commit"),
            ("fail", "rollback ToolError"),
            ("cancel", "rollback CancelledError"),
        ):
            events.clear()
            assert client.call("work", {"end": end}).is_error == (end != "ok")
            assert events == ["open", "db", last]


@STYLES
def test_a_question_does_not_roll_back_the_steps_before_it(app, style):
    events = []

    @app.tool
    async def work(ctx: Context, db=Depends(opener(style, events))):
        await ctx.step("write", events.append, "write")
        await ctx.confirm("Go on?")

    with Client(app) as client:
        assert not client.call("work", answers=[True]).is_error
    assert events == ["open", "write", "commit", "open", "commit"]


def test_what_a_thread_opens_for_a_cancelled_call_is_closed(app):
    events = []

    async def running_task():
        return asyncio.current_task()

    def slow(task=Depends(running_task)):
        cancelled = threading.Event()
        task.get_loop().call_soon_threadsafe(lambda: (task.cancel(), cancelled.set()))
        cancelled.wait()
        try:
            yield
        except BaseException as error:
            events.append(type(error))

    app.tool(lambda db=Depends(slow): None, name="work")
    with Client(app) as client:
        assert client.call("work").is_error
    assert events == [asyncio.CancelledError]


def test_a_dependency_cannot_swallow_a_failure(app):
    async def forgiving():
        with contextlib.suppress(ToolError):
            yield

    @app.tool
    def work(db=Depends(forgiving)):
        raise ToolError("No.")

    with Client(app) as client:
        assert client.call("work").text == "No."


def test_a_process_value_is_made_once_and_closed_last_to_first(app):
    events = []

    async def pool():
        events.append("pool")
        async with anyio.create_task_group():
            await asyncio.sleep(0.05)
            yield object()
        events.append("pool closed")

    def bank(pool=Depends(pool, scope="process")):
        events.append("bank")
        yield id(pool)
        events.append("bank closed")

    app.tool(lambda bank=Depends(bank, scope="process"): bank, name="work")
    with Client(app) as client, ThreadPoolExecutor(5) as threads:
        assert len(set(threads.map(lambda _: client.call("work").text, range(5)))) == 1
        assert events == ["pool", "bank"]
    assert events == ["pool", "bank", "bank closed", "pool closed"]


def test_a_process_value_that_failed_is_tried_again(app):
    outcomes = [ToolError("Down."), "up"]

    async def connect():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    app.tool(lambda db=Depends(connect, scope="process"): db, name="work")
    with Client(app) as client:
        assert [client.call("work").text for _ in range(3)] == ["Down.", "up", "up"]


@pytest.mark.parametrize("scope", ["call", "process"])
def test_an_override_applies_at_any_depth_until_it_is_removed(app, serve, connect, scope):
    def real():
        return "real"

    def suffix():
        return "!"

    def outer(value=Depends(real, scope=scope)):
        return value

    app.tool(lambda value=Depends(outer): value, name="work")
    wire = connect(serve(app))
    app.dependency_overrides[real] = lambda end=Depends(suffix, scope=scope): "fake" + end
    assert wire.call("work")["content"][0]["text"] == "fake!"
    app.dependency_overrides.clear()
    assert wire.call("work")["content"][0]["text"] == "real"


def hen(value: Annotated[int, Depends(egg)]): ...
def egg(value: Annotated[int, Depends(hen)]): ...
def user(ctx: Context): ...
def cache(value: Annotated[int, Depends(user)]): ...


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("marker", "problem"),
    [
        (Depends(hen), "cycle, hen -> egg -> hen"),
        (Depends(user, scope="process"), "'user': it lives for the process, but takes a call's Context"),
        (Depends(cache, scope="process"), "'cache': it lives for the process, but needs 'user'"),
    ],
)
async def test_an_impossible_graph_stops_start_up(app, marker, problem):
    app.tool(lambda value=marker: None, name="work")
    with pytest.raises(DefinitionError, match=problem):
        async with app.runtime().running():
            pass


def test_a_mistaken_dependency_fails_at_registration(app):
    def needy(order_id: str): ...

    with pytest.raises(
        DefinitionError, match="'needy' of tool 'work': nothing can fill parameter 'order_id'"
    ):
        app.tool(lambda value=Depends(needy): None, name="work")
    with pytest.raises(DefinitionError, match="not its result"):
        Depends("db")
    with pytest.raises(DefinitionError, match="scope is 'request'"):
        Depends(needy, scope="request")


TENANT = contextvars.ContextVar("tenant", default="nobody")


def tenant_for_a_while():
    token = TENANT.set("north")
    yield
    TENANT.reset(token)


def tenant_from_now_on():
    TENANT.set("north")


@pytest.mark.parametrize("provider", [tenant_for_a_while, tenant_from_now_on])
def test_a_context_variable_from_a_plain_dependency_reaches_the_handler_and_no_other_call(app, provider):
    def later():
        return TENANT.get()

    @app.tool
    def blocking(_=Depends(provider), seen=Depends(later)) -> str:
        return f"{seen} {TENANT.get()}"

    @app.tool
    async def awaiting(_=Depends(provider), seen=Depends(later)) -> str:
        return f"{seen} {TENANT.get()}"

    app.tool(later)
    with Client(app) as client:
        texts = [client.call(name).text for name in ("blocking", "awaiting", "later")]
    assert texts == ["north north", "north north", "nobody"]


def test_middleware_sees_the_variable_reset(app):
    @app.middleware
    async def after(ctx, call_next):
        return f"{await call_next(ctx)} {TENANT.get()}"

    app.tool(lambda _=Depends(tenant_for_a_while): TENANT.get(), name="work")
    with Client(app) as client:
        assert client.call("work").text == "north nobody"


@pytest.mark.parametrize("name", ["blocking", "awaiting"])
def test_a_sqlite_connection_works_from_opening_to_clean_up_with_more_calls_than_threads(name):
    app, closed = App("sqlite", max_threads=2), []

    def connect():
        return sqlite3.connect(":memory:")

    def transaction(db=Depends(connect)):
        db.execute("create table t (n)")
        yield db
        db.close()
        closed.append(db)

    def shared():
        with contextlib.closing(sqlite3.connect(":memory:")):
            yield
        closed.append("shared")

    @app.tool
    def blocking(n: int, db=Depends(transaction), _=Depends(shared, scope="process")) -> int:
        return db.execute("select ?", [n]).fetchone()[0]

    together = asyncio.Barrier(6)

    @app.tool
    async def awaiting(n: int, db=Depends(transaction), _=Depends(shared, scope="process")) -> int:
        await together.wait()
        return n

    with Client(app) as client, ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda n: int(client.call(name, {"n": n}).text), range(24))) == list(
            range(24)
        )
    assert len(closed) == 25
