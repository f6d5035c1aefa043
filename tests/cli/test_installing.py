import json
import os
import stat
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from ferrule.cli import clients
from ferrule.sources import jsonc

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")


@pytest.fixture
def server(write_app):
    return write_app("@app.tool\ndef ping() -> str:\n    return 'pong'\n")


@pytest.fixture
def config(home):
    (home / ".cursor").mkdir()
    return home / ".cursor" / "mcp.json"


@pytest.mark.parametrize(
    ("platform", "client", "place"),
    [
        ("linux", "claude-desktop", ".config/Claude/claude_desktop_config.json"),
        ("darwin", "claude-desktop", "Library/Application Support/Claude/claude_desktop_config.json"),
        ("win32", "claude-desktop", "AppData/Roaming/Claude/claude_desktop_config.json"),
        ("linux", "vscode", ".config/Code/User/mcp.json"),
        ("darwin", "vscode", "Library/Application Support/Code/User/mcp.json"),
        ("win32", "vscode", "AppData/Roaming/Code/User/mcp.json"),
        ("darwin", "claude-code", ".claude.json"),
        ("win32", "cursor", ".cursor/mcp.json"),
    ],
)
def test_each_client_has_its_place_on_each_system(monkeypatch, home, platform, client, place):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        found = clients.CLIENTS[client].user_file()
    assert found == home / place


def test_the_packaged_claude_desktop_has_its_own_folder(monkeypatch, home):
    folder = home / "Local/Packages/Claude_abc/LocalCache/Roaming/Claude"
    folder.mkdir(parents=True)
    monkeypatch.setenv("LOCALAPPDATA", str(home / "Local"))
    assert clients.CLIENTS["claude-desktop"].user_file().parent == folder


@pytest.mark.parametrize(
    ("client", "file", "section"),
    [
        ("claude-code", ".mcp.json", "mcpServers"),
        ("Cursor", ".cursor/mcp.json", "mcpServers"),
        ("vscode", ".vscode/mcp.json", "servers"),
    ],
)
def test_a_project_gets_its_own_file(ferrule, server, home, client, file, section):
    ferrule("install", client, f"{server.name}:app", "--project", "--name", "mine")
    arguments = ["-P", "-m", "ferrule", "run", f"{server}:app", "--transport", "stdio"]
    entry = {"type": "stdio", "command": sys.executable, "args": arguments}
    assert json.loads(Path(file).read_text()) == {section: {"mine": entry}}
    assert not list(home.iterdir())


@pytest.mark.anyio
@pytest.mark.parametrize("form", ["name", "stem"], ids=["file", "module"])
async def test_the_entry_starts_the_app_from_any_folder(ferrule, server, home, form):
    (server.parent / ".env").write_text("MCP_TRANSPORT_TYPE=http")
    (home / "click.py").write_text("raise SystemExit('a file of the folder was imported')")
    written = json.loads(ferrule("install", "claude-desktop", getattr(server, form), "--json").stdout)
    entry = json.loads(Path(written["file"]).read_text())["mcpServers"]["demo"]
    async with Client(StdioServerParameters(**entry, cwd=home)) as client:
        assert (await client.call_tool("ping")).content[0].text == "pong"


def test_the_rest_of_the_file_stays_byte_for_byte(ferrule, server, config):
    head = '\ufeff// Mine ✓\r\n{\r\n\t"n": 1.10, "mcpServers": {\r\n\t\t"a": {"url": "http://x//y",}, /* a */'
    tail = '\r\n\t},\r\n\t"é": "\\u00e9",\r\n}'
    config.write_bytes((head + tail).encode())
    ferrule("install", "cursor", server)
    after = config.read_bytes().decode()
    assert after.startswith(head + '\r\n\t\t"demo": {\r\n\t\t\t"type": "stdio",')
    assert after.endswith("}," + tail)
    assert after.count("\n") == after.count("\r\n")
    assert list(jsonc.loads(after[1:])["mcpServers"]) == ["a", "demo"]


def test_installing_twice_changes_nothing(ferrule, server, config):
    ferrule("install", "cursor", server)
    before = config.stat().st_ino, config.read_bytes()
    assert "already" in ferrule("install", "cursor", server).stdout
    assert (config.stat().st_ino, config.read_bytes()) == before


def test_another_entry_of_that_name_needs_force_and_keeps_its_variables(ferrule, server, config):
    before = '{"mcpServers": {"demo": {"command": "old", "env": {"KEY": "1" /* rotate */}}}}'
    config.write_text(before)
    assert "--force" in ferrule("install", "cursor", server, code=1).stderr
    assert config.read_text() == before
    ferrule("install", "cursor", server, "--force")
    entry = jsonc.loads(config.read_text())["mcpServers"]["demo"]
    assert (entry["command"], entry["env"]) == (sys.executable, {"KEY": "1"})
    assert "/* rotate */" in config.read_text()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'{\n  "a": 1\n  "b": 2\n}', "line 3, column 3"),
        (b"[]", "JSON object"),
        (b'{"mcpServers": []}', "JSON object"),
        ("{}".encode("utf-16"), "not UTF-8"),
        ("{}".encode("utf-16-le"), "not UTF-8"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        pytest.param(b"[" * 100_000, "too deeply", id="deep"),
    ],
)
def test_what_cannot_be_read_is_left_alone(ferrule, server, config, content, reason):
    config.write_bytes(content)
    assert reason in ferrule("install", "cursor", server, "--force", code=1).stderr
    assert config.read_bytes() == content


@posix
def test_a_link_and_its_permissions_stay(ferrule, server, config, tmp_path):
    real = tmp_path / "dotfiles.json"
    real.write_text("{}")
    real.chmod(0o640)
    config.symlink_to(real)
    ferrule("install", "cursor", server)
    assert config.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert "demo" in json.loads(real.read_text())["mcpServers"]


def test_a_failed_write_leaves_the_old_file_and_no_other(ferrule, server, config, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    config.write_text("{}")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in ferrule("install", "cursor", server, code=1).stderr
    assert [(file, file.read_text()) for file in config.parent.iterdir()] == [(config, "{}")]


def test_a_dry_run_writes_nothing(ferrule, server, home):
    assert "demo" in json.loads(ferrule("install", "vscode", server, "--dry-run").stdout)["servers"]
    assert not list(home.iterdir())
