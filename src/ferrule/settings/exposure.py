"""The rule that a server with no auth serves only its own machine, unless it is declared public."""

import functools
import ipaddress
from urllib.parse import urlsplit

from ferrule.errors import SettingsError
from ferrule.settings.model import Settings

FIX = (
    "Set AUTH_SERVER_URL, MCP_API_KEYS or SIGN_IN_ISSUER; if you did, check the spelling. "
    "If the server is meant to be public, or something in front of it checks callers, "
    "set OAUTH_REQUIRED=false."
)


def is_local_only(settings: Settings, *, protected: bool) -> bool:
    """Whether the server checks no token, and was not told that this is intended."""
    return not protected and settings.auth.required is not False


def refuse_exposure(settings: Settings, *, protected: bool) -> None:
    """Raise `SettingsError` if these settings would offer a local-only server to other machines over HTTP."""
    if not is_local_only(settings, protected=protected):
        return
    if not _is_loopback(settings.host):
        cause = f"it would listen on {settings.host}"
    elif settings.resource_uri and not _is_loopback(name := urlsplit(settings.resource_uri).hostname or ""):
        cause = f"RESOURCE_URI publishes it at {name}"
    else:
        return
    raise SettingsError(f"The server has no auth, and {cause}, so it would serve everyone. {FIX}")


@functools.lru_cache(maxsize=64)
def is_network_address(host: str) -> bool:
    """Whether this is an IP address beyond loopback. A name, or the path of a Unix socket, is not."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return not (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_loopback(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"
    return not is_network_address(host)
