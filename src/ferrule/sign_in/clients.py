"""Who a client is: what its metadata document says, or what it registered."""

import dataclasses
import json
import logging
import math
import time
from dataclasses import dataclass
from typing import Any

from mcp.shared.auth import OAuthClientMetadata
from pydantic import ValidationError
from pydantic_core import from_json

from ferrule.auth.chain import OUTAGE_LOG_SECONDS
from ferrule.auth.client_metadata import (
    ClientMetadataResolver,
    ClientMetadataUnavailable,
    InvalidClientMetadata,
)
from ferrule.auth.client_metadata.document import first_problem, locate
from ferrule.sign_in import redirects
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.oauth import JWT_BEARER, OAuthError, digest, random_text, unavailable

logger = logging.getLogger("ferrule.sign_in")

MAX_NAME_LENGTH = 80
MAX_CLIENT_ID_LENGTH = 3000
KEPT = "sign-in:clients"
GRANT_TYPES = ("authorization_code", "refresh_token")


@dataclass(frozen=True, slots=True)
class Client:
    """An MCP client that may ask users for access."""

    id: str
    name: str
    redirect_uris: list[str]
    refreshes: bool
    secret: str | None = None
    """The digest of its secret, if it has one."""
    keys: str | dict[str, Any] | None = None
    """If it signs assertions: its key set, or the URL of that."""


def has_document(client_id: str) -> bool:
    """Whether a client's id is the URL of its metadata document."""
    return "://" in client_id


class ClientRegistry:
    """A registration is sealed into the client's id. It takes no room, so a flood fills nothing."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._logged_at = -math.inf
        self.resolver: ClientMetadataResolver = config.settings.client_resolver or ClientMetadataResolver()

    async def find(self, client_id: str) -> Client:
        """The client with this id, or raise `OAuthError`."""
        if has_document(client_id):
            return await self._from_document(client_id)
        sealed = await self._config.unseal("client", client_id)
        if sealed is None and (kept := await (await self._config.store()).get(KEPT, self._key(client_id))):
            sealed = json.loads(kept)
        if sealed is None or not self._config.settings.dynamic_registration:
            raise OAuthError(
                "invalid_client",
                "The app is not registered here. Remove this server from it, and add it again.",
                401,
            )
        return Client(client_id, *sealed)

    async def keep(self, client_id: str) -> None:
        """Store a registration, so that the client's id outlasts the key that sealed it."""
        if (sealed := await self._config.unseal("client", client_id)) is not None:
            await (await self._config.store()).add(KEPT, self._key(client_id), json.dumps(sealed), None)

    def _key(self, client_id: str) -> str:
        return digest(f"{self._config.id} {client_id}")

    async def _from_document(self, url: str) -> Client:
        if not self._config.settings.client_documents:
            raise OAuthError(
                "invalid_client", "This server takes no metadata documents. Register the app.", 401
            )
        try:
            document = await self.resolver.resolve(url)
        except InvalidClientMetadata as error:
            self._log_failure(url, error)
            raise OAuthError("invalid_client", f"The app's client_id is refused. {error}", 401) from None
        except ClientMetadataUnavailable as error:
            self._log_failure(url, error)
            raise unavailable(f"The app's metadata document cannot be fetched. {error}") from None
        signs = document.token_endpoint_auth_method == "private_key_jwt"
        return Client(
            id=url,
            name=_readable(document.client_name),
            redirect_uris=self._usable(list(document.redirect_uris)),
            refreshes="refresh_token" in document.grant_types,
            keys=(document.jwks or document.jwks_uri) if signs else None,
        )

    def _log_failure(self, url: str, error: Exception) -> None:
        # Anyone can cause this, so it is logged only now and then.
        if time.monotonic() - self._logged_at >= OUTAGE_LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.warning(
                "The client metadata document %r cannot be used: %s Cause: %r. Behind a proxy, set"
                " HTTPS_PROXY. With no way out, set SIGN_IN_CLIENT_DOCUMENTS=false, and clients register.",
                url,
                error,
                error.__cause__ or error,
            )

    async def register(self, body: bytes) -> dict[str, Any]:
        """RFC 7591. The answer says what was kept."""
        try:
            sent = from_json(body)
            # A client that only presents its enterprise's assertions never sends a browser anywhere.
            enterprise = isinstance(sent, dict) and sent.get("grant_types") == [JWT_BEARER]
            if enterprise:
                sent = {**sent, "redirect_uris": None}
            asked = OAuthClientMetadata.model_validate(sent)
        except ValidationError as error:
            about_redirects = error.errors()[0]["loc"][:1] == ("redirect_uris",)
            code = "invalid_redirect_uri" if about_redirects else "invalid_client_metadata"
            raise OAuthError(code, first_problem(error)) from None
        except ValueError:
            raise OAuthError("invalid_client_metadata", "The body is not JSON.") from None
        if not enterprise and (
            "authorization_code" not in asked.grant_types or "code" not in asked.response_types
        ):
            raise OAuthError("invalid_client_metadata", "A client must use the authorization code grant.")
        # As typed: the model tidies URLs, and these are compared as text.
        uris = self._usable(sent["redirect_uris"] or [])
        if not uris and not enterprise:
            raise OAuthError("invalid_redirect_uri", redirects.RULE)
        method = asked.token_endpoint_auth_method or "client_secret_basic"
        secret = random_text() if method.startswith("client_secret") else None
        client = Client(
            id="",
            name=_readable(asked.client_name or ""),
            redirect_uris=uris,
            refreshes="refresh_token" in asked.grant_types,
            secret=digest(secret) if secret else None,
            keys=_registered_keys(asked) if method == "private_key_jwt" else None,
        )
        client_id = await self._config.seal("client", list(dataclasses.astuple(client)[1:]))
        if len(client_id) > MAX_CLIENT_ID_LENGTH:
            raise OAuthError(
                "invalid_client_metadata", "The redirect URIs and keys take more than 2 KiB together."
            )
        return {
            "client_id": client_id,
            "client_id_issued_at": int(time.time()),
            "client_name": client.name,
            "redirect_uris": uris,
            "token_endpoint_auth_method": method,
            "grant_types": [kind for kind in (*GRANT_TYPES, JWT_BEARER) if kind in asked.grant_types],
            "response_types": ["code"],
            **({"client_secret": secret, "client_secret_expires_at": 0} if secret else {}),
            **({"jwks_uri" if isinstance(client.keys, str) else "jwks": client.keys} if client.keys else {}),
        }

    def _usable(self, uris: list[str]) -> list[str]:
        schemes = self._config.redirect_schemes
        return [uri for uri in dict.fromkeys(uris) if redirects.is_usable(uri, schemes)]


def _registered_keys(asked: OAuthClientMetadata) -> str | dict[str, Any]:
    if asked.jwks_uri and asked.jwks is None:
        try:
            locate(str(asked.jwks_uri))
        except InvalidClientMetadata as error:
            raise OAuthError("invalid_client_metadata", f"The jwks_uri is refused. {error}") from None
        return str(asked.jwks_uri)
    keys = asked.jwks.get("keys") if isinstance(asked.jwks, dict) else None
    if asked.jwks_uri or not keys or not isinstance(keys, list) or not all(type(key) is dict for key in keys):
        raise OAuthError("invalid_client_metadata", "private_key_jwt needs either jwks or jwks_uri.")
    # What checks a signature is all text. A chain of certificates would not fit in the id.
    return {"keys": [{name: part for name, part in key.items() if isinstance(part, str)} for key in keys]}


def _readable(name: str) -> str:
    """One short line, with nothing invisible that could turn the text around it."""
    name = " ".join("".join(letter for letter in name if letter.isprintable() or letter.isspace()).split())
    return (name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 1] + "…") or "An unnamed app"
