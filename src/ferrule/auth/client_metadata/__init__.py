"""Client ID Metadata Documents: a client's id is an HTTPS URL, which serves what the client is."""

from ferrule.auth.client_metadata.document import (
    ClientMetadata,
    ClientMetadataUnavailable,
    InvalidClientMetadata,
)
from ferrule.auth.client_metadata.fetch import is_public_address
from ferrule.auth.client_metadata.resolver import ClientMetadataResolver

__all__ = [
    "ClientMetadata",
    "ClientMetadataResolver",
    "ClientMetadataUnavailable",
    "InvalidClientMetadata",
    "is_public_address",
]
