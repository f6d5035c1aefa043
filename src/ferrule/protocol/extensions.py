"""Serves extensions that were written for the SDK."""

import contextlib
import functools
import inspect
import typing
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from mcp import MCPError
from mcp.server import apply_extensions
from mcp.server.context import CallNext
from mcp.server.extension import Extension, ResourceProvider
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import Context
from pydantic import ValidationError

from ferrule.catalog import Module
from ferrule.errors import DefinitionError
from ferrule.protocol.http_state import current_caller
from ferrule.protocol.inspector import RequestInspector
from ferrule.protocol.lists import Lists
from ferrule.protocol.methods import method_info
from ferrule.protocol.request import ClientRequest, SdkContext
from ferrule.runs import faults

_current_request = ContextVar[SdkContext]("ferrule.sdk_request")


def declare_tools(module: Module, extensions: Sequence[Extension]) -> None:
    """Put the extensions' tools in the catalogue, where they get the checks that any tool does."""
    for extension in extensions:
        if not isinstance(extension, Extension):
            fix = "Pass instances of mcp.server.extension.Extension"
            raise DefinitionError("extensions", f"{extension!r} is not an extension", fix)
        for tool in extension.tools():
            # Here the return annotation alone decides whether a result is structured.
            options: Any = {key: value for key, value in tool.kwargs.items() if key != "structured_output"}
            module.tool(_with_sdk_context(tool.fn), meta=tool.meta, **options)


def install(
    server: Server[Any], extensions: Sequence[Extension], inspector: RequestInspector, lists: Lists
) -> None:
    """Add the extensions' methods, resources, middleware and capabilities to the server."""
    # The SDK's low-level server refuses an extension that has tools, so it is shown none. A copy or a
    # wrapper would not do: an extension finds its lifespan's state by its own identity.
    with contextlib.ExitStack() as stack:
        for extension in extensions:
            if extension.tools():
                vars(extension)["tools"] = tuple
                stack.callback(vars(extension).pop, "tools")
        try:
            apply_extensions(server, extensions)
        except (TypeError, ValueError) as error:
            raise DefinitionError("extensions", str(error), "Change or remove that extension") from None

    provides = any(isinstance(extension, ResourceProvider) for extension in extensions)
    lists.extensions = server.extensions
    lists.extension_resources = provides or any(extension.resources() for extension in extensions)
    lists.personalized = provides or any(extension.middleware_layers() for extension in extensions)

    async def check_first(ctx: SdkContext, call_next: CallNext) -> Any:
        """An extension may answer in place of our handler, so scopes are checked before it runs."""
        request = ClientRequest(ctx, {})
        current_caller.set(request.caller)
        _current_request.set(ctx)
        for entry in inspector.entries(method_info(ctx.method), request.params, request.caller):
            inspector.access.authorize(entry, request.caller)
        try:
            return await call_next(ctx)
        except (MCPError, ValidationError):
            raise
        except (Exception, SystemExit) as error:
            # Left to the SDK, its text would reach a 2025 client.
            raise faults.internal(ctx.method, error) from None

    server.middleware.append(check_first)


@contextlib.asynccontextmanager
async def running(server: Server[Any]) -> AsyncIterator[None]:
    """Enter the extensions' lifespans once, where each of the SDK's transports would enter them again."""
    async with server.lifespan(server) as state:
        server.lifespan = lambda _: contextlib.nullcontext(state)
        yield


def _with_sdk_context(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The function with its parameters for the SDK's `Context` hidden, and supplied at each call."""
    hints = typing.get_type_hints(fn) if inspect.isroutine(fn) else {}
    names = [name for name, hint in hints.items() if any(map(_is_context, (hint, *typing.get_args(hint))))]
    if not names:
        return fn

    def call(**arguments: Any) -> Any:
        return fn(**arguments, **dict.fromkeys(names, Context(request_context=_current_request.get())))

    async def call_async(**arguments: Any) -> Any:
        return await call(**arguments)

    wrapper: Any = functools.wraps(fn)(call_async if inspect.iscoroutinefunction(fn) else call)
    signature = inspect.signature(fn)
    kept = [parameter for name, parameter in signature.parameters.items() if name not in names]
    wrapper.__signature__ = signature.replace(parameters=kept)
    return typing.cast("Callable[..., Any]", wrapper)


def _is_context(hint: object) -> bool:
    return isinstance(hint, type) and issubclass(hint, Context)
