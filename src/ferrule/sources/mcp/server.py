"""Where an upstream server is, and how to reach it."""

import dataclasses
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import PurePath
from typing import TypedDict
from urllib.parse import urlsplit

from ferrule.catalog.entry import check_options
from ferrule.errors import DefinitionError
from ferrule.runs.context import Context

Target = str | Sequence[str | os.PathLike[str]]
Computed = Callable[[Context], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class ServerOptions(TypedDict, total=False):
    """The options of `Module.from_server`."""

    headers: Mapping[str, str] | Computed | None
    list_headers: Mapping[str, str] | None
    env: Mapping[str, str] | None
    cwd: str | os.PathLike[str] | None
    per_caller: bool
    max_sessions: int
    wait: float


@dataclasses.dataclass(frozen=True, repr=False)
class Server:
    """It has a `url` or a `command`. Only `name` may be shown: the rest can hold secrets."""

    name: str
    url: str
    command: Sequence[str]
    headers: Mapping[str, str]
    """For each request that is not a caller's own, and for all of them if nothing is `computed`."""
    computed: Computed | None
    env: Mapping[str, str]
    cwd: str | None
    per_caller: bool
    max_sessions: int
    wait: float
    only_tools: Sequence[str] | None = None
    disabled_tools: Sequence[str] = ()

    @classmethod
    def of(cls, target: Target, name: str | None, options: ServerOptions) -> "Server":
        """Check what the author gave, or raise `DefinitionError`."""
        subject = f"server {name!r}" if name else "from_server"
        check_options(options, ServerOptions, subject)
        url = target.strip() if isinstance(target, str) else ""
        command = [os.fspath(word) for word in target] if isinstance(target, list | tuple) else []
        if not (re.fullmatch(r"https?://[^\s/?#]+\S*", url, re.IGNORECASE) or (command and command[0])):
            fix = 'Give an http or https URL, or a list of words such as ["uvx", "mcp-server-git"]'
            raise DefinitionError(subject, "that is neither a URL nor a command", fix)
        for option in ("env", "cwd") if url else ("headers", "list_headers"):
            if options.get(option):
                raise DefinitionError(
                    subject, f"a {'URL' if url else 'command'} takes no {option}", "Remove it"
                )
        given = options.get("headers") or {}
        computed, fixed = (given, options.get("list_headers") or {}) if callable(given) else (None, given)
        if options.get("list_headers") and computed is None:
            raise DefinitionError(subject, "list_headers is for headers that are computed", "Use headers=")
        env, cwd = dict(options.get("env") or {}), options.get("cwd")
        if unusable := [key for key, value in env.items() if not isinstance(value, str)]:
            raise DefinitionError(subject, f"the value of {unusable[0]} is not text", "Give a string")
        if (limit := options.get("max_sessions", 1000 if url else 50)) < 1:
            raise DefinitionError(subject, f"max_sessions is {limit!r}", "Give a whole number above zero")
        return cls(
            name or (urlsplit(url).hostname if url else PurePath(command[0]).stem) or "server",
            url,
            command,
            _checked(fixed, subject),
            computed,
            env,
            os.fspath(cwd) if cwd else None,
            options.get("per_caller", bool(url)),
            limit,
            options.get("wait", 5),
        )

    def serves(self, tool: object) -> bool:
        """Whether the configuration leaves this tool on, by the server's own name for it."""
        disabled = str(tool).lower() in map(str.lower, self.disabled_tools)
        return not disabled and (self.only_tools is None or tool in self.only_tools)

    async def headers_for(self, ctx: Context) -> Mapping[str, str]:
        """The headers of one call."""
        if self.computed is None:
            return self.headers
        headers = self.computed(ctx)
        return _checked(await headers if inspect.isawaitable(headers) else headers, f"server {self.name!r}")


def _checked(headers: Mapping[str, str], subject: str) -> dict[str, str]:
    for name, value in headers.items():
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise DefinitionError(subject, f"the header {name!r} is not one line of ASCII", "Correct it")
        if not _HEADER_NAME.fullmatch(name.strip()):
            raise DefinitionError(subject, f"{name!r} cannot be the name of a header", "Correct it")
    return {name.strip(): value.strip() for name, value in headers.items()}
