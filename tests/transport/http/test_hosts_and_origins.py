import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import App, Auth
from ferrule.errors import SettingsError
from ferrule.settings import Settings
from ferrule.transport.http.host_check import AllowedHosts
from tests.support.http import Desk, Names, raw_post, read_response, request

PUBLIC = {
    "auth": Auth(required=False),
    "host": "0.0.0.0",
    "resource_uri": "https://mcp.example.com/mcp",
    "allowed_hosts": "Internal.Example, https://pinned.example:8443/, bücher.example, fd00::1",
    "allowed_origins": "https://App.example/, https://dev.example:*, chrome-extension://abc",
}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "mcp-param-region"}


def test_hosts(serve, connect, desk):
    wire = connect(serve(desk.app, **PUBLIC))
    ours = ["localhost", "LOCALHOST:1", "127.0.0.1:9", "[::1]:9", "mcp.example.com", "mcp.example.com.:443"]
    ours += ["internal.example:81", "pinned.example:8443", "xn--bcher-kva.example", "[fd00::1]:3000"]
    for host in ours:
        assert wire.post("tools/list", headers={"host": host}).status_code == 200, host
    foreign = [
        "evil.example",
        "localhost.evil.example",
        "127.0.0.1.evil.example",
        "pinned.example",
        "10.1.2.3",
    ]
    for host in [*foreign, "localhost@evil.example", "localhost:80@evil.example", "a.mcp.example.com", ""]:
        response = wire.post("tools/list", headers={"host": host})
        assert response.status_code == 421, host
        assert "MCP_ALLOWED_HOSTS" in response.json()["error"]["message"]


def test_the_address_that_the_connection_reached_is_allowed():
    sites = AllowedHosts(Settings(host="0.0.0.0"))
    assert sites.allows_host(b"10.1.2.3:3000", "10.1.2.3")
    assert sites.allows_host(b"10.1.2.3:3000", "::ffff:10.1.2.3")
    assert not sites.allows_host(b"10.1.2.3:3000", "10.1.2.4")
    assert not sites.allows_host(b"evil.example", "evil.example")


def test_origins(serve, connect, desk):
    wire = connect(serve(desk.app, **PUBLIC))
    ours = ["http://localhost:6274", "https://127.0.0.1", "http://[::1]:5", "https://mcp.example.com"]
    for origin in [*ours, "https://app.example", "https://dev.example:5173", "chrome-extension://abc"]:
        response = wire.post("tools/list", headers={"origin": origin})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)
        assert response.headers["vary"] == "Origin"
    foreign = ["https://evil.example", "null", "", "http://mcp.example.com", "https://app.example:8443"]
    for origin in [*foreign, "http://localhost.evil.example", "https://internal.example", "ftp://localhost"]:
        response = wire.post("tools/list", headers={"origin": origin})
        assert response.status_code == 403, origin
        assert "MCP_ALLOWED_ORIGINS" in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


@given(st.binary(max_size=30), st.sampled_from([b"", b"localhost", b"localhost:80", b"127.0.0.1", b"[::1]"]))
def test_nothing_in_front_makes_a_foreign_name_ours(noise, bait):
    sites = AllowedHosts(Settings())
    assert not sites.allows_host(bait + noise + b".evil.example", "127.0.0.1")
    assert not sites.allows_origin(b"http://" + bait + noise + b".evil.example")


def test_a_second_origin_header_does_not_hide_the_first(serve, desk):
    headers, body = request("tools/list")
    pairs = [*headers.items(), ("origin", "https://evil.example"), ("origin", "http://localhost")]
    with raw_post(serve(desk.app), pairs, body) as connection:
        assert read_response(connection)[0] == 403


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("allowed_hosts", "*"),
        ("allowed_hosts", "*.example"),
        ("allowed_origins", "*"),
        ("allowed_origins", "a.b"),
    ],
)
def test_an_entry_that_could_never_match_stops_start_up(setting, value):
    with pytest.raises(SettingsError, match=f"MCP_{setting.upper()}"):
        App("desk").replica(**{setting: value})


def test_probes_need_no_token_and_no_known_host(serve, http):
    url = serve(Desk(auth=Auth(verifiers=[Names()])).app)
    for probe in ("health", "ready"):
        assert http.get(f"{url}/{probe}", headers={"host": "10.1.2.3:3000"}).status_code == 200
        assert http.get(f"{url}/{probe}", headers={"origin": "https://evil.example"}).status_code == 403


def test_a_preflight_is_answered_before_auth_and_the_challenge_is_readable(serve, connect, http):
    url = serve(Desk(auth=Auth(verifiers=[Names()])).app)
    origin = {"origin": "http://localhost:6274"}
    preflight = http.options(url, headers=origin | PREFLIGHT)
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-origin"] == origin["origin"]
    assert preflight.headers["access-control-allow-headers"] == "mcp-param-region"
    challenge = connect(url).post("tools/list", headers=origin)
    assert challenge.status_code == 401
    assert "WWW-Authenticate" in challenge.headers["access-control-expose-headers"]
    assert http.options(url, headers={"origin": "https://evil.example"} | PREFLIGHT).status_code == 403


def test_with_cors_off_origins_are_still_checked(serve, connect, desk):
    wire = connect(serve(desk.app, enable_cors=False))
    response = wire.post("tools/list", headers={"origin": "http://localhost"})
    assert response.status_code == 200
    assert "access-control-allow-origin" not in response.headers
    assert wire.post("tools/list", headers={"origin": "https://evil.example"}).status_code == 403


def test_public_metadata_is_readable_by_allowed_origins_only(serve, http):
    url = serve(Desk(auth=Auth(server_url="http://127.0.0.1:1")).app)
    metadata = url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
    response = http.get(metadata, headers={"origin": "http://localhost:6274"})
    assert response.json()["resource"] == url
    assert response.headers.get_list("access-control-allow-origin") == ["http://localhost:6274"]
    assert http.options(metadata, headers={"origin": "http://localhost:6274"} | PREFLIGHT).status_code == 200
    assert http.get(metadata, headers={"host": "evil.example"}).status_code == 421
    assert http.delete(metadata).status_code == 405
    foreign = http.get(metadata, headers={"origin": "https://evil.example"})
    assert "access-control-allow-origin" not in foreign.headers
