import pytest
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse, Response

from ferrule import App, Caller
from ferrule.errors import DefinitionError, StoreUnavailable
from ferrule.settings import Auth
from ferrule.testing import Client
from tests.support.http import Names, bearer
from tests.support.servers import in_thread

FOREIGN = {"origin": "https://carrier.example"}


@pytest.fixture
def app():
    app = App("routed", max_request_bytes=1000)

    @app.route("/hooks/carrier", methods=["post"], public=True)
    async def carrier(request):
        return Response(await request.body())

    @app.route("/orders/{order:int}")
    def order(request):
        caller = request.state.caller
        return JSONResponse([request.path_params["order"], caller and caller.subject])

    app.route("/admin", scopes=["admin"])(lambda request: PlainTextResponse("admin"))
    app.route("/", public=True)(lambda request: PlainTextResponse("home"))

    @app.route("/fail/{how}", public=True)
    async def fail(request):
        errors = {"gone": HTTPException(410), "store": StoreUnavailable("down"), "exit": SystemExit(1)}
        raise errors.get(request.path_params["how"], RuntimeError("password=hunter2"))

    return app


@pytest.fixture
def origin(serve, app):
    return serve(app, auth=Auth(verifiers=[Names()])).removesuffix("/mcp")


def test_a_webhook_needs_no_token_from_any_origin_with_any_content(origin, http):
    for kind in ("application/x-www-form-urlencoded", "application/octet-stream"):
        headers = {**FOREIGN, "content-type": kind, "authorization": "Bearer the-carriers-own"}
        response = http.post(f"{origin}/hooks/carrier/", content=b"\xff=1", headers=headers)
        assert (response.status_code, response.content) == (200, b"\xff=1")
        assert "access-control-allow-origin" not in response.headers


def test_the_host_check_the_body_limit_and_the_methods_hold(origin, http):
    url = f"{origin}/hooks/carrier"
    assert http.post(url, headers={"host": "other.example"}).status_code == 421
    assert http.post(url, content=b"x" * 1001).status_code == 413
    assert http.post(url, content=iter([b"x" * 600] * 2)).status_code == 413
    assert (http.get(url).status_code, http.get(url).headers["allow"]) == (405, "POST")
    assert (http.get(origin).text, http.get(f"{origin}/orders/x").status_code) == ("home", 404)


def test_other_routes_are_behind_auth_and_know_their_caller(origin, http):
    refused = http.get(f"{origin}/orders/7")
    assert (refused.status_code, refused.headers["www-authenticate"][:6]) == (401, "Bearer")
    assert http.get(f"{origin}/orders/7", headers={**bearer("ann"), **FOREIGN}).json() == [7, "ann"]
    lacking = http.get(f"{origin}/admin", headers=bearer("ann"))
    assert (lacking.status_code, 'scope="admin"' in lacking.headers["www-authenticate"]) == (403, True)


def test_with_no_auth_a_scope_admits_nobody_and_a_foreign_page_is_refused(serve, app, http):
    origin = serve(app).removesuffix("/mcp")
    assert http.get(f"{origin}/orders/7").json() == [7, None]
    assert http.get(f"{origin}/orders/7", headers=FOREIGN).status_code == 403
    assert http.get(f"{origin}/admin").status_code == 403


def test_a_failure_shows_no_detail(origin, http, caplog):
    responses = [http.get(f"{origin}/fail/{how}") for how in ("gone", "store", "exit", "bug")]
    assert [response.status_code for response in responses] == [410, 503, 500, 500]
    assert "hunter2" not in responses[-1].text
    assert "hunter2" in caplog.text


def test_a_mounted_app_serves_its_routes_under_its_prefix(app, http):
    api = FastAPI()
    api.get("/orders/7")(lambda: "the parent's")
    app.mount(api, "/ai")
    with in_thread(lambda port: api) as origin:
        assert http.get(f"{origin}/ai/orders/7").json() == [7, None]
        assert http.get(f"{origin}/ai").text == "home"
        assert http.get(f"{origin}/orders/7").json() == "the parent's"


def test_the_test_client_calls_a_route(app):
    with Client(app, caller=Caller("ann", scopes=frozenset({"admin"}))) as client:
        assert client.http("POST", "/hooks/carrier", content=b"parcel").content == b"parcel"
        assert client.http("GET", "/orders/7").json() == [7, "ann"]
        assert client.http("GET", "/admin").text == "admin"
        assert client.as_caller(None).http("GET", "/admin").status_code == 401


@pytest.mark.parametrize(
    ("path", "options", "says"),
    [
        ("hooks", {}, "slash"),
        ("/a", {"public": True, "scopes": ["a"]}, "public"),
        ("/a", {"methods": []}, "no method"),
        ("/a/{b:colour}", {}, "colour"),
        ("/admin/", {}, "twice"),
    ],
)
def test_mistakes_are_caught_at_registration(app, path, options, says):
    with pytest.raises(DefinitionError, match=says):
        app.route(path, **options)(lambda request: None)
