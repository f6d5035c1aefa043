"""A response's head waits for its body only while the body is ready."""

import asyncio
import functools
import threading

import httpx2
import uvicorn
from starlette.responses import Response, StreamingResponse

from ferrule import App
from ferrule.serving.connections import HeaderLimitProtocol


def test_a_head_goes_out_when_its_body_is_late_empty_or_large(serve, monkeypatch):
    monkeypatch.setattr(uvicorn, "Config", functools.partial(uvicorn.Config, http=HeaderLimitProtocol))
    app, seen = App("late"), threading.Event()

    @app.route("/late", methods=["GET"], public=True)
    async def late(request):
        async def body():
            yield b"HTTP/1.1 200 OK\r\n\r\n" if await asyncio.to_thread(seen.wait, 30) else b"no head came"

        return StreamingResponse(body(), headers={"content-length": "19"})

    @app.route("/sized/{size:int}", methods=["GET", "HEAD"], public=True)
    async def sized(request):
        return Response(b"x" * request.path_params["size"])

    with httpx2.Client(base_url=serve(app).removesuffix("/mcp"), trust_env=False, timeout=60) as client:
        with client.stream("GET", "/late") as response:
            seen.set()
            assert response.read() == b"HTTP/1.1 200 OK\r\n\r\n"
        for headers in ({}, {"connection": "close"}):
            assert client.head("/sized/5", headers=headers).headers["content-length"] == "5"
            for size in (0, 5, 100_000):
                assert client.get(f"/sized/{size}", headers=headers).content == b"x" * size
