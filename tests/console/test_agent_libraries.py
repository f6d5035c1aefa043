"""The MCP clients of LangChain, Pydantic AI and the OpenAI Agents SDK, none of which offers forms."""

import json
import os
import subprocess

import pytest

from tests.support.needs import ROOT

PYTHON = ROOT / ".venv" / "agents" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


@pytest.mark.skipif(not PYTHON.exists(), reason="`python dev.py test` installs the agent libraries")
def test_each_gets_through_a_question_by_link(app, serve):
    command = [PYTHON, ROOT / "tests" / "agents" / "clients.py", serve(app)]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "127.0.0.1"})
    assert ran.returncode == 0, ran.stderr
    results = json.loads(ran.stdout)
    assert all("Refunded" in result for result in results.values())
    assert app.paid == list(results) == ["langchain", "pydantic_ai", "openai_agents"]
