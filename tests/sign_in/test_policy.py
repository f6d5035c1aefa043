import pytest

from ferrule import Auth, SignIn
from ferrule.sign_in.policy import AccessRules
from tests.support.sign_in import ADA, BOB, way_back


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
    assert visitor.come_back(user | {missing: None}).status_code == 403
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


def test_a_scope_needs_both_the_clients_request_and_a_rule(start):
    visitor = start()
    for user, asked, granted, status in [
        (ADA, "refunds orders:read admin", "orders:read refunds", 200),
        (ADA, None, "", 403),
        (BOB, "refunds orders:read", "orders:read", 403),
    ]:
        tokens = visitor.sign_in(user, scope=asked)
        assert (tokens["scope"], visitor.call(tokens, "refund").status_code) == (granted, status)


def test_by_default_nobody_gets_a_scope_and_start_up_says_so(start, caplog):
    visitor = start(scopes={})
    assert visitor.call(visitor.sign_in(scope="refunds"), "refund").status_code == 403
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
