"""An OAuth authorization server for MCP clients, in front of an identity provider."""

from ferrule.sign_in.server import AuthorizationServer

__all__ = ["AuthorizationServer"]
