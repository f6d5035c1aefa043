"""Reads the servers of a client's configuration file, such as `mcp.json`."""

import dataclasses
import functools
import io
import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from ferrule.errors import DefinitionError, SettingsError
from ferrule.settings.variables import env_file_text
from ferrule.sources import jsonc
from ferrule.sources.mcp.entries import legal_name
from ferrule.sources.mcp.server import Server, ServerOptions

logger = logging.getLogger("ferrule.sources")

MAX_BYTES = 64 * 1024 * 1024

_VARIABLE = re.compile(r"\$\{([^{}]+?)(?::-([^{}]*))?\}")


class _Unusable(Exception):
    """What is wrong with one server's entry."""


def read_servers(file: Path) -> list[tuple[Server, str]]:
    """Each server that can be used, with the prefix of its names. A flaw in one costs only that one."""
    subject = str(file)
    try:
        document = jsonc.loads(_text(file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DefinitionError(subject, f"it is not JSON ({error})", "Correct it") from None
    document = _mapping(document)
    # VS Code's settings have the same under "mcp".
    section = {"servers": document.get("mcp.servers"), **_mapping(document.get("mcp")), **document}
    entries = {**_mapping(section["servers"]), **_mapping(section.get("mcpServers"))}
    reader = _Reader(file, section.get("inputs"))
    entries = {name: entry for name, entry in entries.items() if not reader.starts_this_file(_mapping(entry))}
    servers, problems = [], []
    for name, entry in entries.items():
        try:
            if _switch(_mapping(entry), "disabled", False) or not _switch(_mapping(entry), "enabled", True):
                continue
            prefix = f"{legal_name(name.strip())}_" if len(entries) > 1 else ""
            servers.append((reader.server(name.strip(), _mapping(entry)), prefix))
        except (_Unusable, DefinitionError, SettingsError) as error:
            problems.append(f"{name!r} is left out: {str(error).rstrip('.')}")
    if not servers:
        problem = "; ".join(problems) or "it names no server that is enabled"
        raise DefinitionError(
            subject, problem, 'List servers under "mcpServers", each with a "command" or a "url"'
        )
    for problem in problems:
        logger.warning("%s: %s.", subject, problem)
    return servers


class _Reader:
    def __init__(self, file: Path, inputs: Any) -> None:
        self._file = file
        self._folder = folder = file.parents[1] if file.parent.name in (".vscode", ".cursor") else file.parent
        self._environment = {**_env_file(folder / ".env"), **_env_file(file.parent / ".env"), **os.environ}
        given = map(_mapping, inputs if isinstance(inputs, list) else ())
        self._defaults = {str(each.get("id")): each.get("default") for each in given}
        self._known = {
            "workspaceFolder": str(folder),
            "workspaceFolderBasename": folder.name,
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def starts_this_file(self, entry: Mapping[str, Any]) -> bool:
        """Whether the entry is `ferrule run` of this very file, which would start itself without end."""
        try:
            words = self._command(entry)
        except (_Unusable, SettingsError):
            return False
        folder = self._folder / str(entry.get("cwd") or "")
        return "run" in words and any(
            os.path.realpath(folder / w) == os.path.realpath(self._file) for w in words
        )

    def server(self, name: str, entry: Mapping[str, Any]) -> Server:
        disabled = [tool for key in ("disabledTools", "excludeTools") for tool in _names(entry, key) or ()]
        # GitHub Copilot lists them under "tools", where other clients keep an object of settings.
        only = _names(entry, "tools" if isinstance(entry.get("tools"), list) else "includeTools")
        return dataclasses.replace(
            self._with_all_tools(name, entry),
            only_tools=None if only and "*" in only else only,
            disabled_tools=disabled,
        )

    def _with_all_tools(self, name: str, entry: Mapping[str, Any]) -> Server:
        if url := entry.get("url") or entry.get("serverUrl") or entry.get("httpUrl"):
            return Server.of(self._text(url), name, {"headers": self._texts(entry, "headers")})
        options: ServerOptions = {"env": self._env(entry), "cwd": self._path(entry.get("cwd") or "")}
        return Server.of(self._command(entry), name, options)

    def _env(self, entry: Mapping[str, Any]) -> dict[str, str]:
        env = self._texts(entry, "env")
        if entry.get("envFile"):
            if not (path := self._path(entry["envFile"])).is_file():
                raise _Unusable(f"its envFile {path} does not exist")
            env = _env_file(path) | env
        return env

    def _command(self, entry: Mapping[str, Any]) -> list[str]:
        given, args = entry.get("command"), entry.get("args") or []
        if not given:
            raise _Unusable('it has neither a "command" nor a "url"')
        if not isinstance(args, list):
            raise _Unusable('its "args" is not a list')
        # As in mcp-remote's `--header Authorization:${AUTH}`, a word may use the entry's own variables.
        text = functools.partial(self._text, environment=self._environment | self._env(entry))
        words = list(map(text, given)) if isinstance(given, list) else [text(given).strip()]
        program = os.path.expanduser(words[0])
        is_program = shutil.which(program) or os.path.exists(self._folder / program)
        if len(words) == 1 and " " in program and not is_program:
            # Cursor takes a whole command line here.
            try:
                words = [word.strip('"') for word in shlex.split(program, posix=os.name != "nt")]
            except ValueError as error:
                raise _Unusable(f"its command cannot be split into words ({error})") from None
        return [os.path.expanduser(words[0]), *words[1:], *map(text, args)]

    def _path(self, value: Any) -> Path:
        return self._folder / os.path.expanduser(self._text(value).strip())

    def _texts(self, entry: Mapping[str, Any], key: str) -> dict[str, str]:
        if not isinstance(given := entry.get(key) or {}, dict):
            raise _Unusable(f'its "{key}" is not an object')
        return {name.strip(): self._text(value) for name, value in given.items() if value is not None}

    def _text(self, value: Any, environment: Mapping[str, str] | None = None) -> str:
        if not isinstance(value, str):
            return json.dumps(value)
        return _VARIABLE.sub(lambda found: self._value(found, environment or self._environment), value)

    def _value(self, found: re.Match[str], environment: Mapping[str, str]) -> str:
        name, default = found[1].strip(), found[2]
        if name in self._known:
            return self._known[name]
        if name.startswith("input:"):
            # Nobody can be prompted, so the input comes from the environment.
            default = self._defaults.get(name := name.removeprefix("input:"), default)
            name = re.sub(r"\W", "_", name).upper()
        value = environment.get(name := name.removeprefix("env:"))
        if not value and default is not None:
            return str(default)
        if value is None:
            raise _Unusable(f"it needs the environment variable {name}, for {found[0]}")
        return value


def _switch(entry: Mapping[str, Any], key: str, default: bool) -> bool:
    if (value := entry.get(key)) is not None and not isinstance(value, bool):
        raise _Unusable(f'its "{key}" is not true or false, with no quotes')
    return default if value is None else value


def _names(entry: Mapping[str, Any], key: str) -> list[str] | None:
    if (names := entry.get(key)) is None:
        return None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise _Unusable(f'its "{key}" is not a list of names')
    return [name.strip() for name in names]


def _text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise DefinitionError(str(file), f"it is over {MAX_BYTES} bytes", "Give a smaller file")
        data = file.read_bytes()
        # Windows PowerShell writes UTF-16.
        return data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        raise DefinitionError(
            str(file), f"it cannot be read ({error})", "Give a JSON file in UTF-8"
        ) from None


def _env_file(path: Path) -> dict[str, str]:
    values = dotenv_values(stream=io.StringIO(env_file_text(path), newline=None)) if path.is_file() else {}
    return {name: value for name, value in values.items() if value is not None}


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
