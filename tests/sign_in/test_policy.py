import pytest

from ferrule import Auth, SignIn
from ferrule.sign_in.policy import AccessRules
from tests.support.sign_in import ADA, BOB, way_back

ENTRA, GOOGLE = "https://login.microsoftonline.com/t-1/v2.0", "https://accounts.google.com"


@pytest.mark.parametrize(
    ("rule", "claims", "admitted"),
    [
        ("*", {"email": None}, True),
        (" Ada@Example.com ", {"email": "ADA@example.com"}, True),
        ("ada@example.com", {"email": "nada@example.com"}, False),
        ("ada@example.com", {"email_verified": False}, False),
        ("ada@example.com", {"email_verified": "false"}, False),
        ("ada@example.com", {"email_verified": None}, False),
        ("ada@example.com", {"email_verified": "true"}, True),
        ("email=ada@example.com", {"email_verified": False}, False),
        ("kim@example.com", {"email": "\u212aim@example.com"}, False),
        ("*@example.com", {}, True),
        ("@example.com", {"email": "zoë@Example.com"}, True),
        ("@kim.example", {"email": "ada@\u212aim.example"}, False),
        ("o'hara+mcp@example.com", {"email": "O'Hara+mcp@example.com"}, True),
        ("cognito:groups=[EU] Ops' team", {"cognito:groups": ["[EU] Ops' team"]}, True),
        ("@example.com", {"email": "ada@notexample.com"}, False),
        ("@example.com", {"email": "ada@sub.example.com"}, False),
        ("@example.com", {"email": "ada@example.com.other.example"}, False),
        ("groups = Support Team", {"groups": ["x", "Support Team"]}, True),
        ("groups=fin", {"groups": "finance"}, False),
        ("groups=Finance", {}, False),
        ("hd=None", {}, False),
        ("staff=true", {"staff": True}, True),
        ("realm_access.roles=admin", {"realm_access": {"roles": ["admin"]}}, True),
        ("https://example.com/roles=admin", {"https://example.com/roles": ["admin"]}, True),
    ],
)
def test_what_a_rule_matches(rule, claims, admitted):
    assert (AccessRules(SignIn(allow=rule), Auth()).objection(ADA | claims) is None) is admitted


@pytest.mark.parametrize(
    ("rule", "email"),
    [
        ("@example.com", "zoë@example.com"),
        ("zoë@example.com", "ZOË@example.com"),
        ("@bücher.example", "eve@bücher.example"),
        ("Email=Eve@example.com", "eve@example.com"),
        ("email=*@example.com", "eve@example.com"),
    ],
)
def test_a_denied_address_stays_out_however_it_is_spelled(start, rule, email):
    visitor = start(allow="*", deny=rule)
    assert visitor.come_back(ADA | {"email": email, "email_verified": False}).status_code == 403
    assert visitor.come_back(BOB | {"email": "bob@other.example"}).status_code == 303


@pytest.mark.parametrize(
    ("rule", "missing"), [("groups=contractors", "groups"), ("eve@example.com", "email"), ("a.b=c", "a")]
)
def test_a_deny_rule_on_a_claim_that_was_not_sent_keeps_the_user_out(start, caplog, rule, missing):
    visitor, user = start(allow="*", deny=rule), ADA | {"a": {"b": "d"}}
    assert visitor.come_back(user).status_code == 303
    assert [visitor.come_back(user | {missing: gone}).status_code for gone in (None, "")] == [403, 403]
    assert f"the rule {rule} in SIGN_IN_DENY cannot be checked" in caplog.text


def test_an_account_that_no_rule_allows_is_told_so_and_the_log_says_why(start, caplog):
    visitor = start()
    for change, why in [
        ({"email": "eve@other.example"}, "SIGN_IN_ALLOW"),
        ({"email_verified": False}, "not verified"),
    ]:
        page = visitor.come_back(ADA | change)
        assert (page.status_code, way_back(page)["error"]) == (403, "access_denied")
        assert "This account may not use refund-desk" in page.text
        assert why in caplog.text


def test_a_scope_needs_a_rule_and_a_client_that_names_none_asks_for_all(start):
    visitor = start()
    for user, asked, granted in [
        (ADA, "refunds orders:read admin", "orders:read refunds"),
        (ADA, None, "orders:read refunds"),
        (ADA, "openid offline_access", "orders:read refunds"),
        (ADA, "orders:read", "orders:read"),
        (BOB, "refunds orders:read", "orders:read"),
    ]:
        assert visitor.sign_in(user, scope=asked)["scope"] == granted


def test_only_a_user_who_can_get_a_scope_is_sent_to_the_browser_for_it(start):
    visitor = start()
    ada, bob = (visitor.call(visitor.sign_in(user, scope="orders:read"), "refund") for user in (ADA, BOB))
    assert (ada.status_code, "insufficient_scope" in ada.headers["www-authenticate"]) == (403, True)
    assert (bob.status_code, "www-authenticate" in bob.headers) == (200, False)
    assert "This account does not have the scope refunds" in bob.json()["error"]["message"]


def test_a_hidden_tools_scope_is_given_but_never_named(app, start):
    app.tool(lambda: "wiped", name="wipe", scopes=["wipe"], visible=lambda caller: "wipe" in caller.scopes)
    visitor = start(scopes={"refunds": "*", "wipe": "sub=ada"})
    for document in ("oauth-protected-resource/mcp", "oauth-authorization-server"):
        assert visitor.send("GET", f"/.well-known/{document}").json()["scopes_supported"] == ["refunds"]
    page = visitor.authorize(scope="refunds").text
    assert "wipe" not in page and "any other permission" in page
    assert visitor.text(visitor.sign_in(scope="refunds"), "wipe") == "wiped"


def test_group_overage_is_given_as_the_reason(start, caplog):
    visitor, user = start(), ADA | {"groups": None, "_claim_names": {"groups": "src1"}}
    assert "group overage" in visitor.call(visitor.sign_in(user), "refund").json()["error"]["message"]
    assert "does not get the scope refunds: the provider left the groups claim out" in caplog.text


def test_user_info_is_fetched_only_for_a_claim_that_is_needed(start, provider):
    provider.user_info, user = ADA, {"sub": "ada", "groups": ["finance"]}
    start(allow="groups=finance").sign_in(user)
    assert "userinfo" not in provider.requests
    visitor = start(allow="groups=finance", claims="email")
    assert visitor.caller(visitor.sign_in(user))["claims"]["email"] == "ada@example.com"


@pytest.mark.parametrize(
    ("issuer", "rule", "claims", "admitted"),
    [
        (ENTRA, "tid=t-1", {}, True),
        (ENTRA, "tid=t-1", {"idp": "https://sts.windows.net/t-1/"}, True),
        (ENTRA, "tid=t-1", {"idp": "https://sts.windows.net/t-2/"}, False),
        (ENTRA, "*", {"idp": "live.com"}, False),
        (ENTRA, "tid=t-1", {"acct": 1}, False),
        (ENTRA, "roles=Auditor", {"idp": "live.com", "roles": ["Auditor"]}, True),
        (GOOGLE, "@example.com", {}, False),
        (GOOGLE, "@example.com", {"hd": "example.com"}, True),
        (GOOGLE, "ada@example.com", {}, True),
    ],
)
def test_a_broad_rule_covers_no_guest_and_no_personal_account(issuer, rule, claims, admitted):
    rules = AccessRules(SignIn(issuer=issuer, allow=rule), Auth())
    assert (rules.objection(ADA | {"tid": "t-1"} | claims) is None) is admitted


def test_by_default_nobody_gets_a_scope_and_start_up_says_so(start, caplog):
    visitor = start(scopes={})
    assert visitor.call(visitor.sign_in(scope="refunds"), "refund").json()["error"]["code"] == -31003
    assert "Nobody can get the scope refunds" in caplog.text


def test_a_client_that_names_no_scope_asks_for_the_initial_ones(start):
    visitor = start(server={"auth": Auth(initial_scopes=["refunds"])})
    assert [visitor.sign_in(user)["scope"] for user in (ADA, BOB)] == ["refunds", ""]


def test_a_rule_for_a_broad_scope_covers_the_narrow_ones(start):
    visitor = start(scopes={"admin": "sub=ada"}, server={"auth": Auth(implied_scopes={"admin": ["refunds"]})})
    assert [visitor.sign_in(user, scope="refunds")["scope"] for user in (ADA, BOB)] == ["refunds", ""]


def test_changed_rules_apply_to_those_already_signed_in(start):
    visitor = start()
    ada, bob = visitor.sign_in(ADA, scope="refunds"), visitor.sign_in(BOB)
    stricter = start(deny="bob@example.com", scopes={})
    stricter.client_id = visitor.client_id
    assert (stricter.caller(ada)["scopes"], stricter.refresh(ada).json()["scope"]) == ([], "")
    assert (stricter.call(bob).status_code, stricter.refresh(bob).status_code) == (401, 400)
    assert stricter.come_back(BOB).status_code == 403


def test_the_tenant_comes_from_the_configured_claim_which_is_then_required(start):
    visitor = start(server={"auth": Auth(tenant_claim="org")})
    assert visitor.caller(visitor.sign_in(ADA | {"org": "acme"}))["tenant"] == "acme"
    assert visitor.come_back(BOB).status_code == 403
