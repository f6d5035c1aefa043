"""Another MCP server, as the entries of a module."""
