import pytest
from mcp_types import methods

from ferrule import App, Auth
from ferrule.transport.http import list_replay
from tests.support.http import Desk, Names, bearer
from tests.support.wire import LEGACY, MODERN


@pytest.fixture
def made(monkeypatch):
    """The results that the SDK has serialised."""
    calls = []
    serialize = methods.serialize_server_result

    def counted(method, *rest):
        calls.append(method)
        return serialize(method, *rest)

    monkeypatch.setattr(methods, "serialize_server_result", counted)
    return calls


def names(result):
    return [tool["name"] for tool in result["tools"]]


def test_each_version_gets_the_bytes_that_the_sdk_made_once(serve, connect, desk, made):
    url = serve(desk.app)
    bodies = {
        version: [connect(url, version=version).post("tools/list").content for _ in range(3)]
        for version in (MODERN, LEGACY)
    }
    assert [len(set(copies)) for copies in bodies.values()] == [1, 1]
    assert b"resultType" in bodies[MODERN][0]
    assert b"resultType" not in bodies[LEGACY][0]
    assert made == ["tools/list"] * 2


def test_a_change_shows_at_once(serve, connect, desk):
    wire = connect(serve(desk.app))
    assert "add" in names(wire.result("tools/list"))
    desk.app.remove_tool("add")
    assert "add" not in names(wire.result("tools/list"))


def test_pages_are_kept_apart_and_errors_are_not_kept(serve, connect, desk):
    wire = connect(serve(desk.app, page_size=4))
    for _ in range(2):
        first = wire.result("tools/list")
        second = wire.result("tools/list", {"cursor": first["nextCursor"]})
        assert names(first) + names(second) == list(desk.app.catalog.tools)
        assert wire.error("tools/list", {"cursor": "nonsense"})["code"] == -32602


def test_one_callers_view_never_reaches_another(serve, connect):
    app = Desk(auth=Auth(verifiers=[Names()])).app

    @app.tool(visible=lambda caller: caller is not None and caller.subject == "ann")
    def secret() -> None: ...

    url = serve(app)
    for name in ("ann", "bob", "ann", "bob"):
        assert ("secret" in names(connect(url, headers=bearer(name)).result("tools/list"))) == (name == "ann")
    assert connect(url).post("tools/list").status_code == 401


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_a_bad_request_gets_the_same_error_with_a_page_at_hand(serve, connect, desk, version):
    wire = connect(serve(desk.app), version=version)
    bad = [({"cursor": []}, {}), ({"cursor": 0}, {}), ({"_meta": {"progressToken": {}}}, {})]
    if version == MODERN:
        bad += [({}, {"mcp-method": "prompts/list"}), ({}, {"mcp-protocol-version": "2099-01-01"})]
        for key in ("clientCapabilities", "clientInfo", "protocolVersion", "logLevel"):
            bad.append(({"_meta": {f"io.modelcontextprotocol/{key}": 5}}, {}))
    before = [wire.error("tools/list", *case) for case in bad]
    wire.result("tools/list")
    assert [wire.error("tools/list", *case) for case in bad] == before


@pytest.mark.parametrize(("limit", "value"), [("MAX_PAGES", 1), ("MAX_BYTES", 10)])
def test_what_is_kept_is_bounded(serve, connect, monkeypatch, made, limit, value):
    monkeypatch.setattr(list_replay, limit, value)
    app = App("small")
    app.tool(name="one")(lambda: 1)
    url = serve(app)
    for version in (MODERN, LEGACY, MODERN):
        assert names(connect(url, version=version).result("tools/list")) == ["one"]
    assert len(made) == 3
