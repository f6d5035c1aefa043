"""Registers the handlers on the SDK's low-level server, which routes, validates and frames."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from mcp import MCPError, Method
from mcp.server.context import CallNext
from mcp.server.lowlevel import Server
from mcp_types import PaginatedRequestParams
from pydantic import BaseModel, ConfigDict

from ferrule.errors import StoreError
from ferrule.protocol.calls import Calls
from ferrule.protocol.exchange import current_caller
from ferrule.protocol.lists import LISTS, Lists
from ferrule.protocol.request import ClientRequest, Identify, Request
from ferrule.protocol.streams import Streams
from ferrule.runs import faults
from ferrule.telemetry import Telemetry

Handle = Callable[[ClientRequest], Awaitable[dict[str, Any]]]

# The SDK's check of a `tools/call` result strips a 2025 task handle, so that crosses it in `_meta`.
_CREATED = "ferrule/created-task"


class _Unparsed(BaseModel):
    """The SDK has checked a core method's parameters against its revision. Handlers read them raw."""


class _TaskResult(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


def register(
    server: Server[Any], lists: Lists, calls: Calls, streams: Streams, identify: Identify | None
) -> None:
    sessions, tasks, access = streams.sessions, streams.task_methods, calls.access

    def adapt(handle: Handle) -> Callable[[Request, Any], Awaitable[Any]]:
        async def handler(request: Request, _: Any) -> Any:
            peer = ClientRequest(request, sessions, identify)
            try:
                result = await handle(peer)
            except MCPError:
                raise
            except StoreError as error:
                raise faults.store_failed(error) from None
            except Exception as error:
                # Left to the SDK, its text would reach a 2025 client.
                raise faults.internal(request.method, error) from None
            return {"resultType": "complete", **result} if peer.modern else result

        return handler

    async def call_tool(peer: ClientRequest) -> dict[str, Any]:
        if peer.modern or not calls.asks_for_2025_task(peer):
            return await calls.call_tool(peer)
        task = await calls.create_2025_task(peer)
        await streams.adopt(peer, task)
        return {"content": [], "_meta": {_CREATED: tasks.for_2025(task)}}

    core: Mapping[str, Handle] = {
        "server/discover": lists.discover,
        **dict.fromkeys(LISTS, lists.page),
        "completion/complete": lists.complete,
        "tools/call": call_tool,
        "prompts/get": calls.get_prompt,
        "resources/read": calls.read_resource,
        "subscriptions/listen": streams.listen,
        "resources/subscribe": streams.subscribe,
        "resources/unsubscribe": streams.unsubscribe,
        "logging/setLevel": streams.set_level,
    }
    for method, handle in core.items():
        server.add_request_handler(method, _Unparsed, adapt(handle))
    for method, handle in {
        "tasks/get": tasks.get,
        "tasks/update": tasks.update,
        "tasks/cancel": tasks.cancel,
    }.items():
        server.add_method(Method(method, _Unparsed, _TaskResult, name_param="taskId"), adapt(handle))
    server.add_request_handler("tasks/result", _Unparsed, adapt(tasks.result))
    server.add_request_handler("tasks/list", PaginatedRequestParams, adapt(tasks.page))
    server.add_notification_handler(
        "notifications/initialized",
        _Unparsed,
        lambda request, _: streams.serve_session(ClientRequest(request, sessions, identify)),
    )
    server.get_tool_input_schema = lambda name: (
        tool.header_schema if (tool := access.tool(name, current_caller.get())) else None
    )

    async def finish(ctx: Request, call_next: CallNext) -> Any:
        """What a handler cannot give the SDK: a handshake's capabilities, and what its check would strip."""
        result: Any = await call_next(ctx)
        if ctx.request_id is None:
            return result
        if ctx.method == "initialize":
            notified = ctx.request is None or lists.settings.protocol_era == "legacy"
            result["capabilities"] = lists.capabilities(modern=False, notified=notified)
        elif ctx.method == "tools/call" and (task := result.get("_meta", {}).get(_CREATED)):
            return {"task": task}
        return result

    server.middleware[:] = [finish]


@dataclasses.dataclass
class Observed:
    """SDK middleware that gives each request a span and a measurement."""

    telemetry: Telemetry
    calls: Calls
    server: Server[Any]

    async def __call__(self, ctx: Request, call_next: CallNext) -> Any:
        if ctx.request_id is None:
            return await call_next(ctx)
        peer, catalog = ClientRequest(ctx, {}, None), self.calls.access.catalog
        # Only names that the server knows become labels: a client must not be able to add series.
        known = ctx.method == "initialize" or self.server.get_request_handler(ctx.method)
        name = method = ctx.method if known else "_OTHER"
        labels = {
            "mcp.method.name": method,
            "mcp.protocol.version": ctx.protocol_version,
            "network.transport": "pipe" if ctx.request is None else "tcp",
        }
        details = {"jsonrpc.request.id": str(ctx.request_id)}
        target = str(peer.params.get("name"))
        if method == "tools/call" and target in catalog.tools:
            labels |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": target}
            name = f"{method} {target}"
        elif method == "prompts/get" and target in catalog.prompts:
            labels["gen_ai.prompt.name"] = target
            name = f"{method} {target}"
        elif method == "resources/read":
            details["mcp.resource.uri"] = str(peer.params.get("uri"))
        return await self.telemetry.request(
            name, labels, details, peer.trace.headers(), lambda: call_next(ctx)
        )
