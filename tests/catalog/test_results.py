import base64
import enum
import json
import math
import sqlite3
import subprocess
import threading
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from http import HTTPStatus
from typing import Annotated, Any, Literal, TypedDict

import mcp
import mcp_types
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import Base64Bytes, BaseModel, Field, computed_field, field_serializer

from ferrule import App, Audio, File, Image, InputRequiredResult, Link, Module, Result, ToolError
from ferrule.errors import ResultError
from tests.support import needs
from tests.support.catalog import EMPTY, giving, listed
from tests.support.wire import text

PNG = b"\x89PNG\r\n\x1a\n"
WAV = b"RIFF\n\0\0\0WAVE"


class Status(enum.Enum):
    PAID = "paid"


class Order(BaseModel):
    order_id: str = Field(alias="orderId")
    total: float = 0
    note: str | None = None

    @computed_field
    def free(self) -> bool:
        return self.total == 0


class PrivateOrder(Order):
    secret: str = "hunter2"


@dataclass
class Row:
    name: str
    count: Annotated[int, Field(ge=0)] = 0
    state: Literal["new", "old"] = "new"


class Tree(TypedDict):
    children: list["Tree"]


class Bag(BaseModel):
    anything: Any


ORDER = {"orderId": "a", "total": 0, "note": None, "free": True}
STRUCTURED = [
    (Order, Order(orderId="a"), ORDER),
    (Order, {"order_id": "a"}, ORDER),
    (Order, PrivateOrder(orderId="a"), ORDER),
    (Order | InputRequiredResult, Order(orderId="a"), ORDER),
    (Order | None, Order(orderId="a"), ORDER),
    (Order | None, None, None),
    (list[Row], [Row("NaN")], [{"name": "NaN", "count": 0, "state": "new"}]),
    (list[str], [], []),
    (list[Tree], [{"children": [{"children": []}]}], [{"children": [{"children": []}]}]),
    (Tree, {"children": []}, {"children": []}),
    (dict[str, Any], {"a": None, "b": [None]}, {"a": None, "b": [None]}),
    (dict[int, Decimal], {1: Decimal("0.10")}, {"1": "0.10"}),
    (tuple[Status, datetime], (Status.PAID, datetime(2026, 1, 2)), ["paid", "2026-01-02T00:00:00"]),
    (dict[HTTPStatus, int], {HTTPStatus.OK: 3}, {"200": 3}),
    (int, 0, 0),
    (bool, False, False),
    (Row, Row("smile \ud83d"), {"name": "smile \ufffd", "count": 0, "state": "new"}),
    (dict[str, str], {"a": "\ud83d\ude00"}, {"a": "\U0001f600"}),
]


@pytest.mark.parametrize(("hint", "value", "expected"), STRUCTURED)
def test_text_and_structure_are_each_complete_and_fit_the_schema(app, modern, legacy, hint, value, expected):
    giving(app, hint, value)
    as_2026 = {"result": expected} if hint == Order | None else expected
    as_2025 = as_2026 if isinstance(as_2026, dict) else {"result": expected}
    for wire, structured in (modern, as_2026), (legacy, as_2025):
        result = wire.call("give")
        assert result["structuredContent"] == structured
        assert json.loads(text(result)) == expected
        Draft202012Validator(listed(wire, "give")["outputSchema"]).validate(structured)
    assert listed(legacy, "give")["outputSchema"]["type"] == "object"


@pytest.fixture
def every_kind(app):
    for number, (hint, value, _) in enumerate(STRUCTURED):
        giving(app, hint, value, name=f"give{number}")


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_python_client_accepts_every_kind(every_kind, url, mode):
    async with mcp.Client(url, mode=mode) as client:
        results = [await client.call_tool(tool.name) for tool in (await client.list_tools()).tools]
    assert [json.loads(result.content[0].text) for result in results] == [row[2] for row in STRUCTURED]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_typescript_client_accepts_every_kind(every_kind, url, mode):
    command = [needs.node(), needs.NODE_DIR / "catalog.mjs", url, mode]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [row[2] for row in STRUCTURED]


def changed(model, **fields):
    for name, value in fields.items():
        setattr(model, name, value)
    return model


def endless():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("hint", "value", "field"),
    [
        (Order, Order(orderId="a", total=math.nan), "result.total"),
        (list[float | None], [None, math.inf], "result[1]"),
        (dict[str, Any], {"mean": math.nan}, "result.mean"),
        (Bag, Bag(anything={"mean": math.nan}), "result.anything.mean"),
        (EMPTY, [Bag(anything=-math.inf)], "result[0].anything"),
        (EMPTY, {"lock": threading.Lock()}, "result.lock"),
        (EMPTY, endless(), "result"),
        (EMPTY, [Order.__new__(Order)], "result[0] has none of its fields"),
        (Order, {"total": 1}, "result.orderId"),
        (Order, None, "result"),
        (Order, changed(Order(orderId="a"), note=["hunter2"]), "result.note"),
        (list[Row], [Row("a"), Row(None)], "result[1].name"),
        (Row, Row("a", "hunter2"), "result.count"),
        (Row, Row("a", -1), "result.count"),
        (Row, Row("a", state="hunter2"), "result.state"),
        (Row, Row(threading.Lock()), "result.name"),
        (Row, Result("done", {"name": 1}), "result.name"),
        (str, {"a": "hunter2"}, "result"),
    ],
)
def test_a_value_that_does_not_fit_names_its_field_but_not_its_value(app, wire, hint, value, field):
    giving(app, hint, value)
    result = wire.call("give")
    assert result["isError"]
    assert field in text(result)
    assert "hunter2" not in text(result)
    assert "structuredContent" not in result


@pytest.mark.parametrize("hint", [str, str | None, EMPTY, Any])
def test_text_is_sent_once_as_valid_utf8(app, wire, hint):
    giving(app, hint, "smile \ud83d")
    result = wire.call("give")
    assert result["content"] == [{"type": "text", "text": "smile \ufffd"}]
    assert "structuredContent" not in result
    assert "outputSchema" not in listed(wire, "give")


def test_an_undeclared_value_is_structured_too(app, modern, legacy):
    giving(app, EMPTY, [{"a\ud83d": None}])
    assert modern.call("give")["structuredContent"] == [{"a\ufffd": None}]
    assert legacy.call("give")["structuredContent"] == {"result": [{"a\ufffd": None}]}


def encoded(data):
    return base64.b64encode(data).decode()


def test_content_of_every_kind(app, wire, tmp_path):
    (tmp_path / "my notes.txt").write_bytes("\ufeffhé".encode())
    (tmp_path / "chart.svg").write_bytes(b"<svg/>")
    parts = [
        "Here:",
        Image(PNG),
        Image(tmp_path / "chart.svg"),
        Audio(WAV),
        File(tmp_path / "my notes.txt"),
        File(b"\xff", "orders://1.pdf", "application/pdf"),
        Link("orders://1", "Order", size=3),
        mcp_types.TextContent(text="own"),
    ]
    giving(app, list[str | Image | Audio | File | Link], parts)
    assert "outputSchema" not in listed(wire, "give")
    assert wire.call("give")["content"] == [
        {"type": "text", "text": "Here:"},
        {"type": "image", "data": encoded(PNG), "mimeType": "image/png"},
        {"type": "image", "data": encoded(b"<svg/>"), "mimeType": "image/svg+xml"},
        {"type": "audio", "data": encoded(WAV), "mimeType": "audio/wav"},
        {
            "type": "resource",
            "resource": {"uri": "file:///my%20notes.txt", "mimeType": "text/plain", "text": "hé"},
        },
        {
            "type": "resource",
            "resource": {"uri": "orders://1.pdf", "mimeType": "application/pdf", "blob": "/w=="},
        },
        {"type": "resource_link", "uri": "orders://1", "name": "Order", "size": 3},
        {"type": "text", "text": "own"},
    ]


def test_an_image_of_unknown_format_asks_for_its_type():
    with pytest.raises(ValueError, match="pass mime_type"):
        Image(b"????")


@pytest.mark.parametrize(
    "value",
    [
        Result("One.", {"a": None}, meta={"k": 1}),
        mcp_types.CallToolResult(
            content=[mcp_types.TextContent(text="One.")], structured_content={"a": None}, _meta={"k": 1}
        ),
    ],
)
def test_a_result_by_hand_keeps_its_parts(app, wire, value):
    giving(app, type(value), value)
    result = wire.call("give")
    assert (text(result), result["structuredContent"], result["_meta"]["k"]) == ("One.", {"a": None}, 1)


def test_only_an_error_may_skip_the_declared_structure(app, modern):
    giving(app, Row, Result("Sold out.", is_error=True), name="fails")
    giving(app, Row, Result("Fine."), name="forgets")
    assert text(modern.call("fails")) == "Sold out."
    assert "declares structured output" in text(modern.call("forgets"))


def test_a_written_output_schema_is_enforced_and_wrapped_with_its_references(app, legacy):
    schema = {"type": "array", "items": {"$ref": "#"}}
    giving(app, EMPTY, [[], [[]]], output_schema=schema)
    giving(app, EMPTY, [[1]], output_schema=schema, name="wrong")
    Draft202012Validator(listed(legacy, "give")["outputSchema"]).validate(
        legacy.call("give")["structuredContent"]
    )
    assert 'result[0][0]: must satisfy {"type": "array"}' in text(legacy.call("wrong"))


def test_a_durable_tool_publishes_no_output_schema(serve, connect):
    app = App("durable")
    giving(app, Row, Row("a"), task="optional", durable=True)
    wire = connect(serve(app))
    assert "outputSchema" not in listed(wire, "give")
    assert wire.call("give")["structuredContent"]["name"] == "a"


def test_only_a_tool_error_shows_its_text(app, wire, caplog):
    @app.tool
    def fail(politely: bool):
        raise ToolError("No such order.") if politely else RuntimeError("password=hunter2")

    assert text(wire.call("fail", politely=True)) == "No such order."
    hidden = wire.call("fail", politely=False)
    assert hidden["isError"]
    assert "hunter2" not in text(hidden)
    assert "hunter2" in caplog.text


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(st.characters()), inner),
        max_leaves=8,
    )
)
def test_any_value_is_rendered_as_strict_json_unless_it_holds_a_non_finite_number(value):
    module = Module()
    giving(module, Bag, None)
    tool = module.catalog.tools["give"]
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        with pytest.raises(ResultError, match="NaN or infinite"):
            tool.render({"anything": value})
    else:
        result = tool.render({"anything": value})
        assert json.loads(text(result).encode()) == result["structuredContent"]


class Stamp(BaseModel):
    at: datetime

    @field_serializer("at")
    def as_year(self, at):
        return at.year


@pytest.mark.parametrize("hint", [Stamp, BaseModel])
def test_a_model_is_sent_as_it_serializes_itself(app, wire, hint):
    giving(app, hint, Stamp(at=datetime(2026, 1, 1)))
    result = wire.call("give")
    assert result["structuredContent"] == {"at": 2026}
    Draft202012Validator(listed(wire, "give").get("outputSchema", {})).validate(result["structuredContent"])


def test_a_link_with_a_field_of_the_wrong_type_is_an_error_that_names_it(app, wire):
    giving(app, EMPTY, Link("orders://7", 7))
    result = wire.call("give")
    assert result["isError"]
    assert "name of a Link" in text(result)


PICTURE = {"type": "image", "data": encoded(PNG), "mimeType": "image/png"}


@pytest.mark.parametrize("hint", [list, list[Any], list[object], tuple, list | None, list | dict, str, EMPTY])
@pytest.mark.parametrize("image", [Image(PNG), mcp_types.ImageContent.model_validate(PICTURE)])
def test_the_value_says_what_is_content(app, wire, hint, image):
    giving(app, hint, ["Front", image])
    result = wire.call("give")
    assert result["content"] == [{"type": "text", "text": "Front"}, PICTURE]
    assert "structuredContent" not in result
    assert "outputSchema" not in listed(wire, "give")


def test_a_list_of_anything_is_still_checked_and_structured(app, modern):
    giving(app, list, [1, "a"])
    giving(app, list, 1, name="wrong")
    assert modern.call("give")["structuredContent"] == [1, "a"]
    assert "result: Input should be a valid list" in text(modern.call("wrong"))


class Blob(BaseModel):
    raw: bytes
    already: Base64Bytes = b"hi"
    at: datetime = datetime(2026, 1, 1)

    @field_serializer("at", when_used="json")
    def as_year(self, at) -> int:
        return at.year


class HexBlob(BaseModel, ser_json_bytes="hex"):
    raw: bytes


class LabelledBag(Bag):
    label: str = "a"


def sqlite_row():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    row = db.execute("select 1 as id, x'ff00' as raw").fetchone()
    db.close()
    return row


BLOB = {"raw": "/wA=", "already": "aGk=", "at": 2026}
NUMBERS = {
    "n": np.int64(3),
    "ok": np.bool_(True),
    "x": np.float32(0.5),
    "y": np.float64(2),
    "s": np.str_("a"),
}
PLAIN_NUMBERS = {"n": 3, "ok": True, "x": 0.5, "y": 2.0, "s": "a"}


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (EMPTY, {"raw": b"\xff\x00", "text": b"hi"}, {"raw": "/wA=", "text": "aGk="}),
        (list[dict], [{"raw": memoryview(b"\xff\x00")}], [{"raw": "/wA="}]),
        (dict[str, Any], {"raw": bytearray(b"hi")}, {"raw": "aGk="}),
        (EMPTY, (1, b"\xff\x00"), [1, "/wA="]),
        (list[tuple], [(1, b"\xff\x00")], [[1, "/wA="]]),
        (EMPTY, [sqlite_row()], [{"id": 1, "raw": "/wA="}]),
        (Blob, Blob(raw=b"\xff\x00"), BLOB),
        (list[Blob | Bag], [Bag(anything=b"hi"), Blob(raw=b"\xff\x00")], [{"anything": "aGk="}, BLOB]),
        (EMPTY, {"in": Blob(raw=b"\xff\x00")}, {"in": BLOB}),
        (Blob, {"raw": memoryview(b"\xff\x00")}, BLOB),
        (Bag | LabelledBag, LabelledBag(anything=1), {"anything": 1, "label": "a"}),
        (list[Bag] | list[LabelledBag], [LabelledBag(anything=1)], [{"anything": 1, "label": "a"}]),
        (LabelledBag | Bag, Bag(anything=1), {"anything": 1}),
        (HexBlob, HexBlob(raw=b"\xff"), {"raw": "ff"}),
        (EMPTY, NUMBERS, PLAIN_NUMBERS),
        (dict, NUMBERS, PLAIN_NUMBERS),
        (Bag, Bag(anything=NUMBERS), {"anything": PLAIN_NUMBERS}),
        (Row, Row("a", np.int64(3)), {"name": "a", "count": 3, "state": "new"}),
        (int, np.int64(3), 3),
        (bool, np.bool_(True), True),
        (float, np.float32(0.5), 0.5),
        (list[float], np.array([0.5, 1], dtype="float32"), [0.5, 1.0]),
        (dict[str, int | bool | float | str], NUMBERS, PLAIN_NUMBERS),
        (EMPTY, {np.int64(1): np.eye(2, dtype=int)}, {"1": [[1, 0], [0, 1]]}),
        (EMPTY, [np.datetime64("2026-01-02T03:04:05", "ns")], ["2026-01-02T03:04:05"]),
    ],
)
def test_what_databases_and_data_frames_return_is_plain_json(app, modern, hint, value, expected):
    giving(app, hint, value)
    result = modern.call("give")
    assert text(result) == json.dumps(expected, separators=(",", ":"))
    assert result["structuredContent"] == expected
    Draft202012Validator(listed(modern, "give").get("outputSchema", {})).validate(expected)


def test_a_nan_from_numpy_names_its_field(app, modern):
    giving(app, dict, {"mean": np.array([1, np.nan], dtype="float32")})
    assert "result.mean[1] is NaN" in text(modern.call("give"))
