"""The console on loopback: `ferrule console` and `ferrule dev`."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import httpx2
import pytest
from playwright.async_api import expect

from tests.support import returns_desk
from tests.support.browser import launched
from tests.support.ports import steady_port
from tests.support.wire import TASKS, eventually


@pytest.fixture
def ferrule(tmp_path, store_url):
    """`ferrule(command, *options)` starts it on a copy of the desk, and returns the link that it prints."""
    (project := tmp_path / "project").mkdir()
    target, log = shutil.copy(returns_desk.__file__, project / "desk.py"), tmp_path / "log"
    env = {**os.environ, "MCP_STORE_URL": store_url, "DESK_STARTED": str(tmp_path / "started")}
    with contextlib.ExitStack() as stack:

        def start(command, *options):
            out = stack.enter_context(log.open("wb"))
            line = [sys.executable, "-m", "ferrule", command, str(target), *options]
            process = stack.enter_context(subprocess.Popen(line, env=env, stdout=out, stderr=out))
            stack.callback(process.terminate)
            eventually(lambda: "token=" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            return re.search(r"http\S+token=[\w-]+", log.read_text())[0]

        yield start


def test_the_link_admits_one_browser_and_nothing_of_the_app_runs(ferrule, serve, connect, tmp_path):
    wire = connect(serve(returns_desk.make_app(), run_tasks=False), capabilities=TASKS)
    task, link = wire.call("bill")["taskId"], ferrule("console")
    console = link.partition("/enter")[0]
    options = {"follow_redirects": True, "trust_env": False}
    with httpx2.Client(**options) as first, httpx2.Client(**options) as second:
        assert first.get(console).status_code == first.get(link + "x").status_code == 401
        assert task in first.get(link).text
        assert (second.get(link).status_code, first.get(link).status_code) == (401, 200)
        assert first.get(console, headers={"host": "example.com"}).status_code == 400
        assert first.post(f"{console}/tasks/{task}", data={"action": "cancel"}).status_code == 403
        assert "No worker is running" in first.get(f"{console}/workers").text
        assert "Sign-in is not set up" in first.get(f"{console}/sign-ins").text
        assert "take_back" in first.get(f"{console}/tools").text
        assert first.get(f"{console}/tools/greet").status_code == 404
        assert "Waiting for a worker" in first.get(f"{console}/tasks/{task}").text
    assert not (tmp_path / "started").exists()


@pytest.mark.anyio
async def test_dev_has_a_form_that_calls_a_tool_and_answers_its_questions(ferrule, tmp_path):
    link = ferrule("dev", "--port", str(steady_port()))
    async with launched() as browser:
        page = await browser.new_page()

        async def see(text):
            await expect(page.locator("main")).to_contain_text(text, timeout=20_000)

        async def open_form(tool):
            await page.get_by_role("link", name="Catalogue").click()
            await page.get_by_role("link", name=tool).click()

        await page.goto(link)
        await open_form("greet")
        await expect(page.get_by_label("loud").locator("option")).to_have_text(
            ["Default: false", "true", "false"]
        )
        await page.get_by_label("names").fill('["Ada", "<i>Bob"]')
        await page.get_by_label("times").fill("once")
        await page.get_by_label("loud").select_option("true")
        await page.get_by_role("button", name="Call").click()
        await see("This takes a whole number")
        await page.get_by_label("times").fill(" 1 ")
        await page.get_by_role("button", name="Call").click()
        await page.get_by_role("button", name="Yes").click()
        await see("HELLO ADA AND <I>BOB.")

        await open_form("take_back")
        await page.get_by_label("order").fill("007")
        await page.get_by_role("button", name="Call").click()
        await page.get_by_label("Reason").fill("Too small")
        await page.get_by_role("button", name="Send").click()
        await page.get_by_role("link", name="Open its task").click()
        await see("Waiting for the signal 'returned:007'")

        with (tmp_path / "project" / "desk.py").open("a") as source:
            source.write("\n# Saved.\n")
        eventually(lambda: (tmp_path / "log").read_text().count("Console: ") == 2)
        await page.reload()
        await page.get_by_label("Value").fill('{"weight": 2}')
        await page.get_by_role("button", name="Send").click()
        await see("Too small: 2 kg came back")
