"""Who gets into the pages for approvals and files."""

import secrets

import pytest
from starlette.responses import JSONResponse

from ferrule import Auth, Context, File, SignIn
from tests.sign_in.test_sessions import open_session
from tests.support.issuer import Issuer
from tests.support.servers import in_thread
from tests.support.sign_in import ADA, BOB, ORIGIN, query


@pytest.fixture(autouse=True)
def tools(app):
    @app.tool
    def export() -> File:
        return File(bytes(2_000_000), uri="file:///salaries.csv")

    @app.tool(durable=True)
    async def pay(account: str, ctx: Context, scope: str = "refunds") -> None:
        await ctx.approval("Pay?", scope=scope)


def approval_link(visitor, tokens, **arguments):
    return visitor.wire(tokens).call("pay", account="DE89", **arguments)["_meta"]["ferrule/question"]["url"]


def test_a_download_is_for_its_callers_browser_or_token(start):
    visitor = start(replicas=2, server={"auth": Auth(api_keys="cron:" + "k" * 32)})
    ada, bob, cron = visitor.sign_in(), visitor.sign_in(BOB), {"access_token": "k" * 32}
    url, of_cron = (visitor.wire(tokens).call("export")["content"][1]["uri"] for tokens in (ada, cron))

    def status(url, tokens):
        return visitor.send("GET", url, {"authorization": f"Bearer {tokens['access_token']}"}).status_code

    assert query(visitor.send("GET", url).headers["location"])["next"] == url.removeprefix(ORIGIN)
    assert [status(url, tokens) for tokens in (ada, bob, cron, {"access_token": "x"})] == [200, 404, 404, 401]
    assert [status(of_cron, tokens) for tokens in (ada, cron)] == [404, 200]
    open_session(visitor, BOB)
    assert visitor.send("GET", url).status_code == 404
    visitor.cookies.clear()
    open_session(visitor, ADA)
    assert visitor.send("GET", url).content == bytes(2_000_000)


def test_to_claim_the_callers_address_does_not_show_their_request(start):
    visitor = start(allow=["*"])
    url = approval_link(visitor, visitor.sign_in())
    open_session(visitor, BOB | {"email": ADA["email"], "email_verified": False})
    assert visitor.send("GET", url).status_code == 404
    visitor.cookies.clear()
    open_session(visitor, ADA)
    assert "DE89" in visitor.send("GET", url).text


class Granter(Issuer):
    """Gives Bo the scopes that were asked for, of those that he may have."""

    allowed = frozenset({"approve", "ferrule:operate"})

    async def _answer(self, request):
        if request.url.path != "/token":
            return await super()._answer(request)
        asked = (await request.form())["code"].split()[1:]
        token = self.token(sub="bo", scope=" ".join(self.allowed.intersection(asked)))
        return JSONResponse({"access_token": token})


@pytest.mark.parametrize("first", ["/mcp/approvals", "link", "/console"])
def test_a_server_that_only_verifies_asks_its_issuer_for_each_scope_that_a_page_needs(
    app, serve, visit, first
):
    issuer, trips = Granter(), []

    def browse(url):
        while (page := visitor.send("GET", url)).status_code == 303:
            url = page.headers["location"]
            if url.startswith(issuer.url):
                trips.append(asked := query(url))
                assert len(trips) < 10
                code = f"{secrets.token_hex(4)}+{asked['scope'].replace(' ', '+')}"
                url = f"{ORIGIN}/oauth/callback?state={asked['state']}&code={code}"
        return page

    with in_thread(lambda port: issuer) as url:
        issuer.url = issuer.origin = url
        issuer.metadata |= {"token_endpoint": f"{url}/token", "authorization_endpoint": f"{url}/authorize"}
        flags = {"auth": Auth(server_url=url), "sign_in": SignIn(client_id="desk", client_secret="s")}
        visitor = visit([serve(app, resource_uri=f"{ORIGIN}/mcp", **flags)])
        ada = {"access_token": issuer.token()}
        link, other = (approval_link(visitor, ada, scope=scope) for scope in ("approve", "audit"))
        assert browse(link if first == "link" else first).status_code == 200
        assert link.rpartition("/")[2] in browse("/mcp/approvals").text
        assert [browse(url).status_code for url in (link, "/console", other)] == [200, 200, 404]
        trips.clear()
        assert [browse(url).status_code for url in (link, "/console", other)] == [200, 200, 404]
        assert not trips
