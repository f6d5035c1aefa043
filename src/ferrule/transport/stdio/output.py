"""The stream that the SDK's dispatcher writes to."""

import logging
from typing import Self

import anyio
from mcp.shared.message import SessionMessage
from mcp_types import (
    INTERNAL_ERROR,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    RequestId,
)

from ferrule.transport.stdio.framing import Refusal
from ferrule.transport.stdio.pipes import Pipes

logger = logging.getLogger("ferrule.stdio")


class OutputStream:
    def __init__(self, pipes: Pipes) -> None:
        self._pipes = pipes
        self.questions: set[RequestId | None] = set()
        """The ids of our requests that wait for the client's answer."""
        self.answerable = True

    async def send(self, item: SessionMessage) -> None:
        """Queues the message before it first yields, so a handler that has ended has been answered."""
        message = item.message
        if isinstance(message, JSONRPCRequest):
            if not self.answerable:
                raise anyio.BrokenResourceError
            self.questions.add(message.id)
        elif isinstance(message, JSONRPCNotification) and message.method == "notifications/cancelled":
            self.questions.discard((message.params or {}).get("requestId"))
        self.put(message)
        await self._pipes.drain()

    def put(self, message: JSONRPCMessage) -> None:
        try:
            line = message.model_dump_json(by_alias=True, exclude_unset=True)
        except ValueError:
            # The dispatcher turns any other failure into an error, but does not survive this one.
            if not isinstance(message, JSONRPCError):
                raise
            logger.exception("The error for request %r cannot be written as JSON.", message.id)
            self.put(Refusal(INTERNAL_ERROR, "Internal server error", message.id).reply())
        else:
            self._pipes.write(line.encode() + b"\n")

    async def aclose(self) -> None:
        await self._pipes.drain(0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.answerable = False
