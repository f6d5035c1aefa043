"""Reads an OpenAPI document, and follows its references."""

import codecs
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ferrule.errors import DefinitionError

MAX_BYTES = 256 * 2**20
FETCH_SECONDS = 30

Node = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any]


class Flaw(Exception):
    """A part of the document cannot be used. It costs no more than the operations that need it."""


class Document:
    """A document of any version. `headers` go with the request for one that is given by its URL."""

    def __init__(self, source: Source, headers: Mapping[str, str] | None = None) -> None:
        self.url = ""
        self._file: Path | None = None
        self._others: dict[Path, Any] = {}
        self.subject = "OpenAPI document"
        root: Any = source
        try:
            if isinstance(source, str) and source.strip().lower().startswith(("http://", "https://")):
                self.subject += f" {source.partition('?')[0].rpartition('@')[2]}"
                root = self._fetch(source.strip(), headers)
            elif not isinstance(source, Mapping):
                self._file = Path(source).expanduser().resolve()
                self.subject += f" {self._file}"
                root = _read(self._file)
        except (OSError, ValueError, RecursionError) as error:
            fix = "Give the path or URL of a JSON or YAML file, or a dict"
            raise DefinitionError(self.subject, f"it cannot be read ({error})", fix) from None
        if not isinstance(root, Mapping) or not ("openapi" in root or "swagger" in root):
            fix = "Give OpenAPI 3.0 or 3.1, or Swagger 2.0"
            raise DefinitionError(self.subject, "it has neither an `openapi` nor a `swagger` key", fix)
        self.root: Node = dict(root)
        self.is_swagger = "openapi" not in root
        self.title = " ".join(str(mapping(root.get("info")).get("title") or "").split()) or "api"

    def target(self, reference: str, depth: int = 8) -> Any:
        """What a `$ref` points to, in this document or in a file under its folder."""
        place, _, pointer = reference.partition("#")
        node: Any = self._other(place) if place else self.root
        if pointer and not pointer.startswith("/"):
            raise Flaw(f"{reference} is an anchor, not a path")
        for part in unquote(pointer).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if depth and isinstance(onward := mapping(node).get("$ref"), str) and key not in node:
                # A whole section, such as the schemas, may be in another file.
                node = self.target(onward, depth - 1)
            try:
                by_number = isinstance(node, list) or key not in node
                node = node[int(key) if by_number else key]
            except (LookupError, ValueError, TypeError):
                raise Flaw(f"{reference} leads nowhere") from None
        return node

    def resolved(self, node: Any) -> Node:
        """The object itself, or the one at the end of its references, with the keys beside them."""
        for _ in range(32):
            if not isinstance(node, dict):
                raise Flaw(f"{node!r:.60} stands where an object should")
            if not isinstance(node.get("$ref"), str):
                return node
            target, beside = self.target(node["$ref"]), {k: v for k, v in node.items() if k != "$ref"}
            node = target | beside if beside and isinstance(target, dict) else target
        raise Flaw("its references form a circle")

    def _other(self, place: str) -> Any:
        if self._file is None or "://" in place or place.startswith(("//", "\\\\")):
            raise Flaw(f"{place} is outside the document, and is not fetched")
        file = (self._file.parent / unquote(place)).resolve()
        if file == self._file:
            return self.root
        if not file.is_relative_to(self._file.parent):
            raise Flaw(f"{place} is outside the document's folder, and is not read")
        if file not in self._others:
            try:
                self._others[file] = _read(file)
            except (OSError, ValueError) as error:
                raise Flaw(f"{place} cannot be read ({error})") from None
            _rebase(self._others[file], file)
        return self._others[file]

    def _fetch(self, url: str, headers: Mapping[str, str] | None) -> Any:
        import httpx2

        data = bytearray()
        try:
            with httpx2.stream(
                "GET", url, headers=headers, follow_redirects=not headers, timeout=FETCH_SECONDS
            ) as response:
                if not response.is_success:
                    raise ValueError(f"HTTP {response.status_code}")
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > MAX_BYTES:
                        break
                self.url = str(response.url)
        except httpx2.HTTPError as error:
            raise ValueError(str(error) or type(error).__name__) from None
        return _parse(bytes(data))


def mapping(value: Any) -> Node:
    """The value if it is an object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def sequence(value: Any) -> list[Any]:
    """The value if it is a list, or else an empty one."""
    return value if isinstance(value, list) else []


def _read(file: Path) -> Any:
    with file.open("rb") as stream:
        return _parse(stream.read(min(file.stat().st_size or MAX_BYTES, MAX_BYTES) + 1))


def _parse(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 2**20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError:
        from ferrule.sources.openapi.yaml_reader import read_yaml

        return read_yaml(text)


def _rebase(node: Any, file: Path) -> None:
    """Make the references in another file independent of where they stand."""
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str) and "://" not in reference:
        place, _, pointer = reference.partition("#")
        node["$ref"] = f"{quote(str(file.parent / unquote(place) if place else file))}#{pointer}"
    for child in node.values() if isinstance(node, dict) else sequence(node):
        _rebase(child, file)
