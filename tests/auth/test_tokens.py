"""Which tokens make an identity, and what that identity is."""

import json
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ferrule import Auth, Caller
from ferrule.auth import InvalidToken, VerifierUnavailable, key_set
from tests.support.desk import challenge
from tests.support.issuer import AUDIENCE, bearer, jwk, private_key, segment
from tests.support.wire import LEGACY, MODERN, messages

SECRET = "a shared secret of more than 32 characters"
KEY = "k" * 32


def identity(response):
    assert response.status_code == 200, response.text
    return list(messages(response))[-1]["result"]["structuredContent"]


def bad_claims(issuer):
    now = time.time()
    return {
        "expired": {"exp": now - 1},
        "no expiry": {"exp": None},
        "expiry as text": {"exp": str(int(now) + 600)},
        "expiry beyond any float": {"exp": 10**400},
        "not valid yet": {"nbf": now + 600},
        "nbf as text": {"nbf": "0"},
        "another issuer": {"iss": "https://other.example"},
        "issuer with an added slash": {"iss": issuer.url + "/"},
        "part of the issuer": {"iss": issuer.url[:-1]},
        "issuer in a list": {"iss": [issuer.url]},
        "another audience": {"aud": "https://other.example/mcp"},
        "audience that starts with ours": {"aud": AUDIENCE + "-2"},
        "audience that is our origin": {"aud": "https://desk.example"},
        "audience with another path case": {"aud": "https://desk.example/MCP"},
        "no audience": {"aud": None},
        "no audiences": {"aud": []},
        "audience as an object": {"aud": {AUDIENCE: 1}},
        "audience only as client id": {"aud": None, "client_id": AUDIENCE},
        "no subject": {"sub": None, "client_id": "app", "username": "ada"},
        "empty subject": {"sub": ""},
        "subject as an object": {"sub": {"id": 1}},
        "Cognito ID token": {"token_use": "id"},
        "Keycloak ID token": {"typ": "ID"},
        "refresh token": {"token_type": "refresh_token"},
        "bound to a key": {"cnf": {"jkt": "abc"}},
    }


def bad_tokens(issuer):
    head, body, signature = issuer.token().split(".")
    pem = private_key("one").public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return {
        **{name: issuer.token(**changes) for name, changes in bad_claims(issuer).items()},
        "no issuer": issuer.token(iss=None),
        "endless": issuer.token(exp=float("inf")),
        "expiry NaN": issuer.token(exp=float("nan")),
        "alg none": f"{segment({'alg': 'none'})}.{body}.",
        "alg None with a signature": f"{segment({'alg': 'None', 'kid': 'one'})}.{body}.{signature}",
        "alg as a list": f"{segment({'alg': ['RS256']})}.{body}.{signature}",
        "no alg": f"{segment({'kid': 'one'})}.{body}.{signature}",
        "public key as HMAC secret": issuer.token(key=pem, algorithm="HS256", header={"kid": "one"}),
        "another secret": issuer.token(key="x" * 40, algorithm="HS256"),
        "secret with another algorithm": issuer.token(key=SECRET, algorithm="HS512"),
        "unknown key": issuer.token(key="two"),
        "another key under our kid": issuer.token(key="two", header={"kid": "one"}),
        "another key and no kid": issuer.token(key="two", header={"kid": None}),
        "kid as an object": issuer.token(header={"kid": {"a": 1}}),
        "its own key in the header": issuer.token(key="two", header={"jwk": jwk("two")}),
        "its own key URL": issuer.token(key="two", header={"jku": f"{issuer.origin}/planted"}),
        "unknown critical header": issuer.token(header={"crit": ["x"], "x": 1}),
        "logout token": issuer.token(header={"typ": "logout+jwt"}),
        "changed claims": f"{head}.{segment(issuer.claims('root'))}.{signature}",
        "no signature": f"{head}.{body}.",
        "cut short": f"{head}.{body}.{signature[:-8]}",
        "two parts": f"{head}.{body}",
        "five parts": f"{head}.{body}.{signature}.a.b",
        "claims as a list": f"{head}.{segment([])}.{signature}",
        "deep claims": f"{head}.{segment(b'[' * 9000)}.{signature}",
        "a number with 5000 digits": f"{head}.{segment(b'1' * 5000)}.{signature}",
        "too long": issuer.token(padding="x" * 13_000),
        "nearly an API key": KEY[:-1],
        "the name of an API key": "robot",
        "junk": "junk",
    }


@pytest.mark.parametrize(("era", "version"), [("auto", MODERN), ("auto", LEGACY), ("legacy", LEGACY)])
def test_every_bad_token_gets_401(protect, issuer, connect, era, version):
    url = protect(era, token_secret=SECRET, api_keys=f"robot:{KEY}", required=False)
    wire = connect(url, version=version, headers=bearer(issuer.token()))
    if version == LEGACY:
        wire.initialize()
    assert wire.call("whoami")["structuredContent"]["subject"] == "ada"

    outcomes = {}
    for name, token in bad_tokens(issuer).items():
        response = wire.post("tools/call", {"name": "whoami"}, bearer(token))
        outcomes[name] = response.status_code == 401 and challenge(response)["error"]
    assert outcomes == dict.fromkeys(outcomes, "invalid_token")
    assert "/planted" not in issuer.hits


@pytest.mark.parametrize("way", ["secret", "introspection"])
def test_the_same_claims_are_checked_whatever_vouches_for_them(protect, issuer, whoami, way):
    url = protect(**({"token_secret": SECRET} if way == "secret" else issuer.introspection()))

    def status(**changes):
        token = issuer.token(key=SECRET, algorithm="HS256", header={"kid": None}, **changes)
        issuer.opaque[token] = issuer.claims(**changes)
        return whoami(url, token).status_code

    assert status() == 200
    outcomes = {name: status(**changes) for name, changes in bad_claims(issuer).items()}
    assert outcomes == dict.fromkeys(outcomes, 401)


def test_a_handler_learns_the_caller_from_the_claims(protect, issuer, whoami):
    claims = issuer.claims(scope="b a", client_id="editor", org="acme", email="ada@example.com")
    assert identity(whoami(protect(tenant_claim="org"), issuer.token(**claims))) == {
        "subject": "ada",
        "issuer": issuer.url,
        "tenant": "acme",
        "client_id": "editor",
        "scopes": ["a", "b"],
        "claims": claims,
    }


def test_a_token_without_the_tenant_claim_is_refused(protect, issuer, whoami):
    assert "org" in challenge(whoami(protect(tenant_claim="org"), issuer.token()))["error_description"]


@pytest.mark.parametrize(
    ("settings", "claims"),
    [
        pytest.param({}, {"aud": [AUDIENCE, "https://x/userinfo"], "scope": "a b", "azp": "app"}, id="auth0"),
        pytest.param({"audience": "6e74"}, {"aud": "6e74", "scp": "a b", "azp": "app"}, id="entra"),
        pytest.param({}, {"typ": "Bearer", "scope": "a b", "azp": "app"}, id="keycloak"),
        pytest.param(
            {"audience": "other, app", "audience_claim": "client_id"},
            {"aud": None, "token_use": "access", "scope": "a b", "client_id": "app"},
            id="cognito",
        ),
        pytest.param({}, {"scp": ["a", "b"], "cid": "app"}, id="okta"),
        pytest.param({}, {"aud": "HTTPS://Desk.Example/mcp", "scope": ["a", "b"], "appid": "app"}, id="case"),
    ],
)
def test_each_provider_has_its_own_shape(protect, issuer, whoami, settings, claims):
    url = protect(**settings)
    caller = identity(whoami(url, issuer.token(**claims)))
    assert (caller["scopes"], caller["client_id"]) == (["a", "b"], "app")
    assert whoami(url, issuer.token(**{**claims, "aud": "else", "client_id": "else"})).status_code == 401


def test_every_algorithm_and_a_clock_that_runs_ahead(protect, issuer, whoami):
    algorithms = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
    issuer.keys = [jwk("one", algorithm) for algorithm in ["RS256", *algorithms[6:]]]
    url, soon = protect(), time.time() + 30
    for algorithm in algorithms:
        token = issuer.token(algorithm=algorithm, nbf=soon, iat=soon, header={"typ": "at+jwt"})
        assert whoami(url, token).status_code == 200, algorithm


def test_a_remembered_token_still_expires(protect, issuer, whoami, auth_clock):
    url, token = protect(), issuer.token(exp=auth_clock.now + 60)
    assert whoami(url, token).status_code == 200
    auth_clock.now += 60
    assert challenge(whoami(url, token))["error_description"] == "The token has expired."


def test_only_the_most_recent_tokens_skip_the_signature_check(protect, issuer, whoami, monkeypatch):
    checked, fits = [], key_set.fits
    monkeypatch.setattr(key_set, "fits", lambda token, *rest: checked.append(token) or fits(token, *rest))
    monkeypatch.setattr("ferrule.auth.verifier.MAX_CACHED_TOKENS", 2)
    url, (a, b, c) = protect(), (issuer.token(name) for name in "abc")
    subjects = [identity(whoami(url, token))["subject"] for token in (a, b, a, c, a, b)]
    assert subjects == list("abacab")
    assert checked == [a, b, c, b]


def test_the_ways_combine(protect, issuer, whoami):
    url = protect(
        jwks_uri=f"{issuer.origin}/keys",
        token_secret=SECRET,
        api_keys=f" robot : {KEY} : files:read refunds ,\r\nrobot:{'n' * 32},",
        **issuer.introspection(),
    )
    issuer.opaque["opaque"] = issuer.claims("olga")
    tokens = [
        issuer.token("rita"),
        issuer.token("hans", key=SECRET, algorithm="HS256"),
        "opaque",
        KEY,
        "n" * 32,
    ]
    callers = [identity(whoami(url, token)) for token in tokens]
    assert [caller["subject"] for caller in callers] == ["rita", "hans", "olga", "robot", "robot"]
    assert (callers[3]["issuer"], callers[3]["scopes"]) == ("api-key", ["files:read", "refunds"])
    assert issuer.asked_about == ["opaque"]


def test_a_shared_secret_needs_no_provider(serve, desk, issuer, whoami):
    url = serve(desk, auth=Auth(issuer="billing", token_secret=SECRET))
    assert whoami(url, issuer.token(key=SECRET, algorithm="HS256", iss="billing", aud=url)).status_code == 200
    assert whoami(url, issuer.token(iss="billing", aud=url)).status_code == 401


class Scripted:
    async def verify(self, token):
        if token == "down":
            raise VerifierUnavailable("db.internal is down")
        if token == "bug":
            raise RuntimeError("password=hunter2")
        if token == "rude":
            raise InvalidToken('no", scope="admin\r\nset-cookie: é')
        return {"good": Caller("gil"), "old": Caller("gil", expires_at=1), "true": True}.get(token)


def test_an_own_verifier_fails_closed(serve, desk, whoami, caplog):
    url = serve(desk, auth=Auth(verifiers=[Scripted()]))
    responses = {
        token: whoami(url, token) for token in ["good", "old", "true", "none", "rude", "bug", "down"]
    }
    assert [response.status_code for response in responses.values()] == [200, 401, 401, 401, 401, 503, 503]
    assert challenge(responses["rude"]).keys() == {"error", "realm", "error_description"}
    assert "hunter2" in caplog.text
    assert "hunter2" not in responses["bug"].text
    assert "db.internal" not in responses["down"].text


@pytest.mark.parametrize("scopes", [["refunds", "books"], ("refunds", "books"), "refunds books"])
def test_an_own_verifier_may_give_scopes_as_a_list_or_text(serve, desk, whoami, connect, scopes):
    class Table:
        async def verify(self, token):
            return Caller("ada", scopes=scopes)

    url = serve(desk, auth=Auth(verifiers=[Table()]))
    assert identity(whoami(url, "key"))["scopes"] == ["books", "refunds"]
    wire = connect(url, headers=bearer("key"))
    assert [wire.post("tools/call", {"name": name}).status_code for name in ("refund", "audit")] == [200, 403]


def test_the_token_counts_only_in_one_authorization_header(protect, issuer, connect):
    token = issuer.token()
    url = protect(stdio_token=token)
    call = {"name": "whoami"}
    elsewhere = [
        connect(f"{url}?access_token={token}").post("tools/call", call),
        connect(url).post("tools/call", {**call, "_meta": {"authorization": f"Bearer {token}"}}),
        connect(url).post("tools/call", call, {"cookie": f"access_token={token}"}),
        connect(url).post("tools/call", call, {"authorization": f"Basic {token}"}),
        connect(url).post("tools/call", call, {"authorization": token}),
        connect(url).post("tools/call", call, {"authorization": "Bearer"}),
        connect(url).post("tools/call", call, {"authorization": f"Bearer {token}é".encode()}),
    ]
    assert [response.status_code for response in elsewhere] == [401] * 7
    assert connect(url).post("tools/call", call, {"authorization": f"bEaReR  {token}"}).status_code == 200
    twice = connect(url).http.post(url, headers=[*bearer(token).items()] * 2, json={})
    assert (twice.status_code, challenge(twice)["error"]) == (400, "invalid_request")


def test_no_token_reaches_the_log_or_the_client(protect, issuer, whoami, caplog):
    caplog.set_level("DEBUG", logger="ferrule")
    url, tokens = protect(), [issuer.token(), issuer.token(aud="else")]
    seen = json.dumps(
        [[response.text, dict(response.headers)] for response in (whoami(url, t) for t in tokens)]
    )
    assert "aud claim" in caplog.text
    assert not any(token.split(".")[2] in seen + caplog.text for token in tokens)
