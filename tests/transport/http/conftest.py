import httpx2
import pytest

from tests.support.http import Desk
from tests.support.wire import LEGACY, MODERN


@pytest.fixture
def impatient(monkeypatch):
    """The response to a slow call begins almost at once, with its first keepalive."""
    monkeypatch.setenv("MCP_SUBSCRIPTION_KEEPALIVE_SECONDS", "0.1")


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def http():
    with httpx2.Client(timeout=60, trust_env=False, verify=False) as client:
        del client.headers["accept"]
        yield client


@pytest.fixture(params=["2026", "2025", "session"])
def client(request, serve, connect):
    """`client(app, **settings)` serves the app and returns a raw client of each kind in turn."""

    def start(app, capabilities=None, headers=None, **settings):
        url = serve(app, protocol_era="legacy" if request.param == "session" else "auto", **settings)
        version = MODERN if request.param == "2026" else LEGACY
        wire = connect(url, version=version, capabilities=capabilities, headers=headers)
        wire.url, wire.kind = url, request.param
        if version == LEGACY:
            wire.initialize()
        return wire

    return start
