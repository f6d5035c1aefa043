"""The stream that the SDK's dispatcher writes to."""

import dataclasses
import logging
from typing import Self

import anyio
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.message import SessionMessage
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp_types import (
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
    RequestId,
)

from ferrule.errors import LIMIT_REACHED
from ferrule.transport.stdio.framing import Refusal
from ferrule.transport.stdio.pipes import Pipes

logger = logging.getLogger("ferrule.stdio")


@dataclasses.dataclass
class Batch:
    """The responses to one batch, which leave together."""

    unanswered: int = 1
    """It starts at one, for the reader, so that the batch cannot leave before all of it is read."""
    responses: list[bytes] = dataclasses.field(default_factory=list)


class OutputStream:
    """Writes each message as a line, but holds a batch's responses until the last has come."""

    def __init__(self, pipes: Pipes) -> None:
        self._pipes = pipes
        self.questions: set[RequestId | None] = set()
        """The ids of our requests that wait for the client's answer."""
        self.answerable = True
        self.batches: dict[RequestId | None, Batch] = {}
        """The batch of each request that is in one and has no response yet."""

    async def send(self, item: SessionMessage) -> None:
        """Queues the message before it first yields, so a handler that has ended has been answered."""
        message = item.message
        if isinstance(message, JSONRPCRequest):
            if not self.answerable:
                raise anyio.BrokenResourceError
            self.questions.add(message.id)
        elif isinstance(message, JSONRPCNotification) and message.method == "notifications/cancelled":
            self.questions.discard((message.params or {}).get("requestId"))
        elif isinstance(message, JSONRPCError) and message.error.code == CONNECTION_CLOSED:
            # The dispatcher's code for a request that shutdown cut off is in a range that MCP has retired.
            message = Refusal(LIMIT_REACHED, "The server is shutting down.", message.id).reply()
        is_response = isinstance(message, JSONRPCResponse | JSONRPCError)
        batch = self.batches.pop(getattr(message, "id", None), None) if is_response else None
        self.put(message, batch)
        if batch is not None:
            self.count_down(batch)
        elif isinstance(message, JSONRPCResponse) and _ends_a_stream(message):
            # stdio has no stream to close. Ahead of the result, the official clients take this for a failure.
            params = {"requestId": message.id, "_meta": {SUBSCRIPTION_ID_META_KEY: message.id}}
            self.put(JSONRPCNotification(jsonrpc="2.0", method="notifications/cancelled", params=params))
        await self._pipes.drain()

    def put(self, message: JSONRPCMessage, batch: Batch | None = None) -> None:
        """Queue a message, or add it to a batch's responses."""
        try:
            line = message.model_dump_json(by_alias=True, exclude_unset=True)
        except ValueError:
            # The dispatcher turns any other failure into an error, but does not survive this one.
            if not isinstance(message, JSONRPCError):
                raise
            logger.exception("The error for request %r cannot be written as JSON.", message.id)
            self.put(Refusal(INTERNAL_ERROR, "Internal server error", message.id).reply(), batch)
        else:
            if batch is None:
                self._pipes.write(line.encode() + b"\n")
            else:
                batch.responses.append(line.encode())

    def forget(self, cancelled: RequestId | None) -> None:
        """Take a request out of its batch. To the dispatcher, 7 and "7" name the same one."""
        if cancelled is None:
            return
        for request in list(self.batches):
            if request is not None and coerce_request_id(request) == coerce_request_id(cancelled):
                self.count_down(self.batches.pop(request))

    def count_down(self, batch: Batch) -> None:
        """One request of the batch is answered or cancelled. After the last, its responses are written."""
        batch.unanswered -= 1
        if not batch.unanswered and batch.responses:
            self._pipes.write(b"[%b]\n" % b",".join(batch.responses))

    async def aclose(self) -> None:
        """Wait until everything is written."""
        await self._pipes.drain(0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.answerable = False


def _ends_a_stream(response: JSONRPCResponse) -> bool:
    return isinstance(meta := response.result.get("_meta"), dict) and SUBSCRIPTION_ID_META_KEY in meta
