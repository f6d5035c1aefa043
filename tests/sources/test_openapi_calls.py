"""Replies, credentials, redirects, and writes as steps."""

import asyncio
import gzip
import json
import socket
import socketserver
import threading

import pytest
from fastapi import FastAPI

from ferrule import App, Caller, Module
from ferrule.sources.openapi import network
from ferrule.testing import Client
from tests.sources.apis import STRING, Recorder, document, obj, one, operation, parameter, posting

JSON = {"content-type": "application/json"}


def answered(api, *reply):
    api.replies.append(reply)
    responses = {
        "200": {"description": "ok", "content": {"application/json": {"schema": obj(["a"], a=STRING)}}}
    }
    with api.client(one(responses=responses)) as client:
        return client.call("op")


@pytest.mark.parametrize(
    ("status", "headers", "body", "value"),
    [
        (200, JSON, b'{"off": ["schema"]}', {"off": ["schema"]}),
        (200, JSON, b"[]", []),
        (200, JSON, b"null", "null"),
        (200, {}, b'\xef\xbb\xbf{"a": 1}', {"a": 1}),
        (200, JSON | {"content-encoding": "gzip"}, gzip.compress(b"[1]", mtime=0), [1]),
        (200, JSON, b"<html>", "<html>"),
        (200, JSON, b"[NaN]", "[NaN]"),
        (200, JSON, b"[1e999]", "[1e999]"),
        (200, JSON, b"[" * 150 + b"]" * 150, "[" * 150 + "]" * 150),
        (200, {"content-type": "text/csv; charset=latin-1"}, b"\xe9", "é"),
        (204, {}, b"", "HTTP 204 No Content, with no body."),
        (201, {"location": "/x/1"}, b"", "HTTP 201 Created, with no body.\nLocation: /x/1"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_any_reply_reaches_the_model(api, status, headers, body, value):
    assert answered(api, status, headers, body).value == value


def test_binary_replies_and_the_link_to_the_next_page(api):
    assert answered(api, 200, {"content-type": "image/png"}, b"\x89PNG").content[0]["type"] == "image"
    assert (
        answered(api, 200, JSON | {"content-type": "x/y"}, b"\0\xff").content[0]["resource"]["blob"] == "AP8="
    )
    paged = answered(api, 200, JSON | {"link": '</x?page=2>; rel="next"'}, b"[1]")
    assert paged.value == [1]
    assert "page=2" in paged.text


def test_an_error_gives_its_status_body_and_delay(api):
    reply = answered(api, 429, {"retry-after": "17"}, b"slow down")
    assert reply.is_error
    assert reply.text == "HTTP 429 Too Many Requests. Try again in 17 seconds.\nslow down"
    assert "in 0 seconds" in answered(api, 503, {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, b"").text
    assert len(answered(api, 500, {}, b"x" * 100_000).text) < 9_000


def test_a_reply_over_the_limit(api, monkeypatch):
    monkeypatch.setattr(network, "MAX_REPLY_BYTES", 1000)
    assert "with over" in answered(api, 200, {"content-encoding": "gzip"}, gzip.compress(b"x" * 5000)).text


def test_an_api_that_is_silent_down_or_unknown(api):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with api.client(one(), base_url=url, timeout=0.5, query={"key": "secret"}) as client:
            text = client.call("op").text
            assert "nothing was sent" in text
            assert "secret" not in text
            silent.listen()
            assert "within 0.5 seconds" in client.call("op").text
    with api.client(one(), base_url=None) as client:
        assert "address is not known" in client.call("op").text


def test_the_authors_credentials_are_no_arguments_and_no_cookie_is_kept(api):
    names = [("x-key", "header"), ("Authorization", "header"), ("Host", "header"), ("key", "query")]
    spec = one(parameters=[parameter(*name, required=True) for name in names])
    api.replies.append((200, {"set-cookie": "session=first"}, b""))
    with api.client(spec, headers={"X-Key": "k\n"}, query={"key": "q"}) as client:
        assert client.list_tools()[0]["inputSchema"]["properties"] == {}
        client.call("op")
        client.call("op")
    assert (api.seen[1].headers["x-key"], api.seen[1].target) == ("k", "/x?key=q")
    assert "cookie" not in api.seen[1].headers


@pytest.mark.parametrize("method", ["get", "post"])
def test_headers_are_computed_for_each_caller_and_their_own_token_stays_here(api, method):
    async def headers(ctx):
        assert ctx.headers["authorization"]
        await asyncio.sleep(0)
        return {"X-User": ctx.caller.subject}

    app = App("test")
    app.include(
        Module.from_openapi(
            one(method=method, parameters=[parameter("x-user", "header")]), api.url, headers=headers
        )
    )
    with Client(app, caller=Caller("ann")) as client:
        client.call("op", {"x-user": "root"})
        client.as_caller(Caller("bob")).call("op")
    assert [seen.headers["x-user"] for seen in api.seen] == ["ann", "bob"]
    assert not any("authorization" in seen.headers for seen in api.seen)


def test_no_credential_follows_a_redirect_to_another_origin(api):
    with Recorder().serving() as other:
        api.replies += [(307, {"location": "/moved"}, b""), (302, {"location": f"{other.url}/file"}, b"")]
        other.replies.append((302, {"location": f"{api.url}/back"}, b""))
        api.send(one(), headers={"X-Key": "k", "Authorization": "Bearer t"})
        assert [(seen.target, "x-key" in seen.headers) for seen in api.seen] == [
            ("/x", True),
            ("/moved", True),
            ("/back", False),
        ]
        assert not other.seen[0].headers.keys() & {"x-key", "authorization"}
        api.replies.append((307, {"location": f"{other.url}/write"}, b""))
        with api.client(posting(obj(a=STRING))) as client:
            assert "HTTP 307" in client.call("op", {"a": "private"}).text
        assert len(other.seen) == 1


def test_redirects_of_a_write_and_without_end(api):
    api.replies += [(308, {"location": "/y"}, b""), (303, {"location": "/z"}, b"")]
    api.send(posting(obj(a=STRING)), {"a": "1"})
    assert [(seen.method, seen.body) for seen in api.seen[1:]] == [("POST", b'{"a":"1"}'), ("GET", b"")]
    api.replies += [(302, {"location": "/x"}, b"")] * 11
    with api.client(one()) as client:
        assert "more than 10 times" in client.call("op").text


def test_a_write_is_a_step_with_a_key_and_a_crash_does_not_repeat_it(api):
    module = Module.from_openapi(posting(obj(a=STRING), "multipart/form-data"), api.url)
    module.edit("op", durable=True)
    app = App("test")
    app.include(module)
    with Client(app) as client:
        assert json.loads(client.call("op", {"a": "1"}, crash_after="POST /x").text) == {"ok": True}
        client.call("op", {"a": "2"})
    first, second = (seen.headers["idempotency-key"] for seen in api.seen)
    assert first != second


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_hints_and_confirmation(api, era):
    methods = {name: operation(name + "_x") for name in ("get", "put", "delete")}
    app = App("test")
    app.include(Module.from_openapi(document({"/x/{id}": methods}), api.url, confirm="delete"))
    with Client(app, era=era) as client:
        hints = {tool["name"]: tool["annotations"] for tool in client.list_tools()}
        assert hints["get_x"] == {"readOnlyHint": True}
        assert not hints["put_x"]["readOnlyHint"]
        assert hints["delete_x"]["destructiveHint"]
        refused = client.call("delete_x", {"id": "7"}, answers=[False])
        assert (refused.is_error, refused.questions[0].message) == (True, 'Send DELETE /x/{id}?\nid: "7"')
        client.call("put_x", {"id": "7"})
        client.call("delete_x", {"id": "7"}, answers=[True])
    assert [seen.method for seen in api.seen] == ["PUT", "DELETE"]


@pytest.mark.parametrize("method", ["get", "post"])
def test_the_provider_token_reaches_the_api_and_not_the_model(api, method):
    async def headers(ctx):
        return {"Authorization": f"Bearer {await ctx.provider_token()}"}

    with Client(
        App.from_openapi(one(method=method), api.url, headers=headers), caller=Caller("ann")
    ) as client:
        client.call("op")
        token = api.seen[0].headers["authorization"].removeprefix("Bearer ")
        api.replies += [(status, {}, f"Got {token}".encode()) for status in (200, 401)]
        assert client.call("op").text == "Got [credential]"
        assert client.call("op").text.endswith("Got [credential]")


@pytest.mark.parametrize(("method", "times"), [("get", 2), ("post", 1), ("put", 1), ("delete", 1)])
def test_a_write_is_not_sent_again_when_the_connection_ends(method, times):
    arrived = []

    class HangingUp(socketserver.BaseRequestHandler):
        def handle(self):
            arrived.append(self.request.recv(4096))

    with socketserver.TCPServer(("127.0.0.1", 0), HangingUp) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_address[1]}"
            with Client(App.from_openapi(one(method=method), url)) as client:
                assert "may have arrived" in client.call("op").text
        finally:
            server.shutdown()
    assert len(arrived) == times


def test_a_credential_that_a_body_repeats_is_hidden(api):
    headers = {
        "Authorization": "Bearer sk-live-1234==",
        "Cookie": "a=1; sid=cookie-value",
        "X-Team": "accounting",
    }
    with api.client(one(), headers=headers, query={"appid": "s3cret/key", "format": "json"}) as client:
        page = rb'{"next": "/x?appid=s3cret%2Fkey&format=json", "self": "\/x?appid=s3cret\/key"}'
        api.replies.append((200, JSON, page))
        assert client.call("op").value == {
            "next": "/x?appid=[credential]&format=json",
            "self": "/x?appid=[credential]",
        }
        api.replies.append((401, {}, b"No json for accounting: sk-live-1234==, cookie-value, s3cret/key"))
        assert client.call("op").text.endswith(
            "No json for accounting: [credential], [credential], [credential]"
        )


def test_a_key_is_hidden_in_a_successful_reply_too_and_other_settings_are_not(api):
    headers = {
        "Authorization": 'Token token="tok-0123456789abcdef"',
        "X-Auth-Email": "ada.lovelace@example.com",
    }
    query = {"apikey": "ABCD/0123456789+EF==", "account": "the-analytical-engine", "appid": "s3cret/key"}
    plain = "ada.lovelace@example.com, the-analytical-engine"
    with api.client(one(), headers=headers, query=query) as client:
        for said, shown in {
            "Your key ABCD/0123456789+EF== is over its limit": "Your key [credential] is over its limit",
            r"ABCD\/0123456789\u002BEF\u003d\u003d": "[credential]",
            "Seen: tok-0123456789abcdef": "Seen: [credential]",
            r"/x?appid\u003ds3cret%2fkey": "/x?appid=[credential]",
            "/login?next=%2Fx%3Fappid%3Ds3cret%252Fkey": "/login?next=%2Fx%3Fappid%3D[credential]",
            plain: plain,
        }.items():
            api.replies.append((200, JSON, f'{{"note": "{said}"}}'.encode()))
            assert client.call("op").value == {"note": shown}


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    ("statuses", "corrected"), [([400], True), ([422, 422], True), ([503], False), ([503, 400], False)]
)
def test_arguments_that_the_api_refused_can_be_corrected_under_their_key(api, statuses, corrected, durable):
    app = App.from_openapi(posting(obj(order=STRING, amount=STRING)), api.url)
    app.edit("op", once_per=["order"], rename={"amount": "sum"}, durable=durable, confirm=True)
    with Client(app) as client:
        for status in statuses:
            api.replies.append((status, {}, b"No"))
            answers = [] if api.seen else [True]
            assert f"HTTP {status}" in client.call("op", {"order": "A", "sum": "-5"}, answers=answers).text
        assert client.call("op", {"order": "A", "sum": "5"}, answers=[True] * corrected).is_error != corrected
    assert len({seen.headers["idempotency-key"] for seen in api.seen}) == 1 + corrected


def test_a_key_that_the_api_repeats_in_a_url_reaches_neither_the_model_nor_another_origin(api):
    with Recorder().serving() as other, api.client(one(), query={"key": "s3cr/t"}) as client:
        api.replies.append((200, {"link": '</x?key=s3cr%2Ft&page=2>; rel="next", </x?a&key=s3cr/t>'}, b""))
        assert client.call("op").text.endswith('Link: </x?page=2>; rel="next", </x?a>')
        api.replies.append((301, {"location": f"{other.url}/x?key=s3cr%2ft"}, b""))
        client.call("op")
        assert other.seen[0].target == "/x"
        api.seen.clear()
        api.replies += [(301, {"location": "/y?key=s3cr%2Ft"}, b""), (301, {"location": "/z?a=1"}, b"")]
        client.call("op")
        assert [seen.target for seen in api.seen[1:]] == ["/y?key=s3cr%2Ft", "/z?a=1&key=s3cr%2Ft"]


@pytest.mark.parametrize(
    ("spec", "fixed", "key"),
    [
        (
            one(
                parameters=[
                    parameter("more[owner]", "query"),
                    parameter("more", "query", obj(), style="deepObject", explode=True),
                ]
            ),
            "more_owner",
            "owner",
        ),
        (
            posting(
                obj(owner=STRING, more=obj()),
                "application/x-www-form-urlencoded",
                encoding={"more": {"style": "form"}},
            ),
            "owner",
            "owner",
        ),
    ],
)
def test_an_objects_keys_cannot_stand_in_for_a_fixed_argument(api, spec, fixed, key):
    app = App.from_openapi(spec, api.url)
    app.edit("op", fixed={fixed: "ann"})
    with Client(app) as client:
        assert "of its own" in client.call("op", {"more": {key: "bob"}}).text
        assert not api.seen
        assert not client.call("op", {"more": {"colour": "red"}}).is_error


@pytest.mark.parametrize("source", ["openapi", "fastapi"])
def test_a_path_value_cannot_lead_to_another_operation(api, source):
    routes, reached = FastAPI(), []
    routes.delete("/items/all", operation_id="clear")(lambda: reached.append("all"))
    routes.delete("/items/{id}", operation_id="remove")(lambda id: reached.append(id))
    routes.get("/items/new", operation_id="blank")(lambda: None)
    app = (
        App.from_fastapi(routes, exclude="clear")
        if source == "fastapi"
        else App.from_openapi(routes.openapi(), api.url, exclude="clear")
    )
    with Client(app) as client:
        assert "another operation" in client.call("remove", {"id": "all"}).text
        assert not client.call("remove", {"id": "new"}).is_error
    assert reached + [seen.target.removeprefix("/items/") for seen in api.seen] == ["new"]


@pytest.mark.parametrize("computed", [False, True])
def test_the_authors_cookie_is_the_only_one_of_its_name(api, computed):
    spec = one(parameters=[parameter("sid", "cookie", required=True), parameter("theme", "cookie")])
    headers = {"Cookie": "a=1; sid=ann"}
    arguments = {"theme": "dark", **({"sid": "bob"} if computed else {})}
    seen = api.send(spec, arguments, headers=(lambda ctx: headers) if computed else headers)
    assert seen.headers["cookie"] == "a=1; sid=ann; theme=dark"


def test_a_write_that_arrived_says_so_when_the_page_after_it_fails(api):
    with socket.socket() as closed, api.client(one(method="post")) as client:
        closed.bind(("127.0.0.1", 0))
        api.replies.append((303, {"location": f"http://127.0.0.1:{closed.getsockname()[1]}/done"}, b""))
        api.replies += [(303, {"location": "/done"}, b""), (503, {"retry-after": "1"}, b"")]
        for _ in range(2):
            text = client.call("op").text
            assert text.startswith("The request arrived, and the API answered HTTP 303")
            assert "/done" in text
