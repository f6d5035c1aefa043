"""A server with no auth serves only its own machine. No test here listens beyond loopback."""

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from ferrule import App, Auth
from ferrule.errors import SettingsError
from ferrule.settings import Settings
from ferrule.settings.exposure import refuse_exposure
from tests.support.stdio import call, write_app
from tests.support.wire import eventually, text

PUBLIC = "https://mcp.example.com/mcp"
# Reserved for documentation, so no machine has it: a bind would fail with another message.
ADDRESS = "192.0.2.1"
KEYS = f"bot:{'k' * 32}"


@pytest.mark.parametrize(
    "host", ["0.0.0.0", "::", "10.0.0.1", "::ffff:10.0.0.1", "desk", "localhost.example"]
)
def test_an_address_beyond_loopback_needs_auth_or_consent(host):
    with pytest.raises(SettingsError, match="OAUTH_REQUIRED=false"):
        refuse_exposure(Settings(host=host), protected=False)
    refuse_exposure(Settings(host=host), protected=True)
    refuse_exposure(Settings(host=host, auth=Auth(required=False)), protected=False)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1.2.3", "[::1]", "[::ffff:127.0.0.1]", "LocalHost"])
def test_loopback_needs_neither(host):
    refuse_exposure(Settings(host=host, resource_uri=f"http://{host}:8080/mcp"), protected=False)


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--transport", "http", "--host", ADDRESS], {"API_KEYS": KEYS}),
        (["--transport", "dual"], {"HOST": ADDRESS, "MCP_RATE_LIMIT": "5/s"}),
        (["--transport", "http", "--workers", "2"], {"HOST": ADDRESS}),
        (["--transport", "http"], {"RESOURCE_URI": PUBLIC, "AUTH_SERVER_URI": "https://login.example"}),
    ],
)
def test_run_does_not_start(start, flags, env):
    server = start(*flags, "--port", "0", env=env)
    assert server.wait() == 1
    [line] = server.log.splitlines()
    assert "has no auth" in line and "OAUTH_REQUIRED=false" in line


def test_app_run_does_not_start(start, tmp_path):
    server = start(python=[write_app(tmp_path, f"\napp.run(transport='http', host='{ADDRESS}', port=0)")])
    assert server.wait() == 1
    [line] = server.log.splitlines()
    assert "OAUTH_REQUIRED=false" in line


def test_dev_does_not_start(start, tmp_path):
    server = start(python=["-m", "ferrule", "dev", write_app(tmp_path), "--host", ADDRESS])
    eventually(lambda: "The server stopped" in server.log)
    assert "OAUTH_REQUIRED=false" in server.log


@pytest.mark.parametrize("env", [{"OAUTH_REQUIRED": " False"}, {"MCP_API_KEYS": KEYS}])
def test_consent_or_auth_lets_it_start(start, connect, env):
    server = start("--transport", "http", "--port", "0", env={"RESOURCE_URI": PUBLIC, **env})
    status = connect(server.url()).post("tools/list").status_code
    assert status == (401 if "MCP_API_KEYS" in env else 200)


def test_stdio_is_not_exposed(start):
    server = start(env={"HOST": ADDRESS, "RESOURCE_URI": PUBLIC})
    assert text(server.ask(call(1, "echo", text="x"))["result"]) == "x"


def mounted(app):
    parent = Starlette()
    app.mount(parent)
    return parent


@pytest.mark.parametrize("host", [lambda app: app, mounted], ids=["alone", "mounted"])
def test_under_another_server_the_rule_holds_at_start_up_and_for_each_connection(host):
    with pytest.raises(SettingsError, match="RESOURCE_URI"), TestClient(host(App("a", resource_uri=PUBLIC))):
        pass

    def health(address, **settings):
        # The test client opens no socket, and gives its base URL as the address that was reached.
        with TestClient(host(App("a", **settings)), base_url=f"http://{address}") as client:
            return client.get("/mcp/health", headers={"host": "localhost"})

    refused = health(ADDRESS)
    assert refused.status_code == 403
    assert "OAUTH_REQUIRED=false" in refused.text
    assert health("127.0.0.1").status_code == 200
    assert health(ADDRESS, auth=Auth(required=False)).status_code == 200
    assert health(ADDRESS, auth=Auth(api_keys=KEYS)).status_code == 200
