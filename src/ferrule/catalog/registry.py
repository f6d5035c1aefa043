"""Everything that a module serves, kept in step with the modules that it includes."""

import difflib
import logging
import re
import threading
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote

from ferrule.catalog.entry import Entry, Policy
from ferrule.catalog.loader import Loader, run_due
from ferrule.catalog.prompt import Prompt
from ferrule.catalog.resource import Resource, ViewResource
from ferrule.catalog.tool import Tool
from ferrule.catalog.view import VIEW_MIME_TYPE
from ferrule.errors import DefinitionError

if TYPE_CHECKING:
    from ferrule.catalog.edits import Edit

logger = logging.getLogger("ferrule.catalog")

E = TypeVar("E")
ListName = Literal["tools", "resources", "prompts"]
Lifespan = Callable[[], AbstractAsyncContextManager[object]]

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_LISTS: dict[str, ListName] = {"tool": "tools", "resource": "resources", "prompt": "prompts"}

# One for all catalogues, because a change spans every module above it. Readers never take it.
_changing = threading.RLock()


class Table(Mapping[str, E]):
    """Entries in the order of their arrival. A loop sees a snapshot, since other threads may change them."""

    def __init__(self) -> None:
        self._entries: dict[str, E] = {}

    def __getitem__(self, key: str) -> E:
        return self._entries[key]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries.copy())

    def values(self) -> ValuesView[E]:
        """A snapshot of the entries."""
        return self._entries.copy().values()

    def items(self) -> ItemsView[str, E]:
        """A snapshot of the keys and entries."""
        return self._entries.copy().items()

    def put(self, key: str, entry: E) -> None:
        """Add an entry under a key that is free."""
        self._entries[key] = entry

    def drop(self, key: str) -> None:
        """Remove the entry under a key."""
        del self._entries[key]


class ResourceTable(Table[Resource]):
    """Resources with a fixed URI, found with or without percent-encoding, on which clients differ."""

    def __init__(self) -> None:
        super().__init__()
        self._by_encoded: dict[str, list[Resource]] = {}

    def put(self, key: str, entry: Resource) -> None:
        """Add and index a resource."""
        super().put(key, entry)
        self._by_encoded[_encoded(key)] = [*self._by_encoded.get(_encoded(key), ()), entry]

    def drop(self, key: str) -> None:
        """Remove a resource, from the index too."""
        super().drop(key)
        _unindex(self._by_encoded, _encoded(key), key)

    def matches(self, uri: str) -> list[Resource]:
        """The resources at this URI, the one that is spelt the same first."""
        return sorted(self._by_encoded.get(_encoded(uri), ()), key=lambda entry: entry.uri != uri)


class TemplateTable(Table[Resource]):
    """Indexed by the text before the first variable, so only templates that start like a URI are tried."""

    def __init__(self) -> None:
        super().__init__()
        self._by_start: dict[str, list[Resource]] = {}
        self._lengths: list[int] = []

    def put(self, key: str, entry: Resource) -> None:
        """Add and index a template."""
        super().put(key, entry)
        start = _literal_start(key)
        entries = [*self._by_start.get(start, ()), entry]
        self._by_start[start] = sorted(entries, key=lambda item: -len(re.sub(r"\{.*?\}", "", item.uri)))
        self._lengths = sorted({*self._lengths, len(start)}, reverse=True)

    def drop(self, key: str) -> None:
        """Remove a template, from the index too."""
        super().drop(key)
        _unindex(self._by_start, _literal_start(key), key)

    def matches(self, uri: str) -> Iterator[tuple[Resource, dict[str, Any]]]:
        """The templates that match, with their values. The one with the most literal text is first."""
        for length in self._lengths:
            for entry in self._by_start.get(uri[:length], ()):
                if entry.template and (values := entry.template.match(uri)) is not None:
                    yield entry, values


class _Placement(NamedTuple):
    """An entry as one catalogue holds it, with that catalogue's prefix and policy applied."""

    catalog: "Catalog"
    entry: Entry


class Catalog:
    """A module's entries, those of the modules that it includes among them."""

    def __init__(self, policy: Policy | None = None) -> None:
        self.tools: Table[Tool] = Table()
        self.prompts: Table[Prompt] = Table()
        self.resources = ResourceTable()
        self.templates = TemplateTable()
        self.revision = 0
        """Grows with every change."""
        self.watchers: list[Callable[[ListName], None]] = []
        """Called with the name of a list that changed, in the thread that changed it."""
        self.loaders: tuple[Loader, ...] = ()
        """Those of this module and of every included one."""
        self._lifespans: tuple[Lifespan, ...] = ()
        self._instructions: tuple[Callable[[], str | None], ...] = ()
        self._policy = policy or Policy()
        self._parents: list[tuple[Catalog, str]] = []
        self._views = 0
        self._edits: list[Edit] = []

    @property
    def has_views(self) -> bool:
        """Whether any entry has a view."""
        return self._views > 0

    def entries(self) -> list[Entry]:
        """A snapshot of every entry."""
        tables: tuple[Table[Any], ...] = (self.tools, self.resources, self.templates, self.prompts)
        return [entry for table in tables for entry in table.values()]

    def find_resource(
        self, uri: str, shown: Callable[[Entry], bool] = lambda entry: True
    ) -> tuple[Resource, dict[str, Any]] | None:
        """The resource that serves a URI, with the decoded values of its template.

        An entry for which `shown` is false is passed over, as if it were not declared.
        """
        if resource := next(filter(shown, self.resources.matches(uri)), None):
            return resource, {}
        return next((found for found in self.templates.matches(uri) if shown(found[0])), None)

    async def load(self, until: Callable[[], object] | None = None) -> None:
        """Run the loaders that are due. It never raises, and never waits past a loader's `wait`.

        A lookup passes `until`, which says whether its entry is there, so that it waits for no other module.
        """
        await run_due(self.loaders, until)

    def lifespans(self) -> list[Lifespan]:
        """What to enter at start-up, in order, for this module and every included one."""
        return [*self._lifespans, *(loader.lifespan for loader in self.loaders)]

    def add(self, entry: Entry) -> None:
        """Add an entry here and in every catalogue that includes this one."""
        with _changing:
            added = _add_all(self._placements(entry))
        _notify(added)

    def instructions(self, own: str | None) -> str | None:
        """The app's own instructions, then those that its sources have now."""
        return "\n\n".join(filter(None, (own, *(give() for give in self._instructions)))) or own

    def add_hooks(
        self,
        loaders: Iterable[Loader] = (),
        lifespans: Iterable[Lifespan] = (),
        instructions: Iterable[Callable[[], str | None]] = (),
    ) -> None:
        """Add these here and in every catalogue that includes this one, each once."""
        with _changing:
            for catalog in self._with_ancestors():
                catalog.loaders = tuple(dict.fromkeys((*catalog.loaders, *loaders)))
                catalog._lifespans = tuple(dict.fromkeys((*catalog._lifespans, *lifespans)))
                catalog._instructions = tuple(dict.fromkeys((*catalog._instructions, *instructions)))
                catalog.revision += 1

    def include(self, child: "Catalog", prefix: str) -> None:
        """Hold what `child` has, now and later, with `prefix` before each name."""
        with _changing:
            if child in self._with_ancestors():
                raise DefinitionError(
                    "include", "a module would contain itself", "Include in one direction only"
                )
            declared = [entry for entry in child.entries() if not isinstance(entry, ViewResource)]
            added = _add_all([place for entry in declared for place in self._placements(entry, prefix)])
            child._parents.append((self, prefix))
            self.add_hooks(child.loaders, child._lifespans, child._instructions)
        _notify(added)

    def remove(self, kind: str, key: str, entry: Entry | None) -> None:
        """Remove what was found under `key`, here and in every catalogue that includes this one."""
        with _changing:
            if entry is None or isinstance(entry, ViewResource):
                raise DefinitionError(
                    f"{kind} {key!r}", "there is none to remove", "Give it as a list shows it"
                )
            removed = [place for place in self._placements_of_held(entry) if place.catalog._drop(place.entry)]
        _notify(removed)

    def edit(self, edit: "Edit") -> None:
        """Change a tool, now if it is here, and whenever it is added."""
        with _changing:
            edit.tool = self.current_name(edit.tool)
            changes = []
            if (tool := self.tools.get(edit.tool)) is not None:
                changes = self._replace(tool, edit.apply(tool))
            elif not _NAME.fullmatch(edit.tool):
                fix = "Give the name that `ferrule list` shows, where other characters have become '_'"
                raise DefinitionError(edit.subject, "no tool can have that name", fix)
            elif not self.loaders:
                close = difflib.get_close_matches(edit.tool, self.tools, 3)
                fix = f"Did you mean {' or '.join(close)}" if close else "Declare or include it first"
                raise DefinitionError(edit.subject, "there is no such tool", fix)
            for loader in self.loaders if tool is None else ():
                loader.after_success[self] = self._report_unused_edits
            self._edits.append(edit)
        _notify(changes)

    def current_name(self, name: str) -> str:
        """The name that a tool has here after its edits. A name that is in use stays."""
        if name not in self.tools:
            for edit in self._edits:
                name = edit.new_name if edit.tool == name else name
        return name

    def touch(self) -> None:
        """Note a change that no list shows."""
        with _changing:
            for catalog in self._with_ancestors():
                catalog.revision += 1

    def announce(self, changed: ListName) -> None:
        """Have clients told that a list has changed, though it shows the same."""
        for catalog in self._with_ancestors():
            for watcher in tuple(catalog.watchers):
                watcher(changed)

    def _with_ancestors(self) -> list["Catalog"]:
        return [self, *(catalog for parent, _ in self._parents for catalog in parent._with_ancestors())]

    def _placements(self, entry: Entry, prefix: str = "") -> list[_Placement]:
        entry = entry.within(self._policy, prefix)
        for edit in self._edits:
            if edit.tool == entry.name and isinstance(entry, Tool):
                entry = edit.apply_or_refuse(entry)
        return self._placements_of_held(entry)

    def _replace(self, old: Tool, new: Tool) -> list[_Placement]:
        """Wherever the old one is held, and nowhere else: a module above may have removed it."""
        places = self._placements_of_held(old)
        for catalog, entry in places if new.name != old.name else ():
            if catalog is not self and any(edit.new_name == entry.name for edit in catalog._edits):
                problem = "a module that includes this one has edited it under that name"
                raise DefinitionError(f"tool {old.name!r}", problem, "Rename it before that edit")
        removed = [place for place in places if place.catalog._drop(place.entry)]
        holders = {place.catalog for place in removed}
        try:
            return removed + _add_all([p for p in self._placements_of_held(new) if p.catalog in holders])
        except DefinitionError:
            _add_all(removed)
            raise

    def _report_unused_edits(self) -> None:
        if all(loader.has_succeeded for loader in self.loaders):
            for edit in self._edits:
                if not edit.applied:
                    problem = f"The {edit.subject} changes nothing: no loader has listed that name."
                    if close := difflib.get_close_matches(edit.tool, self.tools, 3):
                        logger.error("%s Did you mean %s?", problem, " or ".join(close))
                    else:
                        logger.warning("%s", problem)

    def _placements_of_held(self, entry: Entry) -> list[_Placement]:
        own = [_Placement(self, entry)]
        if isinstance(entry, Tool | Resource) and entry.view is not None:
            own.insert(0, _Placement(self, ViewResource(entry, entry.view)))
        return own + [
            place for parent, prefix in self._parents for place in parent._placements(entry, prefix)
        ]

    def _table_and_key(self, entry: Entry) -> tuple[Table[Any], str]:
        if isinstance(entry, Resource):
            return self.templates if entry.template else self.resources, entry.uri
        return self.tools if isinstance(entry, Tool) else self.prompts, entry.name

    def _drop(self, entry: Entry) -> bool:
        table, key = self._table_and_key(entry)
        # A module above may have removed it already, and put one of its own there.
        if key not in table or table[key].origin is not entry.origin:
            return False
        table.drop(key)
        self._views -= _is_view(entry)
        self.revision += 1
        return True


def _add_all(placements: list[_Placement]) -> list[_Placement]:
    """Add all of them, or none."""
    taken = set()
    for catalog, entry in reversed(placements):
        table, key = catalog._table_and_key(entry)
        subject = f"{entry.kind} {key!r}"
        if entry.kind != "resource" and not _NAME.fullmatch(key):
            fix = "Pass name= with 1 to 64 letters, digits, '_', '-' or '.', counting any prefix"
            raise DefinitionError(subject, "clients refuse that name", fix)
        if key in table or (id(table), key) in taken:
            other = "URI" if entry.kind == "resource" else "name, or include its module with a prefix"
            raise DefinitionError(
                subject, "it is declared twice", f"Remove the first, or give it another {other}"
            )
        taken.add((id(table), key))
    for catalog, entry in placements:
        table, key = catalog._table_and_key(entry)
        table.put(key, entry)
        catalog._views += _is_view(entry)
        catalog.revision += 1
    return placements


def _is_view(entry: Entry) -> bool:
    return isinstance(entry, Resource) and entry.mime_type == VIEW_MIME_TYPE


def _notify(changes: list[_Placement]) -> None:
    for catalog, changed in dict.fromkeys((catalog, _LISTS[entry.kind]) for catalog, entry in changes):
        for watcher in tuple(catalog.watchers):
            watcher(changed)


def _unindex(index: dict[str, list[Resource]], key: str, uri: str) -> None:
    if rest := [entry for entry in index[key] if entry.uri != uri]:
        index[key] = rest
    else:
        del index[key]


def _encoded(uri: str) -> str:
    return quote(uri, safe=":/?#[]@!$&'()*+,;=%", errors="replace")


def _literal_start(template: str) -> str:
    return re.split(r"[^\w.~:/@+=-]", template, maxsplit=1, flags=re.ASCII)[0]
