"""The part of a context that only a proxy's handler uses."""

from typing import Any

from ferrule.runs.asking import NO_FALLBACK
from ferrule.runs.context import Context
from ferrule.runs.mailbox import Mailbox


class Relay:
    """What a handler that stands in for another server needs of its call, beyond the context."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, call, run = ctx, ctx._call, ctx._attempt.run
        self.modern = call.requester.modern
        self.asks_by_link = call.durable
        self.may_become_task = call.may_detach
        self.retries = run.retries
        unknown_elsewhere = run.writer is None and not run.journal
        self.runs_only_once = unknown_elsewhere and not (call.depth or call.entry.middleware)
        """Whether nothing can make the handler run again, once it has returned."""

    def mailbox(self) -> Mailbox:
        """The way to other replicas."""
        return Mailbox(self._ctx._waits.signals.store, self._ctx._waits.events)

    async def ask(self, request: dict[str, Any], key: str | None) -> Any:
        """The client's response to a question in its wire shape, a refusal included."""
        return await self._ctx._asker.answer(request, lambda response: response, key, NO_FALLBACK)
