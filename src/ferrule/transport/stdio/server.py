"""Serves one client on stdio, and decides when that is over."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import anyio
from mcp.server.connection import Connection
from mcp.server.lowlevel import Server
from mcp.server.runner import aclose_shielded
from mcp.shared.dispatcher import DispatchContext
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher, cancelled_request_id_from_params
from mcp.shared.message import ServerMessageMetadata, SessionMessage
from mcp_types import CONNECTION_CLOSED, INVALID_REQUEST, JSONRPCMessage, JSONRPCNotification, JSONRPCRequest

from ferrule.errors import LIMIT_REACHED
from ferrule.protocol.methods import METHODS, method_info
from ferrule.settings import Settings
from ferrule.transport import json_text
from ferrule.transport.stdio.descriptors import Descriptors
from ferrule.transport.stdio.eras import EraSwitch, Params, is_modern
from ferrule.transport.stdio.framing import Framer, Refusal, as_message
from ferrule.transport.stdio.output import Batch, OutputStream
from ferrule.transport.stdio.pipes import Pipes

_HANDSHAKES = frozenset(name for name, method in METHODS.items() if method.handshake)
_SLOT_WAIT_SECONDS = 1
_CANCEL_WAIT_SECONDS = 1


def _kind(method: str) -> str:
    return "stream" if method_info(method).stream else "call"


class StdioServer:
    """`stop` asks the process to shut down. It may be called from any thread, and more than once."""

    def __init__(
        self,
        server: Server[Any],
        settings: Settings,
        closing: asyncio.Event,
        descriptors: Descriptors,
        stop: Callable[[], None],
    ) -> None:
        self._server = server
        self._settings = settings
        self._closing = closing
        self._stop = stop
        self._open = Counter[str]()
        self._handshakes = 0
        self._changed = asyncio.Event()
        self._stalled = False
        self._loop = asyncio.get_running_loop()
        self._input, self._received = anyio.create_memory_object_stream[SessionMessage | Exception]()
        self._pipes = Pipes(descriptors.input, descriptors.output, self._on_hangup)
        self._output = OutputStream(self._pipes)

    async def serve(self) -> None:
        """Returns once `closing` is set and the open requests are answered or out of time."""
        scope = anyio.CancelScope()
        dispatching = asyncio.create_task(self._dispatch(scope))
        dispatching.add_done_callback(lambda _: self._stop())
        await self._closing.wait()
        with anyio.move_on_after(self._settings.shutdown_grace_seconds):
            await self._until(lambda: self._pipes.hung_up or not self._open.total())
            await self._pipes.drain(0)
        scope.cancel()
        # A handler that is stuck in a thread cannot be cancelled, so it is left behind.
        await asyncio.wait([dispatching], timeout=_CANCEL_WAIT_SECONDS)
        with anyio.move_on_after(_CANCEL_WAIT_SECONDS):
            await self._output.aclose()
        if dispatching.done():
            dispatching.result()

    async def _dispatch(self, scope: anyio.CancelScope) -> None:
        server = self._server
        dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(
            self._received, self._output, inline_methods=_HANDSHAKES
        )
        async with server.lifespan(server) as state:
            eras = EraSwitch(self._settings.protocol_era, server, state, dispatcher)

            async def on_request(context: DispatchContext[Any], method: str, params: Params) -> Any:
                try:
                    return await eras.on_request(context, method, params)
                finally:
                    self._open[_kind(method)] -= 1
                    self._handshakes -= method_info(method).handshake
                    self._stalled = False
                    self._changed.set()

            # This stream outlives stdin, because the dispatcher cancels every handler when it closes.
            with self._input, scope:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._read, eras.connection)
                    await dispatcher.run(on_request, eras.on_notify)
            await aclose_shielded(eras.connection)

    async def _read(self, connection: Connection) -> None:
        framer = Framer(self._settings.max_request_bytes)
        while True:
            chunk = await self._pipes.read()
            for message in framer.feed(chunk):
                await self._pipes.drain()
                if isinstance(message, list):
                    await self._accept_batch(message, connection)
                else:
                    await self._accept(message)
            if not chunk:
                break
        self._output.answerable = False
        for question in list(self._output.questions):
            await self._accept(Refusal(CONNECTION_CLOSED, "The client closed its input.", question).reply())
        await self._until(lambda: not self._open["call"])
        await self._pipes.drain(0)
        # A service manager gives a dual server an empty input. There was no client, so none has left.
        if self._pipes.had_input or self._settings.transport == "stdio":
            self._stop()

    async def _accept_batch(self, values: list[Any], connection: Connection) -> None:
        await self._until(lambda: not self._handshakes)
        version = connection.protocol_version if connection.initialize_accepted else None
        if problem := json_text.batch_problem(values, version):
            return await self._accept(Refusal(INVALID_REQUEST, problem))
        batch = Batch()
        for message in map(as_message, values):
            if isinstance(message, JSONRPCRequest):
                if method_info(message.method).handshake or is_modern(message.method, message.params):
                    message = Refusal(INVALID_REQUEST, "This request cannot be part of a batch.", message.id)
                elif message.id in self._output.batches:
                    message = Refusal(INVALID_REQUEST, "A request with this id is in flight.", message.id)
            await self._accept(message, batch)
        return self._output.count_down(batch)

    async def _accept(self, message: JSONRPCMessage | Refusal, batch: Batch | None = None) -> None:
        metadata = None
        if isinstance(message, Refusal):
            self._output.put(message.reply(), batch)
            return
        if isinstance(message, JSONRPCRequest):
            if reason := await self._reason_to_refuse(message):
                self._output.put(Refusal(LIMIT_REACHED, reason, message.id).reply(), batch)
                return
            self._open[_kind(message.method)] += 1
            self._handshakes += method_info(message.method).handshake
            if batch is not None:
                batch.unanswered += 1
                self._output.batches[message.id] = batch
            metadata = ServerMessageMetadata(can_send_request=not is_modern(message.method, message.params))
        elif not isinstance(message, JSONRPCNotification):
            self._output.questions.discard(message.id)
        elif message.method == "notifications/cancelled":
            # A cancelled request gets no response, so its batch must not wait for one.
            self._output.forget(cancelled_request_id_from_params(message.params))
        await self._input.send(SessionMessage(message, metadata))

    async def _reason_to_refuse(self, request: JSONRPCRequest) -> str | None:
        if self._closing.is_set():
            return "The server is shutting down."
        limit = self._settings.max_concurrent_requests
        if _kind(request.method) == "stream" or self._open["call"] < limit:
            return None
        # Waiting lets a long file through. Waiting for ever would hold up the answers and cancellations
        # behind this request, which may be the only things that can free a slot.
        if not self._stalled:
            with anyio.move_on_after(_SLOT_WAIT_SECONDS):
                await self._until(lambda: self._open["call"] < limit)
        self._stalled = self._open["call"] >= limit
        if not self._stalled:
            return None
        return f"{limit} requests are in progress, which is the limit (MCP_MAX_CONCURRENT_REQUESTS)."

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _on_hangup(self) -> None:
        self._stop()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._changed.set)
