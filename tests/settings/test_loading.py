import traceback
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.errors import SettingsError
from ferrule.settings import Auth, load_settings

KEY = "k" * 32


@pytest.fixture
def load(monkeypatch, tmp_path):
    """`load(code=, flags=, file=, **environment)`"""

    def load(code=None, flags=None, file=None, **environment):
        path = tmp_path / ".env"
        path.unlink(missing_ok=True)
        if file is not None:
            path.write_bytes(file.encode() if isinstance(file, str) else file)
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            return load_settings(code=code or {}, flags=flags or {}, env_file=path)

    return load


def test_a_flag_beats_the_environment_which_beats_the_file_which_beats_code(load):
    code = {"port": 1}
    assert load(code, {"port": 0}, "PORT=2", PORT="3").port == 0
    assert load(code, {"port": None}, "PORT=2", PORT="3").port == 3
    assert load(code, {}, "PORT=2", PORT=" ").port == 2
    assert load(code, {}, "PORT=2\nPORT=").port == 1
    assert load().port == 3000


def test_values_are_read_as_people_type_them(load):
    settings = load(
        MCP_TRANSPORT_TYPE=" HTTP ",
        ENABLE_CORS="False\r",
        MCP_ALLOWED_HOSTS="a.example, b.example,",
        MCP_PATH="/api/mcp/",
    )
    assert (settings.transport, settings.enable_cors, settings.path) == ("http", False, "/api/mcp")
    assert settings.allowed_hosts == ("a.example", "b.example")


@pytest.mark.parametrize(
    "file",
    [
        "\ufeffPORT=81\r\nOTHER=1\r\n",
        "OTHER=1\rPORT=81\r",
        "\n\n# PORT=1\n  PORT = 81  # ours\n",
        "export PORT=81",
        'PORT="81"',
        "PORT=' 81 '",
        "port=81",
        "PORT=80\nPORT=81",
        "source other.sh\nPORT=81",
    ],
)
def test_the_file_is_read_as_people_save_it(load, file):
    assert load(file=file).port == 81


@pytest.mark.parametrize("quote", ["", '"', "'"])
def test_a_secret_in_the_file_is_kept_as_typed(load, quote):
    secret = "postgresql://me:pa$$word${HOME}#1=@db/app"
    assert load(file=f"MCP_STORE_URL={quote}{secret}{quote}").store_url.get_secret_value() == secret


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("PORT=81".encode("utf-16"), "looks like UTF-16. Save it as UTF-8"),
        ("PORT=81".encode("utf-16-be"), "looks like UTF-16"),
        ("PORT=81\n# caf\u00e9".encode("cp1252"), "Line 2 of .* is not UTF-8"),
        ('A=1\n\n\nMCP_STORE_URL="hunter2', "Line 4 of .* Write it as MCP_STORE_URL=value"),
        ("PORT: 81", "Line 1 of .* PORT=value"),
        ("PORT:81", "Line 1 of .* PORT=value"),
        ("set PORT=81", "Line 1 of .* PORT=value"),
        ("PORT=eighty", r"PORT in .*\.env is 'eighty'"),
        pytest.param("#" * 2_000_000, "over the limit", id="huge"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(load, file, message):
    with pytest.raises(SettingsError, match=message) as caught:
        load(file=file)
    assert "hunter2" not in str(caught.value)


def test_a_folder_called_env_is_not_settings(tmp_path):
    (tmp_path / ".env").mkdir()
    assert load_settings(code={}, flags={}, env_file=tmp_path / ".env").port == 3000


@given(
    st.lists(st.sampled_from([b"PORT", b"HOST", b"=", b"1", b"\n", b'"', b" ", b"#"]) | st.binary(max_size=2))
)
def test_any_file_gives_settings_or_a_message_that_names_it(load, parts):
    try:
        assert 0 <= load(file=b"".join(parts)).port <= 65535
    except SettingsError as error:
        assert ".env" in str(error)


@pytest.mark.parametrize(
    ("typed", "host"),
    [("0.0.0.0", "0.0.0.0"), ("[::1]", "::1"), (" LocalHost", "localhost"), ("my-laptop.local", "127.0.0.2")],
)
def test_host_counts_only_as_an_address_or_localhost(load, typed, host):
    assert load(file="HOST=127.0.0.2", HOST=typed).host == host


@pytest.mark.parametrize(
    ("era", "spellings"),
    [
        ("auto", ["auto", "both", "dual", "Dual-Spec"]),
        ("modern", ["modern", " LATEST ", "2026", "2026-07-28"]),
        ("legacy", ["legacy", "2025", "2025-06-18", "2025-11-25"]),
    ],
)
def test_era_spellings(load, caplog, era, spellings):
    for word in spellings:
        assert (
            load(MCP_PROTOCOL_VERSION=word).protocol_era == load({"protocol_era": word}).protocol_era == era
        )
    assert not caplog.records


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ({}, ("auto", "default")),
        ({"code": {"protocol_era": 2025}}, ("legacy", "config")),
        ({"code": {"protocol_era": "legacy"}, "NITRO_MCP_PROTOCOL_VERSION": "2026"}, ("modern", "env")),
        ({"MCP_PROTOCOL_VERSION": "2025", "NITRO_MCP_PROTOCOL_VERSION": "2026"}, ("legacy", "env")),
        ({"file": "MCP_PROTOCOL_VERSION=2025", "NITRO_MCP_PROTOCOL_VERSION": "2026"}, ("modern", "env")),
        ({"MCP_STATELESS": " True", "MCP_PROTOCOL_VERSION": "2025"}, ("modern", "mcp_stateless")),
        ({"file": "MCP_STATELESS=0", "MCP_PROTOCOL_VERSION": "2026"}, ("legacy", "mcp_stateless")),
        ({"MCP_STATELESS": "", "MCP_PROTOCOL_VERSION": "2025"}, ("legacy", "env")),
        ({"flags": {"protocol_era": "auto"}, "MCP_STATELESS": "true"}, ("auto", "config")),
    ],
)
def test_era_precedence_and_source(load, given, chosen):
    settings = load(**given)
    assert (settings.protocol_era, settings.era_source) == chosen


def test_an_unknown_era_is_auto_with_a_warning_that_names_it(load, caplog):
    assert load({"protocol_era": "legacy"}, MCP_PROTOCOL_VERSION="modren").protocol_era == "auto"
    assert "MCP_PROTOCOL_VERSION in the environment is 'modren'" in caplog.text


def test_a_mistyped_variable_gets_a_warning(load, caplog):
    assert load(MCP_STORE_ULR="hunter2", MCP_TIMEOUT="5").store_url is None
    assert caplog.messages == [
        "MCP_STORE_ULR in the environment is not a setting. Did you mean MCP_STORE_URL?"
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"PORT": "70000"}, "PORT in the environment is '70000'. It takes a port from 0 to 65535."),
        ({"MCP_STATELESS": "maybe"}, "MCP_STATELESS in the environment is 'maybe'. It takes true or false."),
        ({"MCP_LEASE_SECONDS": "nan"}, "MCP_LEASE_SECONDS in the environment is 'nan'. It takes a number"),
        ({"RESOURCE_URI": "example.com/mcp"}, "It takes an http or https URL."),
        ({"RESOURCE_URI": "https://example.com/mcp#a"}, "fragment"),
        ({"OAUTH_REQUIRED": "sure"}, "OAUTH_REQUIRED in the environment is 'sure'"),
        ({"flags": {"transport": "sse"}}, "transport is 'sse'. It takes stdio, http or dual."),
        ({"flags": {"host": ""}}, "host is ''"),
        ({"code": {"auth": True}}, "It takes Auth(...)."),
        ({"code": {"protocol_ear": "auto"}}, "called 'protocol_ear'. Did you mean protocol_era?"),
        ({"flags": {"MCP_STORE_URL": "memory://"}}, "Did you mean store_url?"),
        ({"code": {"jwks_uri": "x"}}, "Did you mean auth=Auth(jwks_uri=...)?"),
    ],
)
def test_a_bad_setting_is_named_with_what_it_takes(load, given, message):
    with pytest.raises(SettingsError) as caught:
        load(**given)
    assert message in str(caught.value)


def test_a_typo_in_a_group_gets_the_nearest_name():
    with pytest.raises(SettingsError, match="Did you mean audience"):
        Auth(audiense="x")


def test_every_bad_value_is_reported_and_no_secret_is(load):
    secret = "hunter2"
    with pytest.raises(SettingsError) as caught:
        load(
            MCP_SECRET_KEYS=f"{KEY},{secret}",
            MCP_TOKEN_SECRET=secret,
            RESOURCE_URI=f"https://me:{secret}@a/mcp",
        )
    named = {line.split()[0] for line in str(caught.value).splitlines()}
    assert named == {"MCP_SECRET_KEYS", "MCP_TOKEN_SECRET", "RESOURCE_URI"}
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert KEY not in repr(load(MCP_SECRET_KEYS=KEY, MCP_STORE_URL=f"postgresql://me:{KEY}@db/app"))


def test_a_group_in_code_merges_with_variables_and_a_flag_replaces_it(load):
    code = {"auth": Auth(issuer="from code", audience="api")}
    merged = load(code, TOKEN_ISSUER="from the environment").auth
    assert (merged.issuer, merged.audience) == ("from the environment", ("api",))
    assert not load(code, {"auth": Auth()}, TOKEN_ISSUER="from the environment").auth.active
    assert not load().sign_in.active


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("MCP_TENNANT_CLAIM", "MCP_TENANT_CLAIM"),
        ("MCP_RATE_LIMITS", "MCP_RATE_LIMIT"),
        ("MCP_API_KEY", "MCP_API_KEYS"),
        ("MPC_API_KEYS", "MCP_API_KEYS"),
        ("SIGNIN_ISSUER", "SIGN_IN_ISSUER"),
        ("SIGN_IN_DENNY", "SIGN_IN_DENY"),
    ],
)
def test_a_misspelt_auth_variable_stops_start_up(load, typed, meant):
    for source in ({typed: "hunter2"}, {"file": f"{typed.lower()}=hunter2"}):
        with pytest.raises(SettingsError, match=f"Did you mean {meant}") as raised:
            load(**source)
        assert "hunter2" not in str(raised.value)
    with pytest.raises(SettingsError, match=f"Write it as {meant}=value"):
        load(file=f"{typed}: hunter2")


def test_another_programs_variable_may_resemble_an_auth_setting(load):
    theirs = {"MCP_API_KEY": "theirs"}
    assert load(file="MCP_API_KEYS=", **theirs).auth.api_keys is None
    assert load(MCP_API_KEYS="ours", **theirs).auth.api_keys.get_secret_value() == "ours"
    assert load({"auth": Auth(api_keys="ours")}, **theirs).auth.api_keys.get_secret_value() == "ours"
    assert not load(TOKEN_ISSUERS="theirs", JWKS_URL="theirs").auth.active


def test_the_log_level_has_a_synonym(load):
    assert load(NITROSTACK_LOG_LEVEL=" DEBUG").log_level == "debug"
    assert load({"log_level": "error"}, file="nitrostack_log_level=debug").log_level == "debug"
    assert load(NITROSTACK_LOG_LEVEL="debug", MCP_LOG_LEVEL="error").log_level == "error"
    assert load(file="MCP_LOG_LEVEL=error", NITROSTACK_LOG_LEVEL="debug").log_level == "debug"
    with pytest.raises(SettingsError, match="NITROSTACK_LOG_LEVEL in the environment is 'loud'"):
        load(NITROSTACK_LOG_LEVEL="loud")


def test_a_relative_store_in_the_file_lies_beside_the_file(load, tmp_path):
    def url(**given):
        return unquote(load(**given).store_url.get_secret_value())

    assert url(file="MCP_STORE_URL=sqlite:///my store.db") == f"sqlite:///{tmp_path / 'my store.db'}"
    for same in (f"sqlite:///{tmp_path.parent / 'a.db'}", "sqlite:///:memory:", "postgresql://db/shop"):
        assert url(file=f"MCP_STORE_URL={same}") == same
    assert url(MCP_STORE_URL="sqlite:///store.db") == "sqlite:///store.db"
