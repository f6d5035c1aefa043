"""Other spellings of what clients send and handlers return."""

from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

from ferrule import App, Image
from ferrule.testing import Client, RequestError

app = App("inputs")


@app.tool
def take(
    folder: Path | None = None, year: Annotated[str, Field(pattern=r"^\d{4}$")] = "2026", data: bytes = b""
) -> str:
    return repr((folder, year, data))


PRICED = {"type": ["object", "null"], "properties": {"price": {"type": "number"}}}


@app.tool(input_schema={"type": "object", "properties": {"count": {"type": "integer"}, "item": PRICED}})
def order(**arguments) -> str:
    return repr(arguments)


@app.tool
def pages():
    return (part for part in ("Front", Image(b"\x89PNG")))


@app.resource("shop://{aisle}{?labels}")
def shop(aisle: list[str], labels: list[str] | None = None) -> list[list[str] | None]:
    return [aisle, labels]


@app.resource("find://all?kind=book{&page,labels}")
def find(page: int = 1, labels: list[str] | None = None) -> str:
    return f"{page} {labels}"


@pytest.fixture(scope="module")
def client():
    with Client(app) as client:
        yield client


@pytest.mark.parametrize("arguments", [{"folder": ""}, {"folder": " "}, {"year": ""}])
def test_a_blank_that_the_type_cannot_mean_is_omitted(client, arguments):
    assert client.call("take", arguments).value == "(None, '2026', b'')"


def test_a_sentence_is_not_read_as_base64(client):
    assert "data: Input should be base64" in client.call("take", {"data": "hello world"}).text
    assert client.call("take", {"data": " aG\r\n k=\n"}).value == "(None, '2026', b'hi')"


def test_content_may_come_from_a_generator(client):
    assert [block["type"] for block in client.call("pages").content] == ["text", "image"]


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("shop://a?labels[]=x&labels%5B%5D=y", [["a"], ["x", "y"]]),
        ("shop://%5Bold%5D?labels=%5Bbug%5D,b", [["[old]"], ["[bug]", "b"]]),
        ("shop://a?labels=%5B%22x%22%5D", [["a"], ["x"]]),
    ],
)
def test_lists_in_uris(client, uri, expected):
    assert client.read(uri).value == expected


def test_values_after_a_fixed_query_are_optional_and_in_any_order(client):
    assert client.read("find://all?kind=book").text == "1 None"
    assert client.read("find://all?labels=a,b&kind=book&page=2").text == "2 ['a', 'b']"
    with pytest.raises(RequestError, match="not found"):
        client.read("find://all?kind=film&page=2")


def test_a_written_schema_reads_any_number_from_text_at_any_depth(client):
    given = {"count": "3", "item": {"price": "19.99"}}
    assert client.call("order", given).value == "{'count': 3, 'item': {'price': 19.99}}"
    assert client.call("order", {"count": "3.5"}).is_error
    assert client.call("order", {"count": "9007199254740993.0"}).is_error
    assert client.call("order", {"item": {"price": "1e999"}}).is_error
