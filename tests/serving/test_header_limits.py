import asyncio
import contextlib
import socket

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response

from ferrule.serving.connections import MAX_HEADER_BYTES, HeaderLimitProtocol

pytestmark = pytest.mark.anyio

CHUNKED = b"transfer-encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n"


async def measure(scope, receive, send):
    await Response(f"<{len(await Request(scope, receive).body())}>")(scope, receive, send)


@contextlib.asynccontextmanager
async def connection(idle_seconds=600, app=measure):
    config = uvicorn.Config(
        app,
        http=HeaderLimitProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        timeout_keep_alive=idle_seconds,
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield reader, writer
        finally:
            writer.close()
            server.should_exit = True
            await serving


def head(size, body=0):
    start = b"POST / HTTP/1.1\r\ncontent-length: %d\r\nx: " % body
    return start.ljust(size - 4, b"x") + b"\r\n\r\n"


async def test_each_head_may_reach_the_limit_and_bodies_do_not_count():
    async with connection() as (reader, writer):
        for size in (300_000, 0, 5):
            writer.write(head(MAX_HEADER_BYTES, size) + b"b" * size)
            assert (await reader.readuntil(b">")).endswith(b"<%d>" % size)


async def test_a_head_over_the_limit_is_refused_before_it_ends():
    async with connection() as (reader, writer):
        writer.write(head(MAX_HEADER_BYTES + 1)[:-1])
        reply = await reader.read()
    assert reply.startswith(b"HTTP/1.1 431 ")
    assert b"65536 bytes" in reply


async def test_a_connection_that_never_sends_a_whole_head_is_closed():
    async with connection(idle_seconds=0.2) as (reader, writer):
        writer.write(b"POST / HT")
        assert await reader.read() == b""


@pytest.mark.parametrize("options", [b"Upgrade, HTTP2-Settings", b"upgrade, close"])
@pytest.mark.parametrize("body", [b"content-length: 5\r\n\r\nhello", CHUNKED])
async def test_an_offer_to_upgrade_is_ignored_and_the_body_is_kept(options, body):
    offer = b"POST /?a=b HTTP/1.1\r\nconnection: %b\r\nupgrade: h2c\r\n" % options
    async with connection() as (reader, writer):
        writer.write(head(100, 3) + b"abc" + offer + body)
        assert (await reader.readuntil(b">")).endswith(b"<3>")
        assert (await reader.readuntil(b">")).endswith(b"<5>")
    async with connection() as (reader, writer):
        fields, end, content = body.partition(b"\r\n\r\n")
        writer.write(offer + b"expect: 100-continue\r\n" + fields + end)
        assert (await reader.readline()).startswith(b"HTTP/1.1 100 ")
        writer.write(content)
        assert (await reader.readuntil(b">")).endswith(b"<5>")


async def test_a_response_that_nobody_reads_is_dropped():
    size, gone = 32 * 1024 * 1024, asyncio.Event()

    async def large(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(size), "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass
        gone.set()

    async with connection(idle_seconds=1, app=large) as (_, writer):
        writer.write(head(100))
        await gone.wait()


async def test_what_is_not_http_gets_400_and_the_connection_ends():
    async with connection() as (reader, writer):
        writer.write(b"\x16\x03\x01 a TLS handshake\r\n\r\n")
        assert (await reader.read()).startswith(b"HTTP/1.1 400 ")
