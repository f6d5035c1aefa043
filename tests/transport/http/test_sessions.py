import contextlib
import json
import time

import pytest

from ferrule import Auth
from tests.support.http import Desk, Names, bearer, raw_post, request
from tests.support.wire import LEGACY, eventually, messages, text

HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@pytest.fixture
def legacy(serve):
    return lambda app, **settings: serve(app, protocol_era="legacy", **settings)


@pytest.fixture
def session(connect):
    def start(url, **options):
        wire = connect(url, version=LEGACY, **options)
        wire.initialize()
        return wire

    return start


@pytest.fixture
def old_session(http):
    """Opens /sse and gives the URL to post to and the messages that follow the handshake."""

    @contextlib.contextmanager
    def start(url, headers=None):
        origin = url.removesuffix("/mcp")
        with http.stream("GET", f"{origin}/sse", headers=headers) as response:
            data = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
            endpoint = origin + next(data)
            http.post(endpoint, json=request("initialize", HELLO, LEGACY, id=0)[1], headers=headers)
            assert "result" in json.loads(next(data))
            http.post(
                endpoint, json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=headers
            )
            yield endpoint, map(json.loads, data)

    return start


def call(name, id=1):
    return request("tools/call", {"name": name}, LEGACY, id=id)[1]


def test_a_session_lasts_until_it_is_deleted(legacy, session, connect, http, desk):
    url = legacy(desk.app)
    wire = session(url)
    assert text(wire.call("add", a=1, b=2)) == "3"
    assert connect(url, version=LEGACY).post("tools/list").status_code == 400
    assert http.delete(url, headers=wire.headers).status_code == 200
    assert wire.post("tools/list").status_code == 404


def test_sessions_are_capped(legacy, session, connect, http, desk):
    url = legacy(desk.app, max_sessions=1)
    first, second = session(url), connect(url, version=LEGACY)
    assert second.post("initialize", HELLO).status_code == 503
    http.delete(url, headers=first.headers)
    assert eventually(lambda: second.post("initialize", HELLO).is_success)


def test_an_idle_session_makes_room(legacy, session, connect, desk):
    url = legacy(desk.app, max_sessions=1, session_timeout_ms=300)
    first, second = session(url), connect(url, version=LEGACY)
    eventually(lambda: second.post("initialize", HELLO).is_success)
    assert first.post("tools/list").status_code == 404


def test_a_session_belongs_to_its_caller(legacy, session, http):
    url = legacy(Desk(auth=Auth(verifiers=[Names()])).app)
    ann = session(url, headers=bearer("ann"))
    assert ann.post("tools/list", headers=bearer("bob")).status_code == 404
    for method in ("GET", "DELETE"):
        assert http.request(method, url, headers=ann.headers | bearer("bob")).status_code == 404
    assert ann.post("tools/list").status_code == 200


@pytest.mark.parametrize("extra", [{}, {"last-event-id": "5"}])
def test_the_get_stream_carries_changes(legacy, session, http, desk, extra):
    url = legacy(desk.app, max_concurrent_requests=1)
    wire = session(url)
    with http.stream("GET", url, headers=wire.headers | extra) as response:
        assert text(wire.call("add", a=1, b=2)) == "3"
        desk.app.remove_tool("add")
        assert next(messages(response))["method"] == "notifications/tools/list_changed"
    assert http.get(url, headers=wire.headers | {"accept": "application/json"}).status_code == 406

    def reopens():
        with http.stream("GET", url, headers=wire.headers) as response:
            return response.is_success

    assert eventually(reopens)


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
def test_a_get_stream_ends_cleanly_with_its_token(legacy, session, http, path):
    url = legacy(Desk(auth=Auth(verifiers=[Names()])).app)
    headers = session(url, headers=bearer("ann")).headers | {"authorization": "Bearer brief:ann"}
    started = time.time()
    assert http.get(url.replace("/mcp", path), headers=headers).status_code == 200
    assert time.time() >= started + 0.9


def test_a_cancellation_stops_a_call_and_a_disconnect_does_not(legacy, session, desk, impatient):
    url = legacy(desk.app)
    wire = session(url)
    headers, body = request("tools/call", {"name": "hold"}, LEGACY, id=0)
    with wire.http.stream("POST", url, json=body, headers=headers | wire.headers):
        pass
    clash = wire.send(call("count", id="0"))
    assert (clash.status_code, clash.json()["id"]) == (400, "0")
    assert not desk.cancelled
    wire.send({"method": "notifications/cancelled", "params": {"requestId": 0}})
    eventually(lambda: desk.cancelled)
    assert eventually(lambda: wire.send(call("count", id="0")).is_success)


def test_a_call_whose_client_vanished_ends_with_the_session(legacy, session, desk):
    url = legacy(desk.app, session_timeout_ms=1000)
    headers, body = request("tools/call", {"name": "hold"}, LEGACY)
    with raw_post(url, headers | session(url).headers, body):
        eventually(lambda: desk.entered)
    assert eventually(lambda: desk.cancelled)


def test_the_old_transport_serves_a_session(legacy, old_session, http, desk):
    with old_session(legacy(desk.app)) as (endpoint, replies):
        assert http.post(endpoint, json=call("count"), headers={"accept": "text/plain"}).status_code == 202
        assert text(next(replies)["result"]) == "counted"
        assert http.post(endpoint, json=[]).json()["error"]["code"] == -32600
        assert http.get(endpoint).status_code == 405
    assert eventually(lambda: http.post(endpoint, json=call("count")).status_code == 404)


def test_the_old_transport_carries_notifications(legacy, old_session, http, desk):
    desk.app.resource("note://a", name="a", subscribable=True)(lambda: "")

    @desk.app.tool
    async def touch() -> None:
        await desk.app.resource_updated("note://a")

    with old_session(legacy(desk.app)) as (endpoint, replies):
        http.post(endpoint, json=request("resources/subscribe", {"uri": "note://a"}, LEGACY)[1])
        assert next(replies)["result"] == {}
        http.post(endpoint, json=call("touch", id=2))
        heard = {message.get("method"): message for message in (next(replies), next(replies))}
        assert heard["notifications/resources/updated"]["params"] == {"uri": "note://a"}
        desk.app.remove_tool("touch")
        assert next(replies)["method"] == "notifications/tools/list_changed"


def test_old_sessions_are_capped_and_belong_to_their_caller(legacy, old_session, http):
    url = legacy(Desk(auth=Auth(verifiers=[Names()])).app, max_sessions=1)
    sse = url.replace("/mcp", "/sse")
    assert http.get(sse).status_code == 401
    with old_session(url, bearer("ann")) as (endpoint, replies):
        assert http.get(sse, headers=bearer("bob")).status_code == 503
        assert http.post(endpoint, json=call("count"), headers=bearer("bob")).status_code == 404
        assert http.post(endpoint, json=call("count"), headers=bearer("ann")).status_code == 202
        assert text(next(replies)["result"]) == "counted"

    def reopens():
        with http.stream("GET", sse, headers=bearer("bob")) as response:
            return response.is_success

    assert eventually(reopens)


def test_calls_on_the_old_transport_take_slots(legacy, old_session, session, http, desk):
    url = legacy(desk.app, max_concurrent_requests=1)
    with old_session(url) as (endpoint, _):
        http.post(endpoint, json=call("hold", id=1))
        assert http.post(endpoint, json=call("hold", id=2)).status_code == 503
        eventually(lambda: desk.entered)
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        http.post(endpoint, json=cancel)
        eventually(lambda: http.post(endpoint, json=call("hold", id=2)).is_success)
        eventually(lambda: len(desk.entered) == 2)
    eventually(lambda: len(desk.cancelled) == 2)
    wire = session(url)
    assert eventually(lambda: wire.post("tools/list").is_success)
