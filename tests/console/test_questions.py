"""Questions by link, for clients that cannot ask."""

import asyncio
import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from mcp import Client as OfficialClient
from mcp import StdioServerParameters

from ferrule import Auth, Caller, Context, Declined
from ferrule.testing import Client, RequestError
from tests.support.browser import launched
from tests.support.http import Names, bearer
from tests.support.rounds import ended
from tests.support.wire import LEGACY, MODERN, TASKS, eventually, text

ADDRESS = {"name": "Ann", "postcode": "12345", "fragile": "true"}


@pytest.fixture
def web():
    with httpx2.Client(trust_env=False) as client:
        yield client


def link(result):
    return result["_meta"]["ferrule/question"]


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_the_page_takes_one_answer_on_any_replica(app, serve, connect, web, version):
    first, second = serve(app), serve(app)
    wire = connect(first, version=version)
    if version == LEGACY:
        wire.initialize()
    result = wire.call("refund", order="<b>A</b>")
    url, task_id = link(result)["url"], link(result)["task_id"]
    assert url in text(result)
    assert f'wait_for_task with task_id "{task_id}"' in text(result)
    assert not result.get("isError")

    page = web.get(url + "?confirm=true")
    assert "Refund 40 for &lt;b&gt;A&lt;/b&gt;?" in page.text
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert web.head(url).status_code == 200
    assert [web.get(miscopied).status_code for miscopied in (url + ".", url[:-1])] == [404, 404]
    assert web.post(url, data={}).status_code == 422
    assert not app.paid

    with ThreadPoolExecutor(5) as pool:
        waiting = pool.submit(wire.call, "wait_for_task", task_id=task_id)
        urls = [url, url.replace(first, second)] * 2
        posts = pool.map(lambda each: web.post(each, data={"confirm": "true"}).status_code, urls)
        assert sorted(posts) == [200, 409, 409, 409]
        assert text(waiting.result()) == "Refunded, approved by nobody"
    assert app.paid == ["<b>A</b>"]
    assert "closed" in web.get(url).text
    assert web.get(url.replace(task_id, "0" * 32)).status_code == 404


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [
        ({"name": " "}, "Fill this in."),
        ({"name": "A"}, "Use at least 2 characters."),
        ({"boxes": "10"}, "Enter at most 9."),
        ({"boxes": "1.5"}, "Enter a whole number."),
        ({"weight": "nan"}, "Enter a number."),
        ({"fragile": "maybe"}, "Choose yes or no."),
        ({"speed": "warp"}, "Choose from the options shown."),
        ({"extras": ["wrap", "bomb"]}, "Choose from the options shown."),
        ({"day": "31.12.2026"}, "Enter a date"),
        ({"site": "example"}, "Enter a whole address"),
        ({"postcode": "1"}, "That answer was not accepted: postcode"),
    ],
)
def test_an_answer_that_does_not_fit_is_sent_back_and_the_link_still_works(app, wrong, problem):
    with Client(app, can_answer=False, tasks=False) as client:
        asked = client.call("ship")
        with pytest.raises(AssertionError, match=f"422.*{re.escape(problem)}"):
            client.answer(asked, ADDRESS | wrong)
        client.answer(asked, ADDRESS | {"name": " Zoë\r\n", "boxes": " 2 "})
        shipped = client.call("wait_for_task", {"task_id": link(asked.raw)["task_id"]}).value
    assert (shipped["name"], shipped["boxes"]) == ("Zoë", 2)


@pytest.mark.anyio
async def test_every_kind_of_field_in_a_browser(app, serve, connect):
    wire = connect(serve(app))
    asked = link(await asyncio.to_thread(wire.call, "ship", message="<script>alert(1)</script>"))
    async with launched() as browser:
        page, problems = await browser.new_page(), []
        page.on("console", lambda message: problems.append(message.text))
        await page.goto(asked["url"])
        assert await page.get_by_role("heading").inner_text() == "<script>alert(1)</script>"
        typed = {"Name": "Ann", "Postcode": "12345", "Boxes": "3", "Weight": "1.5", "Day": "2027-01-02"}
        typed |= {"Pick Up": "2027-01-02T10:30", "Site": "https://a.example/", "Notes": "Ring\ntwice"}
        for label, value in typed.items():
            await page.get_by_label(label).fill(value)
        await page.get_by_label("Country").select_option("FR")
        for label in ("No", "fast", "wrap"):
            await page.get_by_label(label, exact=True).check()
        await page.get_by_label("card").uncheck()
        await page.get_by_label("Name").press("Enter")
        await page.get_by_role("heading", name="Your answer is in").wait_for()
    assert [problem for problem in problems if "Content Security" in problem] == []
    assert wire.call("wait_for_task", task_id=asked["task_id"])["structuredContent"] == {
        "name": "Ann",
        "postcode": "12345",
        "boxes": 3,
        "weight": 1.5,
        "fragile": False,
        "speed": "fast",
        "country": "FR",
        "extras": ["wrap"],
        "day": "2027-01-02",
        "pick_up": "2027-01-02T10:30:00Z",
        "site": "https://a.example/",
        "notes": "Ring\ntwice",
    }


def test_one_page_leads_to_the_next_and_a_visit_leaves_for_its_address(app, serve, connect, web):
    @app.tool(durable=True)
    async def connect_account(ctx: Context) -> list[bool]:
        both = await asyncio.gather(ctx.confirm("One?"), ctx.confirm("Two?"))
        return [*both, await ctx.visit("https://bank.example/connect?a=1", "Connect your bank")]

    wire = connect(serve(app))
    asked = link(wire.call("connect_account"))
    second = web.post(asked["url"], data={"confirm": "on"}, follow_redirects=True)
    assert "Two?" in second.text
    third = web.post(second.url, data={"confirm": "false"}, follow_redirects=True)
    assert "<strong>bank.example</strong>" in third.text
    assert web.post(third.url).headers["location"] == "https://bank.example/connect?a=1"
    assert json.loads(text(wire.call("wait_for_task", task_id=asked["task_id"]))) == [True, False, True]


def test_the_page_says_so_when_the_last_try_is_rejected(app, serve, connect, web, monkeypatch):
    monkeypatch.setattr("ferrule.console.questions._FOLLOW_SECONDS", 60)
    url = link(connect(serve(app)).call("ship"))["url"]
    pages = [web.post(url, data=ADDRESS | {"postcode": "x"}, timeout=90) for _ in range(3)]
    assert [page.status_code for page in pages] == [422] * 3
    assert "Your answer was not accepted" in pages[-1].text


def test_a_question_stays_open_while_another_branch_is_at_work(app, serve, connect, web):
    began, may_end = threading.Event(), threading.Event()

    def pack():
        began.set()
        may_end.wait(60)

    @app.tool(durable=True)
    async def send(ctx: Context) -> str:
        async def on_arrival():
            await ctx.wait_for("parcel")
            await ctx.step("pack", pack)

        wrap, _ = await asyncio.gather(ctx.confirm("Gift wrap?"), on_arrival())
        return f"{wrap=}"

    @app.tool
    async def arrive() -> None:
        await app.signal("parcel")

    wire = connect(serve(app))
    asked = link(wire.call("send"))
    wire.call("arrive")
    try:
        eventually(began.is_set)
        assert "Gift wrap?" in web.get(asked["url"], timeout=60).text
        posts = [web.post(asked["url"], data={"confirm": each}, timeout=60) for each in ("true", "false")]
        assert [post.status_code for post in posts] == [200, 409]
    finally:
        may_end.set()
    assert text(wire.call("wait_for_task", task_id=asked["task_id"])) == "wrap=True"


def test_a_client_with_tasks_and_no_forms_finds_the_link_in_the_status(app, serve, connect, web):
    wire = connect(serve(app), capabilities=TASKS)
    task = {"taskId": wire.call("refund", order="A")["taskId"]}
    shown = eventually(lambda: (now := wire.result("tasks/get", task)).get("statusMessage") and now)
    assert shown["status"] == "working"
    assert "inputRequests" not in shown
    assert link(shown)["url"] in shown["statusMessage"]
    web.post(link(shown)["url"], data={"confirm": "false"})
    assert text(ended(wire, task["taskId"])["result"]) == "Kept"


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_with_auth_only_the_caller_can_answer(app, era):
    with Client(app, caller=Caller("ann"), can_answer=False, era=era) as ann:
        task = ann.start("ship")
        for other, status in ((None, 401), (Caller("bob"), 404), (Caller("ann", tenant="other"), 404)):
            with pytest.raises(AssertionError, match=f"answered {status}"):
                ann.as_caller(other).answer(task, ADDRESS)
        ann.answer(task, Declined)
        assert task.result().text == "The user declined."


def test_with_auth_and_no_sign_in_the_client_is_refused_and_the_log_says_why(app, serve, connect, caplog):
    wire = connect(serve(app, auth=Auth(verifiers=[Names()])), headers=bearer("ann"))
    assert wire.error("tools/call", {"name": "ship"})["code"] == -32021
    assert "SIGN_IN_CLIENT_ID" in caplog.text


def test_a_caller_whom_no_browser_can_sign_in_as_gets_no_link(app, serve, connect, sign_in, caplog):
    @app.tool(durable=True)
    async def tidy(ctx: Context) -> bool:
        return await ctx.confirm("Sort first?", via_model=True)

    key = "k" * 32
    url = serve(app, sign_in=sign_in, auth=Auth(api_keys=f"nightly:{key}"))
    wire = connect(url, headers={"authorization": f"Bearer {key}"})
    assert wire.error("tools/call", {"name": "ship"})["code"] == -32021
    assert "browsers do not sign in at 'api-key'" in caplog.text
    asked = text(wire.call("tidy"))
    assert "`answer`" in asked and "link" not in asked


def test_other_tools_are_refused_and_a_fallback_comes_first(app):
    @app.tool(task="optional")
    async def plain(ctx: Context) -> bool:
        return await ctx.confirm("Sure?")

    @app.tool(durable=True)
    async def careful(ctx: Context) -> bool:
        return await ctx.confirm("Sure?", fallback=False)

    with Client(app, can_answer=False) as client:
        with pytest.raises(RequestError, match="durable=True") as refusal:
            client.call("plain")
        assert client.call("careful").value is False
    assert refusal.value.code == -32021


def test_the_model_brings_an_answer_only_where_the_author_allows_it(app):
    @app.tool(durable=True)
    async def tidy(ctx: Context) -> list[bool]:
        return [await ctx.confirm("Sort first?", via_model=True), await ctx.confirm("Delete?")]

    with Client(app, can_answer=False, tasks=False) as client:
        asked = client.call("tidy")
        task = {"task_id": link(asked.raw)["task_id"]}
        assert "`answer`" in asked.text
        assert "does not fit" in client.call("wait_for_task", task | {"answer": {"confirm": "perhaps"}}).text
        second = client.call("wait_for_task", task | {"answer": True})
        assert "Delete?" in second.text
        assert "`answer`" not in second.text
        assert (
            "No question is open that you may" in client.call("wait_for_task", task | {"answer": True}).text
        )
        client.answer(second, False)
        assert client.call("wait_for_task", task).value == [True, False]


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_on_stdio_the_page_is_served_on_loopback(tmp_path, store_url, web, mode):
    (tmp_path / "desk.py").write_text(
        "from ferrule import App, Context\napp = App('desk')\n@app.tool(durable=True)\n"
        "async def wipe(ctx: Context) -> bool:\n    return await ctx.confirm('Wipe?')\n"
    )
    command = StdioServerParameters(
        command=sys.executable,
        args=["-m", "ferrule", "run", "desk.py"],
        cwd=tmp_path,
        env={"MCP_STORE_URL": store_url},
    )
    async with OfficialClient(command, mode=mode) as client:
        asked = (await client.call_tool("wipe")).meta["ferrule/question"]
        assert asked["url"].startswith("http://127.0.0.1:")
        assert web.get(asked["url"], headers={"host": "evil.example"}).status_code == 400
        assert web.post(asked["url"].partition("/questions")[0], json={}).status_code == 404
        assert web.post(asked["url"], data={"confirm": "true"}).status_code == 200
        assert (await client.call_tool("wait_for_task", {"task_id": asked["task_id"]})).content[
            0
        ].text == "true"
