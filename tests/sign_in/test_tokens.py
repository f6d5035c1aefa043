import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from ferrule.errors import StoreUnavailable
from ferrule.sign_in import grants
from ferrule.store.memory import MemoryStore
from tests.support.postgres import cluster_or_skip
from tests.support.servers import in_thread
from tests.support.sign_in import ADA, BOB, ORIGIN, outcome, query

INVALID_GRANT = (400, "invalid_grant")


@pytest.fixture
def wait(monkeypatch):
    """`wait(seconds)` moves on the clock of tokens and of their cache."""
    ahead = []
    clock = SimpleNamespace(time=lambda: time.time() + sum(ahead), monotonic=time.monotonic)
    for module in ("auth.verifier", "sign_in.tokens", "sign_in.grants"):
        monkeypatch.setattr(f"ferrule.{module}.time", clock)
    return ahead.append


@pytest.fixture
def store_url(request, store_url):
    if getattr(request, "param", "sqlite") == "sqlite":
        yield store_url
    else:
        with cluster_or_skip() as postgres:
            yield postgres.url


class WatchedStore(MemoryStore):
    down = False
    reads = 0

    async def get(self, space, key):
        self.reads += 1
        if self.down:
            raise StoreUnavailable("The store is down.")
        return await super().get(space, key)


@pytest.fixture
def watched(app, settings, visit):
    store = WatchedStore()

    def replica(port):
        return app.replica(store, port=port, resource_uri=f"{ORIGIN}/mcp", sign_in=settings())

    with in_thread(replica) as origin:
        yield visit([f"{origin}/mcp"]), store


def test_each_step_may_land_on_another_replica(start, provider):
    visitor = start(replicas=2)
    answer = query(visitor.come_back(scope="refunds").headers["location"])
    assert (answer["state"], answer["iss"]) == ("a b&c=é", ORIGIN)
    response = visitor.redeem(answer["code"])
    assert response.headers["cache-control"] == "no-store"
    tokens = response.json()
    assert set(tokens) == {"access_token", "token_type", "expires_in", "scope", "refresh_token"}
    assert (tokens["token_type"], tokens["expires_in"], tokens["scope"]) == ("Bearer", 900, "refunds")
    assert (
        visitor.caller(tokens)
        == visitor.caller(visitor.refresh(tokens).json())
        == {
            "subject": "ada",
            "issuer": provider.issuer,
            "tenant": None,
            "client_id": visitor.client_id,
            "scopes": ["refunds"],
            "claims": {**ADA, "iss": provider.issuer},
        }
    )


def test_a_code_needs_its_verifier_redirect_resource_and_client(start, visit):
    visitor = start()
    code, other = visitor.code(), visit(visitor.urls).register().json()["client_id"]
    for change, expected in [
        ({"code_verifier": "v" * 43}, INVALID_GRANT),
        ({"code_verifier": None}, (400, "invalid_request")),
        ({"redirect_uri": "http://127.0.0.1:7001/done"}, INVALID_GRANT),
        ({"resource": "https://other.example/mcp"}, (400, "invalid_target")),
        ({"client_id": other}, INVALID_GRANT),
        ({"client_id": "nobody"}, (401, "invalid_client")),
        ({"client_id": None}, (401, "invalid_client")),
    ]:
        assert outcome(visitor.redeem(code, **change)) == expected, change
    assert visitor.redeem(code).status_code == 200


def test_malformed_requests_are_refused_with_their_cause(start):
    visitor = start()
    visitor.register()
    form = {"content-type": "application/x-www-form-urlencoded; charset=UTF-8"}
    assert outcome(visitor.post("token", grant_type="password")) == (400, "unsupported_grant_type")
    assert "urlencoded" in visitor.send("POST", "token", json={}).text
    assert "UTF-8" in visitor.send("POST", "token", form, content=b"code=%ff").text
    assert "more than once" in visitor.send("POST", "token", form, content=b"code=1&code=2").text
    assert outcome(visitor.post("token", {"authorization": "Basic !"})) == (401, "invalid_client")
    assert visitor.post("token", code="x" * 20_000).status_code == 413


def test_a_code_expires(start, monkeypatch):
    monkeypatch.setattr(grants, "CODE_SECONDS", 0)
    visitor = start()
    assert outcome(visitor.redeem(visitor.code())) == INVALID_GRANT


def test_using_a_code_again_revokes_its_tokens_but_merely_knowing_it_does_not(start):
    visitor = start()
    code = visitor.code()
    tokens = visitor.redeem(code).json()
    assert outcome(visitor.redeem(code, code_verifier="v" * 43)) == INVALID_GRANT
    assert visitor.call(tokens).status_code == 200
    assert outcome(visitor.redeem(code)) == INVALID_GRANT
    assert visitor.call(tokens).status_code == 401


@pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)
def test_refreshes_at_once_on_two_replicas_all_work(start):
    visitor = start(replicas=2)
    first = visitor.sign_in()
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda _: visitor.refresh(first), range(12)))
    assert {answer.status_code for answer in answers} == {200}
    [(access, refresh)] = {
        (answer.json()["access_token"], answer.json()["refresh_token"]) for answer in answers
    }
    assert refresh != first["refresh_token"]
    assert visitor.call({"access_token": access}).status_code == visitor.call(first).status_code == 200
    assert visitor.refresh({"refresh_token": refresh}).status_code == 200


@pytest.mark.parametrize("after", ["the grace period", "its successor was used"])
def test_later_reuse_of_a_refresh_token_revokes_the_family_and_no_other(start, wait, after, caplog):
    visitor = start(replicas=2)
    first, unrelated = visitor.sign_in(), visitor.sign_in()
    latest = visitor.refresh(first).json()
    if after == "the grace period":
        wait(31)
    else:
        latest = visitor.refresh(latest).json()
    assert outcome(visitor.refresh(first)) == INVALID_GRANT
    assert outcome(visitor.refresh(latest)) == INVALID_GRANT
    assert visitor.call(latest).status_code == 401
    assert visitor.call(unrelated).status_code == 200
    assert "was used again" in caplog.text


def test_no_token_stands_in_for_another(start, visit, provider):
    visitor = start()
    tokens, other = visitor.sign_in(), visit(visitor.urls).register().json()["client_id"]
    access, refresh = tokens["access_token"], tokens["refresh_token"]
    for token in (refresh, "fat" + refresh[3:], access[:-43] + "a" * 43, visitor.code(), *provider.issued):
        assert visitor.call({"access_token": token}).status_code == 401
    for token in (access, "frt" + access[3:]):
        assert outcome(visitor.refresh({"refresh_token": token})) == INVALID_GRANT
    assert outcome(visitor.refresh(tokens, client_id=other)) == INVALID_GRANT
    assert outcome(visitor.post("revoke", token=refresh, client_id=other)) == INVALID_GRANT
    assert visitor.post("revoke", token=access[:-43] + "a" * 43).status_code == 200
    assert visitor.refresh(tokens).status_code == 200


def test_a_token_counts_only_for_its_resource_and_provider(start):
    tokens = start().sign_in()
    assert start().call(tokens).status_code == 200
    assert start(server={"resource_uri": f"{ORIGIN}/other/mcp"}).call(tokens).status_code == 401
    assert start(issuer="http://127.0.0.1:1").call(tokens).status_code == 401


def test_a_refresh_can_narrow_scopes_but_not_widen_them(start):
    visitor = start()
    narrow = visitor.refresh(visitor.sign_in(scope="refunds orders:read"), scope="orders:read").json()
    assert visitor.caller(narrow)["scopes"] == ["orders:read"]
    assert visitor.refresh(narrow, scope="offline_access").json()["scope"] == "orders:read refunds"
    tokens = visitor.sign_in(scope="orders:read")
    assert outcome(visitor.refresh(tokens, scope="refunds")) == (400, "invalid_scope")
    assert visitor.refresh(tokens, scope="orders:read refunds").json()["scope"] == "orders:read"


def test_access_tokens_expire_and_refreshing_does_not_outlast_the_sign_in(start, wait):
    visitor = start(lifetime_seconds=1500)
    tokens = visitor.sign_in()
    assert visitor.call(tokens).status_code == 200
    wait(901)
    assert visitor.call(tokens).status_code == 401
    tokens = visitor.refresh(tokens).json()
    assert tokens["expires_in"] < 600
    wait(600)
    assert outcome(visitor.refresh(tokens)) == INVALID_GRANT


@pytest.mark.parametrize("kind", ["access_token", "refresh_token"])
def test_revocation_holds_at_once_here_and_in_five_seconds_everywhere(start, visit, wait, kind):
    visitor = start(replicas=2)
    tokens, (here, there) = visitor.sign_in(), visitor.urls
    assert [visitor.call(tokens, url=url).status_code for url in (here, there)] == [200, 200]
    assert visit([here]).post("revoke", token=tokens[kind], client_id=visitor.client_id).status_code == 200
    assert visitor.call(tokens, url=here).status_code == 401
    assert outcome(visitor.refresh(tokens)) == INVALID_GRANT
    wait(5)
    assert visitor.call(tokens, url=there).status_code == 401


def test_a_repeated_token_and_a_foreign_one_cost_no_read(watched, monkeypatch):
    monkeypatch.setattr("ferrule.sign_in.tokens.REVOCATION_SECONDS", 600)
    visitor, store = watched
    tokens = visitor.sign_in()
    store.reads = 0
    assert {visitor.call(tokens).status_code for _ in range(10)} == {200}
    assert visitor.call({"access_token": "foreign"}).status_code == 401
    assert store.reads == 1


def test_a_store_outage_is_503_and_signs_nobody_out(watched):
    visitor, store = watched
    tokens, code = visitor.sign_in(), visitor.code()
    store.down = True
    assert visitor.call(tokens).status_code == 503
    for response in (
        visitor.refresh(tokens),
        visitor.redeem(code),
        visitor.post("revoke", token=tokens["access_token"]),
    ):
        assert outcome(response) == (503, "temporarily_unavailable")
        assert "retry-after" in response.headers
    store.down = False
    assert [
        step.status_code for step in (visitor.call(tokens), visitor.refresh(tokens), visitor.redeem(code))
    ] == [200] * 3


def test_the_store_holds_no_token_or_claim_and_all_of_it_expires(start, store_url, provider):
    visitor = start()
    tokens, code = visitor.refresh(visitor.sign_in()).json(), visitor.code()
    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database:
        dump = "\n".join(database.iterdump())
        expiries = database.execute(
            "select space, expires_at from records where space like 'sign-in%'"
        ).fetchall()
    parts = [*tokens["refresh_token"][4:].split("."), tokens["access_token"][-43:]]
    assert [secret for secret in (*parts, code, ADA["email"], *provider.issued) if secret in dump] == []
    assert len({space for space, _ in expiries}) == 5
    assert all(expires_at < time.time() + 8 * 86_400 for _, expires_at in expiries)


def test_a_users_oldest_sign_in_makes_room_and_a_revoked_one_goes_first(start, monkeypatch):
    monkeypatch.setattr(grants, "MAX_GRANTS_PER_USER", 2)
    visitor = start()
    bobs, oldest, revoked = visitor.sign_in(BOB), visitor.sign_in(), visitor.sign_in()
    visitor.post("revoke", token=revoked["access_token"])
    newer = visitor.sign_in()
    assert visitor.call(oldest).status_code == 200
    newest = visitor.sign_in()
    assert [visitor.call(tokens).status_code for tokens in (oldest, newer, newest, bobs)] == [
        401,
        200,
        200,
        200,
    ]


def test_a_full_table_refuses_new_sign_ins_and_keeps_the_old(start):
    visitor = start(max_grants=1)
    tokens = visitor.sign_in()
    page = visitor.come_back(BOB)
    assert (page.status_code, "SIGN_IN_MAX_GRANTS" in page.text) == (503, True)
    assert visitor.refresh(tokens).status_code == 200


def test_one_account_cannot_fill_the_table_of_codes(start, monkeypatch):
    monkeypatch.setattr(grants, "MAX_USES_PER_MINUTE", 2)
    visitor = start()
    assert [visitor.come_back(user).status_code for user in (ADA, ADA, ADA, BOB)] == [303, 303, 429, 303]


def test_only_the_newest_access_tokens_of_a_sign_in_live(start):
    visitor = start()
    issued = [visitor.sign_in()]
    for _ in range(16):
        issued.append(visitor.refresh(issued[-1]).json())
    assert [visitor.call(tokens).status_code for tokens in (issued[0], issued[1], issued[-1])] == [
        401,
        200,
        200,
    ]
