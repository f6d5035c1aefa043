"""Official clients and Chromium, through a balancer and two replicas, against a real provider."""

import asyncio
import contextlib
import itertools
import json
import os
from dataclasses import dataclass

import httpx2
import pytest
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from ferrule import Auth, Context, SignIn
from tests.support import needs
from tests.support.browser import launched, page_server
from tests.support.ports import steady_port
from tests.support.servers import in_thread
from tests.support.sign_in import SECRET, query, s256
from tests.support.wallet import Wallet

pytestmark = pytest.mark.anyio

CONFORMANCE = "node_modules/@modelcontextprotocol/conformance/dist/index.js"


@contextlib.asynccontextmanager
async def node(*arguments):
    process = await asyncio.create_subprocess_exec(
        needs.node(), *map(str, arguments), cwd=needs.NODE_DIR, stdout=asyncio.subprocess.PIPE
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


@dataclass
class Fleet:
    origin: str
    served: list
    issuer: str

    async def register(self, name, redirect_uri):
        async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
            metadata = {
                "client_name": name,
                "redirect_uris": [redirect_uri],
                "token_endpoint_auth_method": "none",
            }
            return (await http.post(f"{self.origin}/oauth/register", json=metadata)).json()["client_id"]

    async def consent_url(self, name, redirect_uri, **more):
        client_id = await self.register(name, redirect_uri)
        parameters = {"response_type": "code", "code_challenge": s256("v"), "code_challenge_method": "S256"}
        return str(
            httpx2.URL(
                f"{self.origin}/oauth/authorize", params={"client_id": client_id, **parameters, **more}
            )
        )


@pytest.fixture
async def fleet(app, serve, request):
    replicas, served, turns = [], [], itertools.cycle([0, 1])

    async def balance(request):
        turn = next(turns)
        served.append((request.url.path, turn))
        url = httpx2.URL(replicas[turn]).copy_with(raw_path=httpx2.URL(str(request.url)).raw_path)
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
            answer = await http.request(
                request.method, url, headers=request.headers.raw, content=await request.body()
            )
        response = Response(answer.content, answer.status_code)
        response.raw_headers = answer.headers.raw
        return response

    with in_thread(
        lambda port: Starlette(routes=[Route("/{path:path}", balance, methods=["GET", "POST"])])
    ) as at:
        # Another site than the provider's 127.0.0.1, so that the browser applies its rules for cookies.
        origin, port = at.replace("127.0.0.1", "localhost"), steady_port()
        async with node("sign-in-provider.mjs", port, f"{origin}/oauth/callback") as provider:
            sign_in = SignIn(
                issuer=f"http://127.0.0.1:{port}",
                client_id="desk",
                client_secret=SECRET,
                allow=["ada@example.com", "bob@example.com"],
                scopes={"refunds": ["groups=finance"], "orders:read": ["*"]},
                provider_tokens=True,
            )
            flags = {"resource_uri": f"{origin}/mcp", "secret_keys": "k" * 32}
            if getattr(request, "param", None) == "only verifies":
                flags["auth"] = Auth(server_url=sign_in.issuer)
                sign_in = SignIn(client_id="desk", client_secret=SECRET)
            replicas += [serve(app, sign_in=sign_in, **flags) for _ in range(2)]
            assert await provider.stdout.readline() == b"listening\n"
            yield Fleet(origin, served, f"http://127.0.0.1:{port}")


@pytest.fixture(scope="module")
async def chromium():
    async with launched() as browser:
        yield browser


@pytest.fixture
async def page(chromium):
    async with await chromium.new_context(
        viewport={"width": 600, "height": 720}, device_scale_factor=1.5
    ) as context:
        context.set_default_timeout(60_000)
        yield await context.new_page()


async def allow(page, url, user=None):
    """Agree, log in if the provider does not know this browser yet, and return where that ends."""
    await page.goto(url)
    await page.get_by_role("button", name="Allow").click()
    if user:
        await page.locator("[name=user]").fill(user)
        await page.get_by_role("button", name="Log in").click()
    await page.wait_for_url(lambda url: "code=" in url)
    return page.url


@pytest.mark.parametrize("generation", [1, 2])
@pytest.mark.parametrize(
    ("user", "refund"), [("ada", "refunded"), ("bob", "This account does not have the scope refunds")]
)
async def test_the_typescript_clients_sign_in_once_and_refresh(fleet, page, generation, user, refund):
    async with node("sign-in-client.mjs", f"{fleet.origin}/mcp", generation) as client:
        await allow(page, (await client.stdout.readline()).decode().strip(), user)
        report = json.loads(await client.stdout.readline())
    assert report["first"]["claims"]["email"] == f"{user}@example.com"
    assert refund in report["refund"]
    assert (report["last"]["scopes"], report["rotated"]) == (report["first"]["scopes"], True)
    assert {turn for path, turn in fleet.served if path.startswith("/oauth/")} == {0, 1}


async def test_the_python_client_acts_at_the_provider_until_the_account_is_disabled(app, fleet, page):
    users, url, wallet = ["ada"], f"{fleet.origin}/mcp", Wallet()

    @app.tool
    async def me(ctx: Context) -> str:
        async with httpx2.AsyncClient(trust_env=False) as http:
            headers = {"authorization": f"Bearer {await ctx.provider_token()}"}
            return (await http.get(f"{fleet.issuer}/me", headers=headers)).json()["email"]

    async def open_page(url):
        await allow(page, url, users.pop(0))

    async def answer():
        return AuthorizationCodeResult(**query(page.url))

    with page_server("Back in the app") as home:
        metadata = OAuthClientMetadata(client_name="Notes", redirect_uris=[f"{home}/done"])
        auth = OAuthClientProvider(url, metadata, wallet, open_page, answer)
        async with (
            httpx2.AsyncClient(auth=auth, trust_env=False, timeout=60) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            assert (await client.call_tool("refund")).content[0].text == "refunded"
            assert (await client.call_tool("me")).content[0].text == "ada@example.com"
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:

        async def refresh(token):
            form = {
                "grant_type": "refresh_token",
                "refresh_token": token,
                "client_id": wallet.client.client_id,
            }
            form["client_secret"] = wallet.client.client_secret or ""
            return (await http.post(f"{fleet.origin}/oauth/token", data=form)).json()

        # This provider revokes a grant whose refresh token is used twice.
        racing = await asyncio.gather(*(refresh(wallet.tokens.refresh_token) for _ in range(4)))
        tokens = await refresh(racing[0]["refresh_token"])
        await http.post(f"{fleet.issuer}/disable/ada")
        assert (await refresh(tokens["refresh_token"]))["error"] == "invalid_grant"


@pytest.mark.parametrize("fleet", ["signs in", "only verifies"], indirect=True)
async def test_a_browser_signs_in_to_our_own_pages_and_out_again(fleet, page):
    await page.goto(f"{fleet.origin}/me?tab=1")
    await page.locator("[name=user]").fill("ada")
    await page.get_by_role("button", name="Log in").click()
    await page.wait_for_url(f"{fleet.origin}/me?tab=1")
    caller = json.loads(await page.locator("pre").inner_text())
    assert (caller["issuer"], caller["subject"], "refunds" in caller["scopes"]) == (fleet.issuer, "ada", True)
    await page.get_by_role("button", name="Sign out").click()
    await page.get_by_role("heading", name="You are signed out").wait_for()
    assert (await page.request.get(f"{fleet.origin}/me", max_redirects=0)).status == 303


async def test_the_conformance_runner_passes_the_authorization_server(fleet, page, tmp_path):
    client_id = await fleet.register("Runner", "http://127.0.0.1/callback")
    options = [
        "--url",
        fleet.origin,
        "--resource",
        f"{fleet.origin}/mcp",
        "--port",
        steady_port(),
        "-o",
        tmp_path,
    ]
    async with node(CONFORMANCE, "authorization", "--client-id", client_id, *options) as runner:
        async for line in runner.stdout:
            if line.startswith(f"{fleet.origin}/oauth/authorize?".encode()):
                await allow(page, line.decode().strip(), "bob")
        assert await runner.wait() == 0
    checks = [check for path in tmp_path.rglob("checks.json") for check in json.loads(path.read_bytes())]
    assert {check["id"]: check["status"] for check in checks} == {
        "authorization-server-metadata": "SUCCESS",
        "authorization-server-metadata-cimd": "SUCCESS",
        "authorization-code-grant": "SUCCESS",
    }


async def test_a_clients_name_stays_text_and_the_page_cannot_be_framed(fleet, page):
    name = """</bdi><script>document.title=1</script><img src=x>"'&amp;"""
    url = await fleet.consent_url(name, "https://notes.example/" + "long'" * 60)
    await page.set_viewport_size({"width": 320, "height": 640})
    await page.goto(url)
    assert await page.locator("#client").inner_text() == name
    assert await page.locator("#destination").inner_text() == "notes.example"
    assert await page.locator("script, img").count() == 0
    assert await page.evaluate("document.documentElement.scrollWidth") == 320
    assert await page.locator("form").evaluate("form => getComputedStyle(form).display") == "flex"

    with page_server(f'<iframe src="{url}"></iframe>') as other_site:
        await page.goto(other_site)
        assert await page.frames[1].get_by_role("button", name="Allow").count() == 0


async def test_denying_returns_to_the_app_and_an_unlisted_user_is_told_why(fleet, page):
    """With SCREENSHOTS=docs in the environment, this also renews the picture of the consent page."""
    with page_server("Back in the app") as home:
        url = await fleet.consent_url("Notes", f"{home}/callback", scope="refunds orders:read")
        await page.goto(url)
        if folder := os.environ.get("SCREENSHOTS"):
            await page.screenshot(path=f"{folder}/sign-in-consent.png")
        await page.get_by_role("button", name="Deny").click()
        await page.wait_for_url(f"{home}/callback?error=access_denied*")
        await allow(page, url, "eve")
        assert "This account may not use refund-desk" in await page.locator("main").inner_text()
        await page.get_by_role("link").click()
        assert query(page.url)["error"] == "access_denied"
