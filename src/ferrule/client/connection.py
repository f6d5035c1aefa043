"""Requests to one MCP server over Streamable HTTP, in either era. Results are returned as they came.

The official client hides what tests and `ferrule check` need: the HTTP status, a list with one bad entry,
and which call a server's request belongs to.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any, Literal

import httpx2
from mcp.shared.inbound import NAME_BEARING_METHODS, encode_header_value, mcp_param_headers, x_mcp_header_map
from mcp_types import METHOD_NOT_FOUND, DiscoverResult, InitializeResult
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

Json = dict[str, Any]
Era = Literal["modern", "legacy"]
OnMessage = Callable[[Json], Json | None]
"""Takes a message from the server. For a request it returns the result, or None if it does not support it."""

VERSIONS = {"modern": "2026-07-28", "legacy": "2025-11-25"}
LISTS = {
    "tools": "tools/list",
    "resources": "resources/list",
    "resourceTemplates": "resources/templates/list",
    "prompts": "prompts/list",
}
MAX_EVENT_BYTES = 64 * 1024 * 1024
MAX_PAGES = 1000
_OPEN_STREAM_SECONDS = 2
_META = "io.modelcontextprotocol/"


class RequestError(Exception):
    """The server answered with a JSON-RPC or HTTP error, or a task failed or was cancelled."""

    def __init__(self, message: str, code: int | None = None, data: Any = None, status: int = 200) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
        self.status = status
        """The HTTP status."""
        self.headers: Mapping[str, str] = {}
        """The headers of the HTTP response."""

    @property
    def retryable(self) -> bool:
        """Whether the server said that the same request may work later."""
        return isinstance(self.data, dict) and bool(self.data.get("retryable"))


class Connection:
    """One client of one server. A legacy connection sends `initialize` before its first request."""

    def __init__(
        self,
        http: httpx2.AsyncClient,
        url: httpx2.URL,
        era: Era,
        *,
        info: Json,
        capabilities: Json,
        tasks: bool,
        headers: Mapping[str, str],
    ) -> None:
        self.version = VERSIONS[era]
        self.server_info: Json = {}
        self.server_capabilities: Json = {}
        self.input_schemas: Callable[[str], Any] = lambda name: None
        """Gives a tool's input schema, which says which of its arguments also go in headers."""
        self._http, self._url, self._info = http, url, info
        self._capabilities, self._tasks = capabilities, tasks
        self._ids = itertools.count(1)
        self._initialized = False
        self._headers = httpx2.Headers(
            {"accept": "application/json, text/event-stream", "content-type": "application/json"}
        )
        self._headers.update(headers)

    @property
    def modern(self) -> bool:
        """Whether it speaks 2026-07-28."""
        return self.version == VERSIONS["modern"]

    async def negotiate(self) -> None:
        """Learn about the server. A modern connection becomes legacy if the server does not serve 2026."""
        if self.modern:
            with contextlib.suppress(RequestError, ValidationError):
                result = await self._request("server/discover", {})
                if self.version in DiscoverResult.model_validate(result).supported_versions:
                    self.server_info = (result.get("_meta") or {}).get(f"{_META}serverInfo") or {}
                    self.server_capabilities = result["capabilities"]
                    return
        self.version = VERSIONS["legacy"]
        await self._initialize()

    async def request(
        self, method: str, params: Mapping[str, Any], on_message: OnMessage | None = None
    ) -> Json:
        """Send one request, and return its result. What the server sends before it goes to `on_message`."""
        __tracebackhide__ = True
        if not self.modern and not self._initialized:
            await self._initialize()
        return await self._request(method, to_jsonable_python(params, by_alias=True), on_message)

    async def pages(self, key: str) -> list[Json]:
        """Every page of one of `LISTS`."""
        pages = [await self.request(LISTS[key], {})]
        while cursor := pages[-1].get("nextCursor"):
            if len(pages) == MAX_PAGES:
                raise RequestError(f"The server's list of {key} goes on past {MAX_PAGES} pages.")
            pages.append(await self.request(LISTS[key], {"cursor": cursor}))
        return pages

    @contextlib.asynccontextmanager
    async def listening(self, on_message: OnMessage) -> AsyncIterator[None]:
        """Read a 2025 session's own stream during the block, since some servers put questions on it."""
        if "mcp-session-id" not in self._headers:
            yield
            return
        opened = asyncio.Event()

        async def read() -> None:
            with contextlib.suppress(httpx2.TransportError, RequestError):
                async with self._open("GET") as response:
                    opened.set()
                    await self._read(response, on_message)

        async with asyncio.TaskGroup() as group:
            reading = group.create_task(read())
            # A server drops what it sends before the stream is open. A proxy may hold back its headers.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(opened.wait(), _OPEN_STREAM_SECONDS)
            yield
            reading.cancel()

    async def end_session(self) -> None:
        """Tell a 2025 server that the session, if there is one, is over."""
        if "mcp-session-id" in self._headers:
            async with self._open("DELETE"):
                del self._headers["mcp-session-id"]

    async def _initialize(self) -> None:
        params = {
            "protocolVersion": self.version,
            "capabilities": self._capabilities,
            "clientInfo": self._info,
        }
        result = await self._request("initialize", params)
        version = InitializeResult.model_validate(result).protocol_version
        if version not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise RequestError(f"The server chose protocol version {version!r}, which is not supported.")
        self.version = version
        self.server_info, self.server_capabilities = result["serverInfo"], result["capabilities"]
        await self._send({"method": "notifications/initialized"})
        self._initialized = True

    async def _request(self, method: str, params: Json, on_message: OnMessage | None = None) -> Json:
        __tracebackhide__ = True
        headers = {}
        if self.modern:
            extensions: Json = {"extensions": {f"{_META}tasks": {}}} if self._tasks else {}
            params["_meta"] = {
                f"{_META}protocolVersion": self.version,
                f"{_META}clientInfo": self._info,
                f"{_META}clientCapabilities": {**self._capabilities, **extensions},
                f"{_META}logLevel": "debug",
                **params.get("_meta", {}),
            }
            headers = self._routing_headers(method, params)
        opening = self._open("POST", {"id": next(self._ids), "method": method, "params": params}, headers)
        while True:
            async with opening as response:
                if session := response.headers.get("mcp-session-id"):
                    self._headers["mcp-session-id"] = session
                outcome = await self._read(response, on_message)
            if isinstance(outcome, dict):
                return outcome
            if outcome is None:
                raise httpx2.RemoteProtocolError(f"The response to {method} ended with no result")
            # A 2025 server may close a stream early, and expect the client to resume it.
            await asyncio.sleep((outcome.retry or 1000) / 1000)
            opening = self._open("GET", None, {"last-event-id": outcome.id})

    async def _read(
        self, response: httpx2.Response, on_message: OnMessage | None
    ) -> Json | httpx2.ServerSentEvent | None:
        """The result, or if the response ends with none, the event to resume it from."""
        __tracebackhide__ = True
        resume_from = None
        async with contextlib.aclosing(_events(response)) as events:
            async for event in events:
                resume_from = event if event.id else resume_from
                if not event.data.strip() and _is_stream(response):
                    continue
                message: Any = None
                with contextlib.suppress(ValueError, RecursionError):
                    message = event.json()
                match message:
                    case {"result": dict(result)}:
                        return result
                    case {"error": {"message": str(text), "code": int(code)} as error}:
                        raise _error(response, text, code, error.get("data"))
                    case {"method": str(method), "id": id}:
                        answer = {} if method == "ping" else on_message and on_message(dict(message))
                        refusal = {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}
                        await self._send({"id": id, **(refusal if answer is None else {"result": answer})})
                    case {"method": str()}:
                        if on_message:
                            on_message(dict(message))
                    case _:
                        raise _error(response, event.data)
        return resume_from

    async def _send(self, message: Json) -> None:
        async with self._open("POST", message) as response:
            await response.aread()
        if response.is_error:
            raise _error(response, response.text)

    @contextlib.asynccontextmanager
    async def _open(
        self, verb: str, message: Json | None = None, extra: Mapping[str, str] | None = None
    ) -> AsyncIterator[httpx2.Response]:
        __tracebackhide__ = True
        headers = {"mcp-protocol-version": self.version, **(extra or {}), **self._headers}
        content = json.dumps({"jsonrpc": "2.0", **message}) if message else None
        response = await self._http.send(
            self._http.build_request(verb, self._url, headers=headers, content=content), stream=True
        )
        # Such as from /mcp to /mcp/. Arguments and tokens never follow a redirect to another origin.
        moved = response.next_request
        if moved and moved.method == verb and _origin(moved.url) == _origin(self._url):
            await response.aclose()
            response = await self._http.send(moved, stream=True)
        async with contextlib.aclosing(response):
            yield response

    def _routing_headers(self, method: str, params: Json) -> dict[str, str]:
        headers = {"mcp-method": method}
        name = params.get("taskId" if method.startswith("tasks/") else NAME_BEARING_METHODS.get(method, ""))
        if isinstance(name, str):
            headers["mcp-name"] = encode_header_value(name)
            if method == "tools/call" and (schema := self.input_schemas(name)):
                headers |= mcp_param_headers(x_mcp_header_map(schema), params.get("arguments", {}))
        return headers


def _origin(url: httpx2.URL) -> tuple[str, bytes]:
    return url.scheme, url.netloc


def _is_stream(response: httpx2.Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")


async def _events(response: httpx2.Response) -> AsyncGenerator[httpx2.ServerSentEvent, None]:
    """The events of a stream, or any other body as one event."""
    if _is_stream(response):
        async for event in httpx2.EventSource(response, MAX_EVENT_BYTES):
            yield event
    else:
        await response.aread()
        yield httpx2.ServerSentEvent(data=response.text)


def _error(
    response: httpx2.Response, message: str, code: int | None = None, data: Any = None
) -> RequestError:
    error = RequestError(message, code, data, response.status_code)
    error.headers = response.headers
    return error
