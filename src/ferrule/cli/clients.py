"""Where each MCP client keeps its list of servers."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class ClientApp(NamedTuple):
    """An MCP client that `ferrule install` can add a server to."""

    title: str
    section: str
    """The key under which the file lists servers."""
    user_file: Callable[[], Path]
    project_file: str | None
    typed: bool = True
    """Whether an entry states its transport."""


def _config_folder() -> Path:
    platform: str = sys.platform
    if platform == "win32":
        return Path(os.environ.get("APPDATA") or Path.home() / "AppData" / "Roaming")
    if platform == "darwin":
        return Path.home() / "Library" / "Application Support"
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _claude_desktop() -> Path:
    # The packaged Windows build reads its own private copy of the roaming folder.
    local = os.environ.get("LOCALAPPDATA")
    packaged = sorted(Path(local).glob("Packages/Claude_*/LocalCache/Roaming/Claude")) if local else []
    return (packaged[0] if packaged else _config_folder() / "Claude") / "claude_desktop_config.json"


def _claude_code() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home()) / ".claude.json"


CLIENTS = {
    "claude-desktop": ClientApp("Claude Desktop", "mcpServers", _claude_desktop, None, typed=False),
    "claude-code": ClientApp("Claude Code", "mcpServers", _claude_code, ".mcp.json"),
    "cursor": ClientApp("Cursor", "mcpServers", lambda: Path.home() / ".cursor/mcp.json", ".cursor/mcp.json"),
    "vscode": ClientApp(
        "VS Code", "servers", lambda: _config_folder() / "Code/User/mcp.json", ".vscode/mcp.json"
    ),
}
