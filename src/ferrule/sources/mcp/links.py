"""Keeps the connections to one upstream server: reopens those that end, and bounds their number."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

import anyio
import httpx2
from mcp import ConnectionClosedError, MCPError, SessionNotFoundError

from ferrule.caller import ANONYMOUS
from ferrule.catalog.resource import Subscriber
from ferrule.errors import ToolError
from ferrule.runs.journal import digest
from ferrule.sources.mcp.exchange import Exchange, Json
from ferrule.sources.mcp.server import Server
from ferrule.sources.mcp.session import REPLY_SECONDS, Session

logger = logging.getLogger("ferrule.sources")

T = TypeVar("T")

START_SECONDS = 120
IDLE_SECONDS = 3600
REFRESH_SECONDS = 60
FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 30
MAX_FOLLOWED = 1000
_STEADY_SECONDS = 10
_WAIT_FOR_RETRY_SECONDS = 2


class Unavailable(ToolError):
    """The server did not reply. The text says whether the request may have arrived."""


class InDoubt(Unavailable):
    """The server may have acted on the request, or may still do so."""


class Link:
    """A session with the server, opened at first need and again after it has ended."""

    def __init__(self, server: Server, on_change: Callable[[str], None] | None = None) -> None:
        """With `on_change` the link stays open, and calls it when the lists may have changed."""
        self.headers = server.headers
        """Those of the latest call. They go with what the SDK sends by itself."""
        self.used_at = time.monotonic()
        self._server, self._on_change = server, on_change
        self._session: Session | None = None
        self._running: asyncio.Task[None] | None = None
        self._settled = asyncio.Condition()
        self._scope = anyio.CancelScope()
        self._tries, self._problem = 0, ""
        self._delay, self._due_at = 0.0, 0.0
        self._closing, self._waiting = False, 0
        self._asks = False
        self._subscribers: dict[str, list[Subscriber]] = {}
        self._following: dict[str | None, asyncio.Task[None]] = {}

    @property
    def busy(self) -> bool:
        """Whether a call or a subscription depends on it."""
        self._forget_subscribers()
        return bool(self._waiting or self._subscribers or (self._session and self._session.under_way))

    async def session(self) -> Session:
        """The open session, or a `ToolError` that says why there is none."""
        self.used_at, tries = time.monotonic(), self._tries
        if (session := self._live()) is not None:
            return session
        if not self._closing and self._due_at - self.used_at < _WAIT_FOR_RETRY_SECONDS:
            self._waiting += 1
            try:
                if self._running is None or self._running.done():
                    self._running = _spawn(self._run())
                async with self._settled:
                    await self._settled.wait_for(lambda: self._live() or self._tries > tries)
            finally:
                self._waiting -= 1
        if (session := self._live()) is None:
            raise Unavailable(
                f"The server {self._server.name!r} is not available: {self._problem}. Nothing was sent."
            )
        return session

    async def send(self, exchange: Exchange, request: Callable[[Session], Awaitable[Json]]) -> Json:
        """Make a request. It is made again only if the server has said that it did not take it."""
        name = self._server.name
        for again in (False, True):
            self._retire_if_in_doubt(exchange.owner)
            session = await self.session()
            session.under_way[exchange] = None
            exchange.status = 0
            try:
                return await request(session)
            except asyncio.CancelledError:
                # Two owners are enough to leave every caller in doubt.
                if exchange.owner and len(session.cancelled) < 2:
                    session.cancelled.add(exchange.owner)
                raise
            except ConnectionClosedError as error:
                if isinstance(error.__cause__, httpx2.ConnectError):
                    raise Unavailable(f"The server {name!r} cannot be reached. Nothing was sent.") from None
                raise InDoubt(
                    f"The connection to the server {name!r} ended. The call may have arrived, so it was "
                    "not sent again. Find out whether it took effect before you repeat it."
                ) from None
            except MCPError as error:
                status = exchange.status
                refused = status in (400, 404) and not session.modern and not again
                if refused and (isinstance(error, SessionNotFoundError) or await session.is_forgotten()):
                    session.closed.set()
                    continue
                if status in (401, 403, 429) or (status >= 500 and error.data is None):
                    kind = InDoubt if status >= 500 else Unavailable if status == 429 else ToolError
                    raise kind(f"The server {name!r} answered HTTP {status}: {error.message}") from None
                raise
            finally:
                del session.under_way[exchange]
        raise AssertionError("The second try returns or raises.")

    async def request(self, method: str, params: Json) -> Json:
        """A request that is no call: nobody is asked or told anything during it."""
        exchange = Exchange()
        exchange.start(lambda: self.send(exchange, lambda session: session.send(method, params)))
        return await exchange.reply

    async def subscribe(self, uri: str, subscriber: Subscriber) -> None:
        """Tell the subscriber of the resource's updates for as long as it is active."""
        self._forget_subscribers()
        if uri not in self._subscribers and len(self._subscribers) >= MAX_FOLLOWED:
            raise ToolError(f"At most {MAX_FOLLOWED} resources of {self._server.name!r} can be followed.")
        session = await self.session()
        others = [each for each in self._subscribers.get(uri, ()) if each.key is not subscriber.key]
        self._subscribers[uri] = [*others, subscriber]
        if uri not in self._following:
            await self._follow(session, uri)

    async def close(self) -> None:
        """End the session, and with it a child."""
        self._closing = True
        if self._session is not None:
            self._session.closed.set()
        else:
            self._scope.cancel()
        if self._running is not None:
            await asyncio.wait([self._running])

    def _live(self) -> Session | None:
        return None if self._session is None or self._session.closed.is_set() else self._session

    def _retire_if_in_doubt(self, owner: str) -> None:
        """End an idle session whose questions could not reach this caller, since another has cancelled."""
        if owner and (session := self._live()) is not None:
            self._asks |= session.asks
            if self._asks and session.cancelled - {owner} and not session.under_way:
                self._delay = 0
                session.closed.set()

    async def _run(self) -> None:
        """The SDK's contexts must be left by the task that entered them, so each link has one."""
        with self._scope:
            while not self._closing and (self._on_change or self._waiting or self._subscribers):
                await asyncio.sleep(self._due_at - time.monotonic())
                began, problem = time.monotonic(), await self._connect()
                if not self._closing and problem and problem != self._problem:
                    logger.warning("The server %r is not available: %s.", self._server.name, problem)
                elif not self._closing and not problem and self._on_change:
                    logger.warning("The connection to the server %r has ended.", self._server.name)
                steady = not problem and time.monotonic() - began > _STEADY_SECONDS
                self._delay = 0 if steady else min(2 * self._delay or FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
                self._due_at, self._problem = time.monotonic() + self._delay, problem or "it has ended"
                if problem:
                    await self._settle()
                    await asyncio.sleep(0)
                self._forget_subscribers()
        # Not in the scope, which may be cancelled.
        self._scope = anyio.CancelScope()
        if self._closing:
            await self._settle()

    async def _connect(self) -> str:
        """Open a session and keep it to its end. Returns why none could be opened, or else nothing."""
        problems = []
        for old in (False, True):
            session = Session(self._server, lambda: self.headers, self._changed, self._updated)
            try:
                with anyio.fail_after(START_SECONDS) as limit:
                    async with session.opened(old=old):
                        limit.deadline = float("inf")
                        await self._keep(session)
                        # A server that does not answer the goodbye must not hold up a shutdown.
                        limit.deadline = anyio.current_time() + 5
            except Exception as error:
                problems.append(_describe(error, session, self._server))
                logger.debug("The connection to %r failed", self._server.name, exc_info=True)
            if self._session is session:
                self._session = None
                return ""
        return problems[0]

    async def _keep(self, session: Session) -> None:
        try:
            for uri in [*([None] if self._on_change else []), *self._subscribers]:
                await self._follow(session, uri)
            self._session, was_open = session, self._tries > 0
            await self._settle()
            while not session.closed.is_set():
                # Not every server says when its lists change.
                if was_open:
                    self._changed("")
                with anyio.move_on_after(REFRESH_SECONDS):
                    await session.closed.wait()
                was_open = True
                if not self.busy and not self._on_change and time.monotonic() - self.used_at > IDLE_SECONDS:
                    session.closed.set()
        finally:
            session.closed.set()
            following, self._following = self._following.values(), {}
            for task in following:
                task.cancel()

    async def _settle(self) -> None:
        self._tries += 1
        async with self._settled:
            self._settled.notify_all()

    async def _follow(self, session: Session, uri: str | None) -> None:
        listening = asyncio.Event()
        self._following[uri] = _spawn(session.follow(listening, uri))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(listening.wait(), REPLY_SECONDS)

    def _changed(self, kind: str) -> None:
        if self._on_change is not None:
            self._on_change(kind)

    def _updated(self, uri: str) -> None:
        for subscriber in self._subscribers.get(uri, ()):
            subscriber.notify()

    def _forget_subscribers(self) -> None:
        for uri, subscribers in list(self._subscribers.items()):
            subscribers[:] = [each for each in subscribers if each.active()]
            if not subscribers:
                del self._subscribers[uri]
                if task := self._following.pop(uri, None):
                    task.cancel()


class Links:
    """The links of one event loop: a shared one, which also gives the lists, and one for each caller."""

    def __init__(self, server: Server, on_change: Callable[[str], None]) -> None:
        self.shared = Link(server, on_change)
        self._server = server
        self._own: dict[str, Link] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def of(self, owner: str, headers: Mapping[str, str]) -> Link:
        """The link for a call. Callers with no token are told apart by the headers computed for them."""
        server = self._server
        if not server.per_caller or (owner == ANONYMOUS and server.computed is None):
            return self.shared
        key = digest(dict(headers)) if owner == ANONYMOUS else owner
        link = self._own.pop(key, None) or self._make_room()
        self._own[key], link.headers = link, headers
        return link

    def outside_a_call(self, owner: str) -> Link:
        """The link for a completion or a subscription, which has no context to compute headers from."""
        if self._server.computed is None:
            return self.of(owner, self._server.headers)
        return self._own.get(owner, self.shared)

    async def close(self) -> None:
        """End every session."""
        await asyncio.gather(*(link.close() for link in (self.shared, *self._own.values())), *self._closing)

    def _make_room(self) -> Link:
        if len(self._own) >= (limit := self._server.max_sessions):
            if (key := next((key for key, link in self._own.items() if not link.busy), None)) is None:
                problem = (
                    f"All {limit} sessions with the server {self._server.name!r} are in use (max_sessions)."
                )
                raise ToolError(f"{problem} Nothing was sent. Try again.")
            self._closing.add(closing := _spawn(self._own.pop(key).close()))
            closing.add_done_callback(self._closing.discard)
        return Link(self._server)


def _spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """In an empty context: the work serves later calls too, and must see nothing of this one."""
    return asyncio.create_task(work, context=contextvars.Context())


def _describe(error: BaseException, session: Session, server: Server) -> str:
    """Never an exception's own text, which may hold the URL and so a key."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"it did not answer within {START_SECONDS} seconds"
    if session.status:
        hint = (
            " (a list is asked for with list_headers=)" if server.computed and session.status == 401 else ""
        )
        return f"it answered HTTP {session.status}{hint}"
    if isinstance(error, OSError) and server.command:
        return f"{server.command[0]} cannot be started ({error.strerror})"
    if isinstance(error, ConnectionClosedError):
        return "it ended as it started" if server.command else "it cannot be reached"
    return error.message if isinstance(error, MCPError) else f"it cannot be used ({type(error).__name__})"
