"""The operator's console, on a server that signs people in."""

import contextlib
import html
import json
import logging
import re
import sqlite3

import httpx2
import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from ferrule import App, Auth, Caller, Context
from ferrule.console.operator import task_list
from tests.support import format_1_app
from tests.support.browser import launched
from tests.support.needs import ROOT
from tests.support.returns_desk import Reason, make_app
from tests.support.servers import in_thread
from tests.support.sign_in import ADA, BOB, audit_trail
from tests.support.wire import TASKS, eventually

ASKS = {**TASKS, "elicitation": {"form": {}}}
MARKUP = "<img src=x onerror=alert(1)>"


class Names:
    """A token is `name` or `name.tenant`."""

    async def verify(self, token):
        name, _, tenant = token.partition(".")
        return Caller(name, tenant=tenant or None, claims={"email": f"{name}@example.com"})


class Desk:
    def __init__(self, app, url, connect, provider):
        self.app, self.url, self.console = app, url, url.removesuffix("/mcp") + "/console"
        self._connect, self._provider, self._wires, self.browsers = connect, provider, {}, []

    def wire(self, user="bob"):
        if user not in self._wires:
            headers = {"authorization": f"Bearer {user}"}
            self._wires[user] = self._connect(self.url, headers=headers, capabilities=ASKS)
        return self._wires[user]

    def start(self, tool, user="bob", **arguments):
        return self.wire(user).call(tool, **arguments)["taskId"]

    def until(self, task, state, user="bob"):
        def reached():
            shown = self.wire(user).result("tasks/get", {"taskId": task})
            return state in f"{shown['status']} {shown.get('statusMessage')}" and shown

        return eventually(reached)

    def awaiting_parcel(self, user="bob"):
        task = self.start("take_back", user, order="A-1042")
        [key] = self.until(task, "input_required", user)["inputRequests"]
        answer = {key: {"action": "accept", "content": {"reason": "Too small"}}}
        self.wire(user).result("tasks/update", {"taskId": task, "inputResponses": answer})
        self.until(task, "Waiting for an event", user)
        return task

    def signed_in(self, user):
        self._provider.user = user
        browser = httpx2.Client(base_url=self.console, follow_redirects=True, trust_env=False)
        self.browsers.append(browser)
        browser.get("")
        return browser


@pytest.fixture
def open_desk(serve, connect, provider, sign_in):
    desks = []

    def start(app=None, **auth):
        app = app or make_app()
        url = serve(app, sign_in=sign_in, auth=Auth(verifiers=[Names()], **auth))
        desks.append(Desk(app, url, connect, provider))
        return desks[-1]

    yield start
    for browser in (browser for desk in desks for browser in desk.browsers):
        browser.close()


def post(browser, path, **form):
    token = re.search(r'name="form_token" value="(\w+)"', browser.get("").text)[1]
    return browser.post(path, data={**form, "form_token": token})


def listed(response):
    return re.findall(r'id="task-(\w+)"', response.text)


def link(response, name):
    return str(response.url.join(html.unescape(re.search(f'id="{name}" href="([^"]+)"', response.text)[1])))


@pytest.mark.anyio
async def test_an_operator_follows_retries_signals_cancels_and_revokes_in_a_real_browser(
    open_desk, provider, caplog
):
    caplog.set_level(logging.INFO, "ferrule.audit")
    desk, complaints = open_desk(), []
    bob = desk.signed_in(BOB)
    async with launched() as browser:
        page = await browser.new_page(viewport={"width": 360, "height": 740})
        page.on(
            "console", lambda message: "Content Security" in message.text and complaints.append(message.text)
        )
        page.on("pageerror", lambda error: complaints.append(error))

        async def see(text):
            await expect(page.locator("main")).to_contain_text(text, timeout=20_000)
            assert await page.locator("html").evaluate("html => html.scrollWidth") <= 360

        provider.user = ADA
        await page.goto(desk.console)
        await see("No tasks yet")
        await page.get_by_label("Caller").fill("half typed")
        desk.until(failing := desk.start("bill", note=MARKUP), "completed")
        await see("was refused")
        await expect(page.get_by_role("img", name=re.compile("Failed.*highest is 1"))).to_be_visible(
            timeout=20_000
        )
        await expect(page.get_by_label("Caller")).to_have_value("half typed")

        await page.get_by_role("link", name=f"bill {failing[:8]}").press("Enter")
        await see("RuntimeError: card 4242 <b>was refused</b>")
        await see(MARKUP)
        desk.app.broken = False
        await page.get_by_role("button", name="Retry").click()
        await see("paid")

        await page.goto(f"{desk.console}/tasks/{desk.awaiting_parcel()}")
        await page.get_by_label("Value").fill('{"weight": ')
        await page.get_by_role("button", name="Send").click()
        await see("The value is not JSON")
        await page.get_by_label("Value").fill('{"weight": 2}')
        await page.get_by_role("button", name="Send").click()
        await see("Too small: 2 kg came back")
        rows = [
            " ".join(row.split()) for row in await page.locator(".timeline li:not(.minor)").all_inner_texts()
        ]
        assert [re.sub(r" [\d.]+ m?s$", "", row) for row in rows] == [
            'Question Why is it coming back? Answered {"reason": "Too small"}',
            "Step book courier Try 1 failed ConnectionError: The courier's API answered 503",
            'Step book courier {"tracking": "JD0146", "day": "Friday"}',
            """Wait Waited for the signal 'returned:A-1042' {"weight": 2}""",
            'Step refund {"refunded": 129.0}',
        ]

        await page.goto(f"{desk.console}/tasks/{(sleeping := desk.start('remind'))}")
        await see("Waiting for a sleep")
        await page.get_by_text("Cancel…").press("Enter")
        await page.get_by_role("button", name="Cancel the task").click()
        desk.until(sleeping, "cancelled")

        await page.get_by_role("link", name="Workers").click()
        await see("Live")
        await page.get_by_role("link", name="Catalogue").click()
        await see(re.compile(r"takes about [1-9][\d,]+ tokens"))
        await page.get_by_role("link", name="Sign-ins").click()
        await page.get_by_text("Revoke bob@example.com").click()
        await page.get_by_role("button", name="Revoke access").click()
        await see("Sign-ins ended: 1")
    assert "sign-in" in bob.get("", follow_redirects=False).headers["location"]
    assert not complaints
    for event in ("retried", "signalled", "cancelled"):
        assert [record["subject"] for record in audit_trail(caplog, event)] == ["ada"]


def test_it_needs_the_scope_and_its_own_forms(open_desk):
    desk = open_desk()
    desk.until(task := desk.start("remind"), "Waiting")
    bob, ada = desk.signed_in(BOB), desk.signed_in(ADA)
    for path in ("", f"tasks/{task}", "workers", "sign-ins", "tools"):
        assert (bob.get(path).status_code, ada.get(path).status_code) == (403, 200)
    assert post(bob, f"tasks/{task}", action="cancel").status_code == 403
    assert ada.post(f"tasks/{task}", data={"action": "cancel"}).status_code == 403
    assert ada.post("sign-ins", data={"user": "bob"}).status_code == 403
    assert post(ada, f"tasks/{task}", action="retry").status_code == 409
    assert ada.get("tools/greet").status_code == ada.get("tasks/nothing").status_code == 404
    assert "Waiting for a sleep" in ada.get(f"tasks/{task}").text


def test_an_approval_is_shown_and_cannot_be_sent_as_a_signal(open_desk):
    app = make_app()

    @app.tool(durable=True)
    async def wipe(ctx: Context) -> None:
        await ctx.approval("Wipe it?", scope="approve")

    desk = open_desk(app)
    url = desk.until(task := desk.start("wipe"), "must approve")["_meta"]["ferrule/question"]["url"]
    ada = desk.signed_in(ADA)
    shown = ada.get(f"tasks/{task}").text
    assert "Needs approve" in shown
    assert "Send a signal" not in shown
    post(ada, url, decision="approve", comment="Go ahead")
    desk.until(task, "completed")
    assert re.search(
        r"Wipe it\?.*Approved by ada@example.com.*Go ahead", ada.get(f"tasks/{task}").text, re.DOTALL
    )


def test_a_link_keeps_its_filters_through_the_sign_in(open_desk):
    browser = open_desk().signed_in(ADA)
    browser.cookies.clear()
    filters = {"status": "failed", "caller": "zoë & co"}
    assert dict(browser.get("", params=filters).url.params) == filters
    browser.cookies.clear()
    assert browser.get("", params={"caller": "x" * 2000}).status_code == 200


def test_filters_and_pages(open_desk, monkeypatch):
    desk = open_desk()
    ada = desk.signed_in(ADA)
    desk.until(failed := desk.start("bill", "cy"), "completed", "cy")
    sleeping = [desk.start("remind") for _ in range(3)][::-1]
    for task in sleeping:
        desk.until(task, "Waiting")
    for query, expected in [
        ({"status": " Failed "}, [failed]),
        ({"status": "waiting", "tool": "remind "}, sleeping),
        ({"caller": "CY@example"}, [failed]),
        ({"from": "2001-01-01T00:00", "tool": "bill"}, [failed]),
        ({"to": "2001-01-01 00:00"}, []),
        ({"from": "9999-01-01"}, []),
    ]:
        assert listed(ada.get("", params=query)) == expected, query
    assert listed(ada.get(link(ada.get(f"tasks/{failed}"), "owner"))) == [failed]
    for query in ({"status": "odd"}, {"from": "yesterday"}, {"before": "nan_x"}):
        assert ada.get("", params=query).status_code == 422

    for name in ("ROWS", "MAX_SEARCHED", "_BATCH"):
        monkeypatch.setattr(task_list, name, 2)
    first = ada.get("")
    assert listed(first) + listed(ada.get(link(first, "older"))) == [*sleeping, failed]
    assert listed(ada.get("", params={"caller": "cy"})) == [failed]
    first = ada.get("", params={"caller": "cy@"})
    assert "Search older tasks" in first.text
    assert (listed(first), listed(ada.get(link(first, "older")))) == ([], [failed])


def test_an_operator_of_one_tenant_sees_and_changes_only_that_tenant(open_desk):
    desk = open_desk(tenant_claim="org")
    desk.until(theirs := desk.start("bill", "bob.south"), "completed", "bob.south")
    ours = desk.awaiting_parcel("cy.north")
    south = desk.signed_in({**ADA, "sub": "sam", "email": "sam@example.com", "org": "south"})
    north = desk.signed_in({**ADA, "org": "north"})
    assert (listed(north.get("")), listed(south.get(""))) == ([ours], [theirs])
    assert listed(north.get(link(south.get(f"tasks/{theirs}"), "owner"))) == []
    assert north.get(f"tasks/{theirs}").status_code == 404
    assert post(north, f"tasks/{theirs}", action="retry").status_code == 404
    assert "every tenant" in post(north, f"tasks/{ours}", action="signal").text
    assert "sam@" not in north.get("sign-ins").text
    assert post(north, "sign-ins", user="sam").status_code == 404
    failures = re.compile(r"Failed</span> <strong>(\d+)")
    eventually(lambda: failures.search(south.get("").text)[1] == "1")
    assert failures.search(north.get("").text)[1] == "0"


def test_it_hides_no_route_of_the_author_or_of_a_parent(open_desk):
    async def own(request):
        return PlainTextResponse("ours")

    parent, app = Starlette(routes=[Route("/console", own)]), make_app()
    make_app().mount(parent)
    app.route("/console", public=True)(own)
    with in_thread(lambda port: parent) as origin:
        for url in (f"{origin}/console", open_desk(app).console):
            assert httpx2.get(url, trust_env=False).text == "ours"


def test_it_works_under_the_prefix_of_a_mounted_app(provider, sign_in, store_url):
    def parent(port):
        resource = f"http://127.0.0.1:{port}/desk/mcp"
        application = Starlette()
        App("desk", sign_in=sign_in, resource_uri=resource, store_url=store_url).mount(application, "/desk")
        return application

    provider.user = ADA
    with in_thread(parent) as origin, httpx2.Client(follow_redirects=True, trust_env=False) as browser:
        page = browser.get(f"{origin}/desk/console/workers")
    assert (page.status_code, page.url.path) == (200, "/desk/console/workers")
    assert 'href="/desk/console/tools"' in page.text


def test_the_timeline_shows_what_went_wrong_and_keeps_to_its_limits(open_desk):
    app = make_app()

    @app.tool(durable=True)
    async def unlucky(ctx: Context) -> None:
        with contextlib.suppress(TimeoutError):
            await ctx.wait_for("never", timeout=0.01)
        with contextlib.suppress(ZeroDivisionError):
            await ctx.step("divide", divmod, 1, 0)
        await ctx.step("large", lambda: "x" * 30_000)
        await ctx.ask(Reason, "Why?")

    @app.tool(durable=True)
    async def long(ctx: Context) -> None:
        for number in range(210):
            await ctx.step(f"step {number}.", str, number)

    desk = open_desk(app)
    ada = desk.signed_in(ADA)
    [key] = desk.until(task := desk.start("unlucky"), "input_required")["inputRequests"]
    desk.wire().result("tasks/update", {"taskId": task, "inputResponses": {key: {"action": "decline"}}})
    desk.until(task, "completed")
    expected = (
        r"The time ran out.*divide.*ZeroDivisionError: integer.*10,000 more characters.*Why\?.*Declined"
    )
    assert re.search(expected, ada.get(f"tasks/{task}").text, re.DOTALL)

    desk.until(task := desk.start("long"), "completed")
    latest = ada.get(f"tasks/{task}")
    assert re.findall(r"step (\d+)\.", ada.get(link(latest, "earlier")).text + latest.text) == [
        *map(str, range(210))
    ]


def test_tasks_that_the_last_release_stored_have_their_pages(open_desk, store_url):
    stored = json.loads((ROOT / "tests" / "runs" / "format_1_runs.json").read_bytes())
    with contextlib.closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database:
        database.executescript("\n".join(stored["sql"]))
    ada = open_desk(format_1_app.make_app([])).signed_in(ADA)
    assert set(stored["tasks"].values()) <= set(listed(ada.get("")))
    pages = [ada.get(f"tasks/{task}").text for task in stored["tasks"].values()]
    assert all('class="kind">Question' in page for page in pages)
    assert any('class="kind">Step' in page for page in pages)
