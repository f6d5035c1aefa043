"""Each provider's preset, with tokens of the shapes that its documentation gives."""

import httpx2
import pytest

from ferrule import Auth
from ferrule.auth.presets import preset_for
from ferrule.errors import SettingsError
from tests.support.issuer import AUDIENCE, bearer

USER = {"aud": "6e74", "azp": "app", "tid": "t-1", "scope": None, "scp": "refunds"}
GUEST = USER | {"idp": "https://sts.windows.net/t-2/"}
APP = USER | {"scp": None}
POOL = {"aud": None, "token_use": "access", "client_id": "6e74"}


@pytest.mark.parametrize(
    ("issuer", "name"),
    [
        ("https://acme.eu.auth0.com/", "Auth0"),
        ("https://login.microsoftonline.com/t-1/v2.0", "Entra"),
        ("https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_x", "Cognito"),
        ("https://Acme.okta.com/oauth2/default", "Okta"),
        ("https://id.example.com/realms/staff", "Keycloak"),
        ("https://accounts.google.com", "Google"),
        ("https://github.com", "GitHub"),
        ("https://acme.auth0.com.example.com/", "Preset"),
    ],
)
def test_the_issuer_selects_a_preset_unless_a_setting_does(issuer, name):
    assert [type(preset_for(given, issuer)).__name__ for given in (None, "generic")] == [name, "Preset"]


@pytest.mark.parametrize(
    ("provider", "cases"),
    [
        (
            "auth0",
            [
                ({"scope": "refunds admin"}, []),
                ({"scope": "refunds admin", "permissions": ["refunds", "books"]}, ["refunds"]),
                ({"scope": "refunds", "sub": "robot@clients", "azp": "robot"}, ["refunds"]),
            ],
        ),
        (
            "entra",
            [
                (USER, ["refunds"]),
                (APP, None),
                (APP | {"roles": ["books"]}, ["books"]),
                (APP | {"roles": ["books"], "azp": None}, None),
                (GUEST, None),
                (GUEST | {"roles": ["Auditor"]}, ["refunds"]),
            ],
        ),
        (
            "cognito",
            [
                (
                    POOL | {"scope": f"{AUDIENCE}/refunds other/books"},
                    [f"{AUDIENCE}/refunds", "other/books", "refunds"],
                ),
                (POOL | {"client_id": "another"}, None),
            ],
        ),
    ],
)
def test_the_scopes_that_a_token_really_gives(protect, issuer, whoami, provider, cases):
    url = protect(provider=provider, audience=() if provider == "auth0" else "6e74")
    for claims, scopes in cases:
        answer = whoami(url, issuer.token(**claims)).json()
        assert (answer["result"]["structuredContent"]["scopes"] if "result" in answer else None) == scopes, (
            claims
        )


def test_entras_clients_are_told_the_long_names(protect, issuer, connect):
    url = protect(provider="entra", audience="6e74", scope_prefix="api://6e74")
    metadata = httpx2.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"), trust_env=False)
    assert "api://6e74/refunds" in metadata.json()["scopes_supported"]
    refused = connect(url).post(
        "tools/call", {"name": "refund"}, bearer(issuer.token(**USER | {"scp": "read"}))
    )
    assert 'scope="api://6e74/refunds"' in refused.headers["www-authenticate"]


def test_an_auth0_user_steps_up_only_to_a_permission_that_they_have(protect, issuer, connect):
    wire = connect(protect(provider="auth0"))
    has, lacks = (
        wire.post("tools/call", {"name": "refund"}, bearer(issuer.token(permissions=given)))
        for given in (["refunds"], [])
    )
    assert (has.status_code, lacks.status_code) == (403, 200)
    assert "does not have the scope refunds" in lacks.json()["error"]["message"]


@pytest.mark.parametrize(
    ("auth", "fix"),
    [
        ({"server_url": "https://login.microsoftonline.com/t-1/v2.0"}, "TOKEN_AUDIENCE"),
        ({"server_url": "https://acme.okta.com"}, "oauth2"),
        ({"server_url": "https://id.example.com/realms/staff", "audience": "account"}, "Audience mapper"),
        ({"server_url": "https://accounts.google.com"}, "SIGN_IN_PROVIDER=google"),
        ({"server_url": "https://github.com"}, "SIGN_IN_PROVIDER=github"),
    ],
)
def test_a_set_up_that_is_open_or_cannot_work_does_not_start(desk, auth, fix):
    with pytest.raises(SettingsError, match=fix):
        desk.runtime(auth=Auth(**auth))
