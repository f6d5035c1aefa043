"""Questions that a 2025 server holds open on its connection, while the call's handler has stopped.

The answer may reach another replica. That one passes it through the store to the replica with the
connection, and gets what the server sends next the same way.
"""

import asyncio
import contextlib
import contextvars
import dataclasses
import logging
import secrets

from mcp import MCPError

from ferrule.errors import StoreError, ToolError
from ferrule.runs.context import Context
from ferrule.runs.mailbox import Mailbox
from ferrule.sources.mcp.exchange import Exchange, Json, Question
from ferrule.sources.mcp.links import InDoubt, Unavailable

logger = logging.getLogger("ferrule.sources")

HOLD_SECONDS = 3600
MAX_HELD = 10_000
SILENCE_SECONDS = 10
"""A replica that gives no sign for this long is taken to be gone."""


@dataclasses.dataclass
class _Held:
    exchange: Exchange
    question: Question
    keeping: asyncio.Task[None]


class HeldQuestions:
    """Those of one event loop. An outcome is `{"result": ...}`, `{"error": ...}` or `{"failure": text}`."""

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}
        self._keeping: set[asyncio.Task[None]] = set()

    async def outcome(self, exchange: Exchange, ctx: Context | None, mailbox: Mailbox | None) -> Json:
        """Pass updates on until the server replies or asks. Cancelling this cancels the request."""
        try:
            while (item := await exchange.inbox.get()) is not None:
                if isinstance(item, Question):
                    return self._hold(exchange, item, mailbox)
                if ctx is not None:
                    with contextlib.suppress(ValueError):
                        await getattr(ctx, item.method)(*item.arguments)
        except BaseException:
            exchange.reply.cancel()
            raise
        try:
            return {"result": exchange.reply.result()}
        except MCPError as error:
            return {"error": error.error.model_dump(mode="json", exclude_none=True)}
        except ToolError as error:
            unavailable, in_doubt = isinstance(error, Unavailable), isinstance(error, InDoubt)
            return {"failure": str(error), "unavailable": unavailable, "in_doubt": in_doubt}

    async def answer(self, key: str, answer: Json, ctx: Context, mailbox: Mailbox | None) -> Json:
        """Give the server the answer, and return the next outcome."""
        if (held := self._held.pop(key, None)) is not None:
            held.keeping.cancel()
            return await self._go_on(held, answer, ctx, mailbox)
        if mailbox is not None:
            await mailbox.put(f"{key}-answer", answer)
            while (outcome := await mailbox.take(f"{key}-outcome", SILENCE_SECONDS)) is None:
                if await mailbox.take(f"{key}-alive", 0) is None:
                    break
            else:
                return dict(outcome)
        return {
            "failure": "The connection on which the server asked has ended, so the answer may not have "
            "reached it. The call did arrive, so it was not sent again. Find out what it did before you "
            "repeat it.",
            "in_doubt": True,
        }

    async def close(self) -> None:
        """Give up every call that waits for an answer."""
        for task in self._keeping:
            task.cancel()
        await asyncio.gather(*self._keeping, return_exceptions=True)

    def _hold(self, exchange: Exchange, question: Question, mailbox: Mailbox | None) -> Json:
        if len(self._held) >= MAX_HELD:
            raise ToolError(f"{MAX_HELD} calls wait for an answer already, so this one was cancelled.")
        key = secrets.token_hex(16)
        keeping = asyncio.create_task(self._keep(key, mailbox), context=contextvars.Context())
        self._keeping.add(keeping)
        keeping.add_done_callback(self._keeping.discard)
        self._held[key] = _Held(exchange, question, keeping)
        return {
            "result": {"resultType": "input_required", "inputRequests": {"": question.request}},
            "held": key,
        }

    async def _go_on(self, held: _Held, answer: Json, ctx: Context | None, mailbox: Mailbox | None) -> Json:
        # The server may have withdrawn its question. It still replies to the call.
        if not held.question.answer.done():
            held.question.answer.set_result(answer)
        return await self.outcome(held.exchange, ctx, mailbox)

    async def _keep(self, key: str, mailbox: Mailbox | None) -> None:
        """Until the answer comes to this replica, wait for it to come to another."""
        try:
            if mailbox is None:
                await asyncio.sleep(HOLD_SECONDS)
            elif (answer := await mailbox.take(f"{key}-answer", HOLD_SECONDS)) is not None:
                async with asyncio.TaskGroup() as group:
                    working = group.create_task(self._go_on(self._held.pop(key), answer, None, mailbox))
                    while not (await asyncio.wait([working], timeout=SILENCE_SECONDS / 4))[0]:
                        await mailbox.put(f"{key}-alive", True)
                await mailbox.put(f"{key}-outcome", working.result())
        except* (StoreError, ToolError) as errors:
            logger.warning("An answer from another replica was not passed on: %s", errors.exceptions[0])
        finally:
            if (held := self._held.pop(key, None)) is not None:
                held.exchange.reply.cancel()
