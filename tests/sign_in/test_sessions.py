"""The browser session of Ferrule's own pages."""

import json
import re
import subprocess
import sys
import time

import pytest

from ferrule import Auth
from tests.support.sign_in import ADA, ORIGIN, query
from tests.support.wire import eventually


def open_session(visitor, user=ADA):
    to_provider = visitor.send("GET", visitor.send("GET", "/me?a=1").headers["location"])
    return visitor.send("GET", visitor.provider.approve(to_provider.headers["location"], user))


def who(visitor):
    page = visitor.send("GET", "/me")
    return json.loads(re.search("<pre>(.*)</pre>", page.text)[1]) if page.status_code == 200 else None


def test_a_session_is_the_same_caller_as_the_users_token_on_every_replica(start):
    visitor, user = start(replicas=2, server={"auth": Auth(tenant_claim="org")}), ADA | {"org": "acme"}
    back = open_session(visitor, user)
    assert back.headers["location"] == f"{ORIGIN}/me?a=1"
    [cookie] = [line for line in back.headers.get_list("set-cookie") if "session" in line]
    assert all(part in cookie for part in ("__Host-", "HttpOnly", "Secure", "SameSite=lax"))
    caller = visitor.caller(visitor.sign_in(user))
    expected = {name: caller[name] for name in ("issuer", "subject", "tenant", "scopes")}
    assert who(visitor) == who(visitor) == expected


def test_the_rules_apply_and_a_cookie_is_no_token(start):
    visitor = start()
    assert open_session(visitor, ADA | {"email": "eve@other.example"}).status_code == 403
    assert who(visitor) is None
    open_session(visitor)
    [(name, secret)] = [pair for pair in visitor.cookies.items() if "session" in pair[0]]
    tokens = visitor.sign_in()
    assert visitor.refresh({"refresh_token": f"frt_{secret}.{secret}"}).status_code == 400
    assert who(visitor)
    visitor.cookies[name] = tokens["refresh_token"][4:47]
    assert who(visitor) is None


def test_a_session_ends_with_the_account(start, provider):
    provider.refresh_tokens = {}
    visitor = start(access_token_seconds=1)
    open_session(visitor)
    provider.accounts["ada"] = None
    time.sleep(1)
    assert who(visitor) is None


@pytest.mark.parametrize("preset", ["entra", "auth0", "okta"])
def test_a_session_ends_with_the_account_where_a_refresh_token_must_be_asked_for(start, provider, preset):
    provider.metadata = {"scopes_supported": ["openid", "offline_access"]}
    visitor = start(provider=preset, access_token_seconds=1)
    url = visitor.send("GET", "sign-in").headers["location"]
    provider.refresh_tokens = {} if "offline_access" in query(url)["scope"] else None
    assert visitor.send("GET", provider.approve(url, ADA)).status_code == 303
    provider.accounts["ada"] = None
    eventually(lambda: who(visitor) is None)
    assert "prompt" not in query(url)


@pytest.mark.parametrize(
    "path", ["//other.example", "/\\other.example", "@other.example", "/a\r\nb", "https://x"]
)
def test_a_sign_in_returns_only_to_a_path_here(start, path):
    assert start().send("GET", "sign-in", params={"next": path}).status_code == 400


def test_only_our_own_form_signs_out(start):
    visitor = start()
    open_session(visitor)
    token = re.search('value="(.*?)"', visitor.send("GET", "/me").text)[1]
    for form, headers in [
        ({}, {}),
        ({"form_token": "é"}, {}),
        ({"form_token": token}, {"origin": "https://x.example"}),
    ]:
        assert visitor.send("POST", "sign-out", headers, data=form).status_code == 403
    kept = dict(visitor.cookies)
    assert "You are signed out" in visitor.send("POST", "sign-out", data={"form_token": token}).text
    visitor.cookies = kept
    assert who(visitor) is None


def test_templates_are_not_imported_until_a_page_is_shown():
    settings = "ferrule.SignIn(provider='github', client_id='a', allow='*')"
    code = (
        f"import sys, ferrule; ferrule.App('a').replica(sign_in={settings}); print('jinja2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
