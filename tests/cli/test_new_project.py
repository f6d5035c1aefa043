import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest


def test_a_new_project_passes_its_tests_and_the_check(ferrule):
    ferrule("new", "My Weather")
    tests = subprocess.run([sys.executable, "-m", "pytest"], cwd="My Weather", capture_output=True, text=True)
    assert "5 passed" in tests.stdout, tests.stdout
    ferrule("check", "My Weather/server.py", "--strict")
    assert ferrule("list", "My Weather/server.py").stdout.startswith("my-weather 0.1.0")


@pytest.mark.parametrize(
    ("origin", "dependencies"),
    [
        ({"url": "file:///src/ferrule", "dir_info": {}}, ["ferrule @ file:///src/ferrule"]),
        (
            {"url": "https://git.example/ferrule", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["ferrule @ git+https://git.example/ferrule@abc"],
        ),
        (None, []),
    ],
)
def test_ferrule_is_required_from_where_it_came_and_never_by_bare_name(
    ferrule, monkeypatch, tmp_path, origin, dependencies
):
    installed = tmp_path / "site" / "ferrule-1.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: ferrule\nVersion: 1\n")
    if origin:
        (installed / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(installed.parent)
    assert metadata.version("ferrule") == "1"
    ferrule("new", "shop")
    assert tomllib.loads(Path("shop/pyproject.toml").read_text())["project"]["dependencies"] == dependencies


def test_nothing_is_overwritten(ferrule):
    Path("shop").mkdir()
    Path("shop/README.md").write_text("mine")
    assert "already has README.md" in ferrule("new", "shop", code=1).stderr
    assert [(file.name, file.read_text()) for file in Path("shop").iterdir()] == [("README.md", "mine")]


@pytest.mark.parametrize("name", ["???", "Ferrule"])
def test_a_name_that_cannot_be_a_projects_is_refused(ferrule, name):
    ferrule("new", name, code=2)
    assert not Path(name).exists()
