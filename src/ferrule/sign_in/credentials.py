"""How a client proves who it is at the token and revocation endpoints."""

import base64
import json
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import jwt

from ferrule.auth.claims import CLOCK_SKEW_SECONDS
from ferrule.auth.client_metadata import (
    ClientMetadataUnavailable,
    InvalidClientMetadata,
)
from ferrule.auth.key_set import KeySet
from ferrule.auth.provider import ProviderClient
from ferrule.auth.verifier import VerifierUnavailable
from ferrule.sign_in.clients import ClientRegistry, has_document
from ferrule.sign_in.config import ServerConfig
from ferrule.sign_in.grants import Approval, GrantStore
from ferrule.sign_in.oauth import OAuthError, Parameters, digest, same, signed_claims, unavailable

ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
MAX_ASSERTION_SECONDS = 3600
MAX_KEY_SETS = 1000


@dataclass(frozen=True, slots=True)
class Credentials:
    """Who a client says it is, and the assertion that it signed, if any."""

    client_id: str
    assertion: str | None


class ClientAuthenticator:
    """Works in two steps, so that a request with no live code or token fetches and writes nothing."""

    def __init__(self, config: ServerConfig, clients: ClientRegistry, grants: GrantStore) -> None:
        self._config = config
        self._clients = clients
        self._grants = grants
        self._provider = ProviderClient()
        self._key_sets: OrderedDict[str, KeySet] = OrderedDict()

    async def aclose(self) -> None:
        """Stop fetching clients' keys."""
        await self._provider.aclose()

    async def read(self, form: Parameters, authorization: str) -> Credentials:
        """The first step: who the client says it is, and its secret if it was given one."""
        client_id, secret = form.get("client_id"), form.get("client_secret")
        assertion = form.get("client_assertion")
        if authorization[:6].lower() == "basic ":
            named, password = _read_basic(authorization[6:])
            if client_id not in (None, named) or secret not in (None, password):
                raise _refuse("The header and the form give different credentials.")
            client_id, secret = named, password
        if assertion:
            if form.get("client_assertion_type") != ASSERTION_TYPE:
                raise _refuse(f"The client_assertion_type must be {ASSERTION_TYPE}.")
            client_id = client_id or _subject(assertion)
        if not client_id:
            raise _refuse("The parameter client_id is missing.")
        if not has_document(client_id):
            client = await self._clients.find(client_id)
            if client.secret and not same(client.secret, digest(secret or "")):
                raise _refuse("The client's secret is missing or wrong.")
        return Credentials(client_id, assertion)

    async def prove(self, credentials: Credentials, approval: Approval) -> None:
        """The second step: that it is the client which the user approved."""
        if approval.request.client != digest(credentials.client_id):
            raise OAuthError("invalid_grant", "It was issued to another client.")
        if not approval.request.client_signs:
            return
        if not credentials.assertion:
            raise _refuse("This client must send a client_assertion.")
        client = await self._clients.find(credentials.client_id)
        if client.keys is None:
            raise OAuthError("invalid_grant", "The client's keys are gone. Sign in again.")
        keys = self._key_set(client.keys)
        audience = [self._config.issuer, self._config.url("token"), self._config.url("revoke")]
        try:
            claims = await signed_claims(credentials.assertion, keys, issuer=client.id, audience=audience)
        except jwt.PyJWTError as error:
            raise _refuse(f"The client_assertion is not valid. {error}.") from None
        except VerifierUnavailable as error:
            refuse = unavailable if isinstance(client.keys, str) else _refuse
            raise refuse(f"The client's keys cannot be had: {error}") from None
        if claims["sub"] != client.id or not claims.get("jti"):
            raise _refuse("The client_assertion needs a jti, and the client's id as its sub.")
        if int(claims["exp"]) > time.time() + MAX_ASSERTION_SECONDS + CLOCK_SKEW_SECONDS:
            raise _refuse(f"The client_assertion must expire within {MAX_ASSERTION_SECONDS} seconds.")
        # Past the leeway, with as much again for replicas whose clocks differ.
        remember = int(claims["exp"]) - time.time() + 2 * CLOCK_SKEW_SECONDS
        if not await self._grants.first_use(approval, json.dumps([client.id, claims["jti"]]), remember):
            raise _refuse("The client_assertion was used before.")

    def _key_set(self, source: str | dict[str, Any]) -> KeySet:
        async def fetch() -> dict[str, Any]:
            try:
                return await self._clients.resolver.key_set(source) if isinstance(source, str) else source
            except (InvalidClientMetadata, ClientMetadataUnavailable) as error:
                raise VerifierUnavailable(str(error)) from None

        name = digest(json.dumps(source))
        keys = self._key_sets.setdefault(name, KeySet(self._provider, fetch))
        self._key_sets.move_to_end(name)
        if len(self._key_sets) > MAX_KEY_SETS:
            self._key_sets.popitem(last=False)
        return keys


def _read_basic(encoded: str) -> tuple[str, str]:
    try:
        name, password = base64.b64decode(encoded).decode().split(":", 1)
    except ValueError:
        raise _refuse("The Authorization header is malformed.") from None
    return unquote(name), unquote(password)


def _subject(assertion: str) -> str | None:
    try:
        subject = jwt.decode(assertion, options={"verify_signature": False}).get("sub")
    except (jwt.PyJWTError, RecursionError):
        raise _refuse("The client_assertion is malformed.") from None
    return subject if isinstance(subject, str) and subject.isascii() else None


def _refuse(description: str) -> OAuthError:
    return OAuthError("invalid_client", description, 401)
