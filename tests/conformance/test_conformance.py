"""The official conformance runner, with no expected failures."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import NODE_DIR, node

RUNNER = NODE_DIR / "node_modules" / "@modelcontextprotocol" / "conformance" / "dist" / "index.js"


@pytest.mark.parametrize(
    ("revision", "era", "expected"),
    [
        ("2026-07-28", "auto", {"server-stateless", "input-required-result-multi-round", "tasks-lifecycle"}),
        ("2025-11-25", "legacy", {"tools-call-elicitation", "tools-call-sampling", "resources-subscribe"}),
    ],
)
def test_every_scenario_passes(spawn, tmp_path, revision, era, expected):
    command = [node(), RUNNER, "server", "--requirements", revision, "-o", tmp_path / "results"]
    server = spawn(Path(__file__).with_name("server.py"), MCP_PROTOCOL_VERSION=era)
    ran = subprocess.run([*command, "--url", server.url], capture_output=True, encoding="utf-8", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr

    # The exit code leaves out the scenarios that are not scored, the tasks extension among them.
    reports = {path.parent.name: json.loads(path.read_bytes()) for path in tmp_path.rglob("checks.json")}
    assert all(any(scenario in name for name in reports) for scenario in expected)
    failures = [
        (name, check["id"], check.get("errorMessage"))
        for name, checks in reports.items()
        for check in checks
        if check["status"] == "FAILURE"
    ]
    assert failures == []


def test_the_skills_scenarios_pass(spawn, tmp_path):
    server = spawn(Path(__file__).with_name("server.py"))
    for part in ("enumeration", "manifest", "directory"):
        command = [node(), RUNNER, "server", "--scenario", f"sep-2640-skills-{part}", "-o", tmp_path / part]
        ran = subprocess.run(
            [*command, "--url", server.url], capture_output=True, encoding="utf-8", cwd=tmp_path
        )
        [report] = (tmp_path / part).rglob("checks.json")
        statuses = {check["status"] for check in json.loads(report.read_bytes())}
        assert "SUCCESS" in statuses, ran.stdout
        assert not statuses & {"FAILURE", "WARNING"}, ran.stdout
