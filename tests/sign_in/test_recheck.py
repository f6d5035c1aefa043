"""A sign-in is checked with the provider again at each refresh."""

import base64
import contextlib
import json
import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from ferrule.store.sealing import Sealer
from tests.support.sign_in import ADA, ORIGIN, outcome, query, s256


@pytest.fixture(autouse=True)
def _refresh_tokens(provider):
    provider.refresh_tokens = {}


def test_a_disabled_account_is_out_at_the_next_refresh(start, provider):
    visitor = start(replicas=2)
    tokens = visitor.refresh(visitor.sign_in()).json()
    provider.accounts["ada"] = None
    assert outcome(visitor.refresh(tokens)) == (400, "invalid_grant")
    assert visitor.call(tokens).status_code == 401


def test_a_lost_group_takes_its_scope_and_a_new_one_gives_it(start, provider):
    visitor = start()
    tokens, seen = visitor.sign_in(), []
    for groups in ([], ["finance"]):
        provider.accounts["ada"] = ADA | {"groups": groups}
        tokens = visitor.refresh(tokens).json()
        seen.append(visitor.caller(tokens)["scopes"])
    assert seen == [["orders:read"], ["orders:read", "refunds"]]


@pytest.mark.parametrize("now", [{"groups": None}, {"sub": "eve"}])
def test_a_user_whom_the_rules_no_longer_admit_is_out(start, provider, now):
    visitor = start(allow="groups=finance")
    tokens = visitor.sign_in()
    provider.accounts["ada"] = ADA | now
    assert outcome(visitor.refresh(tokens)) == (400, "invalid_grant")


def test_with_no_new_id_token_the_user_info_decides(start, provider):
    visitor = start()
    tokens = visitor.sign_in(ADA | {"hd": "example.com"})
    provider.id_token_at_refresh, provider.user_info = False, ADA | {"groups": []}
    later = start()
    later.client_id = visitor.client_id
    caller = later.caller(later.refresh(tokens).json())
    assert (caller["scopes"], caller["claims"]["hd"]) == (["orders:read"], "example.com")


@pytest.mark.parametrize("error", ["invalid_client", "access_denied"], ids=["standard", "auth0"])
def test_an_outage_or_our_own_stale_secret_signs_nobody_out(start, provider, caplog, error):
    provider.wrong_secret = error
    visitor, stale = start(), start(client_secret="expired")
    tokens, provider.down = visitor.sign_in(), {"token"}
    tokens = visitor.refresh(tokens).json()
    provider.down, stale.client_id = set(), visitor.client_id
    tokens = stale.refresh(tokens).json()
    assert visitor.caller(tokens)["scopes"] == ["orders:read", "refunds"]
    assert "status 502" in caplog.text and "SIGN_IN_CLIENT_SECRET" in caplog.text
    provider.accounts["ada"] = None
    assert visitor.refresh(tokens).status_code == 400


def test_racing_refreshes_on_two_replicas_spend_the_providers_token_once(start, provider):
    visitor = start(replicas=2)
    tokens = visitor.sign_in()
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: visitor.refresh(tokens).json(), range(6)))
    assert len({answer["refresh_token"] for answer in answers}) == 1
    assert visitor.refresh(answers[0]).status_code == 200


def test_with_no_refresh_token_a_sign_in_lasts_as_long_as_the_providers_access_token(start, provider, caplog):
    provider.refresh_tokens, provider.expires_in = None, 0.001
    checked, unchecked = start(), start(recheck=False)
    assert checked.refresh(checked.sign_in()).status_code == 400
    assert "it gave no refresh token" in caplog.text
    assert unchecked.refresh(unchecked.sign_in()).status_code == 200


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (True, "consent", None)),
        ({"provider": "entra"}, (True, None, None)),
        ({"recheck": False}, (False, None, None)),
        ({"provider": "google"}, (False, "consent", "offline")),
    ],
)
def test_each_provider_is_asked_for_a_refresh_token_in_its_own_way(start, provider, changes, expected):
    google = changes.get("provider") == "google"
    provider.metadata["scopes_supported"] = ["openid"] if google else ["openid", "offline_access"]
    asked = query(start(**changes).decide().headers["location"])
    assert ("offline_access" in asked["scope"], asked.get("prompt"), asked.get("access_type")) == expected


def test_the_store_with_its_own_key_gives_no_token_of_the_provider(start, provider, tmp_path):
    visitor = start()
    visitor.refresh(visitor.sign_in())
    visitor.code()
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db:
        records = db.execute("SELECT space, value FROM records").fetchall()
    sealer = Sealer("refund-desk", [dict(records)["keys"]], None)
    server = s256(f"{ORIGIN}/mcp {provider.issuer}")
    opened = [
        anyio.run(sealer.unseal, f"sign-in {space[8:-1]} {server}", value)[1]
        for space, value in records
        if space in ("sign-in:grants", "sign-in:codes")
    ]
    assert len(opened) == 2 and all(
        record["provider"] and not record.get("provider_key") for record in opened
    )
    text = json.dumps(opened)
    text += str([base64.urlsafe_b64decode(part + "===") for part in re.findall(r"(?:[\w-]{4}){10,}", text)])
    assert not [token for token in provider.issued if token in text]


def test_a_sign_in_that_0_1_0_stored_works_and_can_be_revoked(app, start, settings, store_url, tmp_path):
    old = json.loads((Path(__file__).parent / "sign_in_0_1_0.json").read_text())
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db:
        db.executescript(old["store"])
    visitor = start(issuer=old["issuer"])
    visitor.client_id = old["client_id"]
    assert visitor.text(old["tokens"], "refund") == "refunded"
    tokens = visitor.refresh(old["tokens"]).json()
    assert visitor.caller(tokens)["claims"]["email"] == "ada@example.com"

    async def revoke():
        flags = {"resource_uri": f"{ORIGIN}/mcp", "sign_in": settings(issuer=old["issuer"])}
        async with contextlib.aclosing(app.runtime(store_url=store_url, **flags)) as runtime:
            [listed] = await runtime.sign_in.sign_ins.list()
            assert (listed.subject, listed.ends_at > time.time()) == ("ada", True)
            return await runtime.sign_in.sign_ins.revoke("ada@example.com")

    assert anyio.run(revoke).sign_ins == 1
    assert visitor.refresh(tokens).status_code == 400
