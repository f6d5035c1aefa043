"""Dates and times among the arguments, and in results."""

import dataclasses
import json
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID

import pydantic
import pytest
from pydantic import (
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PastDate,
    PrivateAttr,
    RootModel,
    TypeAdapter,
    computed_field,
    field_validator,
    model_validator,
)
from typing_extensions import TypeAliasType

from tests.support.catalog import giving, taking
from tests.support.wire import text

T = TypeVar("T")
DAY = "2026-01-15"


class Period(BaseModel):
    since: datetime | None = None


@pytest.mark.parametrize(
    "number", [2026, "2026", 202601, "20260115", 20260115, "202601150930", 20260115093000, "2026.01", "+2026"]
)
def test_a_date_without_separators_is_not_taken_for_a_unix_time(app, wire, number):
    received = taking(app, Period)
    assert "- value.since: Input should be written like" in text(wire.call("take", value={"since": number}))
    assert received == []


def test_a_time_without_separators_is_not_taken_for_seconds(app, wire):
    received = taking(app, list[time])
    assert "- value[1]: Input should be written like 09:30" in text(wire.call("take", value=["09:30", 930]))
    assert received == []


@pytest.mark.parametrize(
    ("number", "seconds"),
    [(0, 0), (-86400, -86400), (999999999, 999999999), ("1700000000", 1700000000), (17 * 10**11, 1700000000)],
)
def test_a_unix_time_is_read(app, wire, number, seconds):
    received = taking(app, datetime)
    wire.call("take", value=number)
    assert [(each - datetime(1970, 1, 1, tzinfo=UTC)).total_seconds() for each in received] == [seconds]


@pytest.mark.parametrize(
    ("hint", "clean"),
    [
        (date, DAY),
        (datetime, f"{DAY}T09:30:00Z"),
        (time, "09:30"),
        (UUID, str(UUID(int=1))),
        (Literal["a"], "a"),
    ],
)
def test_spaces_around_a_value_change_nothing(app, wire, hint, clean):
    received = taking(app, hint)
    wire.call("take", value=f" {clean}\r\n")
    assert received == [TypeAdapter(hint).validate_python(clean)]


@pytest.mark.parametrize("hint", [Literal["none", "all"], Literal["none", "all"] | None])
def test_spaces_do_not_make_the_choice_none_mean_omitted(app, wire, hint):
    received = taking(app, hint, "all")
    wire.call("take", value="none\n")
    assert received == ["none"]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)
    day: date
    at: tuple[time, AwareDatetime]


class Hooked(BaseModel):
    day: date = Field(alias="on")
    default: date = Field("2020-02-02", validate_default=True)
    _calls: list[str] = PrivateAttr(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def from_text(cls, value):
        return {"on": value} if isinstance(value, str) else value

    @model_validator(mode="wrap")
    @classmethod
    def around(cls, value, handler):
        (made := handler(value))._calls.append(cls.__name__)
        return made

    @model_validator(mode="after")
    def after(self):
        self._calls.append("after")
        return self

    def model_post_init(self, context):
        self._calls.append("post_init")

    @computed_field
    def year(self) -> int:
        return self.day.year


class Compact(BaseModel):
    day: date

    @field_validator("day", mode="before")
    @classmethod
    def parse(cls, value):
        return date.fromisoformat(value)


class WithInit(BaseModel):
    day: date

    def __init__(self, **fields):
        super().__init__(**fields)


class Box(BaseModel, Generic[T]):
    item: T


class Born(BaseModel):
    kind: Literal["born"]
    day: PastDate


class Moved(BaseModel):
    kind: Literal["moved"]
    day: date
    later: list["Born | Moved"] = []


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    day: date
    year: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        object.__setattr__(self, "year", self.day.year)


@pydantic.dataclasses.dataclass
class Checked:
    day: Annotated[date, Field(gt=date(2000, 1, 1))]


Code = TypeAliasType("Code", str)
Codes = TypeAliasType("Codes", list[Code])
Days = TypeAliasType("Days", "date | list[Days]")


class Trip(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, str_to_upper=True, str_max_length=3)
    days: Days
    start: Code
    out: Codes = []
    back: Codes = []


class Member(BaseModel):
    model_config = ConfigDict(val_temporal_unit="milliseconds")
    born: datetime


class Airport(BaseModel):
    code: Code


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Strict, {"day": DAY, "at": ["09:30", f"{DAY}T09:30:00+01:00"]}),
        (Hooked, {"on": DAY}),
        (Hooked, DAY),
        (Compact, {"day": "20260115"}),
        (Annotated[date, BeforeValidator(date.fromisoformat)], "20260115"),
        (WithInit, {"day": DAY}),
        (Box[date], {"item": DAY}),
        (Box[Box[Period]], {"item": {"item": {"since": DAY}}}),
        (RootModel[list[date]], [DAY]),
        (Annotated[Born | Moved, Field(discriminator="kind")], {"kind": "born", "day": "2020-01-01"}),
        (Moved, {"kind": "moved", "day": DAY, "later": [{"kind": "moved", "day": DAY}]}),
        (Slotted, {"day": DAY}),
        (Checked, {"day": DAY}),
        (dict[date, int], {DAY: 1}),
        (set[date], [DAY, DAY]),
        (datetime | date, DAY),
        (datetime | date, f"{DAY}T00:00:00"),
        (date | str, DAY),
        (datetime | int, 2026),
        (Member, {"born": 631152000000}),
        (Trip, {"days": [[DAY]], "start": " osl ", "back": ["fco"]}),
        (tuple[Airport, Trip], [{"code": " osl "}, {"days": DAY, "start": " osl "}]),
    ],
)
def test_every_other_date_is_read_as_pydantic_reads_it(app, modern, hint, value):
    received = taking(app, hint)
    reply = modern.call("take", value=value)
    expected = TypeAdapter(hint).validate_json(json.dumps(value))
    assert received == [expected], reply
    assert type(received[0]) is type(expected)


def test_a_bound_on_a_date_holds_and_names_its_field(app, modern):
    taking(app, Checked | Born)
    refusal = text(modern.call("take", value={"day": "1999-01-01"}))
    assert "- value.day: Input should be greater than 2000-01-01" in refusal


def test_a_limit_in_a_models_configuration_holds_for_its_type_aliases(app, modern):
    taking(app, Trip)
    refusal = text(modern.call("take", value={"days": DAY, "start": "Oslo"}))
    assert "- value.start: String should have at most 3 characters" in refusal


def test_a_result_is_written_as_its_models_configuration_says(app, modern):
    moment = TypeAliasType("moment", datetime)

    class Span(BaseModel):
        model_config = ConfigDict(ser_json_temporal="seconds")
        since: moment
        until: moment
        note: Any = None

    giving(app, Any, Span(since=60, until=120))
    assert modern.call("give")["structuredContent"] == {"since": 60, "until": 120, "note": None}
