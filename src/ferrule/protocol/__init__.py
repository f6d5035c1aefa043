"""The SDK's handlers, for both eras."""

from ferrule.protocol.http_state import current_caller

__all__ = ["current_caller"]
