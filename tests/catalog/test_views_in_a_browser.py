"""Views in headless Chromium, in a sandboxed frame under the official host bridge."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from ferrule import ToolError, View
from tests.support import needs

ORDER_VIEW = needs.ROOT / "examples" / "order_view.html"
HOSTILE = "</script><img src=x onerror=document.body.remove()>"
ORDER = {
    "id": "A-1042",
    "customer": "Ada Lovelace",
    "status": "paid",
    "total": 248.0,
    "lines": [
        {"item": "Filter papers", "quantity": 3, "amount": 13.5},
        {"item": "Burr grinder", "quantity": 1, "amount": 124.0},
        {"item": "Pour-over kettle", "quantity": 1, "amount": 68.5},
        {"item": "Ethiopian beans, 500 g", "quantity": 2, "amount": 42.0},
    ],
}
ECHO = """<output></output><script>
ferrule.onResult((data) => (document.querySelector("output").textContent = JSON.stringify(data)));
</script>"""


@pytest.fixture(scope="module")
def _host(_served):
    needs.node()
    origin = _served[1].removesuffix("/mcp")

    def from_npm(route):
        path = needs.NODE_DIR / "node_modules" / urlsplit(route.request.url).path.removeprefix("/npm/")
        # One package imports its own files with no extension.
        route.fulfill(path=path if path.is_file() else f"{path}.js", content_type="text/javascript")

    with sync_playwright() as playwright, playwright.chromium.launch(**needs.chromium()) as browser:
        page = browser.new_page()
        page.route(f"{origin}/npm/**", from_npm)
        page.route(f"{origin}/host", lambda route: route.fulfill(path=Path(__file__).with_name("host.html")))
        page.goto(f"{origin}/host")
        expect.set_options(timeout=60_000)
        yield page


@pytest.fixture
def host(_host):
    errors = []

    def note(error):
        errors.append(error)

    _host.on("pageerror", note)
    yield _host
    _host.evaluate("async () => { await window.bridge?.close(); document.body.replaceChildren(); }")
    _host.remove_listener("pageerror", note)
    assert not errors


@pytest.fixture
def echo(tmp_path):
    (tmp_path / "echo.html").write_text(ECHO)
    return tmp_path / "echo.html"


def show(host, **what):
    host.evaluate("(what) => show(what)", what)
    return host.frames[-1]


def test_the_order_view_draws_the_result_and_follows_the_theme(app, host):
    app.tool(lambda: ORDER | {"customer": HOSTILE}, name="show_order", view=ORDER_VIEW)
    view = show(host, tool="show_order")
    expect(view.locator("#total")).to_have_text("248.00")
    expect(view.locator("#customer")).to_have_text(HOSTILE)
    expect(view.locator(".share")).to_have_text(["50%", "28%", "17%", "5%"])
    bar, track = (view.locator(part).first.bounding_box()["width"] for part in (".bar", ".track"))
    assert bar / track == pytest.approx(0.5, abs=0.01)
    expect(view.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    host.evaluate("bridge.setHostContext({theme: 'dark'})")
    expect(view.locator("body")).to_have_css("background-color", "rgb(27, 29, 33)")
    host.evaluate(
        "bridge.setHostContext({styles: {variables: {'--color-background-primary': 'rgb(1, 2, 3)'}}})"
    )
    expect(view.locator("body")).to_have_css("background-color", "rgb(1, 2, 3)")


def test_the_order_view_shows_an_error_or_a_cancellation(app, host):
    @app.tool(view=ORDER_VIEW)
    def show_order():
        raise ToolError("No such order.")

    view = show(host, tool="show_order")
    expect(view.locator("#notice")).to_have_text("No such order.")
    host.evaluate("bridge.sendToolCancelled({reason: 'Stopped.'})")
    expect(view.locator("#notice")).to_have_text("Stopped.")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("value", [[1, None], {"result": 1}, "plain"])
def test_a_page_gets_the_same_data_in_both_eras(app, host, echo, mode, value):
    app.tool(lambda: value, name="show", view=echo)
    view = show(host, tool="show", mode=mode)
    expect(view.locator("output")).to_have_text(json.dumps(value, separators=(",", ":")))


def test_a_page_carries_its_resources_data_as_text(app, host, echo):
    app.resource("orders://{id}", name="order", view=echo)(lambda id: [id, HOSTILE])
    view = show(host, uri="orders://7")
    expect(view.locator("output")).to_have_text(f'["7","{HOSTILE}"]')


@pytest.mark.parametrize(
    ("mime_type", "content", "shown"),
    [("application/x-ndjson", "1\n2", r'"1\n2"'), ("application/geo+json; charset=utf-8", "[1]", "[1]")],
)
def test_only_a_json_document_is_parsed(app, host, echo, mime_type, content, shown):
    app.resource("x://data", name="data", mime_type=mime_type, view=echo)(lambda: content)
    expect(show(host, uri="x://data").locator("output")).to_have_text(shown)


def test_a_page_reaches_the_server_and_the_host(app, host, echo):
    app.tool(lambda n: [n], name="show", view=echo)
    app.resource("x://it", name="it")(lambda: {"a": 1})
    view = show(host, tool="show", args={"n": 1})
    assert view.evaluate("new Promise(ferrule.onInput)") == {"n": 1}
    assert view.evaluate("ferrule.callTool('show', {n: 2})") == [2]
    assert "n: Field required" in view.evaluate("ferrule.callTool('show').catch((error) => error.message)")
    assert view.evaluate("ferrule.readResource('x://it')") == {"a": 1}
    assert view.evaluate("ferrule.request('no/such', {}).catch((error) => error.code)") == -32601
    view.evaluate("ferrule.openLink('https://example.com/').then(() => ferrule.sendMessage('Hi'))")
    message = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    assert host.evaluate("heard") == [{"url": "https://example.com/"}, message]
    assert host.evaluate("bridge.teardownResource({})") == {}


@pytest.mark.parametrize("modes", [[], ["inline", "fullscreen", "pip"]])
def test_a_page_declares_its_display_modes_and_asks_only_for_those_that_both_sides_have(
    app, host, echo, modes
):
    app.tool(lambda: 1, name="show", view=View(echo, display_modes=modes))
    view = show(host, tool="show")
    assert host.evaluate("bridge.getAppCapabilities()") == {"availableDisplayModes": modes or ["inline"]}
    host.evaluate("() => { bridge.onrequestdisplaymode = async (params) => (heard.push(params), params); }")
    host.evaluate("bridge.setHostContext({availableDisplayModes: ['inline', 'fullscreen']})")
    view.evaluate("new Promise((done) => ferrule.onContext((now) => now.availableDisplayModes && done()))")
    assert view.evaluate("ferrule.requestDisplayMode('pip')") == "inline"
    assert view.evaluate("ferrule.requestDisplayMode('fullscreen')") == ("fullscreen" if modes else "inline")
    assert host.evaluate("heard") == ([{"mode": "fullscreen"}] if modes else [])


def test_the_frame_grows_and_shrinks_with_the_page(app, host, echo):
    app.tool(lambda: 1, name="show", view=echo)
    view = show(host, tool="show")
    for height in 500, 40:
        view.evaluate(f"document.body.style = 'margin: 0; height: {height}px'")
        expect(host.locator("iframe")).to_have_css("height", f"{height}px")


def test_a_page_listens_only_to_its_host(app, host, echo):
    app.tool(lambda: "real", name="show", view=echo)
    view = show(host, tool="show")
    expect(view.locator("output")).to_have_text('"real"')
    forged = {
        "jsonrpc": "2.0",
        "method": "ui/notifications/tool-result",
        "params": {"structuredContent": "forged"},
    }
    post = (
        "(forged) => new Promise((done) => { onmessage = () => setTimeout(done); postMessage(forged, '*'); })"
    )
    view.evaluate(post, forged)
    assert view.locator("output").text_content() == '"real"'
