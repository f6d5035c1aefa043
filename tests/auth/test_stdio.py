"""On stdio the token comes from a setting or the request, and the same rules hold."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time

import pytest

from ferrule import App
from tests.support import desk
from tests.support.issuer import AUDIENCE
from tests.support.paths import HIDDEN, LISTS, SCOPED, hidden_as_unknown, paths_for
from tests.support.wire import LEGACY, MODERN, TASKS, envelope, eventually

WHOAMI = ("tools/call", {"name": "whoami"})


class Pipe:
    def __init__(self, process, version):
        self.process, self.version, self.id = process, version, 0

    def send(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")
        self.process.stdin.flush()

    def request(self, method, params, token=None):
        """The first message about the request."""
        self.id += 1
        meta = envelope(TASKS) if self.version == MODERN else {}
        if token is not None:
            meta["authorization"] = token
        self.send({"id": self.id, "method": method, "params": {**params, "_meta": meta}})
        while True:
            message = json.loads(self.process.stdout.readline())
            if message.get("id") == self.id or message.get("method", "").endswith("/acknowledged"):
                return message


@pytest.fixture
def pipe(issuer, store_url):
    with contextlib.ExitStack() as stack:

        def start(version, token=None, **variables):
            settings = {"AUTH_SERVER_URL": issuer.url, "TOKEN_AUDIENCE": AUDIENCE, "MCP_STORE_URL": store_url}
            process = subprocess.Popen(
                [sys.executable, "-m", "ferrule", "run", desk.__file__],
                env={**os.environ, **settings, **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="utf-8",
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            pipe = Pipe(process, version)
            if version == LEGACY:
                client = {"name": "test", "version": "1"}
                hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": client}
                assert "result" in pipe.request("initialize", hello, token)
                pipe.send({"method": "notifications/initialized"})
            return pipe

        yield start


def subject(reply):
    return reply["result"]["structuredContent"]["subject"]


def test_the_request_beats_the_setting_and_a_bad_token_never_falls_back(pipe, issuer):
    server = pipe(MODERN, MCP_STDIO_TOKEN=f"Bearer {issuer.token('ada')}")
    assert subject(server.request(*WHOAMI)) == "ada"
    assert subject(server.request(*WHOAMI, issuer.token("bob"))) == "bob"
    assert subject(server.request(*WHOAMI, f"bearer {issuer.token('eve')}\r\n")) == "eve"
    for bad in (
        issuer.token(aud="else"),
        issuer.token(exp=1),
        issuer.token(key="two"),
        "",
        "é",
        {"sub": "ada"},
    ):
        error = server.request(*WHOAMI, bad)["error"]
        assert (error["code"], error["data"]) == (-31003, {"error": "invalid_token"})
    assert subject(server.request(*WHOAMI)) == "ada"


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_every_path_against_a_second_user(pipe, issuer, version):
    ada, bob = issuer.token("ada", "refunds diary"), issuer.token("bob", "diary")
    server = pipe(version, ada)
    for method, params in paths_for(SCOPED, "stdio", version):
        assert "error" not in server.request(method, params, ada), (method, params)
        assert server.request(method, params, bob)["error"]["data"]["requiredScopes"] == ["refunds"]
        assert "MCP_STDIO_TOKEN" in server.request(method, params)["error"]["message"]
    for method, params in paths_for(HIDDEN, "stdio", version):
        assert "error" not in server.request(method, params, ada), (method, params)
        hidden_as_unknown(lambda method, params: server.request(method, params, bob), method, params)
    for method in LISTS:
        assert ["diary" in str(server.request(method, {}, token)["result"]) for token in (ada, bob)] == [
            True,
            False,
        ]
        assert server.request(method, {})["error"]["code"] == -31003

    started = server.request("tools/call", {"name": "report", "task": {}}, ada)["result"]
    task = {"taskId": started.get("task", started)["taskId"]}
    eventually(lambda: server.request("tasks/get", task, ada)["result"]["status"] == "completed")
    for method in ("tasks/get", "tasks/cancel", "tasks/update" if version == MODERN else "tasks/result"):
        params = {**task, "inputResponses": {}}
        assert server.request(method, params, issuer.token("bob", "refunds"))["error"]["code"] == -32602
        assert server.request(method, params, issuer.token("ada"))["error"]["code"] == -31003
        assert server.request(method, params)["error"]["code"] == -31003


def test_the_rate_limit_holds_on_stdio(pipe, issuer):
    server = pipe(MODERN, MCP_RATE_LIMIT="2/day", MCP_STDIO_TOKEN=issuer.token())
    assert [subject(server.request(*WHOAMI)) for _ in range(2)] == ["ada", "ada"]
    error = server.request(*WHOAMI)["error"]
    assert error["code"] == -31000
    assert 0 < error["data"]["retryAfterSeconds"] <= 86_400


def test_a_2025_subscription_ends_with_its_token(pipe, issuer, store_url):
    server = pipe(LEGACY, MCP_STDIO_TOKEN=issuer.token("ada", "refunds"))
    ends = int(time.time()) + 3
    assert "result" in server.request("resources/subscribe", {"uri": "desk://news"}, issuer.token(exp=ends))
    assert "result" in server.request("resources/subscribe", {"uri": "desk://ledger"})
    eventually(lambda: time.time() > ends)
    for uri in ("desk://news", "desk://ledger"):
        asyncio.run(App(desk.app.name, store_url=store_url).resource_updated(uri))
    assert json.loads(server.process.stdout.readline())["params"] == {"uri": "desk://ledger"}
