"""An OAuth authorization server for MCP clients, in front of any OpenID Connect provider."""

from ferrule.sign_in.server import AuthorizationServer

__all__ = ["AuthorizationServer"]
