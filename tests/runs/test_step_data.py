"""What databases and data frames return goes through a step, and is the same on each run."""

import array
import contextlib
import sqlite3
import types
from typing import Annotated

import aiohttp
import multidict
import pytest

from ferrule import App, Context, Depends
from ferrule.testing import Client

pd = pytest.importorskip("pandas")
sqlalchemy = pytest.importorskip("sqlalchemy")


def runs_of(step):
    """What the handler got from the step, before a question and after it."""
    app, seen = App("data"), []

    @app.tool
    async def tool(ctx: Context) -> str:
        try:
            seen.append(await ctx.step("read", step))
        except aiohttp.ClientError as error:
            seen.append(error)
        await ctx.confirm("Go on?")
        return "done"

    with Client(app, tasks=False) as client:
        assert client.call("tool", answers=[True]).value == "done"
    assert len(seen) == 2
    return seen


def result_of(value):
    app = App("data")
    app.tool(name="tool")(lambda: value)
    with Client(app) as client:
        return client.call("tool").value


def test_a_row_of_sqlite_is_read_by_name_and_position():
    def read() -> sqlite3.Row:
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            db.row_factory = sqlite3.Row
            return db.execute("select 1 as id, x'ff00' as Data, 2 as id").fetchone()

    for row in runs_of(read):
        assert (row["id"], row["data"], row[2], tuple(row)) == (1, b"\xff\x00", 2, (1, b"\xff\x00", 2))
        assert dict(row) == result_of(row) | {"Data": b"\xff\x00"} == {"id": 1, "Data": b"\xff\x00"}


def test_a_row_of_sqlalchemy_keeps_its_attributes():
    def read():
        with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as db:
            query = sqlalchemy.text("select 'a' as name, 3 as count")
            return db.execute(query).one(), db.execute(query).mappings().all()

    for row, mappings in runs_of(read):
        assert (row.name, row.count, row) == ("a", 3, ("a", 3))
        assert [row._mapping] == mappings == [{"name": "a", "count": 3}]


def test_a_cursor_is_read_on_the_thread_of_its_connection():
    app = App("data")

    def connect():
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            yield db

    @app.tool
    def plain(db: Annotated[sqlite3.Connection, Depends(connect)]):
        return (number for (number,) in db.execute("select 1"))

    @app.tool
    async def stepped(ctx: Context, db: Annotated[sqlite3.Connection, Depends(connect)]):
        return await ctx.step("read", db.execute, "select 1")

    with Client(app) as client:
        assert (client.call("plain").value, client.call("stepped").value) == ([1], [[1]])


def test_other_containers():
    values = [memoryview(b"\xff"), array.array("i", [1]), types.MappingProxyType({"a": 1})]
    for got in runs_of(lambda: [*values, reversed([1, 2])]):
        assert got == [*values, [2, 1]]


def test_a_data_frame_keeps_its_types_and_labels():
    frame = pd.DataFrame(
        {
            "at": pd.to_datetime(["2026-01-01 00:00:00.000000001", None]).tz_localize("Europe/Oslo"),
            "size": pd.Categorical(["s", None], ["s", "m"], ordered=True),
            "count": pd.array([1, None], "Int64"),
            "price": [1.5, float("nan")],
            "took": pd.to_timedelta(["1s", "2ms"]),
            "month": pd.period_range("2026-01", periods=2, freq="M"),
            "note": ["a", None],
            "mixed": [{"a": 1}, b"\xff"],
        }
    ).set_axis(pd.MultiIndex.from_tuples([("a", 1), ("a", 1)], names=["shop", None]))
    for whole, column, empty in runs_of(lambda: (frame, frame["at"], frame[:0])):
        pd.testing.assert_frame_equal(whole, frame)
        pd.testing.assert_series_equal(column, frame["at"])
        assert list(empty) == list(frame)


def test_a_tool_keeps_the_labels_of_a_series_and_gives_null_for_a_missing_value():
    words = pd.Series(["a", "b", "a"])
    got = result_of({"counts": words.value_counts(), "words": words[1:], "missing": [pd.NA, pd.NaT]})
    assert got == {"counts": {"a": 2, "b": 1}, "words": ["b", "a"], "missing": [None, None]}


def test_an_errors_headers_are_read_in_any_case_and_hold_no_credentials():
    def fetch():
        headers = multidict.CIMultiDictProxy(multidict.CIMultiDict({"Retry-After": "3", "Set-Cookie": "a"}))
        raise aiohttp.ClientResponseError(None, (), status=429, headers=headers)

    for error in runs_of(fetch):
        assert error.headers["retry-after"] == error.headers.get("RETRY-AFTER") == "3"
        assert "Set-Cookie" not in error.headers
