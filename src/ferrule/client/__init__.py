"""The MCP client behind the command line and `ferrule.testing`. It is not public."""
