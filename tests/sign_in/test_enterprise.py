"""Enterprise-managed authorization, with the official client's grant and on the wire."""

import secrets
import time

import httpx2
import jwt
import pytest
from mcp import Client
from mcp.client.auth.extensions.identity_assertion import IdentityAssertionOAuthProvider
from mcp.client.streamable_http import streamable_http_client

from tests.support.sign_in import ORIGIN, Key, given, outcome
from tests.support.wallet import Wallet

GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"
REGISTRATION = {"grant_types": [GRANT], "token_endpoint_auth_method": "client_secret_post"}


def assertion(provider, client, key=None, typ="oauth-id-jag+jwt", **changes):
    claims = {
        "jti": secrets.token_hex(8),
        "iss": provider.issuer,
        "sub": "ada",
        "email": "ada@example.com",
        "groups": ["finance"],
        "aud": ORIGIN,
        "resource": f"{ORIGIN}/mcp",
        "client_id": client,
        "exp": int(time.time()) + 300,
        "scope": "refunds",
    }
    key = key or provider.key
    return jwt.encode(given(claims | changes), key.private, "ES256", {"kid": key.id, "typ": typ})


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore:.*IdentityAssertionOAuthProvider")
async def test_the_official_client_gets_a_token_with_no_browser(app, serve, settings, provider):
    url = serve(app, sign_in=settings())
    origin = url.removesuffix("/mcp")
    async with httpx2.AsyncClient(trust_env=False) as http:
        client = (await http.post(f"{origin}/oauth/register", json=REGISTRATION)).json()
        metadata = (await http.get(f"{origin}/.well-known/oauth-authorization-server")).json()
    assert metadata["authorization_grant_profiles_supported"] == [
        "urn:ietf:params:oauth:grant-profile:id-jag"
    ]

    async def fetch(audience, resource):
        return assertion(provider, client["client_id"], aud=audience, resource=resource)

    auth = IdentityAssertionOAuthProvider(
        url, Wallet(), client["client_id"], client["client_secret"], origin, fetch
    )
    async with (
        httpx2.AsyncClient(auth=auth, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http)) as mcp,
    ):
        assert (await mcp.call_tool("refund")).content[0].text == "refunded"


def test_an_assertion_gives_only_what_it_the_request_and_the_rules_all_allow(start, provider):
    visitor = start(replicas=2)
    secret = visitor.register(**REGISTRATION).json()["client_secret"]

    def redeem(text=None, form=(), **changes):
        text = text or assertion(provider, visitor.client_id, **changes)
        return visitor.post(
            "token", **{"grant_type": GRANT, "assertion": text, "client_secret": secret, **dict(form)}
        )

    tokens = redeem(used := assertion(provider, visitor.client_id)).json()
    assert (visitor.caller(tokens)["scopes"], "refresh_token" in tokens) == (["refunds"], False)
    assert redeem(groups=[], scope="refunds orders:read admin").json()["scope"] == "orders:read"
    assert redeem(form={"scope": "orders:read"}).json()["scope"] == ""
    for changes in [
        {"text": used},
        {"text": "not a token"},
        {"typ": "JWT"},
        {"key": Key()},
        {"aud": "desk"},
        {"iss": "https://other.example"},
        {"client_id": "another"},
        {"exp": int(time.time()) - 300},
        {"exp": int(time.time()) + 86_400},
        {"jti": None},
        {"email": "eve@other.example"},
        {"email_verified": False},
    ]:
        assert outcome(redeem(**changes)) == (400, "invalid_grant"), changes
    assert outcome(redeem(resource="https://other.example/mcp")) == (400, "invalid_target")
    assert outcome(redeem(form={"client_secret": "wrong"})) == (401, "invalid_client")
    visitor.register()
    assert outcome(redeem()) == (400, "unauthorized_client")
