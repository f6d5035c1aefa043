"""What a client's id and its document must look like."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

MAX_URL_LENGTH = 1024

_CHARACTER = r"(?:[\w.~!$&'()*+,;=:@/-]|%[0-9A-Fa-f]{2})"
# The last label starts with a letter, which rules out every spelling of an IPv4 address.
_URL = re.compile(
    r"https://(?P<host>(?:[A-Za-z0-9-]{1,63}\.)+[A-Za-z][A-Za-z0-9-]{0,62})(?::(?P<port>[1-9]\d{0,4}))?"
    rf"(?P<path>/{_CHARACTER}*)(?P<query>\?(?:{_CHARACTER}|\?)*)?",
    re.ASCII,
)


class InvalidClientMetadata(Exception):
    """The URL, its address or its document is not acceptable. The message is safe to show to anyone."""


class ClientMetadataUnavailable(Exception):
    """The document cannot be fetched now. Trying again may work."""


class Location(NamedTuple):
    """The parts of a URL that `locate` accepted."""

    host: str
    port: int
    target: str


def locate(url: str) -> Location:
    """Split a stranger's URL. The grammar is narrow, so that no other parser can read it differently."""
    found = _URL.fullmatch(url) if len(url) <= MAX_URL_LENGTH else None
    if not found or int(found["port"] or 0) > 65535:
        raise InvalidClientMetadata(
            f"It must be an https URL of at most {MAX_URL_LENGTH} characters, with a host name and a path,"
            " and with no user name or fragment."
        )
    if found["path"] == "/" or {".", ".."} & set(found["path"].lower().replace("%2e", ".").split("/")):
        raise InvalidClientMetadata("Its URL must have a path, with no . or .. segment.")
    return Location(found["host"].lower(), int(found["port"] or 443), found["path"] + (found["query"] or ""))


class ClientMetadata(BaseModel):
    """A client's own account of itself. Only the host in `client_id` is proven."""

    model_config = ConfigDict(frozen=True, extra="allow")

    client_id: str
    client_name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    redirect_uris: tuple[str, ...] = Field(min_length=1)
    token_endpoint_auth_method: Literal["none", "private_key_jwt"] = "none"
    grant_types: tuple[str, ...] = ("authorization_code", "refresh_token")
    jwks_uri: str | None = None
    jwks: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if {"client_secret", "client_secret_expires_at"} & self.model_fields_set:
            raise ValueError("a public document cannot have a client secret")
        if self.token_endpoint_auth_method == "private_key_jwt" and bool(self.jwks) == bool(self.jwks_uri):
            raise ValueError("private_key_jwt needs either jwks or jwks_uri")
        return self


def read_document(url: str, body: bytes) -> ClientMetadata:
    """Validate the document that `url` served."""
    try:
        document = ClientMetadata.model_validate_json(body)
    except ValidationError as error:
        raise InvalidClientMetadata(f"Its document is not valid: {first_problem(error)}.") from None
    if document.client_id != url:
        raise InvalidClientMetadata("The client_id in its document is not the document's URL.")
    return document


def first_problem(error: ValidationError) -> str:
    """One line for the first of a validation's errors."""
    problem = error.errors()[0]
    return f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else problem["msg"]
