"""The document that tells a client where to sign in (RFC 9728)."""

from collections.abc import Callable, Sequence
from urllib.parse import quote, unquote, urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

WELL_KNOWN = "/.well-known/oauth-protected-resource"


def metadata_url(resource_uri: str) -> str:
    """Where a resource's metadata is served."""
    parts = urlsplit(resource_uri)
    path = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
    return f"{parts.scheme}://{parts.netloc}{WELL_KNOWN}{path}"


def metadata_routes(
    resource_uri: str,
    name: str,
    servers: Sequence[str],
    scopes: Callable[[], Sequence[str]],
    *,
    owns_origin: bool,
) -> list[Route]:
    """The routes that serve it, at each path where clients look."""
    # A plain dict, because the SDK's model would add a slash to an issuer that has no path.
    document = {
        "resource": resource_uri,
        "resource_name": name,
        "authorization_servers": list(servers),
        "bearer_methods_supported": ["header"],
    }

    async def endpoint(request: Request) -> Response:
        supported = [scope for scope in scopes() if scope != "offline_access"]
        body = {**document, "scopes_supported": supported} if supported else document
        return JSONResponse(body, headers={"cache-control": "max-age=300"})

    path = unquote(urlsplit(metadata_url(resource_uri)).path)
    # Clients fall back to the bare path, which a mounted app leaves to its neighbours.
    paths = [path, path + "/", *([WELL_KNOWN] if owns_origin else [])]
    return [Route(path, endpoint, methods=["GET"]) for path in dict.fromkeys(paths)]
