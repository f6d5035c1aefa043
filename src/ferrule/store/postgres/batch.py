"""Lets concurrent calls of one function share their round trips and their commit."""

import asyncio
import contextvars
import json
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ferrule.errors import StoreError, StoreUnavailable
from ferrule.store.postgres.database import LARGE_BYTES

MAX_CALLS = 200


class _Call(NamedTuple):
    text: str
    reply: asyncio.Future[Any]


class Batch:
    """Calls that arrive while one batch is away form the next.

    `send` takes their arguments as a JSON array, and gives one result for each. A large call goes alone.
    """

    def __init__(self, send: Callable[[str], Awaitable[list[Any]]]) -> None:
        self._send_array = send
        self._waiting: deque[_Call] = deque()
        self._sending: asyncio.Task[None] | None = None

    async def call(self, argument: object) -> Any:
        """The result for this argument."""
        text = json.dumps(argument)
        if len(text) > LARGE_BYTES:
            return (await self._send_array(f"[{text}]"))[0]
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append(_Call(text, reply))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_all(), context=contextvars.Context())
        return await reply

    async def drain(self) -> None:
        """Wait until every call has its reply."""
        if self._sending is not None:
            await asyncio.wait([self._sending])

    async def _send_all(self) -> None:
        while self._waiting:
            calls: list[_Call] = []
            size = 0
            while self._waiting and len(calls) < MAX_CALLS:
                if (size := size + len(self._waiting[0].text)) > LARGE_BYTES:
                    break
                calls.append(self._waiting.popleft())
            await self._send(calls)

    async def _send(self, calls: list[_Call]) -> None:
        if not (calls := [call for call in calls if not call.reply.done()]):
            return
        try:
            results = await self._send_array(f"[{','.join(call.text for call in calls)}]")
        except StoreUnavailable as error:
            # Those in line would otherwise wait out a deadline of their own.
            _fail([*calls, *self._waiting], error)
        except Exception as error:
            if len(calls) == 1:
                _fail(calls, error)
            else:
                # All were rolled back, perhaps for the fault of one.
                for call in calls:
                    await self._send([call])
        else:
            for call, result in zip(calls, results, strict=True):
                if not call.reply.done():
                    call.reply.set_result(result)


def _fail(calls: list[_Call], error: Exception) -> None:
    for call in calls:
        if not call.reply.done():
            call.reply.set_exception(type(error)(*error.args) if isinstance(error, StoreError) else error)
