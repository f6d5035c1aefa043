"""Where clients reach an app."""

import dataclasses

from ferrule.settings.model import Settings


@dataclasses.dataclass
class Address:
    """Read it at the time of use: mounting an app sets `prefix` after the parts are composed."""

    settings: Settings
    prefix: str = ""

    @property
    def resource_uri(self) -> str:
        """The URL of the MCP endpoint."""
        settings = self.settings
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        return settings.resource_uri or f"http://{host}:{settings.port}{self.prefix}{settings.path}"
