"""Which revisions of the protocol are served, and who said so."""

import logging

from pydantic import TypeAdapter, ValidationError

from ferrule.errors import SettingsError
from ferrule.settings.fields import Flag
from ferrule.settings.model import Era, EraSource
from ferrule.settings.variables import Given, Variables

logger = logging.getLogger("ferrule.settings")

STATELESS = "MCP_STATELESS"
VERSION = ("MCP_PROTOCOL_VERSION", "NITRO_MCP_PROTOCOL_VERSION")
SPELLINGS: dict[Era, tuple[str, ...]] = {
    "auto": ("auto", "both", "dual", "dual-spec"),
    "modern": ("modern", "latest", "2026", "2026-07-28"),
    "legacy": ("legacy", "2025", "2025-06-18", "2025-11-25"),
}


def choose_era(flag: object, variables: Variables, code: object) -> tuple[Era, EraSource]:
    """The era and its source. A flag wins, then MCP_STATELESS, then the version variable, then code."""
    if flag is not None:
        return _spelled(Given(flag, "protocol_era")), "config"
    if stateless := variables.get(STATELESS):
        return "modern" if _is_true(stateless) else "legacy", "mcp_stateless"
    if version := variables.get(*VERSION):
        return _spelled(version), "env"
    if code is not None:
        return _spelled(Given(code, "protocol_era")), "config"
    return "auto", "default"


def _spelled(given: Given) -> Era:
    word = str(given.value).strip().lower()
    for era, spellings in SPELLINGS.items():
        if word in spellings:
            return era
    logger.warning("%s is %r, which is not auto, modern or legacy. Using auto.", given.origin, given.value)
    return "auto"


def _is_true(given: Given) -> bool:
    try:
        return TypeAdapter[bool](Flag).validate_python(given.value)
    except ValidationError:
        raise SettingsError(f"{given.origin} is {given.value!r}. It takes true or false.") from None
