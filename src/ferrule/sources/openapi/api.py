"""Calls an API: its address, its credentials, its redirects, and writes as steps."""

import asyncio
import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode, urljoin, urlsplit

from ferrule.errors import ToolError
from ferrule.runs.context import Context
from ferrule.sources.openapi.inputs import Inputs
from ferrule.sources.openapi.operations import READS
from ferrule.sources.openapi.reply import Reply, raise_for_status, value_of
from ferrule.sources.openapi.request import Request, write_request

MAX_REDIRECTS = 10

Computed = Callable[[Context], Mapping[str, str] | Awaitable[Mapping[str, str]]]
Headers = Mapping[str, str] | Computed
Send = Callable[[str, Request], Awaitable[Reply]]


@dataclasses.dataclass(frozen=True)
class Api:
    """What the operations of one document share."""

    send: Send
    headers: Headers
    query: Mapping[str, str]
    timeout: float

    async def exchange(self, base_url: str, request: Request, ctx: Context | None) -> Reply:
        """Add the credentials, send, and follow redirects. Raises `ToolError` unless the API succeeds."""
        for name, value in (await self._credentials(ctx)).items():
            # The author's cookies come first, and servers take the first of a name.
            theirs = request.headers.get("cookie") if name.lower() == "cookie" else None
            request.headers[name.lower()] = f"{value}; {theirs}".strip() if theirs else str(value).strip()
        origin, base_path = _split(base_url)
        target = base_path.rstrip("/") + request.target
        if self.query:
            target += ("&" if "?" in target else "?") + urlencode(self.query)
        try:
            async with asyncio.timeout(self.timeout):
                reply = await self._follow(origin, request._replace(target=target))
        except TimeoutError:
            problem = f"The API did not answer within {self.timeout:g} seconds."
            raise ToolError(f"{problem} The request may have arrived.") from None
        raise_for_status(reply)
        return reply

    async def _credentials(self, ctx: Context | None) -> Mapping[str, str]:
        if not callable(self.headers):
            return self.headers
        assert ctx is not None
        computed = self.headers(ctx)
        return (await computed if inspect.isawaitable(computed) else computed) or {}

    async def _follow(self, origin: str, request: Request) -> Reply:
        for _ in range(MAX_REDIRECTS + 1):
            reply = await self.send(origin, request)
            if reply.status not in (301, 302, 303, 307, 308) or "location" not in reply.headers:
                return reply
            location = quote(reply.headers["location"], safe="%/:?#[]@!$&'()*+,;=", errors="replace")
            try:
                following, target = _split(urljoin(origin + request.target, location))
            except ValueError:
                return reply
            if reply.status in (302, 303) and request.method not in READS:
                kept = {
                    k: v for k, v in request.headers.items() if k not in ("content-type", "idempotency-key")
                }
                request = Request("GET", "", kept, None)
            if following not in (origin, origin.replace("http:", "https:", 1)):
                if (
                    request.method not in READS
                    or request.body
                    or not following.startswith(("http:", "https:"))
                ):
                    return reply
                # Any header may be a credential. None comes back if a later redirect does.
                request = request._replace(headers={})
            origin, request = following, request._replace(target=target or "/")
        raise ToolError(f"The API redirected more than {MAX_REDIRECTS} times.")


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """One operation, ready to be called. `base_url` is empty if the document does not give one."""

    api: Api
    method: str
    base_url: str
    template: str
    accept: str
    inputs: Inputs

    def handler(self) -> Callable[..., Awaitable[Any]]:
        """The tool's function. It takes a context only if it needs one, since that costs time."""

        async def read(**arguments: Any) -> Any:
            return value_of(await self.api.exchange(self.base_url, self._request(arguments), None))

        async def read_as_caller(ferrule_context: Context, **arguments: Any) -> Any:
            return value_of(await self.api.exchange(self.base_url, self._request(arguments), ferrule_context))

        async def write(ferrule_context: Context, **arguments: Any) -> Any:
            call = _Write(self, self._request(arguments), ferrule_context)
            return value_of(
                Reply(*await ferrule_context.step(f"{self.method} {self.template}", call.send, arguments))
            )

        if self.method not in READS:
            return write
        return read_as_caller if callable(self.api.headers) else read

    def _request(self, arguments: Mapping[str, Any]) -> Request:
        if not self.base_url:
            raise ToolError("The API's address is not known. The server's author must give a base URL.")
        request = write_request(self.method, self.template, self.inputs, arguments)
        request.headers["accept"] = self.accept
        return request


class _Write:
    """The means of a step. Only the arguments identify it: a boundary or a token differs from run to run."""

    def __init__(self, endpoint: Endpoint, request: Request, ctx: Context) -> None:
        self._endpoint, self._request, self._ctx = endpoint, request, ctx

    async def send(self, arguments: Mapping[str, Any]) -> Any:
        self._request.headers["idempotency-key"] = self._ctx.idempotency_key
        reply = await self._endpoint.api.exchange(self._endpoint.base_url, self._request, self._ctx)
        return reply.status, reply.headers, reply.body


@functools.lru_cache(maxsize=256)
def _split(url: str) -> tuple[str, str]:
    """The origin, and the path with its query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}", parts.path + (f"?{parts.query}" if parts.query else "")
