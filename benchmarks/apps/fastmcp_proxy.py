import contextlib
import json
import os

from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

UPSTREAM = json.loads(os.environ["BENCH_UPSTREAM"])
TARGET = UPSTREAM if isinstance(UPSTREAM, str) else StdioTransport(UPSTREAM[0], UPSTREAM[1:])


def _served(target):
    server = create_proxy(target, dereference_schemas=False)
    return server.http_app(json_response=True, stateless_http=True)


def default():
    return _served(TARGET)


def fastest():
    """With a client that is connected already, all callers share one session. FastMCP warns against it."""
    inner = None

    async def app(scope, receive, send):
        nonlocal inner
        async with contextlib.AsyncExitStack() as stack:
            if scope["type"] == "lifespan":
                inner = _served(await stack.enter_async_context(Client(TARGET)))
            await inner(scope, receive, send)

    return app
