import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stdio import LISTEN, call, write_app
from tests.support.wire import eventually, text

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

HTTP = ("--transport", "http", "--port", "0")
BRIEF = {"MCP_SHUTDOWN_GRACE_SECONDS": "0.1"}
ENDLESS = {"MCP_SHUTDOWN_GRACE_SECONDS": "3600"}


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_streams_end_and_calls_drain_on_http(start, connect, tmp_path, name):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    server = start(*HTTP, env=ENDLESS)
    signal.signal(signal.SIGHUP, inherited)
    client = connect(server.url())
    with ThreadPoolExecutor() as pool, client.stream("subscriptions/listen", LISTEN) as stream:
        next(stream)
        held = pool.submit(client.call, "held", name="a")
        eventually((tmp_path / "a.waiting").exists)
        server.popen.send_signal(getattr(signal, name))
        assert list(stream)[-1]["result"]["resultType"] == "complete"
        assert not (tmp_path / "shutdown.ran").exists()
        (tmp_path / "a.go").touch()
        assert text(held.result()) == "released"
    assert server.wait() == 0
    assert (tmp_path / "shutdown.ran").exists()
    assert "Traceback" not in server.log


def test_calls_drain_on_stdio_and_new_ones_are_refused(start, tmp_path):
    server = start(env=ENDLESS)
    server.send(call(1, "held", name="a"))
    eventually((tmp_path / "a.waiting").exists)
    server.popen.terminate()
    eventually(lambda: "Shutting down" in server.log)
    assert "shutting down" in server.ask(call(2, "echo", text="x"))["error"]["message"]
    (tmp_path / "a.go").touch()
    assert text(server.read()["result"]) == "released"
    assert server.wait() == 0


def test_a_stuck_thread_gets_an_error_reply_and_is_left_behind_on_http(start, connect, tmp_path):
    server = start(*HTTP, env=BRIEF)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(connect(server.url()).reply, "tools/call", {"name": "stuck_thread"})
        eventually((tmp_path / "stuck.waiting").exists)
        server.popen.terminate()
        assert "error" in stuck.result()
    assert server.wait() == 0
    assert (tmp_path / "shutdown.ran").exists()
    assert "these threads have not ended" in server.log


def test_a_program_goes_on_after_run_and_still_leaves_a_stuck_pool_behind(start, tmp_path):
    after = """
import concurrent.futures, gc, threading, time
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(threading.Event().wait)
app.run()
gc.collect()
time.sleep(2)
print("went on", file=sys.stderr)
"""
    server = start(python=[write_app(tmp_path, after)])
    assert server.finish() == []
    assert "these threads have not ended" in server.log.partition("went on")[2]


def test_a_call_that_outlasts_the_grace_gets_an_error_on_stdio(start, tmp_path):
    server = start(env=BRIEF)
    server.send(call(1, "held", name="a"))
    eventually((tmp_path / "a.waiting").exists)
    server.popen.terminate()
    assert server.read()["error"]["code"] == -31000
    assert server.wait() == 0
    assert (tmp_path / "a.cancelled").exists()


def test_the_process_exits_even_if_the_event_loop_is_blocked(start, tmp_path):
    server = start(env=BRIEF)
    server.send(call(1, "stuck_loop"))
    eventually((tmp_path / "stuck.waiting").exists)
    server.popen.terminate()
    assert server.wait() == 1
    assert "requests did not end in time" in server.log


def test_a_second_interrupt_does_not_wait(start, tmp_path):
    server = start(env=ENDLESS)
    server.send(call(1, "held", name="a"))
    eventually((tmp_path / "a.waiting").exists)
    server.popen.send_signal(signal.SIGINT)
    eventually(lambda: "Shutting down" in server.log)
    server.popen.send_signal(signal.SIGINT)
    assert server.wait() == 130


def test_a_signal_cancels_a_start_up_hook_that_hangs(start, tmp_path):
    server = start(*HTTP, extra='\napp.on_startup(lambda: gate("boot"))', env=ENDLESS)
    eventually((tmp_path / "boot.waiting").exists)
    server.popen.terminate()
    assert server.wait() == 0
    assert "Serving" not in server.log
