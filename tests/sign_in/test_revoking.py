"""`ferrule sign-ins`, sign-ins under `ferrule reseal`, and the audit trail."""

import json
import logging
import os
import subprocess
import sys

import pytest

from ferrule import App, Caller, Context
from ferrule.testing import Client
from tests.support.sign_in import ADA, BOB, ORIGIN, SECRET, audit_trail
from tests.support.wire import ASKABLE, TASKS, eventually


@pytest.fixture
def ferrule(provider, store_url, tmp_path):
    """Runs a command in a process of its own."""
    (tmp_path / "server.py").write_text("from ferrule import App\napp = App('refund-desk')\n")
    environment = os.environ | {
        "MCP_STORE_URL": store_url,
        "RESOURCE_URI": f"{ORIGIN}/mcp",
        "SIGN_IN_ISSUER": provider.issuer,
        "SIGN_IN_CLIENT_ID": "desk",
        "SIGN_IN_ALLOW": "@example.com",
    }

    def run(*words, **variables):
        command = [sys.executable, "-m", "ferrule", *words]
        return subprocess.run(
            command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )

    return run


@pytest.fixture
def sign_ins(ferrule):
    return lambda action, *words: ferrule("sign-ins", action, "server.py", *words)


def test_a_sign_in_and_its_clients_secret_outlast_the_key_that_sealed_them(start, ferrule):
    old, new = "o" * 32, "n" * 32
    before, keys = start(server={"secret_keys": old}), {"MCP_SECRET_KEYS": f"{new},{old}"}
    secret = before.register(token_endpoint_auth_method="client_secret_post").json()["client_secret"]
    tokens = before.redeem(before.code(), client_secret=secret).json()
    mistaken = ferrule("reseal", "server.py", RESOURCE_URI="https://other.example/mcp", **keys)
    assert "1 sign-ins were not sealed again" in mistaken.stderr
    done = ferrule("reseal", "server.py", "--json", **keys)
    assert (json.loads(done.stdout)["sign_ins"], done.stderr) == (1, "")

    after = start(server={"secret_keys": new})
    after.client_id = before.client_id
    assert after.caller(tokens)["subject"] == "ada"
    assert after.refresh(tokens, client_secret="wrong").status_code == 401
    assert after.refresh(tokens, client_secret=secret).status_code == 200
    assert after.redeem(after.code(), client_secret=secret).status_code == 200


def test_revoking_ends_a_users_tokens_codes_streams_and_tasks_on_every_replica(app, start, sign_ins):
    @app.tool(task="required")
    async def parked(ctx: Context) -> bool:
        return await ctx.confirm("Go on?")

    visitor = start(replicas=2)
    ada, again, bob, code = visitor.sign_in(), visitor.sign_in(), visitor.sign_in(BOB), visitor.code()
    wires = [visitor.wire(tokens, capabilities=TASKS | ASKABLE) for tokens in (ada, bob)]
    tasks = [{"taskId": wire.call("parked")["taskId"]} for wire in wires]
    listed = json.loads(sign_ins("list", "--json").stdout)
    assert [(row["email"], row["client"]) for row in listed] == [
        (user["email"], "127.0.0.1") for user in (BOB, ADA, ADA)
    ]
    assert [visitor.call(again, url=url).status_code for url in visitor.urls] == [200, 200]
    with wires[0].stream("subscriptions/listen", {"notifications": {"toolsListChanged": True}}) as stream:
        next(stream)
        revoked = sign_ins("revoke", " ADA@example.com", "--json")
        assert json.loads(revoked.stdout) == {"sign_ins": 2, "tasks": 1}
        assert not [message for message in stream if "error" in message]
    assert revoked.stderr.count('"event": "revoked"') == 3
    assert [visitor.call(again, url=url).status_code for url in visitor.urls] == [401, 401]
    assert (visitor.refresh(ada).status_code, visitor.redeem(code).status_code) == (400, 400)
    eventually(lambda: wires[1].result("tasks/get", tasks[1])["status"] == "input_required")
    assert (
        visitor.wire(visitor.sign_in(), capabilities=TASKS).result("tasks/get", tasks[0])["status"]
        == "cancelled"
    )


def test_a_user_who_has_signed_out_still_loses_their_tasks_and_a_stranger_is_an_error(app, start, sign_ins):
    @app.tool(task="required")
    async def parked(ctx: Context) -> bool:
        return await ctx.confirm("Go on?")

    visitor = start()
    tokens = visitor.sign_in()
    visitor.wire(tokens, capabilities=TASKS | ASKABLE).call("parked")
    visitor.post("revoke", token=tokens["refresh_token"])
    assert "Sign-ins ended: 0. Tasks cancelled: 1." in sign_ins("revoke", "ada").stdout
    nobody = sign_ins("revoke", "adam")
    assert (nobody.returncode, "has no sign-in" in nobody.stderr) == (1, True)


def test_the_audit_trail_has_an_answer_that_came_through_the_client(app, start, caplog):
    @app.tool(task="required")
    async def parked(ctx: Context) -> bool:
        return await ctx.confirm("Go on?")

    caplog.set_level(logging.INFO, "ferrule.audit")
    visitor = start()
    wire = visitor.wire(visitor.sign_in(), capabilities=TASKS | ASKABLE)
    task = {"taskId": wire.call("parked")["taskId"]}
    [key] = eventually(lambda: wire.result("tasks/get", task).get("inputRequests"))
    for _ in range(2):
        wire.result("tasks/update", {**task, "inputResponses": {key: {"action": "decline"}}})
    [record] = audit_trail(caplog, "answered")
    assert (record["subject"], record["task_id"], record["via"]) == ("ada", task["taskId"], "client")


@pytest.mark.parametrize("era", ["modern", "legacy"])
@pytest.mark.parametrize("options", [{}, {"once_per": []}, {"durable": True}])
def test_the_audit_trail_has_each_answer_once_however_the_call_runs(era, options, caplog):
    app = App("test")

    @app.tool(**options)
    async def twice(ctx: Context) -> bool:
        return await ctx.confirm("Go on?") and await ctx.confirm("Sure?")

    caplog.set_level(logging.INFO, "ferrule.audit")
    with Client(app, era=era, caller=Caller("ada"), tasks=False) as client:
        assert client.call("twice", answers=[True, True]).value is True
    records = audit_trail(caplog, "answered")
    assert [(r["subject"], r.get("name") or r["tool"], r["via"]) for r in records] == [
        ("ada", "twice", "client")
    ] * 2


def test_the_audit_trail_says_who_did_what_and_holds_no_secret(start, provider, caplog):
    caplog.set_level(logging.INFO, "ferrule.audit")
    visitor = start()
    ada, bob = visitor.sign_in(), visitor.sign_in(BOB)
    visitor.call(ada, "refund"), visitor.call(bob, "refund"), visitor.call({"access_token": "a-wrong-token"})
    visitor.come_back(ADA | {"sub": "eve", "email": "eve@other.example"})
    visitor.post("revoke", token=ada["access_token"])

    def trail(event, *fields):
        return [tuple(record.get(field) for field in fields) for record in audit_trail(caplog, event)]

    assert trail("signed_in", "email", "scopes") == [
        ("ada@example.com", ["orders:read", "refunds"]),
        ("bob@example.com", ["orders:read"]),
    ]
    assert trail("called", "subject", "method", "name") == [("ada", "tools/call", "refund")]
    assert trail("refused", "subject", "name") == [("bob", "refund"), (None, None), ("eve", None)]
    assert trail("revoked", "subject", "reason") == [("ada", "its client revoked it")]
    secrets = [*provider.issued, SECRET, "a-wrong-token", ada["access_token"], ada["refresh_token"]]
    assert not [secret for secret in secrets if secret in caplog.text]
