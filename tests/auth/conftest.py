import time

import pytest

from ferrule import Auth
from tests.support.desk import make_desk
from tests.support.issuer import AUDIENCE, Issuer, bearer
from tests.support.servers import in_thread


@pytest.fixture
def issuer():
    issuer = Issuer()
    with in_thread(lambda port: issuer) as origin:
        issuer.url = issuer.origin = origin
        yield issuer
        issuer.answering.set()


@pytest.fixture
def desk():
    return make_desk()


@pytest.fixture
def protect(serve, desk, issuer):
    """`protect(**auth)` serves the desk behind the issuer, and returns its URL."""

    def start(era="auto", **auth):
        auth = Auth(**{"server_url": issuer.url, **auth})
        return serve(desk, auth=auth, resource_uri=AUDIENCE, protocol_era=era)

    return start


@pytest.fixture
def whoami(connect):
    """`whoami(url, token)` returns the HTTP response to a call that needs no scope."""

    def ask(url, token):
        response = connect(url).post("tools/call", {"name": "whoami"}, bearer(token) if token else None)
        assert response.status_code != 200 or "structuredContent" in response.text, response.text
        return response

    return ask


class Clock:
    def __init__(self):
        self.now = time.time()

    def time(self):
        return self.now

    monotonic = time


@pytest.fixture
def auth_clock(monkeypatch):
    """Stops the guard's time, until a test moves `now`."""
    clock = Clock()
    for module in ("verifier", "chain", "issuer_tokens", "key_set", "rate_limit"):
        monkeypatch.setattr(f"ferrule.auth.{module}.time", clock)
    return clock
