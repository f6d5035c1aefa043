"""Calls an API: its address, its credentials, its redirects, and writes as steps."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote, unquote_plus, urlencode, urljoin, urlsplit

from ferrule.errors import ArgumentError, ToolError
from ferrule.runs.context import Context
from ferrule.runs.task_record import CREDENTIAL_HEADER
from ferrule.sources.openapi.inputs import VARIABLE, Inputs
from ferrule.sources.openapi.operations import READS
from ferrule.sources.openapi.reply import Reply, raise_for_status, value_of
from ferrule.sources.openapi.request import Request, write_request

MAX_REDIRECTS = 10
HIDDEN = "[credential]"
# A shorter value, such as `json` or `v2`, is no secret, and may stand in a reply for another reason.
_SHORTEST_SECRET = 8
_SHORTEST_KEY = 16
_KEY_NAME = re.compile(r"(authorization|key|token|secret|password)$", re.IGNORECASE)
# As in `Bearer A`, `a=A; b=B` and `Token token="A"`.
_BETWEEN_WORDS = re.compile(r'[\s;,]+(?:[\w-]+=(?=[^=]))?|"')
_QUERY = re.compile(r"\?([^\s#>]*)")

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
        credentials = await self._credentials(ctx)
        for name, value in credentials.items():
            if name.lower() == "cookie" and "cookie" in request.headers:
                # Servers differ in which cookie of a name they take.
                own = cookies_in(value)
                theirs = [p for p in request.headers["cookie"].split(";") if cookies_in(p) - own]
                value = "; ".join(map(str.strip, [value.strip("; "), *theirs]))
            request.headers[name.lower()] = str(value).strip()
        origin, base_path = _split(base_url)
        target = base_path.rstrip("/") + request.target
        written: list[Reply] = []
        try:
            async with asyncio.timeout(self.timeout):
                reply = await self._follow(origin, request._replace(target=target), written)
            reply = reply._replace(body=self._hide_credentials(reply, credentials))
            raise_for_status(reply)
        except (TimeoutError, ToolError) as error:
            if written:
                raise ToolError(
                    f"The request arrived, and the API answered HTTP {written[0].status} with the location "
                    f"{written[0].headers['location']}, which could not be read. "
                    "Find out whether it took effect before you repeat it."
                ) from None
            if isinstance(error, ToolError):
                raise
            problem = f"The API did not answer within {self.timeout:g} seconds."
            raise ToolError(f"{problem} The request may have arrived.") from None
        return reply

    async def _credentials(self, ctx: Context | None) -> Mapping[str, str]:
        if not callable(self.headers):
            return self.headers
        assert ctx is not None
        computed = self.headers(ctx)
        return (await computed if inspect.isawaitable(computed) else computed) or {}

    async def _follow(self, origin: str, request: Request, written: list[Reply]) -> Reply:
        """`written` is given the reply that ends a write and points to a page to read."""
        query = urlencode(self.query) if self.query else ""
        for _ in range(MAX_REDIRECTS + 1):
            if query:
                target = request.target + ("&" if "?" in request.target else "?") + query
                reply = await self.send(origin, request._replace(target=target))
            else:
                reply = await self.send(origin, request)
            if self.query:
                # APIs repeat the query in a redirect, and in the link to the next page.
                for name in reply.headers.keys() & {"location", "link"}:
                    reply.headers[name] = _QUERY.sub(self._without_credentials, reply.headers[name])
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
                written.append(reply)
            if following not in (origin, origin.replace("http:", "https:", 1)):
                if (
                    request.method not in READS
                    or request.body
                    or not following.startswith(("http:", "https:"))
                ):
                    return reply
                # Any header may be a credential. None comes back if a later redirect does.
                request, query = request._replace(headers={}), ""
            origin, request = following, request._replace(target=target or "/")
        raise ToolError(f"The API redirected more than {MAX_REDIRECTS} times.")

    def _hide_credentials(self, reply: Reply, headers: Mapping[str, str]) -> bytes:
        """An error may quote any credential. Data loses only what is surely one, or is in its own URL."""
        sent = list(self.query.items())
        for name, value in headers.items():
            if CREDENTIAL_HEADER.search(name.lower()):
                sent += [(name, word) for word in _BETWEEN_WORDS.split(f" {value}")]
        body = reply.body
        for name, value in sent:
            if len(value) < _SHORTEST_SECRET:
                continue
            if reply.status >= 300 or (len(value) >= _SHORTEST_KEY and _KEY_NAME.search(name)):
                body = _hide(body, "", value)
            elif name in self.query:
                body = _hide(body, f"{name}=", value)
        return body

    def _without_credentials(self, query: re.Match[str]) -> str:
        kept = []
        for pair in query[1].split("&"):
            name, _, value = pair.partition("=")
            if self.query.get(unquote_plus(name)) not in (unquote(value), unquote_plus(value)):
                kept.append(pair)
        return f"?{'&'.join(kept)}" if kept else ""


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """One operation, ready to be called. `base_url` is empty if the document does not give one."""

    api: Api
    method: str
    base_url: str
    template: str
    accept: str
    inputs: Inputs
    routes: Sequence[tuple[str, str]]
    """The method and path of each operation that the API is known to have, served or not."""

    def handler(self) -> Callable[..., Awaitable[Any]]:
        """The tool's function. It takes a context only if it needs one, since that costs time."""

        async def read(**arguments: Any) -> Any:
            return value_of(await self.api.exchange(self.base_url, self._request(arguments), None))

        async def read_as_caller(ferrule_context: Context, **arguments: Any) -> Any:
            return value_of(await self.api.exchange(self.base_url, self._request(arguments), ferrule_context))

        async def write(ferrule_context: Context, **arguments: Any) -> Any:
            call = _Write(self, self._request(arguments), ferrule_context)
            name = f"{self.method} {self.template}"
            status, headers, body = await ferrule_context.step(name, call.send, arguments)
            return value_of(Reply(status, headers, body.encode() if isinstance(body, str) else body))

        if self.method not in READS:
            return write
        return read_as_caller if callable(self.api.headers) else read

    def _request(self, arguments: Mapping[str, Any]) -> Request:
        if not self.base_url:
            raise ToolError("The API's address is not known. The server's author must give a base URL.")
        request = write_request(self.method, self.template, self.inputs, arguments)
        for literals in self._narrower_paths:
            sent = _segments(request.target)
            if all(sent[index] == literal for index, literal in literals.items()):
                path = request.target.partition("?")[0]
                raise ArgumentError(
                    f"{self.method} {path} is another operation of this API, so it was not sent."
                )
        request.headers["accept"] = self.accept
        return request

    @functools.cached_property
    def _narrower_paths(self) -> list[dict[int, str]]:
        """For each path such as /items/all beside /items/{id}, the segments that stand for a variable.

        The API would run that operation, which may be excluded, or need a scope or a confirmation.
        """
        own = [VARIABLE.sub("{}", segment) for segment in _segments(self.template)]
        found = []
        for method, path in self.routes:
            if method == self.method and len(theirs := _segments(path)) == len(own):
                shape = (VARIABLE.sub("{}", segment) for segment in theirs)
                differing = {index: segment for index, segment in enumerate(shape) if segment != own[index]}
                if differing and all("{}" in own[i] and "{}" not in text for i, text in differing.items()):
                    found.append(differing)
        return found


class _Write:
    """The means of a step. Only the arguments identify it: a boundary or a token differs from run to run."""

    def __init__(self, endpoint: Endpoint, request: Request, ctx: Context) -> None:
        self._endpoint, self._request, self._ctx = endpoint, request, ctx

    async def send(self, arguments: Mapping[str, Any]) -> Any:
        self._request.headers["idempotency-key"] = self._ctx.idempotency_key
        reply = await self._endpoint.api.exchange(self._endpoint.base_url, self._request, self._ctx)
        with contextlib.suppress(UnicodeError):
            if b"\0" not in reply.body:
                # Bytes are recorded in base64, which an operator cannot read.
                return reply.status, reply.headers, reply.body.decode()
        return reply.status, reply.headers, reply.body


def _hide(body: bytes, before: str, secret: str) -> bytes:
    """Replace the secret where it follows `before`, however a URL or JSON escapes either."""
    # The search is slow, and no escape changes a letter or a digit.
    if max(re.findall("[A-Za-z0-9]*", secret), key=len).encode() not in body:
        return body
    kept, hidden = ("".join(map(_spellings, text)) for text in (before, secret))
    return re.sub(f"({kept}){hidden}".encode(), rb"\1" + HIDDEN.encode(), body)


def _spellings(character: str) -> str:
    """A pattern for it as it is, escaped in JSON, or percent-encoded once or twice."""
    if character.isascii() and character.isalnum():
        return character
    plain = "[ +]" if character == " " else re.escape(character)
    encoded = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode())
    return rf"(?:\\?{plain}|(?i:{encoded}|\\u{ord(character):04x}))"


def cookies_in(header: str) -> set[str]:
    """The names in a Cookie header, in lower case."""
    return {pair.partition("=")[0].strip().lower() for pair in header.split(";")}


def _segments(path: str) -> list[str]:
    """In lower case, since many routers ignore it."""
    return [unquote(part).lower() for part in re.split("[?#]", path)[0].removeprefix("/").split("/")]


@functools.lru_cache(maxsize=256)
def _split(url: str) -> tuple[str, str]:
    """The origin, and the path with its query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}", parts.path + (f"?{parts.query}" if parts.query else "")
