import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp_types import JSONRPCError, JSONRPCNotification, JSONRPCResponse

from ferrule.transport.stdio.framing import Framer, Refusal

PING = b'{"jsonrpc":"2.0","id":7,"method":"ping"}'


def read(data, limit=100_000, size=None):
    framer, size = Framer(limit), size or len(data) or 1
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    return [message for chunk in [*chunks, b""] for message in framer.feed(chunk)]


@given(
    st.lists(st.tuples(st.integers() | st.text(), st.text(), st.sampled_from(["\n", "\r\n", "\n \n\r\n"]))),
    st.integers(1, 200),
)
def test_messages_come_out_as_they_went_in_however_the_stream_is_cut(sent, size):
    stream = "".join(
        json.dumps({"jsonrpc": "2.0", "id": id, "method": "m", "params": {"a": text}}, ensure_ascii=False)
        + end
        for id, text, end in sent
    )
    received = read(stream.encode("utf-8-sig"), size=size)
    assert [(message.id, message.params["a"]) for message in received] == [item[:2] for item in sent]


@given(st.binary(max_size=300), st.integers(1, 50))
def test_no_bytes_spoil_the_next_line(junk, size):
    *refusals, last = read(junk + b"\n" + PING, limit=len(PING), size=size)
    assert last.id == 7
    assert all(isinstance(refusal, list) or refusal.reply().model_dump_json() for refusal in refusals)


@pytest.mark.parametrize(
    ("line", "code", "id", "says"),
    [
        (b'{"jsonrpc":"2.0","id":1,"method":', -32700, None, "Parse error"),
        (b'{"jsonrpc":"2.0","id":1,"method":"m","params":{"a":NaN}}', -32700, None, "Parse error"),
        (PING.decode().encode("utf-16"), -32700, None, "UTF-16"),
        (
            b'{"id":1,"method":"m","params":{"a":%s}}' % (b"[" * 10_000 + b"]" * 10_000),
            -32700,
            1,
            "recursion",
        ),
        (b"3", -32600, None, "object"),
        (b'{"jsonrpc":"2.0","id":1}', -32600, 1, "method"),
        (b'{"id":"a","method":"m"}', -32600, "a", "jsonrpc"),
        (b'{"jsonrpc":"2.0","id":1,"method":"m","params":[]}', -32600, 1, "params"),
        (b'{"jsonrpc":"2.0","id":null,"method":"m"}', -32600, None, "id"),
        (b'{"jsonrpc":"2.0","id":true,"method":"m"}', -32600, None, "id"),
        (b'{"jsonrpc":"2.0","id":1.5,"method":"m"}', -32600, None, "id"),
        (b'{"jsonrpc":"2.0","id":1,"result":3}', -32600, None, "result"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_line_that_is_not_a_message_is_refused_with_the_cause(line, code, id, says):
    [refusal] = read(line)
    assert (refusal.code, refusal.id) == (code, id)
    assert says in refusal.reason


def test_notifications_and_answers_are_told_apart():
    received = read(
        b'{"jsonrpc":"2.0","method":"m"}\n{"jsonrpc":"2.0","id":1,"result":{}}\n'
        b'{"jsonrpc":"2.0","id":null,"error":{"code":1,"message":"no"}}\n'
    )
    assert list(map(type, received)) == [JSONRPCNotification, JSONRPCResponse, JSONRPCError]


def test_half_an_emoji_becomes_a_replacement_character():
    sent = {"jsonrpc": "2.0", "id": 1, "method": "m", "params": {"a": "\U0001f600 \\ud83d \ud83d"}}
    [message] = read(json.dumps(sent).encode())
    assert message.params["a"] == "\U0001f600 \\ud83d \ufffd"


@pytest.mark.parametrize("size", [1, 1000])
def test_the_limit_is_exact_and_does_not_count_the_line_ending(size):
    assert not isinstance(read(PING + b"\r\n", limit=len(PING), size=size)[0], Refusal)
    assert "MCP_MAX_REQUEST_BYTES" in read(PING + b"\n", limit=len(PING) - 1, size=size)[0].reason


@pytest.mark.parametrize(
    ("shape", "id"),
    [
        (b'{"jsonrpc": "2.0", "id": 4, "method": "tools/call", "params": {"a": "%s"}}', 4),
        (b'{"method":"tools/call","params":{"a":"%s"},"jsonrpc":"2.0","id":"r-4"}', "r-4"),
        (b'{"method":"tools/call","params":{"id":4,"a":"%s","b":{"id":5}}}', None),
        (b'{"jsonrpc":"2.0","id":4,"result":{"a":"%s"}}', None),
    ],
)
def test_a_request_over_the_limit_is_refused_under_its_own_id(shape, id):
    [refusal] = read(shape % (b"x" * 50_000), limit=1000, size=777)
    assert (refusal.code, refusal.id) == (-32600, id)


def test_an_endless_line_is_not_kept():
    framer, chunk = Framer(100_000), b"x" * 65_536
    tracemalloc.start()
    try:
        assert not [message for _ in range(1000) for message in framer.feed(chunk)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000
