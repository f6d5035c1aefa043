"""The official conformance runner, through the proxy and across eras."""

import json
import subprocess

import pytest

from tests.support.needs import NODE_DIR, ROOT, node

RUNNER = NODE_DIR / "node_modules" / "@modelcontextprotocol" / "conformance" / "dist" / "index.js"


@pytest.mark.parametrize(
    ("revision", "era", "upstream_era", "expected"),
    [
        ("2026-07-28", "auto", "auto", "tasks-lifecycle"),
        ("2025-11-25", "legacy", "auto", "tools-call-elicitation"),
        ("2025-11-25", "legacy", "legacy", "tools-call-sampling"),
    ],
)
def test_every_scenario_passes(spawn, tmp_path, revision, era, upstream_era, expected):
    upstream = spawn(
        ROOT / "tests" / "conformance" / "server.py",
        MCP_PROTOCOL_VERSION=upstream_era,
        MCP_STORE_URL=f"sqlite:///{tmp_path / 'upstream.db'}",
    )
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"up": {"url": upstream.url}}}))
    proxy = spawn(config, MCP_PROTOCOL_VERSION=era)
    command = [node(), RUNNER, "server", "--requirements", revision, "-o", tmp_path / "results"]
    ran = subprocess.run([*command, "--url", proxy.url], capture_output=True, encoding="utf-8", cwd=tmp_path)

    reports = {path.parent.name: json.loads(path.read_bytes()) for path in tmp_path.rglob("checks.json")}
    assert any(expected in name for name in reports), ran.stdout + ran.stderr
    failures = [
        (name, check["id"], check.get("errorMessage"))
        for name, checks in reports.items()
        for check in checks
        if check["status"] == "FAILURE"
    ]
    assert failures == [], proxy.log
    assert ran.returncode == 0, ran.stdout + ran.stderr
