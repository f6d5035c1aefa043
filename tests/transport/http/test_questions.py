import pytest

from ferrule import App, Auth
from tests.support.http import Desk, Names, bearer
from tests.support.wire import ASKABLE, LEGACY, messages, text

YES = {"action": "accept", "content": {"confirm": True}}
NO = {"action": "decline"}
CONFIRM = {"name": "confirm"}


@pytest.fixture
def askable(connect):
    def start(*urls, **options):
        wire = connect(*urls, version=LEGACY, **{"capabilities": ASKABLE, **options})
        wire.initialize()
        return wire

    return start


def failed(reply):
    return "error" in reply or reply["result"].get("isError", False)


def test_an_id_is_given_only_where_a_question_is_possible(serve, askable, desk):
    url = serve(desk.app)
    assert "mcp-session-id" in askable(url).headers
    assert "mcp-session-id" not in askable(url, capabilities={"experimental": {}}).headers
    assert "mcp-session-id" not in askable(serve(App("mute"))).headers
    bloated = askable(url, capabilities={"elicitation": {"form": {"x": "y" * 100_000}}})
    assert len(bloated.headers["mcp-session-id"]) < 300


def test_the_answer_may_reach_another_replica(serve, askable, desk):
    wire = askable(serve(desk.app), serve(desk.app), serve(desk.app))
    for answer, expected in [(YES, "yes"), (NO, "no")]:
        with wire.stream("tools/call", CONFIRM) as stream:
            question = next(stream)
            assert (question["method"], question["params"]["message"]) == ("elicitation/create", "Sure?")
            assert wire.send({"id": question["id"], "result": answer}).status_code == 202
            assert [text(reply["result"]) for reply in stream] == [expected]


def test_the_id_stands_in_for_a_missing_version_header(serve, askable, desk):
    url = serve(desk.app)
    wire = askable(url)

    def post(method, params, headers=wire.headers):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return wire.http.stream("POST", url, json=body, headers=headers)

    with post("tools/call", CONFIRM) as response:
        stream = messages(response)
        question = next(stream)
        assert question.get("method") == "elicitation/create"
        wire.send({"id": question["id"], "result": YES})
        assert text(next(stream)["result"]) == "yes"
    with post("tools/list", {}) as response:
        assert next(messages(response))["result"] == wire.result("tools/list")
    for headers in (wire.headers, {"mcp-session-id": "unreadable"}):
        with post("tools/call", {"name": "add", "arguments": {"a": 1, "b": 2}}, headers) as response:
            assert next(messages(response))["result"]["structuredContent"] == {"result": 3}


def test_one_replica_needs_only_memory(serve, askable, desk):
    wire = askable(serve(desk.app, store_url="memory://"))
    with wire.stream("tools/call", CONFIRM) as stream:
        wire.send({"id": next(stream)["id"], "result": YES})
        assert text(next(stream)["result"]) == "yes"


def test_only_the_first_answer_of_the_caller_who_was_asked_counts(serve, askable):
    url = serve(Desk(auth=Auth(verifiers=[Names()], required=False)).app)
    ann, bob, anonymous = (
        askable(url, headers=bearer("ann")),
        askable(url, headers=bearer("bob")),
        askable(url),
    )
    with ann.stream("tools/call", CONFIRM) as stream:
        key = next(stream)["id"]
        for wire, answer in [(bob, YES), (anonymous, YES), (ann, NO), (ann, YES)]:
            assert wire.send({"id": key, "result": answer}).status_code == 202
        assert text(next(stream)["result"]) == "no"


def test_an_error_from_the_client_ends_the_call(serve, askable, desk):
    wire = askable(serve(desk.app))
    with wire.stream("tools/call", CONFIRM) as stream:
        wire.send({"id": next(stream)["id"], "error": {"code": -32603, "message": "no screen"}})
        assert failed(next(stream))


def test_an_unanswered_question_is_withdrawn(serve, askable, desk):
    wire = askable(serve(desk.app, answer_timeout_seconds=0.5))
    question, withdrawal, last = messages(wire.post("tools/call", CONFIRM))
    assert (withdrawal["method"], withdrawal["params"]) == (
        "notifications/cancelled",
        {"requestId": question["id"]},
    )
    assert "method" not in last
    assert "yes" not in str(last)
    assert wire.send({"id": question["id"], "result": YES}).status_code == 202


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_a_client_that_takes_no_stream_is_not_kept_waiting(serve, askable, desk, era):
    wire = askable(serve(desk.app, protocol_era=era), headers={"accept": "application/json"})
    assert failed(wire.post("tools/call", CONFIRM).json())


def test_an_unreadable_id_is_ignored_and_deleting_one_is_harmless(serve, askable, http, desk):
    url = serve(desk.app)
    wire = askable(url)
    sealed = wire.headers["mcp-session-id"]
    for unreadable in ("nonsense", sealed[:-4], sealed * 20):
        headers = {"mcp-session-id": unreadable}
        assert text(wire.result("tools/call", {"name": "count"}, headers)) == "counted"
        assert failed(wire.reply("tools/call", CONFIRM, headers))
    assert http.delete(url, headers=wire.headers).status_code == 200
    with wire.stream("tools/call", CONFIRM) as stream:
        assert next(stream)["method"] == "elicitation/create"


def test_with_the_store_down_the_handshake_goes_on(serve, askable, desk, tmp_path):
    (tmp_path / "file").touch()
    wire = askable(serve(desk.app, store_url=f"sqlite:///{tmp_path / 'file' / 'store.db'}"))
    assert "mcp-session-id" not in wire.headers
    assert text(wire.call("add", a=1, b=2)) == "3"
    assert wire.send({"id": "ask-" + "a" * 32, "result": YES}).status_code == 503
