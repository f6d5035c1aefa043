"""Where a browser may be sent with a code."""

import re
from collections.abc import Collection, Iterable
from urllib.parse import urlencode

MAX_LENGTH = 512

_REST = r"(?P<rest>[/?][\w.~!$&'()*+,;=:@/?%-]*)?"
_LOOPBACK = re.compile(rf"http://(?P<host>127\.0\.0\.1|\[::1\]|localhost)(?::\d{{1,5}})?{_REST}", re.ASCII)
# No user name, backslash or escape in the host, so that the browser goes to the host that the page shows.
_OTHER = re.compile(
    rf"(?P<scheme>[a-z][a-z0-9+.-]*):(?://(?P<host>[\w.-]+|\[[0-9a-f:]+\])(?::\d{{1,5}})?|(?=/[^/])){_REST}",
    re.ASCII,
)
WELL_KNOWN_SCHEMES = ("cursor", "vscode", "vscode-insiders", "vscodium", "windsurf")
"""Those of editors that take their codes at a scheme of their own."""
NEVER = frozenset({"http", "javascript", "vbscript", "data", "blob", "file", "about"})
"""Schemes that no setting can admit."""

RULE = (
    f"A redirect URI has at most {MAX_LENGTH} characters and no fragment. It is an https URL, an http URL on"
    " localhost, 127.0.0.1 or [::1], or has a known editor's scheme or one in SIGN_IN_REDIRECT_SCHEMES."
)


def is_loopback(uri: str) -> bool:
    """Whether it is an http URL on the user's own device."""
    return _LOOPBACK.fullmatch(uri) is not None


def is_usable(uri: str, schemes: Collection[str]) -> bool:
    """Whether a code may be sent there at all. `schemes` are the apps' own that are admitted."""
    if len(uri) > MAX_LENGTH:
        return False
    found = _OTHER.fullmatch(uri)
    if found and found["scheme"] == "https":
        return found["host"] is not None
    return is_loopback(uri) or (found is not None and found["scheme"] in schemes)


def is_registered(uri: str, registered: Iterable[str]) -> bool:
    """Exact text, except that a program on loopback may use any port (RFC 8252)."""
    return _without_port(uri) in map(_without_port, registered)


def destination(uri: str) -> tuple[str, bool]:
    """What to show for a usable URI, and whether it leads to a program on the user's own device."""
    if found := _LOOPBACK.fullmatch(uri):
        return found["host"], True
    found = _OTHER.fullmatch(uri)
    if found and found["scheme"] == "https":
        return found["host"].lower(), found["host"].lower() in {"localhost", "127.0.0.1", "[::1]"}
    return uri.partition(":")[0] + "://", True


def with_query(uri: str, **values: str | None) -> str:
    """Add parameters, and leave the rest of the URI as it is."""
    query = urlencode({name: value for name, value in values.items() if value is not None})
    return f"{uri}{'&' if '?' in uri else '?'}{query}"


def _without_port(uri: str) -> str:
    found = _LOOPBACK.fullmatch(uri)
    return f"http://{found['host']}{found['rest'] or '/'}" if found else uri
