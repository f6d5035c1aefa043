import contextlib
import json
from typing import Any

import pytest
from markupsafe import Markup

from ferrule import App, Context, SignIn
from ferrule.catalog.route import HttpRoute
from tests.support.servers import in_thread
from tests.support.sign_in import ORIGIN, SECRET, FakeProvider, Visitor


@pytest.fixture
def app():
    app = App("refund-desk")

    @app.tool
    async def whoami(ctx: Context) -> dict[str, Any]:
        caller = ctx.caller
        named = {name: getattr(caller, name) for name in ("subject", "issuer", "tenant", "client_id")}
        return {**named, "scopes": sorted(caller.scopes), "claims": dict(caller.claims)}

    @app.tool(scopes=["refunds"])
    async def refund() -> str:
        return "refunded"

    made = app.runtime

    def with_a_page(*args, **flags):
        runtime = made(*args, **flags)
        if runtime.sign_in:
            runtime.routes.append(HttpRoute("/me", _page_of(runtime.sign_in), public=True))
        return runtime

    app.runtime = with_a_page
    return app


def _page_of(sign_in):
    """A page as Ferrule's own are made: it shows who is signed in, with a button to sign out."""

    async def me(request):
        sessions = sign_in.sessions
        if (caller := await sessions.caller(request)) is None:
            return sessions.sign_in(f"/me?{request.url.query}", ["operate"])
        shown = {"issuer": caller.issuer, "subject": caller.subject, "tenant": caller.tenant}
        text = (
            f"<pre>{json.dumps(shown | {'scopes': sorted(caller.scopes)})}</pre>"
            f'<form method="post" action="{sessions.sign_out_url}"><button>Sign out</button>'
            f'<input type="hidden" name="form_token" value="{sessions.pages.form_token(request)}"></form>'
        )
        return sessions.pages.render(request, "notice.html", heading="Me", text=Markup(text))

    return me


@pytest.fixture
def provider():
    provider = FakeProvider()
    with in_thread(provider.asgi):
        yield provider


@pytest.fixture
def settings(provider):
    """`settings(**changes)` is the `SignIn` of these tests."""

    def make(**changes):
        defaults = {
            "issuer": provider.issuer,
            "client_id": "desk",
            "client_secret": SECRET,
            "allow": ["@example.com"],
            "scopes": {"refunds": ["groups=finance"], "orders:read": ["*"]},
        }
        return SignIn(**defaults | changes)

    return make


@pytest.fixture
def visit(provider):
    with contextlib.ExitStack() as stack:

        def start(urls, base=""):
            visitor = Visitor(provider, urls, base)
            stack.enter_context(visitor.http)
            return visitor

        yield start


@pytest.fixture
def start(app, serve, settings, visit):
    """`start(replicas=, server=, **changes)` serves the app, and returns a visitor to its replicas."""

    def start(replicas=1, server=None, **changes):
        flags = {"resource_uri": f"{ORIGIN}/mcp", "sign_in": settings(**changes), **(server or {})}
        return visit([serve(app, **flags) for _ in range(replicas)])

    return start
