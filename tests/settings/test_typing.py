import re
import subprocess
import sys
from typing import get_args, get_origin, get_type_hints

from ferrule.settings import Settings, SettingsOptions
from tests.support.needs import ROOT

PROGRAM = """\
from ferrule import App, Auth
app = App("a", port=1, host=None, allowed_hosts=["a"], lease_seconds=2, auth=Auth(required=False))
app.run(transport="http", store_url="memory://")
App("a", prot=1)  # wrong
App("a", port=[])  # wrong
app.run(transport="sse")  # wrong
app.replica(max_task=1)  # wrong
"""


def test_the_keywords_are_the_settings():
    options = get_type_hints(SettingsOptions)
    assert options.keys() == Settings.model_fields.keys() - {"era_source"}
    for name, hint in options.items():
        declared, accepted = Settings.model_fields[name].annotation, get_args(hint)
        if get_origin(declared) is tuple or name in (
            "protocol_era",
            "resource_uri",
            "store_url",
            "search_model",
        ):
            assert str in accepted, name
        else:
            assert accepted == (declared, type(None)), name


def test_mypy_finds_a_wrong_setting(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    # From the root, to share the cache of the project's own type check.
    done = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    found = [int(line) for line in re.findall(r"program\.py:(\d+): error", done.stdout)]
    wrong = [number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert found == wrong, done.stdout + done.stderr
