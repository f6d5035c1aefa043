"""A step gives back what went in, on every run, or is refused before it runs."""

import asyncio
import collections
import dataclasses
import datetime
import enum
import ipaddress
import json
import math
import os
import re
import sqlite3
import subprocess
import threading
import time
import uuid
import zoneinfo
from decimal import Decimal
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import httpx2
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp_types import TextContent
from pydantic import (
    AnyUrl,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    RootModel,
    SecretStr,
    ValidationError,
    field_validator,
)

from ferrule import App, Context, Image, Link
from ferrule.runs import step_values
from ferrule.testing import Client
from tests.support.catalog import taking
from tests.support.rounds import YES, retry
from tests.support.wire import ASKABLE

T = TypeVar("T")


class Payment(BaseModel):
    amount: Decimal = Field(alias="sum", gt=0)

    @field_validator("amount")
    @classmethod
    def in_cents(cls, amount):
        if amount == 13:
            raise ValueError("unlucky")
        return amount * 100


class CardPayment(Payment):
    model_config = ConfigDict(extra="allow")
    number: SecretStr
    note: str = Field("", exclude=True)
    _cache: int = PrivateAttr(0)


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: float


class Pair(NamedTuple):
    left: int
    right: Point


class Colour(enum.StrEnum):
    RED = "red"


class Prices(RootModel[dict[str, int]]):
    _currency: str = "EUR"

    def __iter__(self):
        return iter(self.root)


class Basket(BaseModel):
    prices: list[int]
    _total: int

    def model_post_init(self, context):
        self.prices.append(5)
        self._total = sum(self.prices)


def card():
    payment = CardPayment(sum=2, number="4242", note="gift", tip=b"\xff")
    payment._cache = 7
    return payment


def seen_on_each_run(step, *args):
    """What the handler gets from the step, before a question and after it."""
    app, seen = App("values"), []

    @app.tool(task="required")
    async def tool(ctx: Context) -> None:
        try:
            seen.append(await ctx.step("step", step, *args))
        except Exception as error:
            seen.append(error)
        await ctx.confirm("Again?")

    with Client(app) as client:
        assert not client.call("tool", answers=[True]).is_error
    assert len(seen) == 2
    return seen


VALUES = [
    card(),
    RootModel[list[int]]([1]),
    Basket(prices=[1]),
    Page[Point](items=[Point(1)]),
    Pair(1, Point(math.inf)),
    {1: {"a"}, (2, 3): frozenset({4}), "$": b"\0"},
    collections.defaultdict(list, a=[1]),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("aab"),
    collections.deque([1]),
    collections.deque([1], maxlen=2),
    Colour.RED,
    datetime.datetime(2027, 3, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
    [datetime.date(2027, 1, 1), datetime.time(1), datetime.timedelta(days=400, microseconds=1)],
    [Decimal("1.10"), uuid.uuid4(), Path("a/b"), ipaddress.ip_address("::1"), AnyUrl("https://a.example/")],
    [numpy.int64(3), numpy.float32(0.5), numpy.bool_(True)],
    [Link("a://b", "b"), TextContent(text="hi")],
    datetime.time(2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo"), fold=1),
    datetime.time(9, tzinfo=datetime.UTC),
    [re.compile("^a", re.IGNORECASE | re.MULTILINE), re.compile(b"\xff")],
    "half \ud83d",
    Decimal("Infinity"),
    time.gmtime(0),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_whole_with_no_annotation(value):
    for got in seen_on_each_run(lambda: value):
        assert (got, type(got), repr(got)) == (value, type(value), repr(value))


@pytest.mark.parametrize("content", [{"a": 1}, [1], (1,), {1}, "a", b"a", 1.5], ids=repr)
def test_a_subclass_of_a_built_in_type_keeps_the_attributes_that_can_be_recorded(content):
    page = type(f"Paged{type(content).__name__}", (type(content),), {})(content)
    vars(page).update(token="next", first=Point(1), lock=threading.Lock(), parent=[page], rest=iter([1]))
    for got in seen_on_each_run(lambda: page):
        assert (got, vars(got)) == (content, {"token": "next", "first": Point(1)})
    assert list(page.rest) == [1]


@pytest.mark.parametrize(
    ("base", "args"),
    [
        (uuid.UUID, ["1" * 32]),
        (Decimal, ["1.10"]),
        (datetime.date, [2027, 1, 1]),
        (datetime.time, [9]),
    ],
)
def test_a_librarys_own_kind_of_a_standard_value_comes_back_as_the_standard_one(base, args):
    kind = type(f"Own{base.__name__}", (base,), {})

    def fetch() -> list[kind]:
        return [kind(*args)]

    assert seen_on_each_run(fetch) == [[base(*args)]] * 2


def test_a_files_status_and_an_empty_arrays_shape_come_back():
    status = os.stat(__file__)
    for got, empty in seen_on_each_run(lambda: (status, numpy.zeros((0, 3)))):
        assert (got, got.st_mtime, empty.shape) == (status, status.st_mtime, (0, 3))


def test_a_dict_whose_items_are_its_attributes_stays_one():
    class Dotted(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    for got in seen_on_each_run(lambda: Dotted(order=Dotted(id=7))):
        got.order.id += 1
        assert got == {"order": {"id": 8}}


def test_a_subclass_of_the_declared_type_keeps_every_field():
    def pay() -> Payment:
        return card()

    for got in seen_on_each_run(pay):
        assert (got.amount, got.number.get_secret_value(), got.note, got.tip, got._cache) == (
            200,
            "4242",
            "gift",
            b"\xff",
            7,
        )


def test_a_model_that_iterates_in_its_own_way_comes_back():
    assert seen_on_each_run(lambda: Prices({"tea": 2})) == [Prices({"tea": 2})] * 2


def test_a_model_that_a_client_library_constructed_keeps_all_that_it_holds():
    reply = CardPayment.model_construct({"amount"}, amount=1, number=None, citations=["a"])
    vars(reply)["_request_id"] = "req-1"
    for got in seen_on_each_run(lambda: reply):
        assert (got, got.citations, got._request_id) == (reply, ["a"], "req-1")


def test_a_field_that_is_not_loaded_does_not_come_back_as_its_default(caplog):
    app, payment = App("values"), card()
    del vars(payment)["note"]

    @app.tool
    async def tool(ctx: Context) -> str:
        return (await ctx.step("pay", lambda: payment)).note

    with Client(app) as client:
        assert client.call("tool").is_error
    assert "the field 'note' of a CardPayment is not set, or not loaded" in caplog.text


def test_content_and_classes_declared_in_a_function_come_back():
    @dataclasses.dataclass
    class Local:
        picture: Image

    for got in seen_on_each_run(lambda: Local(Image(b"\x89PNG"))):
        assert (type(got), got.picture.data, got.picture.mime_type) == (Local, b"\x89PNG", "image/png")


def test_a_response_comes_back_with_its_headers_encoding_and_timing():
    response = httpx2.Response(
        200,
        content="é".encode("cp1252"),
        headers={"X-Next-Page-Token": "2", "Set-Cookie": "session=a"},
        request=httpx2.Request("GET", "https://bank.example/", headers={"Authorization": "Bearer hunter2"}),
        history=[httpx2.Response(301)],
        extensions={"http_version": b"HTTP/2", "network_stream": threading.Lock()},
    )
    response.encoding, response.elapsed = "cp1252", datetime.timedelta(seconds=2)
    for got in seen_on_each_run(lambda: response):
        assert (got.text, got.headers["x-next-page-token"], got.cookies["session"]) == ("é", "2", "a")
        assert (got.elapsed.seconds, got.history[0].status_code, got.http_version) == (2, 301, "HTTP/2")
        assert "authorization" not in got.request.headers


def test_a_type_that_cannot_be_recorded_is_refused_before_the_step_runs(caplog):
    app, ran = App("values"), []

    def connect() -> list[sqlite3.Connection]:
        ran.append(True)

    @app.tool
    async def tool(ctx: Context) -> None:
        await ctx.step("connect", connect)

    with Client(app) as client:
        assert client.call("tool").is_error
    assert ran == []
    assert "a Connection cannot be recorded" in caplog.text


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats()
        | st.text()
        | st.binary()
        | st.datetimes()
        | st.decimals(),
        lambda part: (
            st.lists(part) | st.tuples(part, part) | st.dictionaries(st.sampled_from(["$", "value", 1]), part)
        ),
    )
)
def test_any_nesting_of_plain_values_survives(value):
    stored = json.dumps(step_values.encode(value)[0], allow_nan=False)
    assert repr(step_values.decode(json.loads(stored))) == repr(value)


def raising(error):
    def step():
        raise error

    return step


def caught(fn, *args, **kwargs):
    with pytest.raises(Exception) as raised:
        fn(*args, **kwargs)
    return raised.value


class Declined(Exception):
    def __init__(self, *, code, reply):
        self.code, self.reply, self.lock = code, reply, threading.Lock()

    def __str__(self):
        return f"{self.code} (locked: {self.lock.locked()})"


class Reply:
    def __init__(self):
        self.status, self.headers = 402, {"retry-after": "3", "Authorization": "Bearer hunter2"}


class Sent:
    def __init__(self):
        self.method, self.body, self.reply = "POST", "client_secret=hunter2", Reply()


def http_error(header="Authorization"):
    request = httpx2.Request("POST", "https://bank.example/pay", headers={header: "Bearer hunter2"})
    return caught(
        httpx2.Response(
            503, json={"why": "down"}, headers={"Retry-After": "3"}, request=request
        ).raise_for_status
    )


ERRORS = [
    (
        http_error(),
        lambda e: (
            e.response.status_code,
            e.response.json(),
            e.response.headers["retry-after"],
            e.request.url,
        ),
    ),
    (caught(Payment, sum=-1), lambda e: e.errors()),
    (caught(Payment, sum=13), lambda e: e.json()),
    (caught(open, "/no/such/file"), lambda e: (e.errno, e.filename)),
    (caught(b"\xff".decode), lambda e: (e.start, e.object, e.reason)),
    (caught(json.loads, "{"), lambda e: (e.pos, e.msg)),
    (subprocess.CalledProcessError(2, ["ls"], b"out"), lambda e: (e.returncode, e.cmd, e.stdout)),
    (KeyError(("a", 1)), lambda e: e.args),
    (
        Declined(code=Colour.RED, reply=Reply()),
        lambda e: (e.code, e.reply.status, e.reply.headers["retry-after"]),
    ),
    (
        ExceptionGroup("two", [KeyError("a"), ExceptionGroup("one", [http_error()])]),
        lambda e: repr(e.split(KeyError)),
    ),
]


@pytest.mark.parametrize(("error", "details"), ERRORS, ids=[type(error).__name__ for error, _ in ERRORS])
def test_an_exception_is_the_same_on_every_run(error, details):
    for got in seen_on_each_run(raising(error)):
        assert isinstance(got, type(error))
        assert (str(got), details(got)) == (str(error), details(error))


def test_a_part_that_cannot_be_recorded_is_missing_on_the_first_run_too():
    for got in seen_on_each_run(raising(Declined(code=1, reply=None))):
        with pytest.raises(AttributeError, match="Catch the exception inside the step"):
            got.lock.acquire()


def test_a_local_class_and_a_cause_are_kept():
    class Local(ValidationError.__base__):
        pass

    async def step():
        await asyncio.sleep(0)
        raise Local("outer") from TimeoutError("inner")

    for got in seen_on_each_run(step):
        assert (type(got), repr(got.__cause__)) == (Local, "TimeoutError('inner')")


def test_the_log_shows_where_a_step_raised(caplog):
    app = App("values")

    def divide_by_nothing():
        return 1 / 0

    @app.tool
    async def tool(ctx: Context) -> None:
        await ctx.step("divide", divide_by_nothing)

    with Client(app) as client:
        assert client.call("tool").is_error
    assert "in divide_by_nothing" in caplog.text


@pytest.mark.parametrize(
    "error",
    [
        http_error(),
        http_error("Ocp-Apim-Subscription-Key"),
        http_error("X-Auth"),
        Declined(code=1, reply=Reply()),
        Declined(code=1, reply=Sent()),
    ],
    ids=type,
)
def test_the_credentials_of_a_failed_request_are_not_stored(serve, connect, tmp_path, error):
    app = App("values")

    @app.tool
    async def tool(ctx: Context) -> None:
        try:
            await ctx.step("pay", raising(error))
        except Exception:
            await ctx.confirm("Give up?")

    wire = connect(serve(app), capabilities=ASKABLE)
    assert not wire.result("tools/call", retry(wire.call("tool"), YES, name="tool")).get("isError")
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("store.db*"))
    assert b"retry-after" in stored
    assert b"hunter2" not in stored


class Delivery(BaseModel):
    day: datetime.date


def test_a_model_that_is_also_an_argument_is_found_after_its_module_is_renamed():
    app = App("values")
    received = taking(app, Delivery)
    with Client(app) as client:
        client.call("take", {"value": {"day": "2027-01-15"}})
        record = step_values.encode(received[0])[0] | {"class": ["renamed_since", "Delivery"]}
        assert step_values.decode(record) == received[0]
