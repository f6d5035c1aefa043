"""From a URL to a store."""

import hashlib
import re
from pathlib import Path

from ferrule.errors import SettingsError
from ferrule.settings.store_url import URL, sqlite_path
from ferrule.store.base import Store


def store_for(url: str | None, app_name: str) -> Store:
    """The store that `url` names, not yet opened. With no URL, the app's own SQLite file."""
    url = (url or "").strip()
    if not url:
        return _sqlite(default_path(app_name), app_name)
    parts = URL.fullmatch(url)
    scheme, rest = (parts["scheme"].lower(), parts["rest"]) if parts else ("", "")
    if scheme in {"sqlite", "sqlite3"}:
        return _memory() if rest.lstrip("/") == ":memory:" else _sqlite(sqlite_path(rest), app_name)
    if scheme in {"postgres", "postgresql"} and rest.startswith("//"):
        return _postgres(f"postgresql:{rest}", app_name)
    if scheme == "memory" and not rest.strip("/"):
        return _memory()
    # The URL may hold a password, so no message repeats it.
    raise SettingsError(
        "MCP_STORE_URL takes sqlite:///relative/path.db, sqlite:////absolute/path.db, "
        "postgresql://user:password@host/database or memory://."
    )


def default_path(app_name: str) -> Path:
    """A file in the user's state folder. The digest keeps apart names that read alike in a file name."""
    import platformdirs

    readable = "-".join(re.findall("[a-z0-9]+", app_name.lower()))[:40] or "app"
    digest = hashlib.sha256(app_name.encode(errors="surrogatepass")).hexdigest()[:12]
    return platformdirs.user_state_path("ferrule", appauthor=False) / f"{readable}-{digest}.db"


def _sqlite(path: Path, app_name: str) -> Store:
    from ferrule.store.sqlite.file import SqliteStore

    return SqliteStore(path, app_name)


def _memory() -> Store:
    from ferrule.store.memory import MemoryStore

    return MemoryStore()


def _postgres(url: str, app_name: str) -> Store:
    try:
        from ferrule.store.postgres import PostgresStore
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"MCP_STORE_URL names PostgreSQL, but {error.name} is missing. Install ferrule[postgres]."
        ) from error
    return PostgresStore(url, app_name)
