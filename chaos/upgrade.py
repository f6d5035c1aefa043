"""A rolling upgrade from release 0.1.0, with that release's own code: `python -m chaos.upgrade`.

It needs the repository's history, and asyncpg for the old release.
"""

import contextlib
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

import httpx2

from chaos.fleet import ROOT
from tests.support.postgres import cluster
from tests.support.servers import Process
from tests.support.wire import ASKABLE, TASKS, Wire, eventually

RELEASE = "afc963c"
YES = {"action": "accept", "content": {"confirm": True}}

APP = """
import asyncio
import os
from pathlib import Path

from ferrule import App, Context

app = App("upgraded")
folder = Path(os.environ["UPGRADE_FOLDER"])


async def work(order: str, name: str) -> str:
    with open(folder / "ledger", "a") as ledger:
        print(order, name, file=ledger)
    while order == "running" and not (folder / "go").exists():
        await asyncio.sleep(0.02)
    return name


@app.tool(task="required")
async def ship(order: str, ctx: Context) -> str:
    packed = await ctx.step("pack", work, order, "pack")
    if order == "parked" and not await ctx.confirm("Send?"):
        return "kept"
    return f"{packed} {await ctx.step('send', work, order, 'send')}"
"""


def upgrade(url, folder, old_source):
    """Returns what the old replica answers once the new one has migrated the store."""
    (folder / "shop.py").write_text(APP)
    (ledger := folder / "ledger").touch()
    shared = {"MCP_STORE_URL": url, "UPGRADE_FOLDER": str(folder)}
    with contextlib.ExitStack() as stack:

        def start(name, **env):
            process = Process(folder / "shop.py", folder / f"{name}.log", env=shared | env)
            stack.callback(process.kill)
            eventually(process.healthy)
            wire = Wire(process.url, capabilities={**TASKS, **ASKABLE})
            stack.callback(wire.http.close)
            return process, wire

        def until(wire, order, status):
            params = {"taskId": ids[order]}
            return eventually(lambda: (t := wire.result("tasks/get", params))["status"] == status and t)

        old, before = start("old", PYTHONPATH=str(old_source), MCP_TASK_CONCURRENCY="1")
        ids = {}
        for order, status in [("done", "completed"), ("parked", "input_required"), ("running", "working")]:
            ids[order] = before.call("ship", order=order)["taskId"]
            until(before, order, status)
        eventually(lambda: "running pack" in ledger.read_text())
        ids["queued"] = before.call("ship", order="queued")["taskId"]

        _, after = start("new")
        [key] = until(after, "parked", "input_required")["inputRequests"]
        (folder / "go").touch()
        after.result("tasks/update", {"taskId": ids["parked"], "inputResponses": {key: YES}})
        for order in ids:
            result = until(after, order, "completed")["result"]
            assert result["content"][0]["text"] == "pack send", result

        steps = ledger.read_text().splitlines()
        assert set(steps) == {f"{order} {name}" for order in ids for name in ("pack", "send")}, steps
        refusal = before.error("tools/call", {"name": "ship", "arguments": {"order": "late"}})
        ready = httpx2.get(f"{old.url}/ready", trust_env=False, verify=False).status_code
        assert ready == 503, ready
        return sorted({step for step in steps if steps.count(step) > 1}), refusal


def main():
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    with tempfile.TemporaryDirectory(prefix="ferrule-upgrade-") as name, cluster() as postgres:
        root = Path(name)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(root, filter="data")
        for store, url in {"sqlite": f"sqlite:///{root}/store.db", "postgres": postgres.url}.items():
            (root / store).mkdir()
            repeated, refusal = upgrade(url, root / store, root / "src")
            print(
                f"{store}: all tasks ended. Steps that ran twice: {repeated}. The old replica says {refusal}"
            )
            # Only the step that was under way may run again, and only on SQLite.
            assert set(repeated) <= ({"running pack"} if store == "sqlite" else set())


if __name__ == "__main__":
    main()
