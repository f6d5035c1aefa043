"""`ctx.provider_token()`, with sign-in and with token exchange."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from starlette.responses import JSONResponse

from ferrule import Auth, Caller, Context, SignIn, Step, ToolError
from ferrule.errors import SettingsError
from ferrule.testing import Client
from tests.support.issuer import AUDIENCE, Issuer
from tests.support.servers import in_thread
from tests.support.sign_in import BOB, ORIGIN
from tests.support.wire import ASKABLE, TASKS, eventually, text

KEYS = {"secret_keys": "k" * 32}
YES = {"action": "accept", "content": {"confirm": True}}


@pytest.fixture
def seen(app, provider):
    """What the tools got from `provider_token`."""
    provider.refresh_tokens, seen = {}, []

    @app.tool
    async def act(ctx: Context) -> str:
        seen.append(await ctx.provider_token())
        return "done"

    @app.tool(task="required")
    async def later(ctx: Context) -> str:
        token = await ctx.provider_token()
        await ctx.step("argument", lambda headers: seen.append("step"), {"authorization": f"Bearer {token}"})
        await ctx.step("captured", lambda: len(token))
        kept = await ctx.step("returned", lambda: {"text": f"<{token}>", "bytes": token.encode()})
        with contextlib.suppress(ValueError):
            await ctx.step(Step("raises", attempts=2, backoff=0), int, token + "!")
        await ctx.confirm(f"Go on with {token}?")
        seen.append((token, kept))
        return f"used {token}"

    return seen


@pytest.fixture
def acting(start, seen):
    return lambda replicas=1, **more: start(replicas, KEYS | more, provider_tokens=True)


def wait(wire, task_id, status):
    return eventually(lambda: (t := wire.result("tasks/get", {"taskId": task_id}))["status"] == status and t)


def answer(wire, task):
    responses = dict.fromkeys(task["inputRequests"], YES)
    wire.result("tasks/update", {"taskId": task["taskId"], "inputResponses": responses})


def test_each_caller_gets_their_own_token(acting, provider, seen):
    visitor = acting(2)
    (ada, of_ada), (bob, of_bob) = (
        (visitor.sign_in(), provider.latest),
        (visitor.sign_in(BOB), provider.latest),
    )
    assert [visitor.text(tokens, "act") for tokens in (ada, bob, ada)] == ["done"] * 3
    assert seen == [of_ada, of_bob, of_ada]


def test_racing_calls_on_two_replicas_refresh_once(acting, provider, seen):
    visitor, provider.expires_in = acting(2), 0.001
    tokens, provider.expires_in = visitor.sign_in(), 3600
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: visitor.text(tokens, "act"), range(8))) == {"done"}
    assert (set(seen), provider.requests.count("token")) == ({provider.latest}, 2)


def test_a_task_goes_on_with_a_new_token_and_none_is_sent_logged_or_recorded(
    app, acting, provider, seen, caplog, store_url
):
    caplog.set_level(logging.DEBUG, "ferrule")
    visitor = acting(2)
    tokens, first = visitor.sign_in(), provider.latest
    wire = visitor.wire(tokens, capabilities=TASKS | ASKABLE)
    asking = wait(wire, wire.call("later")["taskId"], "input_required")
    wire = visitor.wire(visitor.refresh(tokens).json(), capabilities=TASKS | ASKABLE)
    answer(wire, asking)
    done, token = wait(wire, asking["taskId"], "completed"), provider.latest
    assert token != first
    assert seen == ["step", (token, {"text": f"<{token}>", "bytes": token.encode()})]
    assert text(done["result"]) == "used [provider token]"

    async def stored():
        async with contextlib.aclosing(app.runtime(store_url=store_url, **KEYS)) as runtime:
            store = await runtime.store()
            task = await store.get_task(done["taskId"])
            return [dataclasses.asdict(task), await store.journal(task.id)]

    everything = json.dumps([asking, done, anyio.run(stored)]) + caplog.text
    assert "raises" in caplog.text and "returned" in everything
    assert not [token for token in provider.issued if token in everything]


def test_a_task_has_a_token_after_the_sign_in_has_run_out(app, start, provider, seen):
    woken = []

    @app.tool(task="required")
    async def overnight(ctx: Context) -> None:
        while not woken:
            await asyncio.sleep(0.02)
        seen.append(await ctx.provider_token())

    visitor = start(1, KEYS, provider_tokens=True, lifetime_seconds=2, access_token_seconds=2)
    tokens, first = visitor.sign_in(), provider.latest
    visitor.wire(tokens, capabilities=TASKS).call("overnight")
    eventually(lambda: visitor.call(tokens).status_code == 401)
    assert visitor.refresh(tokens).status_code == 400
    woken.append(True)
    assert eventually(lambda: seen) == [provider.latest] != [first]


@pytest.mark.parametrize("kind", [ToolError, RuntimeError])
def test_an_error_that_holds_the_token_is_shown_without_it(app, acting, provider, caplog, kind):
    @app.tool
    async def fails(ctx: Context) -> str:
        token = await ctx.provider_token()
        await ctx.progress(1, message=token)
        raise kind(f"401 for https://api.example/?access_token={token}")

    visitor = acting()
    wire = visitor.wire(visitor.sign_in())
    reply = wire.post("tools/call", {"name": "fails", "arguments": {}, "_meta": {"progressToken": 1}}).text
    assert "notifications/progress" in reply and "access_token=[provider token]" in reply + caplog.text
    assert provider.latest not in reply + caplog.text


def test_an_outage_is_worth_a_retry_and_a_token_that_is_gone_means_signing_in(acting, provider):
    visitor, provider.expires_in = acting(), 0.001
    tokens, provider.down = visitor.sign_in(), {"token"}
    assert "Try again" in visitor.text(tokens, "act")
    provider.down, provider.accounts["ada"] = set(), None
    assert "Sign in again" in visitor.text(tokens, "act")
    assert (visitor.call(tokens).status_code, visitor.refresh(tokens).status_code) == (401, 400)


def test_an_api_key_with_a_users_name_does_not_get_their_token(acting, seen):
    visitor = acting(auth=Auth(api_keys="ada:" + "x" * 32))
    visitor.sign_in()
    assert "needs a user who has signed in" in visitor.text({"access_token": "x" * 32}, "act")
    assert seen == []


def test_it_needs_the_setting_and_the_setting_needs_keys(app, start, settings, seen, caplog):
    visitor = start()
    assert "internal error" in visitor.text(visitor.sign_in(), "act")
    assert "SIGN_IN_PROVIDER_TOKENS=true" in caplog.text
    with pytest.raises(SettingsError, match="MCP_SECRET_KEYS"):
        app.replica(sign_in=settings(provider_tokens=True))


def test_the_test_client_gives_a_stand_in(app, seen):
    with Client(app, caller=Caller("ada")) as client:
        client.call("act")
    assert seen == ["provider-token-for-ada"]


class Exchanger(Issuer):
    def __init__(self):
        super().__init__()
        self.forms, self.answer = [], {"expires_in": 3600}

    async def _answer(self, request):
        if request.url.path != "/token":
            return await super()._answer(request)
        self.forms.append(dict(await request.form()))
        self.latest = secrets.token_hex(16)
        failed = "error" in self.answer
        return JSONResponse(self.answer | {"access_token": self.latest}, 400 if failed else 200)


@pytest.fixture
def exchanger():
    issuer = Exchanger()
    with in_thread(lambda port: issuer) as url:
        issuer.url = issuer.origin = url
        issuer.metadata["token_endpoint"] = f"{url}/token"
        yield issuer


@pytest.fixture
def verifying(app, serve, visit, exchanger, seen):
    def start(preset=None, **changes):
        auth = Auth(server_url=exchanger.url, provider=preset)
        sign_in = SignIn(client_id="desk", client_secret="s", provider_tokens=True, **changes)
        return visit([serve(app, resource_uri=f"{ORIGIN}/mcp", auth=auth, sign_in=sign_in, **KEYS)])

    assert f"{ORIGIN}/mcp" == AUDIENCE
    return start


def test_a_server_that_only_verifies_exchanges_the_callers_token_once(verifying, exchanger, seen):
    visitor, token = verifying(exchange_audience="ledger", provider_scopes="read"), exchanger.token()
    assert [visitor.text({"access_token": token}, "act") for _ in range(2)] == ["done"] * 2
    assert seen == [exchanger.latest] * 2
    assert exchanger.forms == [
        {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token": token,
            "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "audience": "ledger",
            "scope": "read",
        }
    ]


def test_entra_is_asked_on_behalf_of_and_its_refresh_token_outlasts_the_callers(
    app, verifying, exchanger, seen
):
    @app.tool(task="required")
    async def overnight(ctx: Context) -> None:
        await asyncio.sleep(ctx.caller.expires_at - time.time() + 0.1)
        seen.append(await ctx.provider_token())

    visitor = verifying("entra", provider_scopes="https://graph.microsoft.com/user.read")
    exchanger.answer = {"expires_in": 0.5, "refresh_token": "kept"}
    token = exchanger.token(scp="refunds", exp=time.time() + 2.5)
    visitor.wire({"access_token": token}, capabilities=TASKS).call("overnight")
    assert eventually(lambda: seen) == [exchanger.latest]
    assert exchanger.forms == [
        {
            "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
            "assertion": token,
            "requested_token_use": "on_behalf_of",
            "scope": "https://graph.microsoft.com/user.read offline_access",
        },
        {"grant_type": "refresh_token", "refresh_token": "kept"},
    ]


def test_a_refused_exchange_matters_only_once_a_tool_needs_it(verifying, exchanger):
    visitor, tokens = verifying(), {"access_token": exchanger.token()}
    exchanger.answer = {"error": "interaction_required"}
    assert visitor.caller(tokens)["subject"] == "ada"
    assert "Sign in again" in visitor.text(tokens, "act")
    assert visitor.call(tokens).status_code == 401
    exchanger.answer = {}
    assert visitor.text({"access_token": exchanger.token()}, "act") == "done"
