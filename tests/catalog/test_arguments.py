import enum
import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, SecretBytes, create_model, model_validator
from pydantic_core import core_schema

from ferrule import Module
from ferrule.errors import ArgumentError
from tests.support.catalog import EMPTY, listed, taking
from tests.support.wire import text


class Address(BaseModel):
    city: str
    floor: int = 1
    tags: list[str] = []


@dataclass
class Parcel:
    to: Address
    note: str | None = None


class Line(TypedDict):
    item: str
    count: NotRequired[int]


class Colour(enum.Enum):
    RED = "red"


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    at: tuple[int, int]
    colour: Colour


class Cat(BaseModel):
    kind: Literal["cat"]
    data: str


class Dog(BaseModel):
    kind: Literal["dog"]
    data: list[int]


class Tree(BaseModel):
    children: list["Tree"] = []


class Open(BaseModel, extra="allow"):
    pass


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
OSLO = Address(city="Oslo")

UNDERSTOOD = [
    (Address, EMPTY, '{"city": "Oslo"}', OSLO),
    (Address | None, None, ' {"city": "Oslo"}\r\n', OSLO),
    (Address | date, EMPTY, '{"city": "Oslo"}', OSLO),
    (list[Address], EMPTY, ['{"city": "Oslo"}'], [OSLO]),
    (dict[str, Address], EMPTY, {"a": '{"city": "Oslo"}'}, {"a": OSLO}),
    (Parcel, EMPTY, {"to": '{"city": "Oslo", "floor": null}', "note": "[1]"}, Parcel(OSLO, "[1]")),
    (list[Line], EMPTY, '[{"item": "a", "count": null}]', [{"item": "a"}]),
    (tuple[str, list[int]], EMPTY, ["[1]", "[1]"], ("[1]", [1])),
    (Pet, EMPTY, {"kind": "dog", "data": "[1]"}, Dog(kind="dog", data=[1])),
    (Pet, EMPTY, '{"kind": "cat", "data": "[1]"}', Cat(kind="cat", data="[1]")),
    (Tree, EMPTY, {"children": '[{"children": "[{}]"}]'}, Tree(children=[Tree(children=[Tree()])])),
    (str | None, None, "[1]", "[1]"),
    (str | None, None, "null", "null"),
    (str | list[int], EMPTY, "[1]", "[1]"),
    (Any, EMPTY, "[1]", "[1]"),
    (int, 1, "3", 3),
    (int, 1, None, 1),
    (int, Field(4, ge=0), None, 4),
    (list[int], Field(default_factory=lambda: [7]), None, [7]),
    (int | None, 1, None, None),
    (int | None, 1, "null", None),
    (str | None, None, None, None),
    (bool, False, "true", True),
    (int | bool, EMPTY, True, True),
    (Literal[1, 2], EMPTY, "2", 2),
    (Decimal, EMPTY, "0.10", Decimal("0.10")),
    (Colour, EMPTY, "red", Colour.RED),
    (Open, EMPTY, {"a": 1}, Open(a=1)),
    (
        Strict,
        EMPTY,
        {"day": "2026-01-02", "at": [1, 2], "colour": "red"},
        Strict(day=date(2026, 1, 2), at=(1, 2), colour=Colour.RED),
    ),
]


@pytest.mark.parametrize(("hint", "default", "sent", "expected"), UNDERSTOOD)
def test_a_value_is_read_as_its_sender_meant(app, wire, hint, default, sent, expected):
    received = taking(app, hint, default)
    result = wire.call("take", value=sent)
    assert received == [expected], result
    assert type(received[0]) is type(expected)


REFUSED = [
    (int, "many", "value: Input should be a valid integer"),
    (int, None, "value: Input should be a valid integer"),
    (int, True, "value: Input should be a valid integer"),
    (list[float], [1, False], "value[1]: Input should be a valid number"),
    (float, "nan", "value: Input should be a valid number"),
    (Annotated[int, Field(le=5)], 6, "value: Input should be less than or equal to 5"),
    (Colour, "blue", "value: Input should be 'red'"),
    (Address, '{"city": ', "value: Input should be an object"),
    (list[Parcel], [{"to": {}}], "value[0].to.city: Field required"),
    (Address, {"city": "Oslo", "flor": 2}, "value.flor: unknown name; valid names: city, floor, tags"),
    (Parcel, {"to": {"city": "a"}, "nte": ""}, "value.nte: unknown name; valid names: to, note"),
    (Pet, {"kind": "dog", "data": ["x"]}, "value.data[0]: Input should be a valid integer"),
    (Address | int, {"city": 5}, "value.city: Input should be a valid string"),
]


@pytest.mark.parametrize(("hint", "sent", "expected"), REFUSED)
def test_an_invalid_value_gets_its_path_and_what_was_expected(app, wire, hint, sent, expected):
    received = taking(app, hint)
    result = wire.call("take", value=sent)
    assert result["isError"]
    assert f"- {expected}" in text(result)
    assert not received


def test_a_misspelt_name_is_named_beside_the_valid_ones(app, wire):
    @app.tool
    def echo(text: str = "", loud: bool = False): ...

    result = wire.call("echo", txet="x")
    assert result["isError"]
    assert "txet: unknown name; valid names: text, loud" in text(result)


def test_protocol_keys_and_configured_keys_are_dropped(app, wire):
    received = taking(app, int)
    wire.call("take", **{"value": 1, "_meta": {}, "io.modelcontextprotocol/x": 1, "sessionId": "s"})
    assert received == [1]


def test_an_ignored_key_still_reaches_a_tool_that_declares_it(app, wire):
    @app.tool
    def echo(sessionId: str) -> str:
        return sessionId

    assert text(wire.call("echo", sessionId="s")) == "s"


def test_names_that_pydantic_reserves_work(app, wire):
    @app.tool
    def echo(model_config: int, schema: int, _hidden: int, start: Annotated[int, Field(alias="from")]) -> str:
        return f"{model_config}{schema}{_hidden}{start}"

    assert text(wire.call("echo", **{"model_config": 1, "schema": 2, "_hidden": 3, "from": 4})) == "1234"


def test_a_mutable_default_is_not_shared_between_calls(app, modern):
    received = taking(app, list[int], [])
    modern.call("take")
    received[0].append(1)
    modern.call("take")
    assert received[1] == []


def test_the_error_stays_short_whatever_is_sent(app, modern):
    taking(app, list[int])
    result = modern.call("take", value=["x" * 100] * 5000, **{"k" * 10_000: 1})
    assert text(result).endswith("and more")
    assert len(text(result)) < 1500


def test_deep_nesting_inside_text_is_refused(app, modern):
    taking(app, list[Any])
    assert "value: Input should be a valid array" in text(
        modern.call("take", value="[" * 10_000 + "]" * 10_000)
    )


def binder(hint):
    module = Module()
    taking(module, hint)
    return lambda value: module.catalog.tools["take"].bind({"value": value})["value"]


def test_a_lone_surrogate_in_an_argument_is_replaced():
    assert binder(str)("smile \ud83d") == "smile \ufffd"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["to", "city", "kind", "data", "children", "tags"]), inner)
        | inner.map(json.dumps)
    ),
    max_leaves=8,
)
ANY_OF_THEM = binder(Parcel | Pet | Tree | list[Line] | int)
PARCEL = binder(Parcel)


@given(JSON)
def test_any_json_is_taken_or_refused_with_an_argument_error(value):
    try:
        assert isinstance(ANY_OF_THEM(value), Parcel | Cat | Dog | Tree | list | int)
    except ArgumentError as error:
        assert str(error).startswith("Invalid arguments:\n- ")


@given(JSON.map(json.dumps) | st.text(), st.lists(st.text()))
def test_text_survives_while_its_neighbours_are_decoded(note, tags):
    sent = {"to": json.dumps({"city": note, "tags": json.dumps(tags)}), "note": note}
    assert PARCEL(sent) == Parcel(Address(city=note, tags=tags), note)


class Leaf(BaseModel):
    op: Literal["leaf"]


class Not(BaseModel):
    op: Literal["not"]
    of: "Annotated[Not | Maybe | Leaf, Field(discriminator='op')]"


class Maybe(BaseModel):
    op: Literal["maybe"]
    of: "Annotated[Not | Maybe | Leaf, Field(discriminator='op')]"


def test_a_deep_value_that_fits_no_member_of_a_recursive_union_is_refused(app, wire):
    taking(app, Not)
    value = {}
    for _ in range(60):
        value = {"of": value}
    assert "value.op: Field required" in text(wire.call("take", value=value))


def test_of_many_problems_the_first_are_listed(app, wire):
    taking(app, dict[str, int])
    lines = text(wire.call("take", value={f'}},{{"type":"{n}': "x" for n in range(5000)})).splitlines()
    assert [line.split(": ")[0] for line in lines[1:]] == [
        *(f'- value.}},{{"type":"{n}' for n in range(10)),
        "- and more",
    ]


Row = create_model("Row", **{f"cell{n}": (int, ...) for n in range(10)})


class Sheet(BaseModel):
    rows: list[Row]

    def __init__(self, **fields):
        super().__init__(**fields)


@pytest.mark.parametrize(
    ("hint", "value", "cause"),
    [
        (list[Row], [{}] * 10_001, "100,000 fields are missing, such as 'cell0'"),
        (list[Row], json.dumps([{}] * 10_001), "100,000 fields are missing"),
        (Sheet | None, {"rows": [{}] * 10_001}, "100,000 fields are missing"),
        (list[tuple[(int,) * 10]], [[]] * 10_001, "100,000 fields are missing"),
        (list[str], [0] * 100_001, "100,000 values are not valid"),
        (list[Row], [{}] * 10_000, "value[0].cell0: Field required"),
    ],
    ids=["list", "text", "model", "tuple", "values", "at the limit"],
)
def test_a_flood_of_problems_is_counted_and_not_described(app, modern, hint, value, cause):
    taking(app, hint)
    assert cause in text(modern.call("take", value=value))


def test_what_only_another_member_of_a_union_requires_is_not_missing(app, modern):
    received = taking(app, list[Row | Address])
    modern.call("take", value=[{"city": "Rome"}] * 10_001)
    assert received == [[Address(city="Rome")] * 10_001]


class Payment(BaseModel):
    amount: float
    note: str = ""


@pytest.mark.parametrize("amount", ["NaN", "inf", "-Infinity", "nan ", " NaN\n", "nan\xa0", "n_an", "inf\t"])
def test_text_that_is_no_finite_number_is_refused_inside_a_model_too(app, wire, amount):
    received = taking(app, Payment)
    refusal = text(wire.call("take", value={"amount": amount}))
    assert "value.amount: Input should be a valid number" in refusal
    wire.call("take", value={"amount": 1, "note": amount})
    assert received == [Payment(amount=1, note=amount)]


@pytest.mark.parametrize("amount", ["1e999", '"1e999"', '" -1.E+400 "', "9" * 400, f'"{"9" * 400}"'], ids=len)
def test_a_number_that_is_too_large_for_a_float_is_refused_inside_a_model(app, modern, amount):
    received = taking(app, Payment)
    request = modern._prepare("tools/call", {"name": "take", "arguments": {"value": {"amount": "?"}}}, None)
    request["content"] = request["content"].replace('"?"', amount)
    result = modern.http.post(next(modern.urls), **request).json()["result"]
    assert "value.amount: Input should be a valid number" in text(result)
    modern.call("take", value={"amount": 1e308, "note": amount})
    assert received == [Payment(amount=1e308, note=amount)]


def test_a_table_of_sqlmodel_is_validated_and_can_be_saved(app, wire):
    sqlmodel = pytest.importorskip("sqlmodel")

    class Base(sqlmodel.SQLModel, registry=sqlmodel.main.registry()):
        pass

    class Hero(Base, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        age: int = sqlmodel.Field(ge=0)
        born: date

    received = taking(app, list[Hero])
    refusal = text(wire.call("take", value=[{"age": -3}]))
    assert "value[0].age: Input should be greater than or equal to 0" in refusal
    assert "value[0].born: Field required" in refusal
    wire.call("take", value=[{"age": "3", "born": "2020-01-02"}])
    [[hero]] = received
    engine = sqlmodel.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with sqlmodel.Session(engine) as session:
        session.add(hero)
        session.commit()
        assert (hero.id, hero.age, hero.born) == (1, 3, date(2020, 1, 2))
    engine.dispose()


def test_a_table_with_a_relationship_is_read_like_any_model(app, wire):
    sqlmodel = pytest.importorskip("sqlmodel")
    checked = []

    class Base(sqlmodel.SQLModel, registry=sqlmodel.main.registry()):
        pass

    class Line(Base, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        cart_id: int | None = sqlmodel.Field(default=None, foreign_key="cart.id")

    class Cart(Base, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        label: bytes
        items: list[Line] = sqlmodel.Relationship()

        @model_validator(mode="after")
        def count(self):
            checked.append(self.id)
            return self

    received = taking(app, Cart)
    wire.call("take", value={"id": "7", "label": "aGk="})
    assert [(cart.id, cart.label, cart.items) for cart in received] == [(7, b"hi", [])]
    assert checked == [7]
    assert "value.idd: unknown name" in text(wire.call("take", value={"idd": 7, "label": ""}))


def test_a_class_with_a_model_schema_of_its_own_is_an_argument(app, wire):
    class Point:
        @classmethod
        def __get_pydantic_core_schema__(cls, source, handler):
            fields = {"x": core_schema.model_field(core_schema.int_schema())}
            return core_schema.model_schema(cls, core_schema.model_fields_schema(fields))

        @classmethod
        def __get_pydantic_json_schema__(cls, schema, handler):
            return handler(schema["schema"])

    received = taking(app, Point)
    wire.call("take", value={"x": "1"})
    assert [point.x for point in received] == [1]


@pytest.mark.parametrize(("hint", "default", "expected"), [(int, 1, 1), (str, "a", "null")])
def test_null_sent_as_text_means_omitted_where_text_does_not_fit(app, wire, hint, default, expected):
    received = taking(app, hint, default)
    wire.call("take", value="null")
    assert received == [expected]


@pytest.mark.parametrize("nothing", ["", " ", "null", "None", "undefined", None])
@pytest.mark.parametrize(
    ("hint", "default"),
    [
        (bool, True),
        (int, 1),
        (float | None, None),
        (date | None, None),
        (Decimal, Decimal(1)),
        (Colour, Colour.RED),
        (list[int], [1]),
        (Address | None, None),
    ],
)
def test_each_way_of_saying_nothing_gives_the_default(app, wire, hint, default, nothing):
    received = taking(app, hint, default)
    result = wire.call("take", value=nothing)
    assert received == [default], result


@pytest.mark.parametrize(
    ("hint", "default", "sent", "expected"),
    [
        (int | None, 5, "", 5),
        (int | None, EMPTY, "", None),
        (str, "a", "", ""),
        (Address, EMPTY, {"city": "", "floor": "", "tags": ""}, Address(city="")),
    ],
)
def test_a_blank_is_text_only_where_text_fits(app, wire, hint, default, sent, expected):
    received = taking(app, hint, default)
    wire.call("take", value=sent)
    assert received == [expected]


def test_a_blank_for_a_required_value_is_refused(app, wire):
    taking(app, int)
    assert "value: Input should be a valid integer" in text(wire.call("take", value=""))


class Attachment(BaseModel):
    data: bytes
    _seen: bool = True


@pytest.mark.parametrize(
    ("hint", "sent", "expected"),
    [
        (bytes, "/wA=", b"\xff\x00"),
        (bytes, "_wA", b"\xff\x00"),
        (bytes, "aG\r\nk=\n", b"hi"),
        (bytes, "data:text/plain;base64,aGk=", b"hi"),
        (Annotated[bytes, Field(max_length=2)], "aGk=", b"hi"),
        (list[bytes] | None, ["aGk="], [b"hi"]),
        (Attachment, {"data": "/wA="}, Attachment(data=b"\xff\x00")),
        (str | bytes, "aGk=", "aGk="),
        (Base64Bytes, "YUdrPQ==", b"aGk="),
        (SecretBytes, "aGk=", SecretBytes(b"hi")),
    ],
)
def test_bytes_are_published_as_base64_and_decoded_once(app, wire, hint, sent, expected):
    received = taking(app, hint)
    result = wire.call("take", value=sent)
    assert received == [expected], result
    assert "base64" in json.dumps(listed(wire, "take")["inputSchema"])


def test_text_that_is_not_base64_is_refused(app, wire):
    taking(app, bytes)
    assert "value: Input should be base64" in text(wire.call("take", value="héllo, world!"))
