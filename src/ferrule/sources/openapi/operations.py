"""The operations of a document: which there are, what each is called, and how users choose among them."""

import dataclasses
import fnmatch
import logging
import re
from collections.abc import Callable, Iterable, Iterator

from ferrule.catalog.tool import fitted_name
from ferrule.errors import DefinitionError
from ferrule.sources.openapi.document import Document, Flaw, Node, mapping, sequence

logger = logging.getLogger("ferrule.sources")

READS = ("GET", "HEAD", "OPTIONS", "TRACE", "QUERY")
METHODS = (*READS, "POST", "PUT", "PATCH", "DELETE")


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """What a function in `include`, `exclude` or `confirm` is given."""

    name: str
    """The tool's."""
    method: str
    """In capitals."""
    path: str
    tags: tuple[str, ...]
    definition: Node = dataclasses.field(repr=False)
    """The operation's object in the document."""
    path_item: Node = dataclasses.field(repr=False)


Selector = str | Callable[[Operation], object]
Selection = Selector | Iterable[Selector]


def operations_of(document: Document) -> list[Operation]:
    """Every operation, with a legal name of its own. No name depends on which of them are chosen."""
    found = list(_unnamed(document))
    taken: set[str] = set()
    names: dict[Operation, str] = {}
    # An id that is legal as it stands is never lost to one that had to be changed.
    for operation in sorted(found, key=lambda each: each.name != each.definition.get("operationId")):
        name, number = operation.name, 1
        while name in taken:
            number += 1
            name = fitted_name(f"{operation.name}_{number}")
        taken.add(name)
        names[operation] = name
    return [dataclasses.replace(operation, name=names[operation]) for operation in found]


def select(selection: Selection, among: list[Operation], option: str, what: str) -> set[Operation]:
    """The operations that any selector matches. Text that matches none is taken for a mistake."""
    chosen: set[Operation] = set()
    for selector in [selection] if isinstance(selection, str) or callable(selection) else selection:
        fix = 'Give a name, a tag, a method, a path such as "/pets/*", "GET /pets/*", or a function'
        if callable(selector):
            chosen.update(filter(selector, among))
        elif not isinstance(selector, str):
            raise DefinitionError(option, f"it holds a {type(selector).__name__}", fix)
        elif matched := _matching(selector.strip(), among, option):
            chosen.update(matched)
        elif selector.strip().upper() not in METHODS:
            raise DefinitionError(option, f"{selector!r} matches no {what}", fix)
    return chosen


def _matching(selector: str, among: list[Operation], option: str) -> set[Operation]:
    """A word such as `Options` or `query` can be a method, a tag or a name. In capitals it is the method."""
    by_method = {operation for operation in among if operation.method == selector.upper()}
    others = {operation for operation in among if selector not in METHODS and _matches(selector, operation)}
    if by_method and not others <= by_method:
        fix = f'Write "{selector.upper()}" for the method, "tag:{selector}" for the tag, or the path'
        raise DefinitionError(option, f"{selector!r} is both a method and a name or tag", fix)
    return by_method or others


def _matches(selector: str, operation: Operation) -> bool:
    first, _, rest = selector.partition(" ")
    if first.upper() in METHODS and rest.strip().startswith("/"):
        return first.upper() == operation.method and _matches(rest.strip(), operation)
    texts: Iterable[str] = (operation.name, str(operation.definition.get("operationId", "")), *operation.tags)
    if selector.startswith("/"):
        texts = [operation.path]
    elif selector.lower().startswith("tag:"):
        selector, texts = selector[4:].strip(), operation.tags
    pattern = selector.casefold().replace("[", "[[]")
    return any(fnmatch.fnmatchcase(text.casefold(), pattern) for text in texts)


def _unnamed(document: Document) -> Iterator[Operation]:
    try:
        paths = document.resolved(mapping(document.root.get("paths")))
    except Flaw as flaw:
        raise DefinitionError(document.subject, str(flaw), "Bundle it into one file") from None
    for path, given in paths.items():
        if str(path).startswith("x-"):
            continue
        try:
            item = document.resolved(given or {})
        except Flaw as flaw:
            logger.warning("%s: %s is left out, since %s.", document.subject, path, flaw)
            continue
        for key, value in item.items():
            if (method := str(key).upper()) not in METHODS:
                continue
            try:
                definition = document.resolved(value)
            except Flaw as flaw:
                logger.warning("%s: %s %s is left out, since %s.", document.subject, method, path, flaw)
                continue
            name = _legal(str(definition.get("operationId") or "")) or _legal(f"{method.lower()} {path}")
            tags = tuple(map(str, sequence(definition.get("tags"))))
            yield Operation(fitted_name(name), method, str(path), tags, definition, item)


def _legal(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9_-]+", name))
