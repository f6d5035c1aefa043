"""One connection to an upstream server, through the official client, in whichever era it speaks.

Results are taken from the SDK's dispatcher as they came: its typed calls refuse a whole list for one bad
entry, cannot return a 2025 task, and declare the same capabilities for every call.
"""

import asyncio
import contextlib
import functools
import logging
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from importlib.metadata import version
from typing import Any

import httpx2
import mcp_types as types
from mcp import ClientSession, ConnectionClosedError, MCPError, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import SubscriptionLost, listen
from mcp.shared.dispatcher import CallOptions
from mcp.shared.inbound import NAME_BEARING_METHODS, encode_header_value
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from pydantic import BaseModel

from ferrule.catalog import UI_EXTENSION, VIEW_MIME_TYPE
from ferrule.sources.mcp.exchange import Exchange, Json, asker, candidates, current_exchange, is_certain
from ferrule.sources.mcp.server import Server

logger = logging.getLogger("ferrule.sources")

MAX_EVENT_BYTES = 64 * 1024 * 1024
REPLY_SECONDS = 10
"""For a request that only keeps the session in order."""
LISTS = ("tools", "prompts", "resources")
VIEWS = {UI_EXTENSION: {"mimeTypes": [VIEW_MIME_TYPE]}}

_INFO = {"name": "ferrule", "version": version("ferrule")}
_CAPABILITIES = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}, "extensions": VIEWS}
_LISTEN_AGAIN_SECONDS = 1


class _Dispatcher(JSONRPCDispatcher[Any]):
    ended: Callable[[], None]

    async def run(self, *args: Any, **kwargs: Any) -> None:
        try:
            await super().run(*args, **kwargs)
        finally:
            self.ended()


class Session:
    """`on_change` is given the name of a list that has changed, and `on_update` the URI of a resource."""

    def __init__(
        self,
        server: Server,
        headers: Callable[[], Mapping[str, str]],
        on_change: Callable[[str], None],
        on_update: Callable[[str], None],
    ) -> None:
        self.closed = asyncio.Event()
        """Set when the connection has ended, or to end it."""
        self.under_way: dict[Exchange, None] = {}
        self.cancelled: set[str] = set()
        """The owners of calls that were cancelled. Nothing tells when the server has really given one up."""
        self.asks = False
        """Whether the server has asked a question that did not name its call."""
        self.capabilities: Json = {}
        self.instructions: str | None = None
        self.modern = False
        self.status = 0
        """Of the latest HTTP response that was an error."""
        self._server, self._headers = server, headers
        self._on_change, self._on_update = on_change, on_update

    @contextlib.asynccontextmanager
    async def opened(self, *, old: bool) -> AsyncIterator[None]:
        """Connect. An `old` server is not asked for its era, and at a URL it speaks HTTP with SSE."""
        self._sse = old and bool(self._server.url)
        async with contextlib.AsyncExitStack() as stack:
            self._dispatcher = _Dispatcher(*await self._streams(stack, old))
            self._dispatcher.ended = self.closed.set
            self._client = client = ClientSession(
                dispatcher=self._dispatcher,
                client_info=types.Implementation.model_validate(_INFO),
                extensions=VIEWS,
                elicitation_callback=functools.partial(self._ask, "elicitation/create"),
                sampling_callback=functools.partial(self._ask, "sampling/createMessage"),
                list_roots_callback=functools.partial(self._ask, "roots/list"),
                message_handler=self._hear,
            )
            await stack.enter_async_context(client)
            await self._negotiate(old)
            yield

    async def send(self, method: str, params: Json, options: CallOptions | None = None) -> Json:
        """One request. `params["_meta"]` may hold the capabilities of the client that it is sent for."""
        options, revision = options or {}, self._client.protocol_version or ""
        headers = {**options.get("headers", {}), "mcp-protocol-version": revision}
        if self.modern:
            meta = {
                types.PROTOCOL_VERSION_META_KEY: revision,
                types.CLIENT_INFO_META_KEY: _INFO,
                types.CLIENT_CAPABILITIES_META_KEY: _CAPABILITIES,
            }
            params = {**params, "_meta": meta | params.get("_meta", {})}
            headers["mcp-method"] = method
            if name := params.get(NAME_BEARING_METHODS.get(method, "taskId")):
                headers["mcp-name"] = encode_header_value(name)
        return await self._dispatcher.send_raw_request(method, params, {**options, "headers": headers})

    async def is_forgotten(self) -> bool:
        """Whether a 2025 server has dropped this session. It says so with HTTP 404, or with 400."""
        token = current_exchange.set(probe := Exchange())
        try:
            await self.send("ping", {}, {"timeout": REPLY_SECONDS})
        except MCPError:
            return probe.status in (400, 404)
        finally:
            current_exchange.reset(token)
        return False

    async def follow(self, listening: asyncio.Event, uri: str | None = None) -> None:
        """Until cancelled, have the server tell of updates to a resource or, with none, to its lists."""
        try:
            if self.modern:
                await self._listen(listening, uri)
            elif uri is not None:
                await self.send("resources/subscribe", {"uri": uri})
                listening.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    if not self.closed.is_set():
                        await self.send("resources/unsubscribe", {"uri": uri}, {"timeout": REPLY_SECONDS})
        except MCPError as error:
            logger.info("The server %r sends no updates: %s", self._server.name, error)
        finally:
            listening.set()

    async def _listen(self, listening: asyncio.Event, uri: str | None) -> None:
        lists = {kind: bool(self.capabilities.get(kind, {}).get("listChanged")) for kind in LISTS}
        wanted: Json = {f"{kind}_list_changed": changes for kind, changes in lists.items()}
        while uri or any(lists.values()):
            with contextlib.suppress(SubscriptionLost, ConnectionClosedError):
                async with listen(
                    self._client, **({"resource_subscriptions": [uri]} if uri else wanted)
                ) as events:
                    # What changed while nobody listened is not told.
                    if listening.is_set() and uri:
                        self._on_update(uri)
                    elif listening.is_set():
                        self._on_change("")
                    listening.set()
                    if not any(events.honored.model_dump().values()):
                        return
                    async for _ in events:
                        pass  # `_hear` has had it.
            await asyncio.sleep(_LISTEN_AGAIN_SECONDS)

    async def _streams(self, stack: contextlib.AsyncExitStack, old: bool) -> Any:
        server = self._server
        if server.command:
            program, *words = server.command
            child = StdioServerParameters(command=program, args=words, env=dict(server.env), cwd=server.cwd)
            return await stack.enter_async_context(stdio_client(child, sys.__stderr__ or sys.stderr))
        from ferrule.sources.mcp.network import Transport

        http = httpx2.AsyncClient(
            transport=Transport(server.url),
            trust_env=False,
            event_hooks={"request": [self._add_headers], "response": [self._note_status]},
        )
        if old:
            factory: Any = lambda **_: http  # noqa: E731
            transport = sse_client(
                server.url, httpx_client_factory=factory, max_sse_event_size=MAX_EVENT_BYTES
            )
        else:
            transport = streamable_http_client(
                server.url,
                http_client=await stack.enter_async_context(http),
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            )
        return await stack.enter_async_context(transport)

    async def _negotiate(self, old: bool) -> None:
        client = self._client
        try:
            await (client.initialize() if old else client.discover())
        except (MCPError, RuntimeError, ValueError) as error:
            if old or (isinstance(error, ConnectionClosedError) and error.__cause__):
                raise
            try:
                await client.initialize()
            except MCPError as refusal:
                if refusal.code != types.UNSUPPORTED_PROTOCOL_VERSION:
                    raise
                # A 2026 server that was too slow in starting for the first question.
                await client.discover()
        self.modern, self.instructions = client.discover_result is not None, client.instructions
        self.capabilities = _dumped(client.server_capabilities)
        if not self.modern:
            # Also a round trip, so that what a server asks as it starts is not taken for a call's question.
            first = (
                ("logging/setLevel", {"level": "debug"}) if "logging" in self.capabilities else ("ping", {})
            )
            with contextlib.suppress(MCPError):
                await self.send(*first, {"timeout": REPLY_SECONDS})

    async def _add_headers(self, request: httpx2.Request) -> None:
        exchange = current_exchange.get()
        request.headers.update(
            self._headers() if not exchange or exchange.headers is None else exchange.headers
        )

    async def _note_status(self, response: httpx2.Response) -> None:
        if (exchange := current_exchange.get()) and not exchange.status and not response.is_redirect:
            exchange.status = response.status_code
        if response.is_error:
            self.status = response.status_code
            # The SDK's SSE transport stops writing after a refusal, and would leave every call waiting.
            if self._sse:
                self.closed.set()

    async def _ask(self, method: str, context: object, params: BaseModel | None = None) -> Any:
        request = {"method": method, "params": _dumped(params)}
        self.asks |= current_exchange.get() is None and bool(self.under_way)
        if (exchange := await asker(self.under_way, self.cancelled, request)) is None:
            problem = f"No client can be asked: the caller does not support {method}, or is not known."
            return types.ErrorData(code=types.METHOD_NOT_FOUND, message=problem)
        answer = await exchange.ask(request)
        kinds: Any = {"elicitation/create": types.ElicitResult, "roots/list": types.ListRootsResult}
        return kinds.get(method, types.CreateMessageResultWithTools).model_validate(answer)

    async def _hear(self, message: Any) -> None:
        if isinstance(message, httpx2.TransportError):
            self.closed.set()
        elif isinstance(message, types.ResourceUpdatedNotification):
            self._on_update(str(message.params.uri))
        elif isinstance(message, types.LoggingMessageNotification):
            possible = candidates(self.under_way)
            if len({each.owner for each in possible}) == 1 and is_certain(possible[-1], self.cancelled):
                possible[-1].update("log", message.params.level, message.params.data)
        elif (method := getattr(message, "method", "")).endswith("/list_changed"):
            self._on_change(method.split("/")[1])


def _dumped(model: BaseModel | None) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True) if model else {}
