import pytest

from tests.support.http import request
from tests.support.wire import LEGACY, MODERN, text

ADD = {"name": "add", "arguments": {"a": 1, "b": 2}}
HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def test_auto_serves_both_with_no_session(serve, connect, desk):
    url = serve(desk.app)
    assert connect(url).call("add", a=1, b=2)["resultType"] == "complete"
    for version in ("2025-03-26", "2025-06-18", LEGACY):
        old = connect(url, version=version)
        assert old.initialize()["protocolVersion"] == version
        assert "mcp-session-id" not in old.headers
        assert text(old.call("add", a=1, b=2)) == "3"


def test_auto_serves_a_client_from_before_the_version_header(serve, http, desk):
    _, body = request("tools/call", ADD, LEGACY)
    assert text(http.post(serve(desk.app), json=body).json()["result"]) == "3"


@pytest.mark.parametrize("era", ["auto", "modern"])
@pytest.mark.parametrize("header", [None, LEGACY])
def test_a_2026_body_is_never_served_as_2025(serve, http, desk, era, header):
    headers, body = request("tools/call", ADD)
    del headers["mcp-protocol-version"]
    headers |= {"mcp-protocol-version": header} if header else {}
    response = http.post(serve(desk.app, protocol_era=era), json=body, headers=headers)
    assert (response.status_code, response.json()["error"]["code"], response.json()["id"]) == (400, -32020, 1)


def test_modern_names_its_version_to_a_2025_client(serve, http, desk):
    url = serve(desk.app, protocol_era="modern")
    handshake = request("initialize", HELLO, LEGACY)[1]
    call = request("tools/call", ADD, LEGACY)[1]
    for body, version in [(handshake, None), (handshake, LEGACY), (handshake, MODERN), (call, LEGACY)]:
        response = http.post(url, json=body, headers={"mcp-protocol-version": version} if version else {})
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (400, -32022)
        assert error["data"] == {"supported": [MODERN], "requested": LEGACY}
        assert MODERN in error["message"]
    assert http.post(url, json=call).json()["error"]["code"] == -32020


def test_legacy_refuses_2026_with_no_code_of_2026(serve, http, desk):
    url = serve(desk.app, protocol_era="legacy")
    headers, body = request("server/discover")
    for sent in (headers, {}):
        response = http.post(url, json=body, headers=sent)
        assert (response.status_code, response.json()["error"]["code"]) == (400, -32600)
        assert "initialize" in response.text
        assert "mcp-protocol-version" not in response.headers


def test_2026_errors_keep_their_status(serve, connect, desk):
    wire = connect(serve(desk.app))
    future = {"_meta": {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}}
    for response, status, code in [
        (wire.post("ping"), 404, -32601),
        (wire.post("initialize", HELLO), 404, -32601),
        (wire.post("tools/call", ADD, {"mcp-name": "echo"}), 400, -32020),
        (wire.post("tools/call", {"name": "count"}, {"mcp-method": "tools/list"}), 400, -32020),
        (wire.post("tools/list", future, {"mcp-protocol-version": "2099-01-01"}), 400, -32022),
        (wire.post("tools/call", {"name": "confirm"}), 400, -32021),
    ]:
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_an_unknown_version_with_no_envelope_is_told_the_supported_ones(serve, http, desk):
    body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    response = http.post(serve(desk.app), json=body, headers={"mcp-protocol-version": "2024-10-07"})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["data"]["requested"]) == (400, -32022, "2024-10-07")
    assert {"2025-11-25", "2026-07-28"} <= set(error["data"]["supported"])


def test_responses_echo_the_version_and_a_method_that_is_the_bodys(serve, connect, desk):
    wire = connect(serve(desk.app))
    streamed = {"name": "count", "_meta": {"progressToken": 1}}
    for method, params in [
        ("tools/call", ADD),
        ("tools/call", streamed),
        *[("tools/list", {})] * 2,
        ("no", {}),
    ]:
        headers = wire.post(method, params).headers
        assert (headers["mcp-protocol-version"], headers["mcp-method"]) == (MODERN, method)
    assert "mcp-method" not in wire.post("tools/list", headers={"mcp-method": "<b>"}).headers


@pytest.mark.parametrize("era", ["auto", "modern"])
def test_without_sessions_only_post_is_allowed(serve, http, desk, era):
    url = serve(desk.app, protocol_era=era)
    for method in ("GET", "DELETE", "PUT", "HEAD"):
        response = http.request(method, url, headers={"accept": "text/event-stream"})
        assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert http.get(url.replace("/mcp", "/sse")).status_code == 404


@pytest.mark.parametrize(("path", "asked"), [("/mcp", "/mcp/"), ("/api/v1/", "/api/v1"), ("/", "/")])
def test_a_trailing_slash_does_not_matter(serve, connect, http, desk, path, asked):
    origin = serve(desk.app, path=path).removesuffix("/mcp")
    assert text(connect(origin + asked).call("add", a=1, b=2)) == "3"
    assert http.get(f"{origin}{path.rstrip('/')}/health").status_code == 200
    missing = http.post(f"{origin}/elsewhere")
    assert missing.status_code == 404
    assert "The MCP endpoint is /" in missing.text


@pytest.mark.parametrize("era", ["auto", "modern", "legacy"])
def test_health_gives_the_era(serve, http, desk, era):
    url = serve(desk.app, protocol_era=era)
    health = http.get(f"{url}/health").json()
    assert (health["status"], health["era"]) == ("ok", era)
    assert (MODERN in health["protocolVersions"]) == (era != "legacy")
    assert http.get(f"{url}/ready").status_code == 200
    assert http.head(f"{url}/health").status_code == 200
    assert http.post(f"{url}/health").status_code == 405
