"""MCP over HTTP: plain ASGI layers around the SDK's transports."""

from ferrule.transport.http.app import HttpApp
from ferrule.transport.http.mounting import mount

__all__ = ["HttpApp", "mount"]
