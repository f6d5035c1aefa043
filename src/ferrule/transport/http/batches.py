"""Serves each message of a batch as a request of its own, and joins the responses."""

import asyncio
import dataclasses
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from ferrule.protocol.http_state import HTTP_STATE, HttpState
from ferrule.transport.http.responses import JSON, Header, respond

ServeMember = Callable[[Any, Scope, Receive, Send], Coroutine[Any, Any, None]]


@dataclasses.dataclass
class _Response:
    status: int = 0
    headers: list[Header] = dataclasses.field(default_factory=list)
    body: bytes = b""

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], message["headers"]
        # The SDK acknowledges a message on the old transport in plain text.
        elif self.status != 202:
            self.body += message.get("body", b"").strip()


async def serve_batch(
    serve: ServeMember, batch: list[Any], scope: Scope, receive: Receive, send: Send
) -> None:
    """Each message passes every check and takes a slot. The reply is JSON, so none gets notifications."""
    state: HttpState = scope[HTTP_STATE]
    responses = [_Response() for _ in batch]
    async with anyio.create_task_group() as group:
        for value, response in zip(batch, responses, strict=True):
            headers = {**state.headers, b"accept": JSON[1]}
            own = dataclasses.replace(state, message=None, body=to_json(value), headers=headers)
            group.start_soon(serve, value, {**scope, HTTP_STATE: own}, _no_disconnect, response.send)
    if not (bodies := [response.body for response in responses if response.body]):
        return await respond(send, 202)
    # A challenge or a lost session is a matter of the status, which a client needs if nothing was served.
    status, headers_out = 200, [JSON]
    if all(response.status >= 400 for response in responses):
        status = responses[0].status
        headers_out += [
            pair for pair in responses[0].headers if pair[0] in (b"www-authenticate", b"retry-after")
        ]
    return await respond(send, status, b"[%b]" % b",".join(bodies), headers_out)


async def _no_disconnect() -> Message:
    """The batch as a whole is cancelled instead."""
    return await asyncio.Future[Message]()
