"""A FastAPI app as tools, called in this process through its whole ASGI stack."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any, Unpack
from urllib.parse import unquote

from starlette.routing import Match
from starlette.types import Message

from ferrule.catalog import Module
from ferrule.errors import ArgumentError, DefinitionError, ToolError
from ferrule.sources.openapi.document import Document
from ferrule.sources.openapi.inputs import VARIABLE
from ferrule.sources.openapi.operations import Operation
from ferrule.sources.openapi.reply import MAX_REPLY_BYTES, Reply, kept_headers, too_large
from ferrule.sources.openapi.request import Request
from ferrule.sources.openapi.tools import ApiOptions, add_tools

logger = logging.getLogger("ferrule.sources")

BACKGROUND_SECONDS = 10
"""How long shutdown waits for the app's background tasks."""


def document_of(api: Any) -> Document:
    """The app's document as it is now. The app's own copy stays open to routes that are added later."""
    if not hasattr(api, "openapi") or not hasattr(api, "router"):
        raise DefinitionError("from_fastapi", f"it was given a {type(api).__name__}", "Pass the FastAPI app")
    cached = api.openapi_schema
    try:
        return Document(api.openapi())
    finally:
        api.openapi_schema = cached


def add_fastapi_tools(
    module: Module, api: Any, document: Document, host_name: str, **options: Unpack[ApiOptions]
) -> None:
    """Add the tools, and start and stop the app with the module."""
    host = _Host(api, f"http://{host_name.strip()}")
    module.lifespan(host.lifespan)
    hidden = [
        (method, route.path_format)
        for route in _routes(api)
        if not getattr(route, "include_in_schema", True)
        for method in route.methods or ()
    ]
    add_tools(
        module,
        document,
        lambda _: host.origin,
        lambda op: functools.partial(host.send, op),
        hidden,
        **options,
    )


def _routes(api: Any) -> Iterable[Any]:
    import fastapi.routing

    # Newer versions keep an included router whole, and list its routes through this function.
    return getattr(fastapi.routing, "iter_route_contexts", list)(api.routes)


@dataclasses.dataclass
class _Started:
    stack: contextlib.AsyncExitStack = dataclasses.field(default_factory=contextlib.AsyncExitStack)
    users: int = 0
    starting: bool = False
    state: Any = None
    requests: set[asyncio.Task[None]] = dataclasses.field(default_factory=set)


class _Host:
    """Stands where a web server would."""

    def __init__(self, api: Any, origin: str) -> None:
        self.origin = origin
        self._api = api
        self._started: dict[asyncio.AbstractEventLoop, _Started] = {}
        # The app may be served itself too, with the MCP server mounted in it. It must still start once.
        self._own_lifespan, api.router.lifespan_context = api.router.lifespan_context, self._shared_lifespan

    async def lifespan(self) -> AsyncIterator[None]:
        async with self._shared_lifespan(self._api):
            yield

    @contextlib.asynccontextmanager
    async def _shared_lifespan(self, api: Any) -> AsyncIterator[Any]:
        loop = asyncio.get_running_loop()
        started = self._started.setdefault(loop, _Started())
        if started.starting:
            yield None  # The app's own lifespan is starting the MCP server that is mounted in it.
            return
        started.users += 1
        try:
            if started.users == 1:
                started.starting = True
                started.state = await started.stack.enter_async_context(self._own_lifespan(api))
                started.starting = False
            yield started.state
        finally:
            started.users -= 1
            if not started.users:
                del self._started[loop]
                async with started.stack:
                    await _finish(started.requests)

    async def send(self, operation: Operation, origin: str, request: Request) -> Reply:
        if (started := self._started.get(asyncio.get_running_loop())) is None:
            raise DefinitionError(
                "from_fastapi", "its app has not started", "Include the module before serving"
            )
        if origin.partition("://")[2] != self.origin.partition("://")[2]:
            raise ToolError(f"The API redirects to {origin}{request.target}")
        scope = _scope(origin, request, started.state)
        if "%2F" in request.target.partition("?")[0]:
            self._refuse_other_route(operation, scope)
        exchange = _Exchange(request.body or b"")
        # A task of its own, so that the reply does not wait for the app's background tasks.
        task = asyncio.create_task(exchange.run(self._api, scope))
        started.requests.add(task)
        task.add_done_callback(started.requests.discard)
        try:
            return await exchange.reply
        except (asyncio.CancelledError, ToolError):
            task.cancel()
            raise

    def _refuse_other_route(self, operation: Operation, scope: dict[str, Any]) -> None:
        """Starlette decodes a path before it routes, so only a `{name:path}` can take a slash."""
        route = next(
            (each for each in _routes(self._api) if each.matches(dict(scope))[0] is Match.FULL), None
        )
        if getattr(route, "path_format", None) != operation.path:
            names = " or ".join(VARIABLE.findall(operation.path))
            raise ArgumentError(f"This API cannot take a slash in {names}.")


class _Exchange:
    def __init__(self, body: bytes) -> None:
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._unread: bytes | None = body
        self._status = 500
        self._headers: dict[str, str] = {}
        self._body = bytearray()

    async def run(self, api: Any, scope: dict[str, Any]) -> None:
        try:
            await api(scope, self._receive, self._send)
        except (Exception, SystemExit):
            logger.exception("The FastAPI app failed in %s %r", scope["method"], scope["path"])
        finally:
            if not self.reply.done():
                self.reply.set_result(Reply(500, {}, b""))

    async def _receive(self) -> Message:
        if self._unread is None:
            await asyncio.wait([self.reply])
            return {"type": "http.disconnect"}
        body, self._unread = self._unread, None
        return {"type": "http.request", "body": body}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            given = message.get("headers", ())
            self._status = message["status"]
            self._headers = kept_headers((k.decode("latin-1"), v.decode("latin-1")) for k, v in given)
        elif self.reply.done():
            await asyncio.sleep(0)  # An endless stream must give way, in order to be cancelled.
        elif message["type"] == "http.response.body":
            self._body += message.get("body", b"")
            if len(self._body) > MAX_REPLY_BYTES:
                self.reply.set_exception(too_large(self._status))
            elif not message.get("more_body"):
                self.reply.set_result(Reply(self._status, self._headers, bytes(self._body)))


def _scope(origin: str, request: Request, state: Any) -> dict[str, Any]:
    scheme, _, host = origin.partition("://")
    path, _, query = request.target.partition("?")
    headers = {"host": host, **request.headers}
    if request.body is not None:
        headers["content-length"] = str(len(request.body))
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": scheme,
        "path": unquote(path),
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": query.encode(),
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        # Not 127.0.0.1, which an app may trust.
        "client": ("mcp", 0),
        "server": None,
        "state": dict(state or {}),
    }


async def _finish(requests: set[asyncio.Task[None]]) -> None:
    if requests:
        for task in (await asyncio.wait(requests, timeout=BACKGROUND_SECONDS))[1]:
            task.cancel()
