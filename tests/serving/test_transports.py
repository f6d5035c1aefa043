import json
import socket
import subprocess
import sys

import httpx2
import psutil
import pytest

from tests.support.stdio import call, handshake, request, write_app
from tests.support.wire import TASKS, eventually, text

HTTP = ("--transport", "http", "--port", "0")
DUAL = ("--transport", "dual", "--port", "0")


def test_the_start_up_log_gives_the_era_its_source_and_the_real_port(start, connect, tmp_path):
    (tmp_path / ".env").write_text("MCP_TRANSPORT_TYPE=http\nPORT=0\nMCP_PROTOCOL_VERSION=2027\n")
    server = start(
        extra='\napp.on_startup(lambda: print("hello", flush=True))', env={"MCP_LOG_FORMAT": "json"}
    )
    assert text(connect(server.url()).call("echo", text="x")) == "x"
    warning, started = map(json.loads, server.log.splitlines())
    assert (warning["level"], "'2027'" in warning["message"]) == ("warning", True)
    assert started["message"] == f"Serving awkward 1.2 in era auto (source: env) on {server.url()}"
    assert (started["era"], started["era_source"], started["url"]) == ("auto", "env", server.url())
    assert server.popen.stdout.readline().strip() == b"hello"


def test_the_resource_uri_follows_port_0(start):
    url = start(*HTTP, env={"AUTH_SERVER_URL": "http://127.0.0.1:1"}).url()
    metadata = httpx2.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"), trust_env=False)
    assert metadata.json()["resource"] == url


def test_a_port_in_use_gets_one_plain_line(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        script = tmp_path / "script.py"
        script.write_text(f"from ferrule import App\nApp('a').run(transport='http', port={port})")
        for server in (start("--transport", "http", "--port", port), start(python=[script])):
            assert server.wait() == 1
            [line] = server.log.splitlines()
            assert f"Port {port} on 127.0.0.1 is in use" in line


def test_dual_serves_both_from_one_process_until_its_stdio_client_leaves(start, connect):
    server = start(*DUAL)
    assert text(server.ask(call(1, "pid"))["result"]) == text(connect(server.url()).call("pid"))
    assert server.finish() == []


def test_dual_outlives_an_input_that_never_had_a_client(start, connect, tmp_path):
    server = start(*DUAL, stdin=subprocess.DEVNULL)
    for word in ("one", "two", "three"):
        assert text(connect(server.url()).call("echo", text=word)) == word
    assert "Shutting down" not in server.log


def test_the_server_bounds_headers(start):
    url = httpx2.URL(start(*HTTP).url())
    with socket.create_connection((url.host, url.port)) as client:
        client.sendall(b"GET /mcp/health HTTP/1.1\r\nx: ".ljust(65_536, b"x"))
        assert client.recv(12) == b"HTTP/1.1 431"


def test_a_failing_start_up_hook_ends_the_process_with_its_error(start):
    server = start(*HTTP, extra="\napp.on_startup(lambda: 1 / 0)")
    assert server.wait() == 1
    assert "ZeroDivisionError" in server.log
    assert "Serving" not in server.log


def test_a_worker_runs_the_tasks_that_a_server_only_queues(start, connect, tmp_path):
    task = '\n@app.tool(task="required")\ndef where() -> str:\n    return str(os.getpid())\n'
    env = {"MCP_RUN_TASKS": "false"}
    server = start(*HTTP, extra=task, env=env)
    client = connect(server.url(), capabilities=TASKS)
    worker = start(python=["-m", "ferrule", "worker", tmp_path / "awkward.py"], env=env)
    handle = {"taskId": client.call("where")["taskId"]}
    ran_in = int(text(eventually(lambda: client.result("tasks/get", handle).get("result"))))
    # On Windows the interpreter is a child of the launcher.
    assert worker.popen.pid in (ran_in, psutil.Process(ran_in).ppid())
    assert "http://" not in worker.log


def test_a_plain_stdio_server_imports_nothing_it_does_not_use(start, tmp_path):
    report = "\nimport atexit\natexit.register(lambda: print('modules:', *sys.modules))\napp.run()"
    server = start(python=[write_app(tmp_path, report)])
    server.send(*handshake(), request(1, "tools/list", modern=False))
    assert len(server.finish()) == 2
    imported = set(server.log.split("modules:")[1].split())
    unused = {
        "dotenv",
        "uvloop",
        "httptools",
        "ferrule.transport.http",
        "ferrule.auth.guard",
        "ferrule.serving.workers",
    }
    assert "ferrule.transport.stdio.server" in imported
    assert not imported & unused


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_the_limit_on_open_files_is_raised_as_far_as_allowed(start, tmp_path):
    server = start(*HTTP, extra="\nimport resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 2000))")
    server.url()
    assert psutil.Process(server.popen.pid).rlimit(psutil.RLIMIT_NOFILE) == (2000, 2000)
    assert "Only 2000 files can be open" in server.log
