import contextlib
import sys

import psutil
import pytest

from tests.support.wire import eventually, text

WORKERS = ("--transport", "http", "--port", "0", "--workers", "2")
SIGN_IN_AND_OUT = """
app.on_startup(lambda: (HERE / f"{os.getpid()}.up").touch())
app.on_shutdown(lambda: (HERE / f"{os.getpid()}.down").touch())
"""


def pids(folder, state):
    return {int(path.stem) for path in folder.glob(f"*.{state}")}


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_workers_share_a_port_are_replaced_and_stop_together(start, connect, tmp_path):
    server = start(*WORKERS, extra=SIGN_IN_AND_OUT)
    client = connect(server.url())
    first, second = pids(tmp_path, "up")
    psutil.Process(first).kill()
    eventually(lambda: len(pids(tmp_path, "up")) == 3)
    [third] = pids(tmp_path, "up") - {first, second}
    psutil.Process(second).suspend()
    try:
        assert int(text(client.call("pid"))) == third
    finally:
        psutil.Process(second).resume()

    server.popen.terminate()
    assert server.wait() == 0
    assert pids(tmp_path, "down") == {second, third}
    assert server.log.count("Serving") == 1
    assert f"Worker {first} ended" in server.log


def test_a_replacement_that_dies_as_it_starts_is_replaced_later(start, connect, tmp_path):
    hold = """
@app.on_startup
async def hold():
    if (HERE / "hold").exists():
        (HERE / f"{os.getpid()}.held").touch()
        await gate("start")
"""
    server = start(*WORKERS, extra=hold + SIGN_IN_AND_OUT)
    client = connect(server.url())
    first, second = pids(tmp_path, "up")
    (tmp_path / "hold").touch()
    killed = {first}
    psutil.Process(first).kill()
    for delay in ("0.5", "1"):
        [starting] = eventually(lambda: pids(tmp_path, "held") - killed)
        killed.add(starting)
        psutil.Process(starting).kill()
        eventually(lambda delay=delay: f"Starting another in {delay} s" in server.log)
        assert int(text(client.call("pid"))) == second
    (tmp_path / "start.go").touch()
    eventually(lambda: len(pids(tmp_path, "up")) == 3)
    assert server.popen.poll() is None


def test_workers_stop_when_their_supervisor_is_killed(start, tmp_path):
    server = start(*WORKERS, extra=SIGN_IN_AND_OUT)
    server.url()
    server.popen.kill()
    workers = pids(tmp_path, "up")
    assert len(workers) == 2
    eventually(lambda: all(map(has_ended, workers)))


def test_a_worker_that_cannot_start_stops_the_server(start):
    server = start(*WORKERS, extra="\napp.on_startup(lambda: 1 / 0)")
    assert server.wait() == 1
    assert "ZeroDivisionError" in server.log
    assert "could not start" in server.log


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"MCP_TRANSPORT_TYPE": "stdio"}, "transport stdio has one client"),
        ({"MCP_TRANSPORT_TYPE": "dual"}, "transport dual has one client"),
        ({"MCP_STATELESS": "false"}, "era legacy keeps each session in one process"),
        ({"MCP_STORE_URL": "memory://"}, "cannot share a memory:// store"),
    ],
)
def test_workers_are_refused_where_state_lives_in_one_process(start, env, reason):
    server = start("--workers", "2", "--port", "0", env={"MCP_TRANSPORT_TYPE": "http", **env})
    assert server.wait() == 1
    assert reason in server.log
