"""A server that records what it is sent, and small documents for it."""

import contextlib
import json
from typing import NamedTuple

from ferrule import App, Module
from ferrule.testing import Client
from tests.support.servers import in_thread

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


class Seen(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Recorder:
    """Answers with the `(status, headers, body)` in `replies`, and after those with `{"ok": true}`."""

    def __init__(self):
        self.seen, self.replies, self.url = [], [], None

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode()
        self.seen.append(
            Seen(scope["method"], target, {k.decode(): v.decode() for k, v in scope["headers"]}, body)
        )
        usual = 200, {"content-type": "application/json"}, b'{"ok": true}'
        status, headers, body = self.replies.pop(0) if self.replies else usual
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": encoded})
        await send({"type": "http.response.body", "body": body})

    @contextlib.contextmanager
    def serving(self):
        with in_thread(lambda port: self) as self.url:
            yield self

    def client(self, document, **options):
        app = App("test")
        app.include(Module.from_openapi(document, **{"base_url": self.url, **options}))
        return Client(app)

    def send(self, document, arguments=None, **options):
        """Call the tool `op`, and return what arrived."""
        with self.client(document, **options) as client:
            reply = client.call("op", arguments)
        assert not reply.is_error, reply.text
        return self.seen[-1]


def document(paths, version="3.0.3", **rest):
    key = "swagger" if version == "2.0" else "openapi"
    return {key: version, "info": {"title": "Test", "version": "1"}, "paths": paths, **rest}


def operation(name="op", **rest):
    return {"operationId": name, "responses": {"200": {"description": "ok"}}, **rest}


def one(path="/x", method="get", version="3.0.3", schemas=None, **rest):
    return document({path: {method: operation(**rest)}}, version, components={"schemas": schemas or {}})


def posting(schema, media_type="application/json", *, required=True, encoding=None, **rest):
    media = {"schema": schema, **({"encoding": encoding} if encoding else {})}
    return one(method="post", requestBody={"required": required, "content": {media_type: media}}, **rest)


def parameter(name, place, schema=STRING, **rest):
    return {"name": name, "in": place, "required": place == "path", "schema": schema, **rest}


def obj(required=(), **properties):
    return {"type": "object", "properties": properties, **({"required": list(required)} if required else {})}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}
