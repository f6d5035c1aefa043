"""What exists already (an OpenAPI document, a FastAPI app, another MCP server), as the entries of a module.

Each source fills a `ferrule.catalog.Module` that it is given. `ferrule.module` imports it on first use.
"""
