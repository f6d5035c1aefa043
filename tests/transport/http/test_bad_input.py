import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.transport.http import body as body_module
from tests.support.http import raw_post, read_response, request
from tests.support.wire import LEGACY, eventually, text

ADD = {"name": "add", "arguments": {"a": 1, "b": 2}}


def post(wire, content, **headers):
    sent, _ = request("tools/call", ADD, wire.version)
    return wire.http.post(wire.url, content=content, headers={**sent, **wire.headers, **headers})


def test_a_body_that_is_no_message_gets_one_error_and_the_server_goes_on(client, desk):
    wire = client(desk.app)
    _, good = request("tools/call", ADD, wire.version, id=7)
    deep = b"[" * 10_000 + b"]" * 10_000
    cases = [
        (b"", -32700, None, "EOF"),
        (b'{"jsonrpc":', -32700, None, "EOF"),
        (b"\xff\xfe\x00", -32700, None, "Parse error"),
        (deep, -32700, None, "recursion"),
        (b'{"id":7,"method":"x","params":{"a":%b}}' % deep, -32700, 7, "recursion"),
        (b'{"id":7,"method":"x","params":{"a":NaN}}', -32700, 7, "Parse error"),
        (json.dumps(good).encode("utf-16"), -32700, None, "UTF-8"),
        (b'{"id":7,"method":"x","params":{"a":"caf\xe9"}}', -32700, 7, "UTF-8"),
        (json.dumps([good, good]), -32600, None, "Batches"),
        (b"[]", -32600, None, "Batches"),
        (b"null", -32600, None, "one JSON-RPC message"),
        (json.dumps({**good, "jsonrpc": "1.0"}), -32600, 7, "jsonrpc"),
        (json.dumps({**good, "params": [1]}), -32600, 7, "params"),
        (json.dumps({**good, "method": ["x"]}), -32600, 7, "method"),
        *((json.dumps({**good, "id": bad}), -32600, None, "id must") for bad in (None, True, 1.5, {})),
        (json.dumps({"jsonrpc": "2.0", "id": 7}), -32600, None, "needs a method"),
        (json.dumps({"jsonrpc": "2.0", "id": 7, "error": {}}), -32600, None, "needs a code"),
    ]
    for body, code, request_id, cause in cases:
        response = post(wire, body)
        reply = response.json()
        assert (response.status_code, reply["error"]["code"], reply["id"]) == (400, code, request_id), body[
            :80
        ]
        assert cause in reply["error"]["message"]
    assert text(wire.call("add", a=1, b=2)) == "3"


def test_ids_are_echoed_exactly_and_may_be_used_again(client, desk):
    wire = client(desk.app)
    for request_id in (0, "0", 0, -1, "", 2**70, 'a,"result":\\', "é"):
        for method, params in (("tools/call", ADD), ("tools/list", {})):
            headers, body = request(method, params, wire.version, id=request_id)
            reply = wire.http.post(wire.url, json=body, headers={**headers, **wire.headers}).json()
            assert "result" in reply
            assert (reply["id"], type(reply["id"])) == (request_id, type(request_id))


def test_null_params_are_no_params(client, desk):
    wire = client(desk.app)
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    absent, null = (
        post(wire, json.dumps(body), **{"mcp-method": "tools/list"}).json()
        for body in (message, {**message, "params": None})
    )
    assert null == absent
    assert ("result" in null) == (wire.version == LEGACY)


def test_any_json_gets_an_answer_that_is_no_server_error(client, desk):
    wire = client(desk.app)
    leaves = st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.just("add")
    keys = st.sampled_from(["name", "arguments", "_meta", "cursor", "capabilities", "elicitation", "uri"])
    values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6)
    methods = st.sampled_from(["tools/call", "tools/list", "initialize", "notifications/cancelled", "é"])
    parts = {"id": leaves, "method": methods, "params": values, "result": values, "error": values}

    @settings(max_examples=100)
    @given(st.fixed_dictionaries({"jsonrpc": st.just("2.0")}, optional=parts))
    def check(message):
        response = post(wire, json.dumps(message))
        assert response.status_code < 500
        assert response.status_code == 202 or response.json().get("error", {}).get("code") != -32603

    check()


def test_json_is_taken_however_its_type_and_charset_are_written(client, desk):
    wire = client(desk.app)
    headers, body = request("tools/call", {"name": "echo", "arguments": {"text": "café"}}, wire.version)
    for content_type, encoding in [
        ("application/json; charset=utf-8", "utf-8"),
        ("Application/JSON ;Charset=UTF-8", "utf-8"),
        ("application/json", "utf-8-sig"),
        ("application/json; charset=ISO-8859-1", "utf-8"),
    ]:
        content = json.dumps(body, ensure_ascii=False).encode(encoding)
        response = post(wire, content, **{**headers, "content-type": content_type})
        assert text(response.json()["result"]) == "café", content_type
    refused = post(wire, json.dumps(body), **{"content-type": "text/plain"})
    assert refused.status_code == 415
    assert "application/json" in refused.text


def test_a_body_over_the_limit_is_refused_whether_or_not_it_declares_its_length(client, desk):
    wire = client(desk.app, max_request_bytes=2000)
    body = json.dumps(request("tools/call", ADD, wire.version)[1]).encode()
    assert post(wire, body.ljust(2000)).status_code == 200
    assert post(wire, iter([body, b" " * (2000 - len(body))])).status_code == 200
    for content in (body.ljust(2001), iter([body, b" " * 2000])):
        response = post(wire, content)
        assert response.status_code == 413
        assert "MCP_MAX_REQUEST_BYTES" in response.text
    with raw_post(wire.url, {"content-type": "application/json"}, b"", length=10**12) as connection:
        assert read_response(connection)[0] == 413


def test_a_limit_above_the_sdks_default_holds(client, desk):
    wire = client(desk.app, max_request_bytes=6_000_000)
    body = json.dumps(request("tools/call", ADD, wire.version)[1]).encode()
    assert text(post(wire, body.ljust(5_000_000)).json()["result"]) == "3"


@pytest.mark.parametrize("sent", [b"", b'{"jsonrpc"'])
def test_a_stalled_upload_times_out(serve, desk, monkeypatch, sent):
    monkeypatch.setattr(body_module, "UPLOAD_SECONDS", 0.2)
    with raw_post(serve(desk.app), {"content-type": "application/json"}, sent, length=100) as connection:
        assert read_response(connection)[0] == 408


def test_unfinished_uploads_are_capped_and_hold_up_no_call(serve, connect, desk):
    url = serve(desk.app, max_concurrent_requests=1)
    wire = connect(url)
    headers, body = request("tools/call", ADD)
    content = json.dumps(body).encode()

    def status_of_a_whole_request():
        with raw_post(url, headers, body) as connection:
            return read_response(connection)[0]

    with raw_post(url, headers, content[:10], length=len(content)) as first:
        assert status_of_a_whole_request() == 200
        with raw_post(url, headers, content[:10], length=len(content)) as second:
            assert read_response(second)[0] == 503
        first.sendall(content[10:])
        assert read_response(first)[0] == 200
    assert eventually(lambda: wire.post("tools/call", ADD).is_success)


@pytest.mark.parametrize("name", ["mcp-protocol-version", "mcp-method", "mcp-name", "mcp-session-id"])
def test_a_repeated_routing_header_is_refused(serve, desk, name):
    headers, body = request("tools/call", ADD)
    pairs = [(name, LEGACY), *{"mcp-session-id": "a", **headers}.items()]
    with raw_post(serve(desk.app), pairs, body) as connection:
        status, reply = read_response(connection)
    assert (status, reply["error"]["code"], reply["id"]) == (400, -32020, 1)


def test_text_cut_inside_an_emoji_is_served_with_a_replacement_character(client, desk):
    wire = client(desk.app)
    call = {"name": "add", "arguments": {"a": 1, "b": 2, "\U0001f600\ud83d": 3}}
    _, body = request("tools/call", call, wire.version)
    assert "\U0001f600\ufffd: unknown name" in text(post(wire, json.dumps(body)).json()["result"])
