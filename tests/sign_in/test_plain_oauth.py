"""Providers with no OpenID Connect. The mock gives the replies that GitHub's documentation shows."""

import secrets
from urllib.parse import urlencode

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from ferrule import SignIn
from tests.support.servers import in_thread
from tests.support.sign_in import ORIGIN, query


class GitHub:
    def __init__(self):
        self.lists = {
            "emails": [
                {"email": "old@other.example", "verified": True, "primary": False, "visibility": None},
                {"email": "ada@example.com", "verified": True, "primary": True, "visibility": "private"},
            ],
            "orgs": [{"login": f"org-{n}", "id": n} for n in range(100)] + [{"login": "Acme", "id": 100}],
            "teams": [{"name": "Finance", "slug": "finance", "organization": {"login": "Acme"}}],
        }
        self.tokens, self.expiring, self.instead = set(), {}, {}

    def approve(self, url, user):
        self.asked = query(url)
        return self.asked["redirect_uri"] + "?" + urlencode({"code": "good", "state": self.asked["state"]})

    async def answer(self, request):
        name = request.url.path.rpartition("/")[2]
        if name in self.instead:
            return JSONResponse(*self.instead[name])
        if name == "access_token":
            form = await request.form()
            if (form["client_id"], form["client_secret"]) != ("desk", "s"):
                return JSONResponse({"error": "incorrect_client_credentials"})
            self.tokens.add(token := "gho_" + secrets.token_hex(18))
            return JSONResponse(
                {"access_token": token, "scope": "read:org", "token_type": "bearer"} | self.expiring
            )
        if request.headers["authorization"].removeprefix("Bearer ") not in self.tokens:
            return JSONResponse({"message": "Bad credentials"}, 401)
        if name == "user":
            return JSONResponse({"login": "Ada", "id": 1, "name": "Ada L", "email": "typed@example.com"})
        size, page = int(request.query_params["per_page"]), int(request.query_params["page"])
        return JSONResponse(self.lists[name][(page - 1) * size : page * size])


@pytest.fixture
def provider():
    github = GitHub()
    paths = ["/login/oauth/access_token", "/api/v3/user", "/api/v3/user/{name}"]
    routes = [Route(path, github.answer, methods=["GET", "POST"]) for path in paths]
    with in_thread(lambda port: Starlette(routes=routes)) as github.issuer:
        yield github


@pytest.fixture
def settings(provider):
    defaults = {"provider": "GitHub", "issuer": provider.issuer, "client_id": "desk", "client_secret": "s"}
    rules = {"allow": "orgs=ACME", "scopes": {"refunds": "teams=acme/Finance"}}
    return lambda **changes: SignIn(**defaults | rules | changes)


def test_organizations_and_teams_are_claims(start, provider):
    visitor = start()
    caller = visitor.caller(visitor.sign_in())
    assert (caller["subject"], caller["scopes"], provider.asked["scope"]) == (
        "1",
        ["refunds"],
        "read:org user:email",
    )
    claims = caller["claims"]
    assert (claims["email"], claims["teams"], len(claims["orgs"])) == (
        "ada@example.com",
        ["acme/finance"],
        101,
    )


@pytest.mark.parametrize(
    ("name", "reply", "status"),
    [
        ("orgs", ([], 200), 400),
        ("user", ({"message": "Bad credentials"}, 401), 400),
        ("user", ({"message": "Sorry. Your account was suspended"}, 403), 400),
        ("user", ({"message": "API rate limit exceeded for user ID 1."}, 403), 200),
        ("teams", ({"message": "Server Error"}, 502), 200),
    ],
)
def test_each_refresh_asks_github_again(start, provider, name, reply, status):
    visitor = start()
    tokens, provider.instead = visitor.sign_in(), {name: reply}
    refreshed = visitor.refresh(tokens)
    assert (refreshed.status_code, refreshed.json().get("scope")) == (
        status,
        "refunds" if status == 200 else None,
    )


def test_errors_come_with_status_200(start, provider, caplog):
    assert start(client_secret="wrong").come_back().status_code == 403
    assert "incorrect_client_credentials" in caplog.text
    visitor, provider.expiring = start(), {"expires_in": 0.001, "refresh_token": "ghr_1"}
    tokens = visitor.refresh(visitor.sign_in()).json()
    assert len(provider.tokens) == 2
    provider.instead = {"access_token": ({"error": "bad_refresh_token"},)}
    assert visitor.refresh(tokens).status_code == 400


def test_a_list_that_an_app_may_not_read_matters_only_to_a_rule_on_it(start, provider):
    provider.instead = {"emails": ({"message": "Resource not accessible by integration"}, 403)}
    assert start().come_back().status_code == 303
    assert start(deny="eve@example.com").come_back().status_code == 503


def test_a_user_keeps_their_address_while_github_cannot_list_it(start, provider):
    visitor = start()
    tokens, provider.instead = visitor.sign_in(), {"emails": ({"message": "Server Error"}, 502)}
    provider.lists["teams"] = []
    caller = visitor.caller(visitor.refresh(tokens).json())
    assert (caller["claims"]["email"], caller["scopes"]) == ("ada@example.com", [])


def test_any_oauth_2_provider_works_from_three_urls(start, provider):
    urls = {
        "authorization_url": f"{provider.issuer}/authorize",
        "token_url": f"{provider.issuer}/login/oauth/access_token",
        "user_url": f"{provider.issuer}/api/v3/user",
    }
    visitor = start(provider=None, allow="login=Ada", **urls)
    caller = visitor.caller(visitor.sign_in())
    assert (caller["subject"], "scope" in provider.asked) == ("1", False)
    assert start(provider=None, allow="@example.com", **urls).come_back().status_code == 403
    assert provider.asked["redirect_uri"] == f"{ORIGIN}/oauth/callback"
