"""One request to an upstream server, and which request a message from that server belongs to."""

import asyncio
import contextvars
import dataclasses
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]

SAME_CALLER_SECONDS = 0.5
"""How long a question waits for one caller's other calls to end, so that it reaches the call that asked."""
OTHER_CALLERS_SECONDS = 30
"""How long it waits for other callers' calls to end, before it is refused."""
_ASKING_SECONDS = 2
_MAX_UPDATES = 1000


class Question(NamedTuple):
    """A request from a 2025 server, which waits on its connection for `answer`."""

    request: Json
    answer: asyncio.Future[Json]


class Update(NamedTuple):
    """A call of `Context.progress` or `Context.log` that is due."""

    method: str
    arguments: tuple[Any, ...]


@dataclasses.dataclass(eq=False)
class Exchange:
    """A request from its sending to its reply."""

    owner: str = ""
    """Whose call it is. Empty for a request of the proxy's own."""
    headers: Mapping[str, str] | None = None
    can_answer: Callable[[Json], bool] = lambda request: False
    status: int = 0
    """Of the HTTP response to the request itself, and not to an answer or a resumption."""
    asked_at: float | None = None
    """Set while the server waits for an answer."""
    heard_at: float = dataclasses.field(default_factory=time.monotonic)
    """When the server was last sent something for it: the request, or an answer."""
    inbox: asyncio.Queue[Question | Update | None] = dataclasses.field(default_factory=asyncio.Queue)
    """None comes last, once `reply` is done."""
    reply: asyncio.Task[Json] = dataclasses.field(init=False)

    def start(self, send: Callable[[], Awaitable[Json]]) -> None:
        """Send the request from a task of its own, which can outlast the handler's attempt."""

        async def run() -> Json:
            current_exchange.set(self)
            return await send()

        self.reply = asyncio.create_task(run())
        self.reply.add_done_callback(self._ended)

    def update(self, method: str, *arguments: Any) -> None:
        """Queue progress or a log message. Past the limit, nobody is reading."""
        if self.inbox.qsize() < _MAX_UPDATES:
            self.inbox.put_nowait(Update(method, arguments))

    async def ask(self, request: Json) -> Json:
        """Wait for the client's answer."""
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self.inbox.put_nowait(Question(request, answer))
        self.asked_at = time.monotonic()
        try:
            return await answer
        finally:
            self.asked_at, self.heard_at = None, time.monotonic()

    def _ended(self, reply: asyncio.Task[Json]) -> None:
        if not reply.cancelled():
            reply.exception()
        self.inbox.put_nowait(None)


current_exchange = contextvars.ContextVar[Exchange | None]("ferrule.exchange", default=None)
"""Over Streamable HTTP, the SDK handles what comes on a request's own stream in that request's context."""


def candidates(under_way: Collection[Exchange]) -> list[Exchange]:
    """The requests that a message which has just come may belong to, oldest first."""
    if (known := current_exchange.get()) is not None:
        return [known]
    # A call that has waited a while for its answer does nothing else meanwhile.
    since = time.monotonic() - _ASKING_SECONDS
    return [each for each in under_way if each.asked_at is None or each.asked_at > since]


def is_certain(exchange: Exchange, cancelled: set[str]) -> bool:
    """Whether a message is this caller's. A server may go on with the calls of the owners in `cancelled`."""
    return current_exchange.get() is exchange or cancelled <= {exchange.owner}


async def asker(under_way: Collection[Exchange], cancelled: set[str], request: Json) -> Exchange | None:
    """The call that a question is put to, if it is certain whose call has asked, and they can answer.

    On stdio and SSE a question does not name its call. But that call does not end before it has the answer.
    """
    possible, asked = candidates(under_way), time.monotonic()
    while len(possible := [each for each in possible if not each.reply.done()]) > 1:
        one_caller = len({each.owner for each in possible}) == 1
        left = asked + (SAME_CALLER_SECONDS if one_caller else OTHER_CALLERS_SECONDS) - time.monotonic()
        if left <= 0:
            possible = possible if one_caller else []
            break
        replies = [each.reply for each in possible]
        await asyncio.wait(replies, timeout=left, return_when=asyncio.FIRST_COMPLETED)
    able = [each for each in possible if each.can_answer(request) and is_certain(each, cancelled)]
    # Among one caller's calls, a server most likely asks about what it has just been sent, in that order.
    recently = asked - _ASKING_SECONDS
    return min(able, key=lambda each: (each.asked_at is not None, each.heard_at < recently), default=None)
