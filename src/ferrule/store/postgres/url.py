"""From a URL, as a provider hands it out, to libpq's connection options."""

import os
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ferrule.errors import SettingsError

BAD_URL = (
    "MCP_STORE_URL is not a valid PostgreSQL URL. It takes postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any of @ / ? # [ ] % in the user or the password percent-encoded, and libpq's options."
)
# Providers add these for other clients' pools. None of them bears on security.
_FOR_OTHER_CLIENTS = {"pgbouncer", "supa", "connection_limit", "pool_timeout", "schema"}
_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")


def connection_options(url: str) -> dict[str, Any]:
    """Raises `SettingsError`, whose message never has a part of the URL that could be the password."""
    try:
        parts = urlsplit(url, allow_fragments=False)
        # libpq would take a piece of such a password for the host or the database.
        if parts.netloc.count("@") > 1 or "@" in parts.path + parts.query.partition("=")[0]:
            raise ValueError
        kept = [p for p in parts.query.split("&") if p and p.partition("=")[0] not in _FOR_OTHER_CLIENTS]
        address = url.partition("?")[0]
        options: dict[str, Any] = conninfo_to_dict(address)
        if not all(0 < int(port) < 65536 for port in options.get("port", "").split(",") if port):
            raise ValueError
    except (ValueError, psycopg.Error):
        raise SettingsError(BAD_URL) from None
    modes = []
    for option in kept:
        try:
            options |= conninfo_to_dict(f"postgresql://?{option}")
        except psycopg.Error:
            name = option.partition("=")[0]
            raise SettingsError(f"MCP_STORE_URL has the option {name!r}, which libpq cannot read.") from None
        modes.append(options.get("sslmode"))
    if options.get("sslmode") in _MODES:
        # libpq takes the last, and reads `ssl=true` as one more.
        options["sslmode"] = max((mode for mode in modes if mode in _MODES), key=_MODES.index)
    elif options.get("sslrootcert") and not (
        options.keys() & {"sslmode", "service"} or os.getenv("PGSSLMODE")
    ):
        # libpq would meet a certificate that fails by connecting again without encryption.
        options["sslmode"] = "require"
    _trust_the_system(options)
    if "," in options.get("host", ""):
        options.setdefault("target_session_attrs", "read-write")
    options.setdefault("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT", 5))
    return options | {"client_encoding": "UTF8", "fallback_application_name": "ferrule"}


def _trust_the_system(options: dict[str, Any]) -> None:
    """The libpq in psycopg's wheel looks for the system's authorities in a folder that does not exist."""
    mode = options.get("sslmode") or os.environ.get("PGSSLMODE")
    root = options.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    own_file = Path(os.environ.get("APPDATA", ""), "postgresql") if os.name == "nt" else Path("~/.postgresql")
    has_own = os.path.exists(os.path.expanduser(own_file / "root.crt"))
    if root == "system" or (mode == "verify-full" and not root and not has_own):
        # Anyone can get a certificate from a public authority, so the host's name must be checked too.
        options.update(sslmode="verify-full", sslrootcert=ssl.get_default_verify_paths().cafile or "system")
    elif mode == "require" and root and not os.path.exists(root):
        # libpq would go on without verifying.
        raise SettingsError("sslrootcert in MCP_STORE_URL names no file. Give its path.")
