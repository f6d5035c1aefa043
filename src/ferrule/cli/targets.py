"""What a TARGET names: a URL, an app in a file or a module, or a data file that describes one."""

import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from ferrule.app import App
    from ferrule.runtime import Runtime

_OPENAPI_VERSION = re.compile(rb"""\b(openapi|swagger)(["']\s*:\s*|\s*:\s+)["']?[23]""")
_DATA_SUFFIXES = (".json", ".jsonc", ".yaml", ".yml")


class TargetError(Exception):
    """The target does not lead to an app. An error in the app's own code is raised as it is."""


def is_url(target: str) -> bool:
    """Whether the target is an http or https URL."""
    return target.strip().lower().startswith(("http://", "https://"))


def refuse_url(target: str) -> None:
    """Raise a usage error for a URL, or for one that lacks its scheme."""
    if is_url(target):
        raise click.UsageError("This command takes the app's file or module, not a URL.")
    if re.match(r"localhost/|[\w.-]+:\d+(/|$)", target) and not Path(target).exists():
        raise click.UsageError(f"A URL starts with http:// or https://, as in http://{target}")


def split(target: str) -> tuple[Path | None, str]:
    """The absolute path of the target's file, None for a module, and its `:NAME` if it has one."""
    place, name = _place_and_name(target)
    file = Path(place).expanduser()
    return (file.absolute() if file.suffix == ".py" or file.is_file() else None), name and f":{name}"


def load_app(target: str) -> "App":
    """Import `FILE[:NAME]` or `package.module[:NAME]`. NAME defaults to `app`. Or read a data file."""
    from ferrule.app import App
    from ferrule.serving import refusing_to_serve

    refuse_url(target)
    place, name = _place_and_name(target)
    if (file := Path(place).expanduser()).suffix.lower() in _DATA_SUFFIXES and file.is_file():
        app = _app_of_data(file.absolute())
        app.file = file.absolute()
        return app
    name = name or "app"
    mistake = f'{place} calls run() when it is imported. Put that call under `if __name__ == "__main__":`.'
    with refusing_to_serve(TargetError(mistake)):
        module = _import(place)

    found = getattr(module, name, None)
    if isinstance(found, App):
        return found
    problem = f"{place} has nothing called {name!r}."
    if hasattr(module, name):
        problem = f"{name!r} in {place} is of type {type(found).__name__}, not ferrule.App."
    apps = [f"{place}:{key}" for key, value in vars(module).items() if isinstance(value, App)]
    fix = f"Did you mean {' or '.join(apps)}?" if apps else 'Add `app = App("name")` at its top level.'
    if not apps and hasattr(found, "openapi"):
        fix = f"Add `server = ferrule.App.from_fastapi({name})` after its routes, and name {place}:server."
    raise TargetError(f"{problem} {fix}")


class RuntimeFactory:
    """Makes runtimes of a target's app, which it imports once in each process that it is sent to."""

    def __init__(self, target: str) -> None:
        self._target = target

    def __call__(self, **flags: Any) -> "Runtime":
        return self._app.runtime(**flags)

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeFactory, (self._target,)

    @functools.cached_property
    def _app(self) -> "App":
        return load_app(self._target)


def _app_of_data(file: Path) -> "App":
    """The app that a JSON or YAML file describes. Each kind of file is told by a key that only it has."""
    from ferrule.app import App

    if _OPENAPI_VERSION.search(file.read_bytes().replace(b"\0", b"")):
        return App.from_openapi(file, **_api_options(file.parent / ".env"))
    if file.suffix.lower() in (".json", ".jsonc"):
        return App.from_config(file)
    raise TargetError(f"{file} is not a kind of file that can be served.")


def _api_options(env_file: Path) -> dict[str, Any]:
    """What a document cannot say: where the API is, if elsewhere, and the credentials for it."""
    from ferrule.settings.variables import Variables

    names = ("OPENAPI_BASE_URL", "OPENAPI_HEADERS")
    base_url, given = map(Variables(names, env_file).get, names)
    try:
        headers = dict(json.loads(str(given.value))) if given else {}
    except (ValueError, TypeError):
        example = '{"Authorization": "Bearer ..."}'
        raise TargetError(f"OPENAPI_HEADERS is not a JSON object, such as {example}.") from None
    return {"base_url": base_url and base_url.value, "headers": headers}


def _place_and_name(target: str) -> tuple[str, str]:
    place, _, name = target.strip().rpartition(":")
    # The colon may also be a drive's, or part of a file name.
    return (place, name) if place and (not name or name.isidentifier()) else (target.strip(), "")


def _import(place: str) -> ModuleType:
    path = Path(os.path.expanduser(place))
    if os.path.isfile(path):
        return _import_file(path.resolve())
    if place.endswith(".py") or not all(part.isidentifier() for part in place.split(".")):
        problem = "is a folder. Name the file in it" if os.path.isdir(path) else "does not exist"
        raise TargetError(f"{path.absolute()} {problem}.")
    _search_first(Path.cwd())
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise TargetError(f"There is no file or module called {place!r} in {Path.cwd()}.") from None


def _import_file(path: Path) -> ModuleType:
    """Import it under its real name where possible, so that a sibling which imports it gets the same app."""
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        parts, root = [root.name, *parts], root.parent
    _search_first(root)
    if root != path.parent and str(path.parent) not in sys.path:
        # Last, so that a package's `types.py` does not hide the standard one.
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    if parts and path.suffix == ".py" and "." not in path.stem and _leads_into(parts[0], root):
        return importlib.import_module(".".join(parts))

    # Its name is taken (`mcp.py`, `calendar.py`) or cannot be imported (`server.v2.py`).
    name = f"_ferrule_app_{path.stem.replace('.', '_')}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _leads_into(name: str, root: Path) -> bool:
    spec = None if name == "__main__" else importlib.util.find_spec(name)
    origin = Path(spec.origin).resolve() if spec and spec.origin else None
    return origin in (root / f"{name}.py", root / name / "__init__.py")


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
