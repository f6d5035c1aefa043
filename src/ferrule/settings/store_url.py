"""Reads the value of MCP_STORE_URL."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from ferrule.errors import SettingsError

# A driver after the scheme, as in `postgresql+asyncpg`, is a habit from SQLAlchemy and means nothing here.
URL = re.compile(r"(?P<scheme>[a-z0-9]+)(?:\+\w+)?:(?P<rest>.*)", re.IGNORECASE)


def anchored(url: str, folder: Path) -> str:
    """The URL, with a relative SQLite path made to start from `folder`."""
    parts = URL.fullmatch(url)
    if (
        parts is None
        or not parts["scheme"].lower().startswith("sqlite")
        or parts["rest"].endswith(":memory:")
    ):
        return url
    return "sqlite:///" + quote(str(folder / sqlite_path(parts["rest"])))


def sqlite_path(rest: str) -> Path:
    """The file that a SQLite URL names, from the text after its scheme."""
    if "?" in rest:
        raise SettingsError("MCP_STORE_URL takes no options after a SQLite path. Write a ? in a name as %3F.")
    text = unquote(re.sub("^///?", "", rest))
    text = re.sub(r"^/(?=[A-Za-z]:[/\\]|~/)", "", text)
    if not text or text.endswith(("/", "\\")) or "\0" in text:
        raise SettingsError("MCP_STORE_URL names no SQLite file. Give one, as in sqlite:///store.db.")
    return Path(os.path.expanduser(text))
