"""Where the authorization server lives, and what it seals."""

from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import AnyHttpUrl

from ferrule.auth.provider import is_secure_url
from ferrule.errors import SettingsError
from ferrule.sign_in.digests import digest
from ferrule.sign_in.messages import OAuthError, Parameters
from ferrule.store.sealing import BadSeal

if TYPE_CHECKING:
    from ferrule.runtime import Runtime


class Site:
    """Made once the app knows its prefix. Public URLs come from settings, never from a request."""

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.settings = runtime.settings.sign_in
        self.resource = runtime.resource_uri
        if not is_secure_url(self.resource):
            raise SettingsError(
                f"Signing in needs RESOURCE_URI to be https, or else on loopback. It is {self.resource}."
            )
        parts = urlsplit(self.resource)
        path, endpoint = parts.path.rstrip("/"), runtime.settings.path.rstrip("/")
        # The public path may have a prefix that a proxy takes off.
        self.path = path.removesuffix(endpoint) if path.endswith(endpoint) else runtime.prefix
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.issuer = self.origin + self.path
        self.host = parts.netloc
        self.secure = parts.scheme == "https"
        self.id = digest(f"{self.resource} {self.settings.issuer}")
        """Keeps what is made for one resource and provider from counting for another."""

    def url(self, endpoint: str) -> str:
        return f"{self.issuer}/oauth/{endpoint}"

    def check_resource(self, parameters: Parameters) -> None:
        if not same_url(parameters.get("resource", self.resource), self.resource):
            raise OAuthError("invalid_target", f"This server gives tokens only for {self.resource}.")

    async def seal(self, kind: str, data: Any, ttl: float | None = None) -> str:
        return await self.runtime.sealer.seal(f"sign-in {kind} {self.id}", data, ttl)

    async def unseal(self, kind: str, text: str | None) -> Any:
        """None if the text is absent, forged or expired."""
        try:
            return await self.runtime.sealer.unseal(f"sign-in {kind} {self.id}", text) if text else None
        except BadSeal:
            return None


def same_url(one: str, other: str) -> bool:
    """Equal but for the case of scheme and host, a default port and a trailing slash."""
    try:
        return str(AnyHttpUrl(one)).removesuffix("/") == str(AnyHttpUrl(other)).removesuffix("/")
    except ValueError:
        return False
