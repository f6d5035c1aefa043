import contextlib
import itertools
import os
import signal

import hypothesis
import pytest

from tests.support.ledger import Ledger
from tests.support.servers import Process, in_thread
from tests.support.wire import Wire, eventually

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and the processes that get a Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def _forbid_skip(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip fails in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path_factory):
    """Keep the developer's settings out of the tests, and the tests out of the developer's state folder."""
    for name in list(os.environ):
        if name.startswith(("MCP_", "OAUTH_", "TOKEN_", "AUTH_")) or name in {
            "HOST",
            "PORT",
            "RESOURCE_URI",
            "JWKS_URI",
        }:
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def store_url(tmp_path):
    return f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture
def serve(store_url):
    """`serve(app, **settings)` starts a replica in a thread and returns its URL. Replicas share a store."""
    with contextlib.ExitStack() as stack:

        def start(app, port=0, **settings):
            def replica(port):
                return app.replica(**{"store_url": store_url, "port": port, **settings})

            return stack.enter_context(in_thread(replica, port)) + "/mcp"

        yield start


@pytest.fixture
def spawn(store_url, tmp_path):
    """`spawn(file, *flags, **environment)` starts a server process. Processes share a store."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(target, *args, port=None, **env):
            log_path = tmp_path / f"server-{next(numbers)}.log"
            process = Process(target, log_path, *args, port=port, env={"MCP_STORE_URL": store_url, **env})
            stack.callback(process.kill)
            eventually(process.healthy)
            return process

        yield start


@pytest.fixture
def connect():
    """`connect(*urls, version=, capabilities=, headers=)` returns a raw client."""
    with contextlib.ExitStack() as stack:

        def start(*urls, **options):
            wire = Wire(*urls, **options)
            stack.callback(wire.http.close)
            return wire

        yield start


@pytest.fixture
def ledger(tmp_path, spawn):
    return Ledger(tmp_path, spawn)
