"""A page on another origin calls the server from headless Chromium."""

import pytest

from ferrule import Auth
from tests.support.browser import launched, page_server
from tests.support.http import Desk, Names, bearer, request

FETCH = """async ([url, headers, body]) => {
    const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
    return { challenge: response.headers.get("www-authenticate"), body: await response.json() };
}"""


@pytest.mark.anyio
async def test_a_page_reads_the_challenge_and_the_result_unless_cors_is_off(serve):
    app = Desk(auth=Auth(verifiers=[Names()])).app
    url, closed = serve(app), serve(app, enable_cors=False)
    headers, body = request("tools/call", {"name": "add", "arguments": {"a": 1, "b": 2}})
    signed = headers | bearer("ann")
    with page_server("") as home:
        async with launched() as browser:
            page = await browser.new_page()
            await page.goto(home)
            assert (await page.evaluate(FETCH, [url, headers, body]))["challenge"].startswith("Bearer")
            reply = await page.evaluate(FETCH, [url, signed, body])
            assert reply["body"]["result"]["structuredContent"] == 3
            with pytest.raises(Exception, match="Failed to fetch"):
                await page.evaluate(FETCH, [closed, signed, body])
