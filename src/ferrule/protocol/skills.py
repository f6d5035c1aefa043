"""Agent Skills, through the SDK's extension. Their files are ordinary resources, with the usual checks."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mcp import MCPError
from mcp.extensions.skills.catalog import SkillCatalog
from mcp.extensions.skills.server import Skills
from mcp.extensions.skills.types import (
    GetSkillRequestParams,
    GetSkillResult,
    ListSkillsResult,
    ReadResourceDirectoryRequestParams,
    ReadResourceDirectoryResult,
)
from mcp_types import INVALID_PARAMS

from ferrule.caller import Caller
from ferrule.catalog import Module
from ferrule.catalog.entry import read_scopes
from ferrule.errors import DefinitionError
from ferrule.protocol.http_state import current_caller


class SkillFolders:
    """The skills of an app. To a caller who lacks a folder's scopes, its skills do not exist."""

    def __init__(self) -> None:
        self._folders: list[tuple[SkillCatalog, frozenset[str]]] = []
        self.extension = Skills(list_skills=self._list, get_skill=self._get, read_directory=self._directory)

    def add(self, module: Module, folder: Path, scopes: Iterable[str]) -> None:
        """Read a folder once, and declare its files on the module."""
        subject = f"skills in {str(folder)!r}"
        needed = read_scopes(scopes, subject)
        try:
            catalog = SkillCatalog(folder)
        except (OSError, ValueError) as error:
            problem = str(error).partition("; use SkillCatalog")[0]
            raise DefinitionError(subject, problem, "Give a folder of valid skills, with no links") from None

        def visible(caller: Caller | None) -> bool:
            return _holds(caller, needed)

        for uri, file in catalog.resources.items():
            module.resource(
                uri,
                name=file.name,
                description=file.description,
                mime_type=file.mime_type,
                scopes=needed,
                visible=visible if needed else None,
            )(_returning(catalog.files[unquote(uri.removeprefix("skill://"))]))
        self._folders.append((catalog, needed))

    def _own(self) -> Iterator[SkillCatalog]:
        return (catalog for catalog, needed in self._folders if _holds(current_caller.get(), needed))

    async def _list(self, *_: Any) -> ListSkillsResult:
        return ListSkillsResult(skills=[skill for each in self._own() for skill in each.skills.values()])

    async def _get(self, _: Any, params: GetSkillRequestParams) -> GetSkillResult:
        for catalog in self._own():
            if params.uri in catalog.skills:
                return GetSkillResult(skill=catalog.skills[params.uri])
        raise MCPError(INVALID_PARAMS, "Unknown skill. See skills/list.", {"uri": params.uri})

    async def _directory(
        self, _: Any, params: ReadResourceDirectoryRequestParams
    ) -> ReadResourceDirectoryResult:
        found = {item.uri: item for each in self._own() for item in each.directories.get(params.uri, ())}
        if not found:
            raise MCPError(INVALID_PARAMS, "Unknown directory.", {"uri": params.uri})
        return ReadResourceDirectoryResult(resources=list(found.values()))


def _holds(caller: Caller | None, scopes: frozenset[str]) -> bool:
    return scopes.issubset(caller.scopes if caller else ())


def _returning(content: str | bytes) -> Callable[[], Any]:
    async def read() -> str | bytes:
        return content

    return read
