"""Every path to an entry, a task or a question, tried by somebody who has no right to it."""

import contextlib
import json
import sqlite3
from typing import Annotated

import pytest
from pydantic import Field

from ferrule import Auth
from tests.support.desk import challenge, is_ada
from tests.support.issuer import AUDIENCE, bearer
from tests.support.paths import HIDDEN, LISTS, SCOPED, hidden_as_unknown, paths_for
from tests.support.wire import ASKABLE, LEGACY, MODERN, TASKS, eventually, messages, text

CLIENTS = [("auto", MODERN), ("auto", LEGACY), ("legacy", LEGACY)]


@pytest.fixture
def join(connect, issuer):
    """`join(url, version, subject, scope)` returns a client that is ready to call."""

    def start(url, version, subject, scope="refunds", capabilities=None, **claims):
        headers = bearer(issuer.token(subject, scope, **claims)) if subject else {}
        wire = connect(url, version=version, capabilities=capabilities, headers=headers)
        if version == LEGACY:
            wire.initialize()
        return wire

    return start


def first_reply(wire, method, params):
    with wire.stream(method, params) as stream:
        return next(stream)


@pytest.mark.parametrize(("era", "version"), CLIENTS)
def test_a_scope_guards_every_path(protect, join, desk, era, version):
    url = protect(era, required=False)
    ada, bob, nobody = join(url, version, "ada"), join(url, version, "bob", "other"), join(url, version, None)
    for method, params in paths_for(SCOPED, era, version):
        assert "error" not in first_reply(ada, method, params), (method, params)
        for wire, status in ((bob, 403), (nobody, 401)):
            response = wire.post(method, params)
            assert (response.status_code, challenge(response)["scope"]) == (status, "refunds"), (
                method,
                params,
            )
    assert desk.paid == ["refund"]


@pytest.mark.parametrize(("era", "version"), CLIENTS)
@pytest.mark.parametrize("auth", [Auth(), Auth(rate_limit="1000/day")], ids=["no guard", "only a rate limit"])
def test_a_server_with_no_auth_refuses_scoped_entries(serve, desk, join, era, version, auth):
    wire = join(serve(desk, protocol_era=era, auth=auth), version, "ada")
    for method, params in paths_for(SCOPED, era, version):
        error = first_reply(wire, method, params)["error"]
        assert (error["code"], error["data"]["requiredScopes"]) == (-31003, ["refunds"])
        assert "auth" in error["message"].lower()
    assert desk.paid == []


@pytest.mark.parametrize(("era", "version"), CLIENTS)
def test_false_routing_headers_change_nothing(protect, join, desk, era, version):
    bob = join(protect(era), version, "bob", "other")
    lies = [{"mcp-name": "whoami"}, {"mcp-method": "tools/list"}, {"mcp-name": "=?base64?d2hvYW1p?="}]
    for headers in lies:
        assert bob.post("tools/call", {"name": "refund"}, headers).status_code == 403
    other_era = {"mcp-protocol-version": LEGACY if version == MODERN else MODERN}
    assert bob.post("tools/call", {"name": "refund"}, other_era).status_code in (400, 403)
    assert bob.post("tools/call", {"name": "whoami"}, {"mcp-name": "refund"}).status_code != 403

    prepared = bob._prepare("tools/call", {"name": "whoami", "NAME": "refund"}, None)
    prepared["content"] = prepared["content"].replace("NAME", "n\\u0061me")
    assert bob.http.post(next(bob.urls), **prepared).status_code == 403
    assert desk.paid == []


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_claims_in_the_request_are_no_identity(protect, join, version):
    meta = (
        {"io.modelcontextprotocol/clientInfo": {"name": "ada", "version": "1"}} if version == MODERN else {}
    )
    params = {
        "name": "whoami",
        "_meta": {**meta, "sub": "ada", "auth": {"sub": "ada"}, "scopes": ["refunds"]},
    }
    result = join(protect(required=False), version, None).result("tools/call", params, {"x-user": "ada"})
    assert result["structuredContent"] == {"subject": None}


@pytest.mark.parametrize(("era", "version"), CLIENTS)
def test_a_hidden_entry_looks_like_one_that_does_not_exist(protect, join, era, version):
    url = protect(era)
    ada = join(url, version, "ada", "diary")
    for method, params in paths_for(HIDDEN, era, version):
        assert "error" not in first_reply(ada, method, params), (method, params)
    for bob in (join(url, version, "bob", "diary"), join(url, version, "bob", "")):
        for method, params in paths_for(HIDDEN, era, version):
            hidden_as_unknown(
                lambda method, params, bob=bob: first_reply(bob, method, params), method, params
            )


@pytest.mark.parametrize(("era", "version"), CLIENTS)
def test_one_callers_list_never_reaches_another(serve, desk, issuer, join, era, version):
    auth = Auth(server_url=issuer.url, required=False)
    url = serve(
        desk, auth=auth, resource_uri=AUDIENCE, protocol_era=era, cache_scope="public", cache_ttl_ms=9
    )
    callers = {name: join(url, version, name, "") for name in ("ada", "bob", None)}
    for method in LISTS:
        for name in ("ada", "ada", "bob", None, "bob", "ada"):
            result = callers[name].result(method)
            assert ("diary" in json.dumps(result)) == (name == "ada"), (method, name)
            assert result.get("cacheScope") != "public"


def test_header_checks_do_not_give_a_hidden_tool_away(protect, join, desk):
    @desk.tool(visible=is_ada)
    async def diary_find(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    url, params = protect(), {"name": "diary_find", "arguments": {"region": "north"}}
    assert join(url, MODERN, "ada").error("tools/call", params)["code"] == -32020
    hidden_as_unknown(join(url, MODERN, "bob").reply, "tools/call", params)


def test_a_visible_function_that_returns_a_coroutine_hides_its_entry(protect, join, desk, caplog):
    async def is_in(caller, group):
        return False

    @desk.tool(visible=lambda caller: is_in(caller, "staff"))
    async def diary_burn() -> str:
        return "classified ashes"

    bob = join(protect(), MODERN, "bob")
    assert "diary_burn" not in json.dumps(bob.result("tools/list"))
    hidden_as_unknown(bob.reply, "tools/call", {"name": "diary_burn"})
    assert "returned a coroutine" in caplog.text


def test_a_cached_list_still_needs_a_token_and_a_scoped_read_is_private(protect, join):
    url = protect()
    ada = join(url, MODERN, "ada")
    assert ada.result("tools/list") == ada.result("tools/list")
    assert join(url, MODERN, None).post("tools/list").status_code == 401
    assert ada.result("resources/read", {"uri": "desk://ledger"})["cacheScope"] == "private"


STRANGERS = [
    pytest.param({"subject": "bob", "org": "acme"}, id="another subject"),
    pytest.param({"subject": "ada", "org": "rival"}, id="another tenant"),
    pytest.param({"subject": None}, id="no token"),
]


def consent(question):
    properties = question["params"]["requestedSchema"]["properties"]
    return {"action": "accept", "content": dict.fromkeys(properties, True)}


@pytest.mark.parametrize("stranger", STRANGERS)
def test_request_state_belongs_to_whoever_was_asked(protect, join, desk, stranger):
    one, two = (protect(tenant_claim="org", required=False) for _ in range(2))
    asked = join(one, MODERN, "ada", capabilities=ASKABLE, org="acme").call("pay")
    answers = {key: consent(question) for key, question in asked["inputRequests"].items()}
    retry = {"name": "pay", "arguments": {}, "requestState": asked["requestState"], "inputResponses": answers}

    assert "error" in join(two, MODERN, capabilities=ASKABLE, **stranger).reply("tools/call", retry)
    demoted = join(two, MODERN, "ada", "", ASKABLE, org="acme")
    assert demoted.post("tools/call", retry).status_code == 403
    assert desk.paid == []
    refreshed = join(two, MODERN, "ada", capabilities=ASKABLE, org="acme", jti="new")
    assert text(refreshed.result("tools/call", retry)) == "classified payment by ada"


@pytest.mark.parametrize("era", ["auto", "legacy"])
@pytest.mark.parametrize("stranger", STRANGERS)
def test_only_the_2025_caller_who_was_asked_can_answer(protect, join, desk, era, stranger):
    url = protect(era, tenant_claim="org", required=False)
    ada = join(url, LEGACY, "ada", capabilities=ASKABLE, org="acme")
    other = join(url, LEGACY, capabilities=ASKABLE, **stranger)
    other.headers["mcp-session-id"] = ada.headers["mcp-session-id"]
    with ada.stream("tools/call", {"name": "pay"}) as stream:
        question = next(stream)
        other.send({"id": question["id"], "result": consent(question)})
        other.send({"method": "notifications/cancelled", "params": {"requestId": 2}})
        ada.send({"id": question["id"], "result": {"action": "decline"}})
        assert "result" in list(stream)[-1]
    assert desk.paid == []


@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_session_belongs_to_whoever_opened_it(protect, join, stranger):
    url = protect("legacy", tenant_claim="org", required=False)
    ada, other = join(url, LEGACY, "ada", org="acme"), join(url, LEGACY, **stranger)
    other.headers["mcp-session-id"] = ada.headers["mcp-session-id"]
    assert other.post("tools/list").status_code == 404
    for method in ("GET", "DELETE"):
        with other.http.stream(method, url, headers=other.headers) as response:
            assert response.status_code == 404
    assert ada.call("whoami")["structuredContent"]["subject"] == "ada"


def test_each_request_of_a_session_has_its_own_token(protect, issuer, join):
    ada = join(protect("legacy"), LEGACY, "ada")
    narrower = bearer(issuer.token("ada", "less"))
    assert ada.result("tools/call", {"name": "whoami"}, narrower)["structuredContent"]["scopes"] == ["less"]
    assert ada.post("tools/call", {"name": "refund"}, narrower).status_code == 403


def test_the_old_sse_transport_checks_owner_and_scope(protect, issuer, connect, desk):
    origin = protect("legacy").removesuffix("/mcp")
    headers = bearer(issuer.token("ada"))
    with connect(origin).http.stream("GET", f"{origin}/sse", headers=headers) as stream:
        data = (line[5:].strip() for line in stream.iter_lines() if line.startswith("data:"))
        ada = connect(origin + next(data), version=LEGACY, headers=headers)
        hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
        ada.post("initialize", hello)
        next(data)
        ada.send({"method": "notifications/initialized"})
        assert ada.post("tools/call", {"name": "refund"}).status_code == 403
        assert (
            ada.post("tools/call", {"name": "refund"}, bearer(issuer.token("bob", "refunds"))).status_code
            == 404
        )
        ada.post("tools/call", {"name": "whoami"})
        assert json.loads(next(data))["result"]["structuredContent"]["subject"] == "ada"
    assert desk.paid == []


def start_task(wire, tool, **arguments):
    result = wire.result("tools/call", {"name": tool, "arguments": arguments, "task": {}})
    return result.get("task", result)["taskId"]


def task_methods(version):
    return ["tasks/get", "tasks/update" if version == MODERN else "tasks/result", "tasks/cancel"]


def about(task_id, method):
    return {"taskId": task_id, **({"inputResponses": {}} if method == "tasks/update" else {})}


@pytest.mark.parametrize(("era", "version"), CLIENTS)
@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_foreign_task_looks_like_one_that_does_not_exist(protect, join, era, version, stranger):
    one, two = (protect(era, tenant_claim="org", required=False) for _ in range(2))
    capabilities = TASKS if version == MODERN else {}
    ada = join(one, version, "ada", capabilities=capabilities, org="acme")
    running, done = start_task(ada, "report", forever=True), start_task(ada, "report")
    eventually(lambda: ada.result("tasks/get", {"taskId": done})["status"] == "completed")

    for scope in ("refunds", ""):
        other = join(two, version, scope=scope, capabilities=capabilities, **stranger)
        for task_id in (running, done):
            made_up = task_id[:-4] + "0000"
            for method in task_methods(version):
                foreign, missing = (other.post(method, about(name, method)) for name in (task_id, made_up))
                errors = [
                    json.dumps(list(messages(response))[-1]["error"]) for response in (foreign, missing)
                ]
                assert (foreign.status_code, errors[0].replace(task_id, made_up)) == (
                    missing.status_code,
                    errors[1],
                )
        if version == LEGACY:
            assert running not in other.post("tasks/list").text
    assert ada.result("tasks/get", {"taskId": running})["status"] == "working"
    if version == LEGACY:
        assert {task["taskId"] for task in ada.result("tasks/list")["tasks"]} == {running, done}
    ada.result("tasks/cancel", {"taskId": running})


@pytest.mark.parametrize(("era", "version"), CLIENTS)
def test_the_owner_of_a_task_still_needs_its_scope(protect, join, era, version):
    url, capabilities = protect(era), TASKS if version == MODERN else {}
    ada, demoted = (join(url, version, "ada", scope, capabilities) for scope in ("refunds", ""))
    task_id = start_task(ada, "report")
    eventually(lambda: ada.result("tasks/get", {"taskId": task_id})["status"] == "completed")
    requests = [(method, about(task_id, method)) for method in task_methods(version)]
    if version == MODERN:
        requests.append(("subscriptions/listen", {"notifications": {"taskIds": [task_id]}}))
    else:
        assert task_id not in demoted.post("tasks/list").text
    for method, params in requests:
        response = demoted.post(method, params)
        assert (response.status_code, challenge(response)["scope"]) == (403, "refunds"), method


def test_a_stranger_can_neither_answer_nor_watch_a_task(protect, join, desk):
    url = protect()
    ada, bob = (join(url, MODERN, name, capabilities={**TASKS, **ASKABLE}) for name in ("ada", "bob"))
    task_id = start_task(ada, "pay")
    questions = eventually(lambda: ada.result("tasks/get", {"taskId": task_id}).get("inputRequests"))
    update = {"taskId": task_id, "inputResponses": {key: consent(value) for key, value in questions.items()}}
    assert "error" in bob.reply("tasks/update", update)
    assert ada.result("tasks/get", {"taskId": task_id})["status"] == "input_required"

    wanted = {"notifications": {"taskIds": [task_id], "resourceSubscriptions": ["desk://news"]}}
    with bob.stream("subscriptions/listen", wanted) as stream:
        heard = [next(stream)]
        ada.result("tasks/update", update)
        eventually(lambda: ada.result("tasks/get", {"taskId": task_id})["status"] == "completed")
        ada.call("announce")
        heard.append(next(stream))
    assert heard[1]["method"] == "notifications/resources/updated"
    assert task_id not in json.dumps(heard)
    assert desk.paid == ["ada"]


def test_no_token_is_written_to_the_store(protect, issuer, connect, store_url):
    token = issuer.token("ada", "refunds")
    ada = connect(protect(rate_limit="1000/day"), capabilities=TASKS, headers=bearer(token))
    task_id = ada.result("tools/call", {"name": "report", "_meta": {"authorization": token}})["taskId"]
    eventually(lambda: ada.result("tasks/get", {"taskId": task_id})["status"] == "completed")
    with contextlib.closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database:
        dump = "\n".join(database.iterdump())
    assert "classified report for ada" in dump
    assert token.split(".")[2] not in dump
