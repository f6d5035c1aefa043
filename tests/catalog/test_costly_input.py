"""Each request goes to a process with capped memory and CPU time, which dies if it passes either."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.wire import envelope, text

MANY = 1_400_000


@pytest.fixture(scope="module")
def call():
    command = [sys.executable, Path(__file__).with_name("costly.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def call(name, **arguments):
            params = {"name": name, "arguments": arguments, "_meta": envelope()}
            request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            print(json.dumps(request, separators=(",", ":")), file=server.stdin, flush=True)
            return text(json.loads(server.stdout.readline())["result"])

        yield call


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: {"names": [0] * MANY}, "values are not valid"),
        (lambda: {"batch": {"names": [0] * MANY}}, "values are not valid"),
        (lambda: {"custom": {"names": [0] * MANY}}, "values are not valid"),
        (lambda: {"batch": {"days": ["x"] * 900_000}}, "batch.days[0]: Input should be a valid date"),
        (lambda: {"batch": {"evens": [1] * MANY}}, "batch.evens[0]: it is odd"),
        (lambda: {"batch": {f"{n:x}": 0 for n in range(350_000)}}, "values are not valid"),
    ],
    ids=["list", "model", "own __init__", "format", "own validator", "unknown names"],
)
def test_a_flood_of_invalid_values_is_refused(call, arguments, cause):
    assert cause in call("take", **arguments())


def nested(depth, leaf, **fields):
    return leaf if depth == 0 else {**fields, "of": [nested(depth - 1, leaf, **fields)]}


@pytest.mark.parametrize("leaf", [1, "x"])
def test_a_deep_value_that_could_be_any_member_of_a_recursive_union_is_refused(call, leaf):
    assert "nested too deeply" in call("take", tree=nested(40, leaf))
    assert "nested too deeply" in call("by_schema", tree=nested(40, leaf, b=0))


@pytest.mark.parametrize("leaf", [lambda: [1] * MANY, lambda: "x" * 3_000_000], ids=["many", "long"])
def test_a_large_value_deep_inside_a_recursive_union_is_refused(call, leaf):
    assert "nested too deeply" in call("store", value=nested(60, leaf()))


def test_tags_make_any_depth_cheap_and_errors_precise(call):
    assert call("take", tree=nested(40, 1, op="some")) == "took Some"
    assert f"tree{'.of[0]' * 4}: Input should be" in call("take", tree=nested(4, "x", op="some"))


def test_valid_input_of_realistic_size_passes(call):
    assert call("take", names=["a"] * 900_000) == "took list"
    assert call("take", batch={"evens": [2] * MANY}) == "took Batch"
    assert call("take", batch={"counts": {f"{n:x}": 0 for n in range(200_000)}}) == "took Batch"
    assert call("take", tree=nested(10, 1)) == "took All"
    assert call("take", tree={"op": "all", "of": [nested(4, 1, op="some")] * 10_000}) == "took All"
    assert call("store", value=nested(60, 1)) == "stored"
    assert (
        call("store", value=nested(2, [{"id": n, "days": ["2026-01-15"]} for n in range(20_000)])) == "stored"
    )
    assert call("by_schema", tree={"a": 0, "of": [nested(3, 1, b=0)] * 300}) == "took it"
