"""The public `Module`: the catalogue's, and the ways to make one from what exists already.

Each `from_*` method makes `cls(name)`, so that it gives an `App` when it is called on `App`, and has a part
of `ferrule.sources` fill it. It imports that part itself: an app that has no source loads none.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from ferrule import catalog

if TYPE_CHECKING:
    from ferrule.sources.mcp.server import ServerOptions, Target
    from ferrule.sources.openapi.document import Source
    from ferrule.sources.openapi.tools import ApiOptions


class Module(catalog.Module):
    """A group of tools, resources and prompts.

    Args:
        scopes: What a caller needs for everything in the module, on top of each entry's own.
        middleware: Runs around every handler in the module, the first outermost.
        visible: Given the caller, says whether the module's entries exist for them.
    """

    @classmethod
    def from_openapi(
        cls,
        document: "Source",
        base_url: str | None = None,
        *,
        name: str | None = None,
        server_variables: Mapping[str, str] | None = None,
        **options: "Unpack[ApiOptions]",
    ) -> Self:
        """A tool for each operation of an OpenAPI or Swagger document: a path, a URL or a dict.

        Args:
            base_url: Stands in for the document's servers, their base path included.
            name: The module's. By default, the document's title.
            server_variables: Values for the variables in the servers' URLs.
            headers: Sent with each request: a dict, or a function that makes one from the `Context`.
            query: Parameters that are sent with each request, such as a key.
            include: The operations to serve, by name, tag, method, path or a function. By default, all.
            exclude: Those to leave out.
            confirm: The writes that the user must confirm, or True for all.
            timeout: Seconds to wait for a reply.
        """
        from ferrule.sources.openapi import tools

        read = tools.read_document(document, base_url, options.get("headers"))
        module = cls(name or read.title)
        tools.add_remote_tools(module, read, base_url, server_variables or {}, **options)
        return module

    @classmethod
    def from_fastapi(
        cls, api: Any, *, name: str | None = None, host: str = "localhost", **options: "Unpack[ApiOptions]"
    ) -> Self:
        """A tool for each route of a FastAPI app, which runs in this process and sees `host` as its own.

        The other options are those of `from_openapi`.
        """
        from ferrule.sources import fastapi_app

        document = fastapi_app.document_of(api)
        module = cls(name or document.title)
        fastapi_app.add_fastapi_tools(module, api, document, host, **options)
        return module

    @classmethod
    def from_server(
        cls, url_or_command: "Target", *, name: str | None = None, **options: "Unpack[ServerOptions]"
    ) -> Self:
        """What another MCP server serves, of either era: at a URL, or from a command as a list of words.

        Args:
            name: The module's, and the server's in messages. By default, the host or the program.
            headers: Sent with each request: a dict, or a function that makes one from the `Context`.
            list_headers: Where `headers` is a function, those for requests that no call makes.
            env: The command's environment, beside `PATH`, `HOME` and the like.
            cwd: The folder that the command starts in.
            per_caller: Whether each caller has a session, or a child, of their own. By default, at a URL.
            max_sessions: How many of those are kept: by default 1,000 sessions or 50 children.
            wait: Seconds after which requests go on without a server that is still starting.
        """
        from ferrule.sources.mcp.mirror import Mirror
        from ferrule.sources.mcp.server import Server

        server = Server.of(url_or_command, name, options)
        module = cls(server.name)
        Mirror(module, server)
        return module

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], *, name: str | None = None) -> Self:
        """The servers of a client's `mcp.json`. If it has several, each one's name is a prefix.

        Args:
            name: The module's. By default, the file's.
        """
        from ferrule.sources.mcp.config import read_servers
        from ferrule.sources.mcp.mirror import Mirror

        file = Path(path).expanduser().absolute()
        module = cls(name or file.stem.lstrip("."))
        for server, prefix in read_servers(file):
            Mirror(module, server, prefix)
        return module
