"""The public `Module`: the catalogue's, and the ways to make one from what exists already.

Each `from_*` method makes `cls(name)`, so that it gives an `App` when it is called on `App`, and has a part
of `ferrule.sources` fill it. It imports that part itself: an app that has no source loads none.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from ferrule import catalog

if TYPE_CHECKING:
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
