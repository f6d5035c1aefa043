import anyio
import pytest
from mcp.shared.auth import OAuthMetadata
from starlette.applications import Starlette

from ferrule import App, Auth, SignIn
from ferrule.errors import SettingsError
from ferrule.settings import load_settings
from tests.support.servers import in_thread
from tests.support.sign_in import ORIGIN, SECRET, query

WELL_KNOWN = "/.well-known/oauth-authorization-server"
SERVER = """
from ferrule import App

app = App("desk")

@app.tool(scopes=["refunds"])
def refund() -> str:
    return "refunded"
"""


def load():
    return load_settings(code={}, flags={}, env_file=None).sign_in


def test_a_client_finds_the_endpoints_from_the_resource(start):
    visitor = start()
    assert visitor.send("GET", "/.well-known/oauth-protected-resource/mcp").json()[
        "authorization_servers"
    ] == [ORIGIN]
    document = visitor.send("GET", WELL_KNOWN).json()
    metadata = OAuthMetadata.model_validate(document)
    assert (document["issuer"], str(metadata.token_endpoint)) == (ORIGIN, f"{ORIGIN}/oauth/token")
    assert metadata.code_challenge_methods_supported == ["S256"]
    assert metadata.client_id_metadata_document_supported
    assert metadata.authorization_response_iss_parameter_supported


def test_a_mounted_app_signs_in_under_its_prefix(app, settings, visit, store_url):
    mounted = App("desk", sign_in=settings(), resource_uri=f"{ORIGIN}/api/v1/mcp", store_url=store_url)
    mounted.include(app)
    parent = Starlette()
    mounted.mount(parent, "/api/v1")
    with in_thread(lambda port: parent) as origin:
        visitor = visit([f"{origin}/api/v1/mcp"], "/api/v1")
        assert visitor.send("GET", f"{WELL_KNOWN}/api/v1").json()["issuer"] == f"{ORIGIN}/api/v1"
        assert visitor.send("GET", WELL_KNOWN).status_code == 404
        assert query(visitor.come_back().headers["location"])["iss"] == f"{ORIGIN}/api/v1"
        assert visitor.caller(visitor.sign_in())["subject"] == "ada"


def test_urls_keep_a_prefix_that_a_proxy_takes_off(start):
    visitor = start(server={"resource_uri": f"{ORIGIN}/desk/mcp"})
    assert visitor.send("GET", f"{WELL_KNOWN}/desk").json()["token_endpoint"] == f"{ORIGIN}/desk/oauth/token"
    assert visitor.register().status_code == 201


def test_api_keys_work_beside_signing_in(start):
    visitor = start(server={"auth": Auth(api_keys="cron:" + "k" * 32)})
    assert visitor.caller({"access_token": "k" * 32})["subject"] == "cron"
    assert visitor.caller(visitor.sign_in())["subject"] == "ada"


def test_sign_ins_outlast_a_rotation_of_the_sealing_keys(start):
    old, new = "o" * 32, "n" * 32
    before, after = start(server={"secret_keys": [old]}), start(server={"secret_keys": [new, old]})
    tokens = before.sign_in()
    assert after.refresh(tokens, client_id=before.client_id).status_code == 200


def test_processes_set_up_by_variables_keep_a_sign_in_through_a_crash(spawn, visit, provider, tmp_path):
    (file := tmp_path / "server.py").write_text(SERVER, encoding="utf-8")
    variables = {
        "RESOURCE_URI": f"{ORIGIN}/mcp",
        "SIGN_IN_ISSUER": provider.issuer,
        "SIGN_IN_CLIENT_ID": "desk",
        "SIGN_IN_CLIENT_SECRET": SECRET,
        "SIGN_IN_ALLOW": "@example.com",
        "SIGN_IN_SCOPES": "refunds for groups=finance",
    }
    first, second = spawn(file, **variables), spawn(file, **variables)
    visitor = visit([first.url, second.url])
    tokens = visitor.sign_in(scope="refunds")
    first.kill()
    survivor = visit([second.url])
    renewed = survivor.refresh(tokens, client_id=visitor.client_id).json()
    assert survivor.call(renewed, "refund").status_code == 200
    log = first.log + second.log
    assert f"{ORIGIN}/oauth/callback" in log
    assert [secret for secret in ("fat_", "frt_", SECRET, "code=", *provider.issued) if secret in log] == []


def test_variables_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("SIGN_IN_ALLOW", " Ada@Example.com,\r\n*@example.org , groups = Support Team,")
    monkeypatch.setenv(
        "SIGN_IN_SCOPES",
        "refunds for groups=finance, bob@example.com;\r\n\r\norders:read  FOR *; refunds for sub=1;",
    )
    assert load().allow == ("ada@example.com", "@example.org", "groups=Support Team")
    assert load().scopes == {"refunds": ("groups=finance", "bob@example.com", "sub=1"), "orders:read": ("*",)}


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SIGN_IN_ALLOW", "example.com"),
        ("SIGN_IN_ALLOW", "ada@example.com bob@example.com"),
        ("SIGN_IN_DENY", "groups="),
        ("SIGN_IN_DENY", "sub=1 sub=2"),
        ("SIGN_IN_DENY", "@*.example.com"),
        ("SIGN_IN_DENY", "@.example.com"),
        ("SIGN_IN_DENY", '"eve@example.com"'),
        ("SIGN_IN_DENY", "'eve@example.com'"),
        ("SIGN_IN_DENY", '["eve@example.com"]'),
        ("SIGN_IN_DENY", "<eve@example.com>"),
        ("SIGN_IN_DENY", "mailto:eve@example.com"),
        ("SIGN_IN_DENY", "eve@example.com."),
        ("SIGN_IN_DENY", "eve@example.com\u200b"),
        ("SIGN_IN_DENY", "eve@example.com;groups=temps"),
        ("SIGN_IN_DENY", "email=example.com"),
        ("SIGN_IN_DENY", '"groups=temps"'),
        ("SIGN_IN_DENY", 'groups="temps"'),
        ("SIGN_IN_DENY", "groups=[temps]"),
        ("SIGN_IN_DENY", "groups=temps;interns"),
        ("SIGN_IN_DENY", "groups!=staff"),
        ("SIGN_IN_SCOPES", "refunds"),
        ("SIGN_IN_SCOPES", "refunds for finance"),
        ("SIGN_IN_SCOPES", "refunds for groups=finance, orders for *"),
        ("SIGN_IN_REDIRECT_SCHEMES", "editor://"),
    ],
)
def test_a_mistyped_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingsError, match=variable):
        load()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"allow": []}, "SIGN_IN_ALLOW"),
        ({"client_id": None}, "SIGN_IN_CLIENT_ID"),
        ({"issuer": "http://provider.example"}, "SIGN_IN_ISSUER"),
        ({"redirect_schemes": ["javascript"]}, "SIGN_IN_REDIRECT_SCHEMES"),
    ],
)
def test_an_unsafe_or_partial_setup_does_not_start(app, settings, change, named):
    with pytest.raises(SettingsError, match=named):
        app.runtime(sign_in=settings(**change))


def test_a_public_address_must_be_https(app, settings):
    async def run():
        async with app.runtime(sign_in=settings(), resource_uri="http://desk.example/mcp").running():
            pass

    with pytest.raises(SettingsError, match="RESOURCE_URI"):
        anyio.run(run)


def test_the_check_reports_the_provider_and_scopes_that_nobody_can_get(app, settings, provider):
    assert anyio.run(app.runtime(sign_in=settings()).guard.check) == []
    provider.down = {"keys"}
    scope, outage = anyio.run(app.runtime(sign_in=settings(scopes={})).guard.check)
    assert "refunds" in scope and "502" in outage


def test_an_empty_group_turns_signing_in_off(app):
    assert app.runtime(sign_in=SignIn()).guard is None
