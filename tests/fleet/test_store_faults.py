"""What a client and a probe see when the store's file, disk, link or keys change under a real server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import pytest

from ferrule import App
from ferrule.errors import StoreUnavailable
from ferrule.store.memory import MemoryStore
from tests.support.link import slow_link
from tests.support.postgres import cluster_or_skip
from tests.support.wire import ASKABLE, TASKS, eventually, text

ARCHIVE = Path(__file__).with_name("archive.py")
OLD, NEW = "o" * 32, "n" * 32


@pytest.fixture
def store_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def client(connect):
    return lambda server: connect(getattr(server, "url", server), capabilities={**TASKS, **ASKABLE})


def ready(server):
    return httpx2.get(f"{server.url}/ready", trust_env=False, verify=False, timeout=30).status_code


def status(wire, task):
    return wire.result("tasks/get", {"taskId": task["taskId"]})["status"]


def settled(wire, task):
    eventually(lambda: status(wire, task) != "working")
    return wire.result("tasks/get", {"taskId": task["taskId"]})


def agree(wire, task):
    [key] = settled(wire, task)["inputRequests"]
    answer = {key: {"action": "accept", "content": {"confirm": True}}}
    wire.result("tasks/update", {"taskId": task["taskId"], "inputResponses": answer})


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be deleted")
def test_no_task_is_acknowledged_once_the_file_is_deleted(spawn, client, tmp_path):
    wire = client(server := spawn(ARCHIVE))
    assert settled(wire, wire.call("collect", word="a"))["status"] == "completed"
    (tmp_path / "store.db").unlink()
    assert wire.error("tools/call", {"name": "collect", "arguments": {"word": "b"}})["code"] == -32603
    assert ready(server) == 503
    assert "was deleted, moved or replaced" in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="limits the files of another process")
def test_a_disk_too_full_for_a_record_is_logged_once_and_fails_the_probe(spawn, client):
    wire = client(server := spawn(ARCHIVE))
    assert ready(server) == 200
    process = psutil.Process(server.popen.pid)
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (2_000_000, usual[1]))
    task = wire.call("collect", word="a", size=3_000_000)
    eventually(lambda: "Work waits for the store" in server.log)
    assert [ready(server) for _ in range(5)] == [503] * 5
    process.rlimit(psutil.RLIMIT_FSIZE, usual)
    assert text(settled(wire, task)["result"]) == "a 3000000"
    assert ready(server) == 200
    [line] = [line for line in server.log.splitlines() if "Work waits" in line]
    assert "full" in line
    assert server.log.count("step ran") == 1


def test_a_parked_task_outlives_the_key_that_sealed_it(spawn, client, store_url, tmp_path):
    def reseal(keys):
        command = [sys.executable, "-m", "ferrule", "reseal", ARCHIVE, "--json"]
        env = {**os.environ, "MCP_STORE_URL": store_url, "MCP_SECRET_KEYS": keys}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    wire = client(server := spawn(ARCHIVE, MCP_SECRET_KEYS=OLD))
    task = wire.call("collect", word="swordfish", ask=True)
    assert settled(wire, task)["status"] == "input_required"
    without_the_old = reseal(NEW)
    assert (without_the_old.returncode, json.loads(without_the_old.stdout)["sealed"]) == (1, 0)
    assert "Add the key" in without_the_old.stderr
    done = reseal(f"{NEW},{OLD}")
    assert done.returncode == 0, done.stderr
    server.kill()
    assert not any(b"swordfish" in file.read_bytes() for file in tmp_path.glob("store.db*"))

    wire = client(server := spawn(ARCHIVE, MCP_SECRET_KEYS=NEW))
    agree(wire, task)
    assert text(settled(wire, task)["result"]) == "swordfish 9"
    assert "step ran" not in server.log


def test_a_journal_that_takes_longer_than_a_lease_to_read_resumes_and_holds_up_no_other(spawn, client):
    with cluster_or_skip() as postgres:
        wire = client(first := spawn(ARCHIVE, MCP_STORE_URL=postgres.url))
        large = wire.call("collect", word="x", size=1_000_000, steps=80, ask=True)
        assert settled(wire, large)["status"] == "input_required"
        first.kill()
        wire = client(spawn(ARCHIVE, MCP_STORE_URL=postgres.url, MCP_RUN_TASKS="false"))
        agree(wire, large)
        small = [wire.call("collect", word=word) for word in "abc"]
        with slow_link(postgres.port, bytes_per_second=100e6 / 8) as port:
            worker = spawn(ARCHIVE, MCP_STORE_URL=postgres.url_at(port), MCP_LEASE_SECONDS="4")
            assert [settled(wire, task)["status"] for task in small] == ["completed"] * 3
            assert status(wire, large) == "working"
            assert text(settled(wire, large)["result"]) == "x 80000000"
        assert worker.log.count("step ran") == 3


def test_a_task_whose_journal_cannot_be_read_fails_alone(serve, client):
    class Failing(MemoryStore):
        async def claim_tasks(self, *args, **options):
            claims = await super().claim_tasks(*args, **options)
            return [claim._replace(journal=None) if claim.task.tool == "large" else claim for claim in claims]

        async def journal(self, run_or_task_id):
            raise StoreUnavailable("It did not answer in time.")

    app = App("archive", store=Failing())
    for name in ("large", "small"):
        app.tool(lambda: "done", name=name, task="required")
    wire = client(serve(app, store_url=None))
    large, small = wire.call("large"), wire.call("small")
    assert "recorded steps could not be read" in settled(wire, large)["error"]["message"]
    assert settled(wire, small)["status"] == "completed"
