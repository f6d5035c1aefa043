import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AnyUrl

from ferrule.sign_in import flow, redirects
from tests.support.sign_in import ADA, ORIGIN, REDIRECT, query, way_back


def test_the_page_names_the_client_the_destination_and_the_scopes(start, provider):
    page = start().authorize(scope="refunds offline_access")
    for shown in (
        "Notes",
        ">127.0.0.1 (this device)<",
        REDIRECT,
        "<li>refunds</li>",
        "program on your device",
        "openid, email",
    ):
        assert shown in page.text
    assert "offline_access" not in page.text
    assert page.headers["x-frame-options"] == "DENY"
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert page.headers["cache-control"] == "no-store"


def test_a_name_is_one_short_visible_line_of_text(start):
    visitor = start()
    visitor.register(client_name="<b>\u202eA\x00\r\nB</b>" + "x" * 500)
    assert '"client">&lt;b&gt;A B&lt;/b&gt;' + "x" * 69 + "…<" in visitor.authorize().text


def test_cookies_are_tied_to_the_host_and_hidden_from_scripts(start):
    visitor = start()
    page = visitor.authorize()
    assert list(visitor.cookies) == ["__Host-ferrule-browser"]
    for response in (page, visitor.decide(page)):
        cookie = response.headers["set-cookie"]
        assert cookie.startswith("__Host-")
        assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/"} <= set(cookie.split("; "))


def test_denying_tells_the_client_and_never_reaches_the_provider(start):
    location = start().decide(decision="deny").headers["location"]
    assert location.startswith(REDIRECT + "?")
    assert query(location).items() >= {"error": "access_denied", "state": "a b&c=é", "iss": ORIGIN}.items()


def test_a_form_from_another_browser_is_refused(start, visit):
    first = start()
    page, second = first.authorize(), visit(first.urls)
    assert second.decide(page).status_code == 403
    second.authorize()
    assert second.decide(page).status_code == 403
    assert first.decide(page).status_code == 303


@pytest.mark.parametrize(
    "headers", [{"origin": "https://other.example"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}]
)
def test_a_form_from_another_site_is_refused(start, headers):
    assert start().decide(headers=headers).status_code == 403


def test_a_link_to_the_provider_does_not_carry_consent_to_another_browser(start, visit, provider):
    approver = start()
    link = approver.decide().headers["location"]
    victim = visit(approver.urls)
    victim.decide()
    response = victim.send("GET", provider.approve(link, ADA))
    assert (response.status_code, way_back(response)) == (403, None)
    assert provider.issued == []


def test_approving_one_client_does_not_approve_another(start, visit, provider):
    visitor = start()
    other = visit(visitor.urls)
    link = other.decide().headers["location"]
    visitor.decide()
    approval = list(visitor.cookies.values())[-1]
    visitor.cookies["__Host-ferrule-approval-" + query(link)["state"]] = approval
    assert visitor.send("GET", provider.approve(link, ADA)).status_code == 403


def test_an_approval_works_once_even_if_its_cookie_is_kept(start, provider):
    visitor = start(replicas=2)
    link = visitor.decide().headers["location"]
    kept = dict(visitor.cookies)
    assert visitor.send("GET", provider.approve(link, ADA)).status_code == 303
    assert list(visitor.cookies) == ["__Host-ferrule-browser"]
    visitor.cookies = kept
    assert visitor.send("GET", provider.approve(link, ADA)).status_code == 403


def test_a_page_and_an_approval_expire(start, monkeypatch):
    visitor = start()
    page = visitor.authorize()
    monkeypatch.setattr(flow, "STEP_SECONDS", -1)
    assert (
        visitor.send(
            "GET", visitor.provider.approve(visitor.decide(page).headers["location"], ADA)
        ).status_code
        == 403
    )
    assert visitor.decide().status_code == 403


def test_sign_ins_in_several_tabs_work_and_abandoned_ones_do_not_pile_up(start):
    visitor = start()
    urls = [visitor.callback_url() for _ in range(5)]
    assert [visitor.send("GET", url).status_code for url in urls] == [403, 403, 303, 303, 303]


def test_the_longest_state_and_redirect_fit_in_a_cookie(start):
    visitor, uri, state = start(), "https://notes.example/".ljust(512, "x"), "s" * 1500
    visitor.register(redirect_uris=[uri])
    url = visitor.callback_url(redirect_uri=uri, state=state, scope="refunds orders:read")
    assert max(len(name + value) for name, value in visitor.cookies.items()) <= 4096
    assert query(visitor.send("GET", url).headers["location"])["state"] == state


def test_a_bad_request_goes_back_to_a_loopback_client_with_the_issuer(start):
    visitor = start()
    for change, error in [
        ({"code_challenge": None}, "invalid_request"),
        ({"code_challenge": "short"}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"code_challenge_method": None}, "invalid_request"),
        ({"response_type": "token"}, "unsupported_response_type"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"resource": ORIGIN + "/mcp#x"}, "invalid_target"),
        ({"state": "s" * 1501}, "invalid_request"),
        ({"state": "é" * 1000}, "invalid_request"),
    ]:
        answer = query(visitor.authorize(**change).headers["location"])
        assert (answer["error"], answer["iss"]) == (error, ORIGIN), change


def test_a_bad_request_is_no_open_redirect(start):
    visitor = start()
    visitor.register(redirect_uris=["https://notes.example/cb"])
    page = visitor.authorize(redirect_uri=None, response_type="token")
    assert (page.status_code, page.headers.get("location")) == (400, None)
    assert way_back(page)["error"] == "unsupported_response_type"


def test_an_unknown_client_or_redirect_leads_nowhere(start):
    visitor = start()
    visitor.register(redirect_uris=[REDIRECT, "https://notes.example/cb"])
    for change in [
        {"client_id": "nobody"},
        {"client_id": visitor.client_id[:-8] + "é" * 8},
        {"client_id": None},
        {"client_id": [visitor.client_id] * 2},
        {"redirect_uri": None},
        {"redirect_uri": REDIRECT + "/more"},
        {"redirect_uri": REDIRECT + "?x=1"},
        {"redirect_uri": "http://localhost:7000/done"},
        {"redirect_uri": "http://127.0.0.1:7000@other.example/done"},
        {"redirect_uri": "https://notes.example:8443/cb"},
        {"redirect_uri": "https://notes.example/cb/"},
    ]:
        page = visitor.authorize(**change)
        assert (page.status_code, page.headers.get("location"), way_back(page)) == (400, None, None), change


def test_a_loopback_redirect_may_use_any_port_and_keeps_its_query(start):
    visitor = start()
    for host in ("127.0.0.1", "localhost", "[::1]"):
        visitor.register(redirect_uris=[f"http://{host}/done?app=a%20b"])
        uri = f"http://{host}:53124/done?app=a%20b"
        location = visitor.come_back(redirect_uri=uri).headers["location"]
        assert location.startswith(uri + "&code=")
        assert visitor.redeem(query(location)["code"], redirect_uri=uri).status_code == 200


def test_the_resource_may_be_absent_or_spelled_loosely(start):
    visitor = start()
    for resource in (None, "HTTPS://Desk.Example:443/mcp/", [ORIGIN + "/mcp"] * 2):
        assert visitor.authorize(resource=resource).status_code == 200


@given(
    st.sampled_from(["https://a.example", "http://localhost", "https:"]),
    st.text("ab.:/@\\?#%2[]\t ", max_size=10),
)
def test_the_host_shown_is_where_a_browser_goes(start_of_uri, rest):
    uri = start_of_uri + rest
    if redirects.is_usable(uri, ()):
        try:
            host = AnyUrl(uri).host
        except ValueError:
            return
        assert redirects.destination(uri)[0] == host


def test_strangers_write_nothing_to_the_store(start, store_url):
    visitor = start(server={"secret_keys": "k" * 32})
    visitor.sign_in()

    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database:
        before = list(database.iterdump())
        for _ in range(5):
            visitor.register()
            visitor.decide()
            assert visitor.come_back({**ADA, "email": "eve@other.example"}).status_code == 403
            assert visitor.redeem("guess").status_code == 400
            assert visitor.refresh({"refresh_token": f"frt_{'a' * 43}.{'b' * 43}"}).status_code == 400
        assert list(database.iterdump()) == before
