import pytest

from ferrule.settings import Auth
from tests.support import stdio
from tests.support.http import Desk, Names, bearer
from tests.support.wire import LEGACY, text

MARCH = "2025-03-26"
NOTE = {"jsonrpc": "2.0", "method": "notifications/roots/list_changed"}


def echo(id):
    return stdio.call(id, "echo", modern=False, text=repr(id))


def check_mixed_batch(send):
    batch = [echo(1), NOTE, echo("a"), stdio.request(3, "no/such", modern=False), 7, stdio.handshake()[0]]
    replies = {reply["id"]: reply for reply in send(batch)}
    assert set(replies) == {1, "a", 3, None, "init"}
    assert [text(replies[id]["result"]) for id in (1, "a")] == ["1", "'a'"]
    assert [replies[id]["error"]["code"] for id in (3, None, "init")] == [-32601, -32600, -32600]
    for refused in ([], [echo(number) for number in range(101)]):
        assert "1 to 100" in send(refused)["error"]["message"]


@pytest.mark.parametrize("era", ["auto", "legacy"])
def test_http_serves_a_batch_to_that_revision_alone(serve, connect, era):
    url = serve(Desk().app, protocol_era=era)

    def poster(version, headers):
        wire = connect(url, version=version)
        wire.initialize()
        wire.result("ping")  # The end of the handshake is acknowledged before it is handled.
        return lambda batch: wire.http.post(url, json=batch, headers={**wire.headers, **headers})

    post = poster(MARCH, {})
    check_mixed_batch(lambda batch: post(batch).json())
    assert (post([NOTE, NOTE]).status_code, post([NOTE]).content) == (202, b"")
    refused = poster(LEGACY, {"mcp-protocol-version": LEGACY} if era == "auto" else {})([echo(1)])
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, -32600)


def test_each_member_of_a_batch_is_authorized_and_counted(serve, connect):
    app = Desk().app
    app.tool(lambda: "secret", name="secret", scopes=["admin"])
    url = serve(app, auth=Auth(verifiers=[Names()], rate_limit="4/day"))
    http, secret = connect(url).http, stdio.call(2, "secret", modern=False)
    assert http.post(url, json=[echo(1)]).status_code == 401
    served, refused = http.post(url, json=[echo(1), secret], headers=bearer("ann")).json()
    assert ("result" in served, refused["error"]["data"]["requiredScopes"]) == (True, ["admin"])
    challenged = http.post(url, json=[secret], headers=bearer("ann"))
    assert (challenged.status_code, "admin" in challenged.headers["www-authenticate"]) == (403, True)
    last = http.post(url, json=[echo(1), echo(2)], headers=bearer("ann")).json()
    assert sorted("result" in reply for reply in last) == [False, True]


def test_stdio_serves_a_batch_to_that_revision_alone(tmp_path):
    with stdio.starter(tmp_path) as start:
        server = start()
        assert server.ask([echo(1)])["error"]["code"] == -32600
        initialize, initialized = stdio.handshake()
        initialize["params"]["protocolVersion"] = MARCH
        server.ask(initialize, initialized, [NOTE], [echo(1)])
        assert [reply["id"] for reply in server.read()] == [1]
        check_mixed_batch(server.ask)
        for id, named in ((8, 8), (7, "7")):
            cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": named}}
            held = stdio.call(id, "held", modern=False, name="a")
            assert [reply["id"] for reply in server.ask([held, echo(9)], cancel)] == [9]
        server.ask(*stdio.handshake())
        assert server.ask([echo(1)])["error"]["code"] == -32600
