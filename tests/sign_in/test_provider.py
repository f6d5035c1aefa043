import time
from urllib.parse import urlencode

import jwt
import pytest

from tests.support.sign_in import ADA, ORIGIN, Key, query, way_back


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr("ferrule.auth.key_set.RETRY_SECONDS", 0)
    monkeypatch.setattr("ferrule.sign_in.identity_provider.RETRY_SECONDS", 0)


def refused(page):
    return page.status_code == 403 and way_back(page).keys() == {"error", "error_description", "state", "iss"}


def test_the_provider_sees_none_of_the_clients_values(start):
    visitor = start(provider_scopes="email groups")
    asked = query(visitor.decide(visitor.authorize(scope="refunds")).headers["location"])
    assert asked.pop("scope") == "openid email groups"
    assert asked.pop("redirect_uri") == f"{ORIGIN}/oauth/callback"
    assert len({asked.pop("state"), asked.pop("nonce"), asked.pop("code_challenge")}) == 3
    assert asked == {"response_type": "code", "client_id": "desk", "code_challenge_method": "S256"}


def test_a_bad_id_token_signs_nobody_in(start, provider):
    visitor = start()
    for change in [
        {"iss": provider.issuer + "/"},
        {"aud": "other"},
        {"aud": ["desk", "other"], "azp": "other"},
        {"exp": time.time() - 120},
        {"exp": None},
        {"nonce": "other"},
        {"nonce": None},
        {"sub": None},
        {"sub": ""},
        {"sub": 7},
        {"groups": ["g" * 70_000]},
    ]:
        assert refused(visitor.come_back(ADA | change)), change
    for provider.sign in [
        Key().sign,
        lambda claims: jwt.encode(claims, None, "none"),
        lambda claims: jwt.encode(claims, "k" * 32, "HS256"),
        lambda claims: None,
    ]:
        assert refused(visitor.come_back())


def test_an_answer_from_another_issuer_or_for_another_sign_in_is_refused(start, provider):
    visitor = start()
    for change in [
        {"iss": "https://other.example"},
        {"iss": ""},
        {"code": query(visitor.callback_url())["code"]},
    ]:
        assert refused(visitor.send("GET", "callback?" + urlencode(query(visitor.callback_url()) | change)))
    assert provider.issued == []


def test_a_refusal_at_the_provider_reaches_the_client_without_its_text(start, caplog):
    visitor = start()

    def answer(error):
        values = query(visitor.callback_url()) | {"code": "", "error": error, "error_description": "private"}
        return visitor.send("GET", "callback?" + urlencode(values))

    assert query(answer("access_denied").headers["location"])["error"] == "access_denied"
    page = answer("invalid_scope")
    assert refused(page) and "private" not in page.text
    assert "'invalid_scope', 'private'" in caplog.text


def test_a_wrong_secret_is_named_in_the_log(start, caplog):
    assert refused(start(client_secret="wrong").come_back())
    assert "SIGN_IN_CLIENT_SECRET" in caplog.text


def test_the_secret_goes_in_the_form_if_the_provider_takes_nothing_else(start, provider):
    start().sign_in()
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    start().sign_in()
    assert provider.methods == ["basic", "post"]


@pytest.mark.parametrize("suffix", ["/", "/tenant/v2.0", "/tenant/"])
def test_the_issuer_is_kept_exactly_as_typed(start, provider, suffix, caplog):
    provider.issuer += suffix
    visitor = start()
    assert visitor.caller(visitor.sign_in())["issuer"] == provider.origin + suffix
    assert start(issuer=provider.origin).decide().status_code == 503
    assert f"names the issuer '{provider.issuer}'" in caplog.text


def test_an_endpoint_that_is_not_https_gets_no_browser_and_no_secret(start, provider):
    provider.metadata["authorization_endpoint"] = "javascript:alert(1)"
    assert start().decide().status_code == 503


def test_a_name_that_the_provider_cut_in_half_does_not_stop_a_sign_in(start):
    visitor = start()
    assert visitor.caller(visitor.sign_in(ADA | {"name": "Ada \ud83d"}))["claims"]["name"] == "Ada \ufffd"


def test_the_provider_can_rotate_its_key(start, provider):
    visitor = start()
    visitor.sign_in()
    provider.key = Key()
    assert visitor.caller(visitor.sign_in())["subject"] == "ada"


@pytest.mark.parametrize("part", ["openid-configuration", "keys", "token"])
def test_an_outage_at_the_provider_is_503_and_a_reload_goes_on(start, provider, part):
    visitor = start(replicas=2)
    # The first replica takes the consent, and the second has yet to meet the provider.
    url = visitor.callback_url()
    provider.down = {part}
    page = visitor.send("GET", url)
    assert (page.status_code, page.headers["retry-after"]) == (503, "5")
    provider.down = set()
    visitor.register()
    assert "code" in query(visitor.send("GET", url).headers["location"])


def test_those_signed_in_do_not_need_the_provider(start, provider):
    visitor = start()
    tokens = visitor.sign_in()
    provider.down = {"openid-configuration", "keys", "token"}
    assert start().call(visitor.refresh(tokens).json()).status_code == 200


def test_claims_that_the_id_token_lacks_come_from_user_info(start, provider):
    provider.user_info = ADA
    visitor = start()
    assert visitor.sign_in({"sub": "ada"}, scope="refunds")["scope"] == "refunds"
    assert refused(visitor.come_back({"sub": "someone else"}))
    provider.down = {"userinfo"}
    assert visitor.come_back({"sub": "ada"}).status_code == 503
    assert visitor.come_back(ADA).status_code == 303


def test_one_addresss_verification_does_not_vouch_for_another(start, provider):
    provider.user_info = {"sub": "eve", "email": "eve@other.example", "email_verified": True}
    visitor = start()
    assert refused(visitor.come_back({"sub": "eve", "email": "ada@example.com"}))
    provider.user_info = {"sub": "eve", "email": "ada@example.com"}
    assert refused(visitor.come_back({"sub": "eve", "email_verified": True}))
