"""Keeps a module's entries equal to what an upstream server lists."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp_types.methods import validate_server_result
from mcp_types.version import LATEST_HANDSHAKE_VERSION

from ferrule.caller import Caller, owner_of
from ferrule.catalog import VIEW_MIME_TYPE, Entry, Module, Resource
from ferrule.catalog.loader import Loader
from ferrule.catalog.resource import Subscriber
from ferrule.errors import DefinitionError, ToolError
from ferrule.runs.context import Context
from ferrule.sources.mcp.entries import ForwardedPrompt, ForwardedResource, ForwardedTool, Kind
from ferrule.sources.mcp.exchange import Json
from ferrule.sources.mcp.forwarding import Forwarding
from ferrule.sources.mcp.held import HeldQuestions
from ferrule.sources.mcp.links import START_SECONDS, Link, Links
from ferrule.sources.mcp.server import Server

logger = logging.getLogger("ferrule.sources")

MAX_ENTRIES = 100_000
MAX_PAGES = 10_000
MAX_LINKED = 10_000

_numbers = itertools.count(1)

# By the key of a list's result: its capability, its method and its kind of entry.
_LISTS: dict[str, tuple[str, str, Kind]] = {
    "tools": ("tools", "tools/list", ForwardedTool),
    "prompts": ("prompts", "prompts/list", ForwardedPrompt),
    "resources": ("resources", "resources/list", ForwardedResource),
    "resourceTemplates": ("resources", "resources/templates/list", ForwardedResource),
}


@dataclasses.dataclass
class _OnLoop:
    links: Links
    held: HeldQuestions = dataclasses.field(default_factory=HeldQuestions)
    replicas: int = 0


class Mirror:
    """One server in one module. Each event loop that serves the module has connections of its own."""

    def __init__(self, module: Module, server: Server, prefix: str = "") -> None:
        self.capabilities: Json = {}
        self._module, self._server, self._prefix = module, server, prefix
        self._number = next(_numbers)
        self._instructions: str | None = None
        self._loops: dict[asyncio.AbstractEventLoop, _OnLoop] = {}
        self._shown: dict[str, dict[str, tuple[Json, Entry | None]]] = {key: {} for key in _LISTS}
        self._linked: dict[str, Entry | None] = {}
        self._told: set[Any] = set()
        self._loader = Loader(
            self._load, f"listing of server {server.name!r}", server.wait, 2 * START_SECONDS
        )
        module.catalog.add_hooks([self._loader], [self._running], [lambda: self._instructions])

    async def forward(
        self, ctx: Context, params: Json, mirrored: Mapping[str, str], as_task: bool = False
    ) -> Json:
        """The server's result for this call."""
        here = self._here()
        result = await Forwarding(self._server, here.links, here.held, ctx).result(params, mirrored, as_task)
        for block in result.get("content") or ():
            if block.get("type") == "resource_link":
                self._link(block.get("uri"), block.get("mimeType"))
        return result

    async def complete(self, params: Json, caller: Caller | None) -> Json:
        """The server's suggestions."""
        link = self._here().links.outside_a_call(owner_of(caller))
        try:
            return dict((await link.request("completion/complete", params))["completion"])
        except MCPError as error:
            raise ToolError(error.message) from None

    async def subscribe(self, uri: str, subscriber: Subscriber, caller: Caller | None) -> None:
        """Tell the subscriber of the resource's updates."""
        try:
            await self._here().links.outside_a_call(owner_of(caller)).subscribe(uri, subscriber)
        except ToolError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None

    def _here(self) -> _OnLoop:
        if (here := self._loops.get(asyncio.get_running_loop())) is None:
            raise ToolError(f"The server {self._server.name!r} is not available: the app is not running.")
        return here

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        here = self._loops.setdefault(loop, _OnLoop(Links(self._server, self._changed)))
        here.replicas += 1
        # Now, so that a worker knows the tools of the tasks that are waiting.
        self._changed("")
        try:
            yield
        finally:
            here.replicas -= 1
            if not here.replicas:
                del self._loops[loop]
                await here.held.close()
                await here.links.close()

    def _changed(self, kind: str) -> None:
        if asyncio.get_running_loop() in self._loops:
            self._told.add(kind)
            self._loader.reload()
            self._loader.start()

    async def _load(self) -> None:
        link, told, self._told = self._here().links.shared, self._told, set()
        try:
            session = await link.session()
            wanted = [key for key, (capability, *_) in _LISTS.items() if capability in session.capabilities]
            found = await asyncio.gather(*(self._list(link, key) for key in wanted), return_exceptions=True)
        except ToolError:
            return  # The link has logged why. It tries again, and says when it has succeeded.
        if found and all(isinstance(each, MCPError) for each in found) and self._server.url and not link.busy:
            # Another server may be at that URL now, of the other era.
            session.closed.set()
        if session.capabilities != self.capabilities:
            self.capabilities = session.capabilities
            for key in _LISTS:
                self._show(key, [])
        self._instructions = session.instructions
        for key, listings in zip(wanted, found, strict=True):
            if isinstance(listings, BaseException):
                logger.warning("The server %r did not list its %s: %s", self._server.name, key, listings)
            elif self._show(key, listings):
                told.discard(_LISTS[key][0])
        # A client may depend on more of an entry than its listing.
        for kind in told - {""}:
            self._module.catalog.announce(kind)

    async def _list(self, link: Link, key: str) -> list[Json]:
        listings, params = list[Json](), Json()
        for _ in range(MAX_PAGES):
            try:
                page = await link.request(_LISTS[key][1], params)
            except MCPError as error:
                if error.code != types.METHOD_NOT_FOUND:
                    raise
                return []
            listings += [listing for listing in page.get(key) or () if isinstance(listing, dict)]
            if len(listings) > MAX_ENTRIES:
                break
            if not page.get("nextCursor"):
                return [each for each in listings if key != "tools" or self._server.serves(each.get("name"))]
            params = {"cursor": page["nextCursor"]}
        raise ToolError(f"The list has over {MAX_ENTRIES} entries or {MAX_PAGES} pages.")

    def _show(self, key: str, listings: list[Json]) -> bool:
        """Add, replace and remove entries. Returns whether anything has changed."""
        shown = self._shown[key]
        now = {str(each.get("uri") or each.get("uriTemplate") or each.get("name")): each for each in listings}
        gone = [name for name, (listing, _) in shown.items() if now.get(name) != listing]
        for name in gone:
            self._remove(shown.pop(name)[1])
        new = [name for name in now if name not in shown]
        for name in new:
            self._remove(self._linked.pop(name, None))
            shown[name] = now[name], self._add(key, now[name], name)
        if key == "resources" or "resources" not in self.capabilities:
            # A server need not list the page of a view.
            for listing, _ in self._shown["tools"].values():
                if isinstance(meta := listing.get("_meta"), dict) and isinstance(meta.get("ui"), dict):
                    self._link(meta["ui"].get("resourceUri"), VIEW_MIME_TYPE)
        return bool(gone or new)

    def _link(self, uri: Any, mime_type: Any) -> None:
        """Serve a resource that the server has pointed to, though it is in no list."""
        if isinstance(uri, str) and uri not in self._linked and not self._module.catalog.find_resource(uri):
            if len(self._linked) >= MAX_LINKED:
                self._remove(self._linked.pop(next(iter(self._linked))))
            listing = {"uri": uri, "name": "linked", "mimeType": mime_type}
            self._linked[uri] = self._add("resources", listing, uri, listed=False)

    def _add(self, key: str, listing: Json, name: str, listed: bool = True) -> Entry | None:
        _, method, kind = _LISTS[key]
        try:
            entry = kind(self, listing, self._prefix)
            # The SDK would refuse every client's whole list for this one entry.
            validate_server_result(method, LATEST_HANDSHAKE_VERSION, {key: [entry.listing(modern=False)]})
            entry.listed, entry.source_number = listed, self._number
            self._module.catalog.add(entry)
        except (DefinitionError, AttributeError, KeyError, TypeError, ValueError) as error:
            logger.warning("%r of the server %r is left out: %s", name, self._server.name, error)
            return None
        return entry

    def _remove(self, entry: Entry | None) -> None:
        if entry is not None:
            # The author may have removed it already.
            with contextlib.suppress(DefinitionError):
                remove = getattr(self._module, f"remove_{entry.kind}")
                remove(entry.uri if isinstance(entry, Resource) else entry.name)
