"""A FastAPI app, called in process."""

import asyncio
import contextlib
from typing import Annotated

import fastapi
import httpx2
import pytest
from pydantic import BaseModel

from ferrule import App, Module
from ferrule.testing import Client
from tests.support.servers import in_thread


class Item(BaseModel):
    name: str
    price: float | None = None


@pytest.fixture
def events():
    return []


@pytest.fixture
def shop(events):
    @contextlib.asynccontextmanager
    async def lifespan(api):
        events.append("start")
        yield {"pool": "open"}
        events.append("stop")

    api, router = fastapi.FastAPI(title="Shop", lifespan=lifespan), fastapi.APIRouter()

    @api.middleware("http")
    async def mark(request, call_next):
        request.state.marked = True
        return await call_next(request)

    def user(x_key: Annotated[str, fastapi.Header()]):
        if x_key != "k":
            raise fastapi.HTTPException(401, "Wrong key")
        return "ann"

    @api.put("/items/{id}", operation_id="put")
    def put(id: str, item: Item, request: fastapi.Request, who: Annotated[str, fastapi.Depends(user)]):
        return [id, item, who, request.state.pool, request.state.marked]

    @api.put("/items/{id}/secret", include_in_schema=False)
    def secret(id: str):
        events.append("secret")

    @router.get("/{path:path}", operation_id="file")
    def file(path: str):
        return {"path": path}

    @api.post("/upload", operation_id="upload")
    async def upload(file: fastapi.UploadFile, note: Annotated[str, fastapi.Form()]):
        return [file.filename, list(await file.read()), note]

    @api.post("/later", operation_id="later")
    async def later(tasks: fastapi.BackgroundTasks):
        tasks.add_task(asyncio.sleep, 0.2)
        tasks.add_task(events.append, "background")

    @api.get("/broken", operation_id="broken")
    def broken():
        raise RuntimeError("private")

    api.include_router(router, prefix="/files")
    return api


def test_the_lifespan_dependencies_and_middleware_run(shop, events):
    with Client(App.from_fastapi(shop, headers={"X-Key": "k"})) as client:
        reply = client.call("put", {"id": "é ..", "name": "saw"})
        assert reply.value == ["é ..", {"name": "saw", "price": None}, "ann", "open", True]
        file = "data:image/png;name=a.png;base64,AP8="
        assert client.call("upload", {"file": file, "note": "n"}).value == ["a.png", [0, 255], "n"]
        client.call("later")
    assert events == ["start", "background", "stop"]


def test_errors(shop, caplog):
    with Client(App.from_fastapi(shop)) as client:
        refused = client.call("put", {"id": "1", "name": "saw", "x-key": "no"})
        assert refused.text == 'HTTP 401 Unauthorized.\n{"detail":"Wrong key"}'
        assert client.call("broken").text == "HTTP 500 Internal Server Error.\nInternal Server Error"
    assert "private" in caplog.text


def test_a_slash_never_reaches_another_route(shop, events):
    with Client(App.from_fastapi(shop, headers={"X-Key": "k"})) as client:
        assert "cannot take a slash in id" in client.call("put", {"id": "1/secret", "name": "saw"}).text
        assert client.call("file", {"path": "a/b"}).value == {"path": "a/b"}
    assert "secret" not in events


@pytest.mark.parametrize("mount_first", [False, True])
def test_mounted_in_the_app_that_it_calls_it_starts_it_once(shop, events, mount_first):
    app = App("shop")
    steps = [lambda: app.include(Module.from_fastapi(shop)), lambda: app.mount(shop)]
    for step in reversed(steps) if mount_first else steps:
        step()
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "file", "arguments": {"path": "a"}},
    }
    headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": "2025-11-25"}
    with in_thread(lambda port: shop) as url:
        assert '{"path":"a"}' in httpx2.post(f"{url}/mcp", json=call, headers=headers, trust_env=False).text
    assert events == ["start", "stop"]


def test_routes_added_later_still_reach_the_apps_own_document(shop):
    Module.from_fastapi(shop)
    shop.get("/new")(lambda: 1)
    assert "/new" in shop.openapi()["paths"]


def test_a_value_never_reaches_a_route_that_the_document_leaves_out():
    api, users = fastapi.FastAPI(), fastapi.APIRouter()
    users.get("/export", include_in_schema=False)(lambda: "everyone")
    users.get("/{name}", operation_id="user")(lambda name: name)
    api.include_router(users, prefix="/users")
    with Client(App.from_fastapi(api)) as client:
        assert client.call("user", {"name": "ann"}).value == "ann"
        assert "is another operation" in client.call("user", {"name": "export"}).text


def test_every_link_header_reaches_the_model():
    api = fastapi.FastAPI()
    links = [f'</items?page={page}>; rel="{rel}"' for page, rel in [(1, "prev"), (3, "next"), (9, "last")]]

    @api.get("/items", operation_id="items")
    def items(response: fastapi.Response):
        for link in links:
            response.headers.append("Link", link)
        return []

    with in_thread(lambda port: api) as url:
        for app in (App.from_fastapi(api), App.from_openapi(api.openapi(), url)):
            with Client(app) as client:
                assert client.call("items").content[-1]["text"] == f"Link: {', '.join(links)}"
