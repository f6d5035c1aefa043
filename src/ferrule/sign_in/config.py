"""The authorization server's settings, public URLs, store and sealing."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

from pydantic import AnyHttpUrl

from ferrule.auth.provider import is_secure_url
from ferrule.errors import SettingsError
from ferrule.settings import Settings
from ferrule.sign_in.oauth import OAuthError, Parameters, digest
from ferrule.store.base import RecordStore
from ferrule.store.sealing import BadSeal, Sealer


class ServerConfig:
    """Made once the app knows its prefix. Public URLs come from settings, never from a request."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        store: Callable[[], Awaitable[RecordStore]],
        sealer: Sealer,
        resource_uri: str,
        prefix: str,
    ) -> None:
        self.name, self.store, self.prefix = name, store, prefix
        self.settings, self.auth = settings.sign_in, settings.auth
        self.resource = resource_uri
        self._sealer = sealer
        if not is_secure_url(self.resource):
            raise SettingsError(
                f"Signing in needs RESOURCE_URI to be https, or else on loopback. It is {self.resource}."
            )
        parts = urlsplit(self.resource)
        path, endpoint = parts.path.rstrip("/"), settings.path.rstrip("/")
        # The public path may have a prefix that a proxy takes off.
        self.path = path.removesuffix(endpoint) if path.endswith(endpoint) else prefix
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.issuer = self.origin + self.path
        self.host = parts.netloc
        self.secure = parts.scheme == "https"
        self.id = digest(f"{self.resource} {self.settings.issuer}")
        """Keeps what is made for one resource and provider from counting for another."""

    def url(self, endpoint: str) -> str:
        """The public URL of one of the server's endpoints."""
        return f"{self.issuer}/oauth/{endpoint}"

    def check_resource(self, parameters: Parameters) -> None:
        """Refuse a request for a token that is meant for another server."""
        if not same_url(parameters.get("resource", self.resource), self.resource):
            raise OAuthError("invalid_target", f"This server gives tokens only for {self.resource}.")

    async def seal(self, kind: str, data: Any, ttl: float | None = None) -> str:
        """JSON data as text that only this server can read, and only as this kind."""
        return await self._sealer.seal(f"sign-in {kind} {self.id}", data, ttl)

    async def unseal(self, kind: str, text: str | None) -> Any:
        """None if the text is absent, forged or expired."""
        try:
            return await self._sealer.unseal(f"sign-in {kind} {self.id}", text) if text else None
        except BadSeal:
            return None


def same_url(one: str, other: str) -> bool:
    """Equal but for the case of scheme and host, a default port and a trailing slash."""
    try:
        return str(AnyHttpUrl(one)).removesuffix("/") == str(AnyHttpUrl(other)).removesuffix("/")
    except ValueError:
        return False
