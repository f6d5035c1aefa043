"""Registers the handlers on the SDK's low-level server, which routes and validates."""

import contextvars
import types
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, cast

from mcp import MCPError, Method
from mcp.server.context import CallNext
from mcp.server.lowlevel import Server
from mcp_types import SERVER_INFO_META_KEY
from pydantic import BaseModel, ConfigDict

from ferrule.caller import Caller
from ferrule.errors import StoreError
from ferrule.protocol import revisions
from ferrule.protocol.calls import Calls
from ferrule.protocol.http_state import current_caller
from ferrule.protocol.inspector import RequestInspector
from ferrule.protocol.lists import Lists
from ferrule.protocol.methods import METHODS, MethodInfo, method_info
from ferrule.protocol.request import ClientRequest, SdkContext
from ferrule.protocol.subscriptions import Subscriptions
from ferrule.runs import faults

Handler = Callable[[ClientRequest], Awaitable[dict[str, Any]]]
Identify = Callable[[Mapping[str, Any]], Awaitable[Caller | None]]
"""Gives the caller of a request on stdio, from its `_meta`."""

# The SDK's check of a `tools/call` result strips a 2025 task handle, so the handle passes it in `_meta`.
_CREATED = "ferrule/created-task"


class _Unparsed(BaseModel):
    """The SDK has checked a core method's parameters against its revision. Handlers read them raw."""


class _TaskResult(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class _Finished(Exception):
    """Takes a result from its handler to our middleware, past the SDK, which would only copy it."""


def register(
    server: Server[Any],
    inspector: RequestInspector,
    lists: Lists,
    calls: Calls,
    subscriptions: Subscriptions,
    identify: Identify | None,
) -> None:
    """Give the server a handler for each method in the table, and the middleware around them all."""
    sessions, tasks, access = subscriptions.sessions, subscriptions.task_methods, calls.access
    stamp = {SERVER_INFO_META_KEY: server.server_info_stamp}

    def adapt(handle: Handler) -> Callable[[SdkContext, Any], Awaitable[Any]]:
        async def handler(context: SdkContext, _: Any) -> Any:
            request = ClientRequest(context, sessions)
            if not request.modern and (state := request.http) and state.session:
                state.capabilities = dict(request.capabilities)
            try:
                result = await _in_own_context(handle(request))
            except MCPError:
                raise
            except StoreError as error:
                raise faults.store_failed(error) from None
            except Exception as error:
                # Left to the SDK, its text would reach a 2025 client.
                raise faults.internal(context.method, error) from None
            finished = not inspector.extended and _is_wire_form(context.method, result, request.modern)
            if request.modern:
                result = {"resultType": "complete", **result}
                if finished:
                    result["_meta"] = {**result.get("_meta", {}), **stamp}
            if finished:
                raise _Finished(result)
            return result

        return handler

    async def call_tool(request: ClientRequest) -> dict[str, Any]:
        if request.modern or not calls.asks_for_2025_task(request):
            return await calls.call_tool(request)
        task = await calls.create_2025_task(request)
        await subscriptions.adopt(request, task)
        return {"content": [], "_meta": {_CREATED: tasks.for_2025(task)}}

    handlers: Mapping[str, Handler] = {
        "server/discover": lists.discover,
        **{name: lists.page for name, method in METHODS.items() if method.cacheable},
        "completion/complete": lists.complete,
        "tools/call": call_tool,
        "prompts/get": calls.get_prompt,
        "resources/read": calls.read_resource,
        "subscriptions/listen": subscriptions.listen,
        "resources/subscribe": subscriptions.subscribe,
        "resources/unsubscribe": subscriptions.unsubscribe,
        "logging/setLevel": subscriptions.set_level,
        "tasks/get": tasks.get,
        "tasks/update": tasks.update,
        "tasks/cancel": tasks.cancel,
        "tasks/result": tasks.result,
        "tasks/list": tasks.page,
    }
    for name, handle in handlers.items():
        method = METHODS[name]
        params = _params_type(method, inspector.extended)
        if method.target == "task" and method.era != "legacy":
            # This form has the SDK compare the `Mcp-Name` header with the task's id.
            server.add_method(Method(name, _Unparsed, _TaskResult, name_param=method.name), adapt(handle))
        else:
            server.add_request_handler(name, params, adapt(handle))
    server.add_notification_handler(
        "notifications/initialized",
        _Unparsed,
        lambda context, _: subscriptions.serve_session(ClientRequest(context, sessions)),
    )
    server.get_tool_input_schema = lambda name: (
        tool.header_schema if (tool := access.tool(name, current_caller.get())) else None
    )

    async def around_requests(ctx: SdkContext, call_next: CallNext) -> Any:
        """Before: identify a caller on stdio, and wait for loaders. After: fit the result to its revision."""
        if ctx.request_id is None:
            return await call_next(ctx)
        method = method_info(ctx.method)
        if identify and ctx.request is None and method.needs_token:
            current_caller.set(await identify(ClientRequest(ctx, sessions).meta))
        if access.catalog.loaders and (method.needs_token or method.handshake):
            await inspector.load(method, ctx.params or {})
        result: Any
        try:
            result = await call_next(ctx)
        except _Finished as finished:
            [result] = finished.args
        if method.handshake:
            notified = ctx.request is None or lists.settings.protocol_era == "legacy"
            result["capabilities"] = lists.capabilities(modern=False, notified=notified)
            if instructions := access.catalog.instructions(lists.instructions):
                result["instructions"] = instructions
        elif method.target == "tool" and (task := result.get("_meta", {}).get(_CREATED)):
            return {"task": task}
        version = result["protocolVersion"] if method.handshake else ctx.protocol_version
        if version in revisions.OLDER and ctx.method in METHODS:
            shaped = revisions.result_for(version, result)
            # A script that names no revision may well read this, and the older schemas allow extra fields.
            if (
                "structuredContent" in result
                and (state := ClientRequest(ctx, sessions).http)
                and state.session is None
                and b"mcp-protocol-version" not in state.headers
            ):
                shaped["structuredContent"] = result["structuredContent"]
            return shaped
        return result

    server.middleware[:] = [around_requests]


@types.coroutine
def _in_own_context(work: Awaitable[dict[str, Any]]) -> Generator[Any, Any, dict[str, Any]]:
    """Await `work` with a copy of the context variables, as a task would, but without a task's cost.

    uvicorn can start a connection's next request in the context of the last, and behind a proxy that
    request is another caller's.
    """
    run, steps = contextvars.copy_context().run, work.__await__()
    error: BaseException | None = None
    while True:
        try:
            waiting = run(steps.send, None) if error is None else run(steps.throw, error)
        except StopIteration as end:
            return cast("dict[str, Any]", end.value)
        try:
            error = None
            yield waiting
        except BaseException as thrown:
            error = thrown


def _is_wire_form(method: str, result: dict[str, Any], modern: bool) -> bool:
    """Whether the SDK would change nothing: a 2026 task, or a tool's one text block and its value."""
    target = METHODS[method].target
    if modern and (target == "task" or result.get("resultType") == "task"):
        return True
    if target != "tool":
        return False
    match result:
        case {"content": [{"type": "text", "text": str()} as block]} if len(block) == 2:
            value = result.get("structuredContent")
            fits = value is not None if modern else isinstance(value, dict)
            return len(result) == (2 if fits else 1)
    return False


def _params_type(method: MethodInfo, extended: bool) -> type[BaseModel]:
    """Parsed only for extensions, and for `tasks/list`, which the SDK does not check."""
    return method.params if extended or method is METHODS["tasks/list"] else _Unparsed
