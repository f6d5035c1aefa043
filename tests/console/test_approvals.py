"""A second person's approval."""

import asyncio
import logging

import httpx2
import pytest
from pydantic import BaseModel, SecretStr

from ferrule import Auth, Caller, Context
from ferrule.testing import Client
from tests.support.browser import launched
from tests.support.sign_in import ADA, BOB, audit_trail
from tests.support.wire import TASKS, eventually, text

APPROVE = frozenset({"approve"})
ANN, BOSS = Caller("ann", tenant="t", scopes=APPROVE), Caller("boss", tenant="t", scopes=APPROVE)
BIG = {"order": "A", "amount": 900}


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_only_another_person_with_the_scope_in_the_tenant_decides_and_only_once(app, era, caplog):
    caplog.set_level(logging.INFO, "ferrule.audit")
    with Client(app, caller=ANN, era=era, replicas=2) as ann:
        task = ann.start("refund", BIG)
        refused = [
            (ANN, 403),
            (Caller("bob", tenant="t"), 404),
            (Caller("eve", scopes=APPROVE), 404),
            (None, 401),
        ]
        for person, status in refused:
            with pytest.raises(AssertionError, match=f"answered {status}"):
                ann.as_caller(person).approve(task)
        shown = task.get()
        assert (shown["status"], app.paid) == ("working", [])
        ann.as_caller(BOSS).approve(task, "Fine")
        assert task.result().text == "Refunded, approved by boss"
    [posted] = app.posted
    assert (posted.tool, posted.arguments, posted.caller.subject) == ("refund", BIG | {"note": ""}, "ann")
    assert posted.url in shown["statusMessage"]
    assert [record["subject"] for record in audit_trail(caplog, "approved")] == ["boss"]


def test_a_refusal_reaches_the_model_frees_the_key_and_cannot_be_undone(app):
    with Client(app, caller=ANN, tasks=False) as ann:
        boss, asked = ann.as_caller(BOSS), ann.call("refund", BIG)
        boss.refuse(asked, "Too much")
        with pytest.raises(AssertionError, match=r"409.*too late.*Refused by boss.*Too much"):
            boss.approve(asked)
        task = {"task_id": asked.raw["structuredContent"]["task_id"]}
        assert ann.call("wait_for_task", task).text == "boss refused to approve this: Too much"
        boss.approve(ann.call("refund", BIG))
        assert ann.call("refund", BIG).text == "Refunded, approved by boss"
    assert (len(app.posted), app.paid) == (2, ["A"])


def test_an_approval_that_ran_out_or_was_cancelled_cannot_be_given(app):
    with Client(app, caller=ANN, tasks=False) as ann:
        late, cancelled = ann.call("refund", BIG), ann.call("refund", BIG | {"order": "B"})
        ann.call("cancel_task", {"task_id": cancelled.raw["structuredContent"]["task_id"]})
        for asked in (cancelled, late):
            with pytest.raises(AssertionError, match=r"409.*expired or was withdrawn"):
                ann.as_caller(BOSS).approve(asked)
            ann.skip(3601)
        task = {"task_id": late.raw["structuredContent"]["task_id"]}
        assert ann.call("wait_for_task", task).text == "Nobody approved this in time."
    assert not app.paid


def test_the_hook_is_called_once_and_one_that_fails_stops_nothing(app, caplog):
    app.on_approval(lambda request: 1 / 0)

    @app.tool(durable=True)
    async def wipe(ctx: Context) -> str:
        async def remind():
            for _ in range(3):
                await ctx.sleep(60)

        approver, _ = await asyncio.gather(ctx.approval("Wipe?", scope="approve"), remind())
        return approver.subject

    with Client(app, caller=ANN) as ann:
        task = ann.start("wipe")
        ann.skip(600)
        ann.as_caller(BOSS).approve(task)
        assert task.result().value == "boss"
    assert len(app.posted) == caplog.text.count("An on_approval hook failed") == 1


def test_a_caller_cannot_turn_or_hide_what_the_approver_reads(app, serve, connect, provider, sign_in):
    class Bob:
        async def verify(self, token):
            return Caller("bob", claims=BOB | {"name": "Bob\u202e"})

    url = serve(app, sign_in=sign_in, auth=Auth(verifiers=[Bob()]))
    wire, provider.user = connect(url, headers={"authorization": "Bearer bob"}), ADA
    asked = wire.call("refund", order="\u202e1042", amount=900, note="\u200f12 34\u200b שלום")
    with httpx2.Client(follow_redirects=True, trust_env=False) as ada:
        page, inbox = (
            ada.get(asked["_meta"]["ferrule/question"]["url"]).text,
            ada.get(f"{url}/approvals").text,
        )
    assert all("\u202e" not in each and "Refund 900 for 1042?" in each for each in (page, inbox))
    assert r"\u202e1042" in page and r"\u200f12 34\u200b שלום" in page


def test_an_approver_is_not_shown_the_callers_provider_token(app):
    @app.tool(durable=True)
    async def pay(note: str, ctx: Context) -> str:
        return (await ctx.approval("Pay?", scope="approve")).subject

    @app.tool(durable=True)
    async def relay(ctx: Context) -> str:
        return await ctx.call_tool("pay", {"note": await ctx.provider_token()})

    with Client(app, caller=ANN) as ann:
        task = ann.start("relay")
        ann.as_caller(BOSS).approve(task)
        assert task.result().text == "boss"
    assert [posted.arguments["note"] for posted in app.posted] == ["[provider token]"]


def test_an_approver_is_shown_defaults_and_no_secrets(app):
    class Login(BaseModel):
        user: str
        password: SecretStr | None = None

    @app.tool(durable=True)
    async def add(
        key: SecretStr, logins: list[Login], ctx: Context, role: str = "admin", days: int = 9
    ) -> str:
        await ctx.approval("Add them?", scope="approve")
        return key.get_secret_value()

    with Client(app, caller=ANN) as ann:
        task = ann.start("add", {"key": "k1", "logins": '[{"user": "u", "password": "p1"}]', "days": None})
        ann.as_caller(BOSS).approve(task)
        assert task.result().value == "k1"
    logins = [{"user": "u", "password": "[secret]"}]
    assert app.posted[0].arguments == {"key": "[secret]", "logins": logins, "role": "admin", "days": 9}


def test_it_needs_a_task_and_a_sign_in(app, serve, connect, caplog):
    @app.tool
    async def inline(ctx: Context) -> None:
        await ctx.approval("Sure?", scope="approve")

    with Client(app) as client:
        assert "durable=True" in client.call("inline").text
    assert "no sign-in" in text(connect(serve(app)).call("refund", **BIG))
    assert "SIGN_IN_CLIENT_ID" in caplog.text


@pytest.mark.anyio
async def test_two_people_in_real_browsers(app, serve, connect, provider, sign_in):
    class Bob:
        async def verify(self, token):
            return Caller("bob", issuer=provider.issuer, claims=BOB)

    url = serve(app, sign_in=sign_in, auth=Auth(verifiers=[Bob()]))
    wire = connect(url, headers={"authorization": "Bearer bob"})
    question = wire.call("refund", order="Q")["_meta"]["ferrule/question"]
    approval = wire.call("refund", **BIG, note="<img src=x onerror=alert(1)>")["_meta"]["ferrule/question"]
    follower = connect(url, headers={"authorization": "Bearer bob"}, capabilities=TASKS)
    follower.result(
        "tasks/update", {"taskId": approval["task_id"], "inputResponses": {"x": {"action": "accept"}}}
    )

    async with launched() as browser:
        bob, ada = await browser.new_page(), await browser.new_page()
        provider.user = BOB
        await bob.goto(question["url"])
        provider.user = ADA
        assert (await ada.goto(question["url"])).status == 404

        cookies = {cookie["name"]: cookie["value"] for cookie in await bob.context.cookies()}
        async with httpx2.AsyncClient(cookies=cookies, trust_env=False) as forger:
            assert (await forger.post(question["url"], data={"confirm": "true"})).status_code == 403
        await bob.get_by_role("button", name="Yes").click()
        await bob.get_by_role("heading", name="Your answer is in").wait_for()
        await bob.goto(f"{url}/approvals")
        assert "Nothing is waiting" in await bob.inner_text("main")

        await ada.goto(f"{url}/approvals")
        await ada.get_by_role("link", name="Refund 900 for A?").click()
        shown = await ada.inner_text("main")
        assert all(part in shown for part in ("bob@example.com", "refund", "<img src=x onerror=alert(1)>"))
        assert app.paid == ["Q"]
        await ada.get_by_label("Comment").fill("Checked with the warehouse")
        await ada.get_by_role("button", name="Approve").click()
        assert "Approved by ada@example.com" in await ada.get_by_role("status").inner_text()
        await ada.get_by_role("link", name="Approvals").click()
        assert "Nothing is waiting" in await ada.inner_text("main")
    eventually(lambda: app.paid == ["Q", "A"])
    assert text(wire.call("wait_for_task", task_id=approval["task_id"])) == "Refunded, approved by ada"
