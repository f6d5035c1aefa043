"""One call over real processes that share nothing but the store."""

import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from tests.support.ledger import APP
from tests.support.needs import NODE_DIR, node
from tests.support.rounds import accept, retry
from tests.support.wire import ASKABLE, LEGACY, MODERN, text


async def agree(context, params):
    return ElicitResult(action="accept", content={"ok": params.message == "Refund A?"})


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_python_client_is_asked_across_replicas(ledger, mode):
    ports = itertools.cycle([ledger.server().port, ledger.server().port])

    async def alternate(request):
        if request.method == "POST":
            request.url = request.url.copy_with(port=next(ports))

    async with httpx2.AsyncClient(event_hooks={"request": [alternate]}, timeout=60, trust_env=False) as http:
        transport = streamable_http_client(f"http://127.0.0.1:{next(ports)}/mcp", http_client=http)
        async with mcp.Client(transport, mode=mode, elicitation_callback=agree) as client:
            result = await client.call_tool("refund", {"order": "A"})
    assert result.content[0].text == "refunded"
    assert ledger.lines == ["hold A", "pay A"]


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_python_client_is_asked_on_stdio(ledger, store_url, mode):
    server = mcp.StdioServerParameters(
        command=sys.executable,
        args=["-m", "ferrule", "run", str(APP)],
        env={"LEDGER": str(ledger.path), "MCP_STORE_URL": store_url},
    )
    async with mcp.Client(mcp.stdio_client(server), mode=mode, elicitation_callback=agree) as client:
        result = await client.call_tool("refund", {"order": "A"})
    assert result.content[0].text == "refunded"
    assert ledger.lines == ["hold A", "pay A"]


@pytest.mark.parametrize(("era", "version"), [("default", LEGACY), (MODERN, MODERN)])
def test_the_typescript_client_is_asked_across_replicas(ledger, era, version):
    command = [node(), NODE_DIR / "ask.mjs", era, ledger.server().url, ledger.server().url]
    ran = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == {"asked": ["Refund A?"], "text": "refunded", "version": version}
    assert ledger.lines == ["hold A", "pay A"]


def test_eight_racing_retries_pay_once(ledger, connect):
    wires = [connect(ledger.server().url, capabilities=ASKABLE) for _ in range(2)]
    answer = retry(wires[0].call("refund", order="A"), accept(ok=True), name="refund", order="A")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: wires[n % 2].result("tools/call", answer), range(8)))
    assert [text(result) for result in results] == ["refunded"] * 8
    assert ledger.lines == ["hold A", "pay A"]


def test_a_retry_after_a_dead_replica_goes_on_with_the_first_answer(ledger, connect):
    doomed, survivor = ledger.server(), ledger.server()
    first = connect(doomed.url, capabilities=ASKABLE)
    asked = first.call("refund", order="A", slow=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(
            first.post, "tools/call", retry(asked, accept(ok=True), name="refund", order="A", slow=True)
        )
        ledger.wait_for("mail A started")
        doomed.kill()
    ledger.open_gate()

    second_thoughts = retry(asked, accept(ok=False), name="refund", order="A", slow=True)
    assert (
        text(connect(survivor.url, capabilities=ASKABLE).result("tools/call", second_thoughts)) == "refunded"
    )
    assert ledger.lines == ["hold A", "pay A", "mail A started", "mail A started", "mail A"]
