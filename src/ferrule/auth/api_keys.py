"""Fixed keys for scripts and services, sent as bearer tokens."""

import re

from ferrule.auth.verifier import InvalidToken, fingerprint
from ferrule.caller import Caller
from ferrule.errors import SettingsError

ISSUER = "api-key"
MIN_KEY_LENGTH = 32

# A space or semicolon, then NAME:KEY. A scope that is a URL does not count.
_NEXT_ENTRY = re.compile(rf"[\s;][^\s:;]+:(?!//)[^\s:]{{{MIN_KEY_LENGTH}}}")


class ApiKeys:
    """The verifier for `MCP_API_KEYS`."""

    def __init__(self, setting: str) -> None:
        self._callers: dict[bytes, Caller] = {}
        entries = [entry for entry in re.split(r"[,\r\n]", setting) if entry.strip()]
        if not entries:
            raise _mistake("it holds no key")
        for number, entry in enumerate(entries, 1):
            name, key, scopes = (part.strip() for part in [*entry.split(":", 2), "", ""][:3])
            # Only the number is shown: in a mistyped entry, any part may be the key.
            if not name or not key:
                raise _mistake(f"entry {number} lacks a name or a key")
            # Otherwise this key would get the next one's scopes.
            if _NEXT_ENTRY.search(f"{key}:{scopes}"):
                raise _mistake(f"entry {number} seems to hold a second key")
            if len(key) < MIN_KEY_LENGTH or not re.fullmatch(r"[!-~]+", key):
                raise _mistake(f"key {number} is not {MIN_KEY_LENGTH} or more ASCII characters with no space")
            if fingerprint(key) in self._callers:
                raise _mistake(f"key {number} repeats an earlier one")
            self._callers[fingerprint(key)] = Caller(name, ISSUER, scopes=frozenset(scopes.split()))

    async def verify(self, token: str) -> Caller:
        """The key's holder."""
        if caller := self._callers.get(fingerprint(token)):
            return caller
        raise InvalidToken


def _mistake(problem: str) -> SettingsError:
    return SettingsError(
        f"MCP_API_KEYS: {problem}. It takes NAME:KEY or NAME:KEY:SCOPE SCOPE, with commas between keys."
    )
