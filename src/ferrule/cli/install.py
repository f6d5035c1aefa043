"""`ferrule install`"""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from ferrule.cli import options
from ferrule.cli.clients import CLIENTS
from ferrule.cli.failures import Failure
from ferrule.cli.targets import load_app, split
from ferrule.cli.text import print_json, printable, stdout_reserved
from ferrule.sources import jsonc

MAX_FILE_BYTES = 64 * 1024 * 1024
BOM = "\ufeff"


@click.command("install")
@click.argument("client", type=click.Choice(list(CLIENTS), case_sensitive=False), metavar="CLIENT")
@options.target
@click.option("--name", help="The server's name in the client.  [default: the app's name]")
@click.option("--project", is_flag=True, help="Write to this folder's configuration, not the user's.")
@click.option("--force", is_flag=True, help="Change an entry of that name that starts something else.")
@click.option("--dry-run", is_flag=True, help="Show the entry and its file, and write nothing.")
@options.as_json
def command(
    client: str, target: str, name: str | None, project: bool, force: bool, dry_run: bool, as_json: bool
) -> None:
    """Add an app to Claude Desktop, Claude Code, Cursor or VS Code.

    CLIENT is claude-desktop, claude-code, cursor or vscode. The entry starts the app over stdio with
    the Python that runs this command. The rest of the client's file stays as it is.

    \b
    Examples:
      ferrule install claude-desktop server.py
      ferrule install vscode server.py --project
    """
    known = CLIENTS[client]
    if not project:
        file = known.user_file()
    elif known.project_file:
        file = Path(known.project_file).absolute()
    else:
        raise click.UsageError(f"{known.title} has no configuration for a project. Leave out --project.")
    with stdout_reserved():
        app = load_app(target)
    # Clients build tool names from the server's name, and models take only these characters.
    name = name or re.sub(r"[^A-Za-z0-9_-]+", "-", app.name).strip("-") or "server"
    entry = {**({"type": "stdio"} if known.typed else {}), **_launch(target)}

    try:
        before = _read(file)
        after = _merge(before, known.section, name, entry, force)
        if after != before and not dry_run:
            _replace(file.resolve(), after)
    except (OSError, ValueError, RuntimeError) as error:
        raise Failure(f"{file} was left as it is: {_reason(error)}") from None

    if as_json:
        print_json({"file": str(file), "name": name, "entry": entry, "changed": after != before})
    elif dry_run:
        click.echo(printable(f"This would go in {file}:"), err=True)
        print_json({known.section: {name: entry}})
    elif after == before:
        click.echo(printable(f"{name} is already in {file}."))
    else:
        click.echo(printable(f"Wrote {name} to {file}.\nRestart {known.title} to use it."))


def _launch(target: str) -> dict[str, Any]:
    file, suffix = split(target)
    # -P keeps the client's working folder, which may be any project, off the import path.
    arguments = ["-P", "-m", "ferrule", "run", f"{file}{suffix}" if file else target, "--transport", "stdio"]
    # The interpreter is not resolved: behind its link lies a Python outside the virtual environment.
    entry: dict[str, Any] = {"command": os.path.abspath(sys.executable), "args": arguments}
    return entry if file else {**entry, "env": {"PYTHONPATH": os.getcwd()}}


def _read(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES >> 20} MiB.")
        return file.read_bytes().decode()
    except FileNotFoundError:
        return ""


def _merge(before: str, section: str, name: str, entry: dict[str, Any], force: bool) -> str:
    text = before.removeprefix(BOM)
    bom = before[: len(before) - len(text)]
    document = jsonc.loads(text)
    if not isinstance(document, dict):
        raise ValueError("it does not hold a JSON object.")
    if not isinstance(document.get(section), dict | None):
        raise ValueError(f'its "{section}" is not a JSON object.')
    old = (document.get(section) or {}).get(name)
    changes: dict[tuple[str, ...], object]
    if isinstance(old, dict) and "url" not in old:
        if isinstance(old.get("env"), dict) and "env" in entry:
            entry = {**entry, "env": {**old["env"], **entry["env"]}}
        # Key by key, so that the user's own keys and comments in the entry stay.
        changes = {(section, name, key): value for key, value in entry.items() if old.get(key) != value}
    else:
        changes = {(section, name): entry}
    if changes and old is not None and not force:
        raise ValueError(f"it has another entry called {name}. Add --force to change it, or pick a --name.")
    for path, value in changes.items():
        text = jsonc.assign(text, path, value)
    return bom + text


def _replace(file: Path, text: str) -> None:
    """Swap the file in whole, so that neither a crash nor a running client sees half of it."""
    exists = file.exists()
    if exists and not os.access(file, os.W_OK):
        raise ValueError("it is read-only.")
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=file.parent, prefix=f"{file.name}.")
    try:
        with open(descriptor, "wb") as stream:
            stream.write(text.encode())
            stream.flush()
            os.fsync(descriptor)
        if exists:
            shutil.copymode(file, draft)
            if sys.platform != "win32":
                with contextlib.suppress(PermissionError):
                    os.chown(draft, file.stat().st_uid, file.stat().st_gid)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)


def _reason(error: Exception) -> str:
    match error:
        case json.JSONDecodeError() if "\0" not in error.doc:
            return f"it is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})."
        case UnicodeDecodeError() | json.JSONDecodeError():
            return "it is not UTF-8 text. Save it as UTF-8 and try again."
        case RecursionError():
            return "it is nested too deeply."
        case OSError():
            return f"{error.strerror}."
    return str(error)
