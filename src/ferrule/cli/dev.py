"""`ferrule dev`"""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from ferrule.cli import options
from ferrule.cli.failures import Failure
from ferrule.cli.targets import refuse_url, split
from ferrule.cli.text import one_line

WATCHED = (".py", ".html", ".htm", ".css", ".js", ".env")
STOP_SECONDS = 5


@click.command("dev")
@options.target
@options.host
@click.option(
    "--port", type=click.IntRange(1, 65535), metavar="PORT", help="The port to bind.  [default: 3000]"
)
@click.option("--inspector", is_flag=True, help="Open the official MCP Inspector too. Needs Node.js.")
def command(target: str, host: str | None, port: int | None, inspector: bool) -> None:
    """Serve an app over HTTP, and restart it on each save.

    It watches the target, and the project's Python files, views and .env.
    If a save breaks the app, it shows the error and waits for the next one.
    It prints a link to the console, which has a form for calling each tool.

    \b
    Examples:
      ferrule dev server.py
      ferrule dev server.py --port 8000 --inspector
    """
    import watchfiles

    refuse_url(target)
    root, file = _project(target), (given := split(target)[0]) and given.resolve()
    npx = shutil.which("npx")
    if inspector and not npx:
        raise Failure(
            "The Inspector needs npx, which is not on PATH. Install Node.js, or leave out --inspector."
        )
    usual = watchfiles.DefaultFilter()

    def matters(change: watchfiles.Change, path: str) -> bool:
        return (path.lower().endswith(WATCHED) or Path(path) == file) and usual(
            change, os.path.relpath(path, root)
        )

    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    with contextlib.ExitStack() as session, contextlib.ExitStack() as current:
        url_file = Path(session.enter_context(tempfile.TemporaryDirectory())) / "url"
        serve = [sys.executable, "-m", "ferrule.cli.dev_server", target, str(url_file)]
        serve += [*(["--host", host] if host else []), *(["--port", str(port)] if port else [])]
        server: subprocess.Popen[bytes] | None = None
        reported = False
        # The first start waits for the first turn of the loop, so that no save can slip by unwatched.
        for changes in watchfiles.watch(
            root, watch_filter=matters, rust_timeout=200, yield_on_timeout=True, ignore_permission_denied=True
        ):
            if changes or server is None:
                _announce(root, {path for _, path in changes})
                current.close()
                server, reported = current.enter_context(_process(serve)), False
            elif server.poll() is not None and not reported:
                _say("The server stopped. Save a file to start it again.")
                reported = True
            if inspector and npx and url_file.exists():
                _say("Opening the Inspector.")
                flags = ["--transport", "http", "--server-url", url_file.read_text("utf-8")]
                session.enter_context(
                    _process([npx, "--yes", "@modelcontextprotocol/inspector", *flags], True)
                )
                inspector = False


def _project(target: str) -> Path:
    """The nearest folder with a pyproject.toml, or else the one that holds the app."""
    file, _ = split(target)
    if file is None:
        return Path.cwd()
    if not file.is_file():
        raise Failure(f"There is no file {file}.")
    folders = file.resolve().parents
    return next((folder for folder in folders if (folder / "pyproject.toml").is_file()), folders[0])


def _announce(root: Path, changed: set[str]) -> None:
    names = sorted(os.path.relpath(path, root) for path in changed)
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    _say(f"{names[0]}{more} changed. Restarting." if names else f"Watching {root}. Ctrl-C stops.")
    for path in changed:
        # Python would take cached bytecode for current after two saves of one size within a second.
        if path.endswith(".py"):
            with contextlib.suppress(OSError):
                os.remove(importlib.util.cache_from_source(path))


def _say(message: str) -> None:
    click.secho(one_line(message), err=True, fg="cyan")


@contextlib.contextmanager
def _process(arguments: list[str], has_children: bool = False) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program until the block ends. Its children, if it has any, get a group that ends with it."""
    stdin = subprocess.DEVNULL if has_children else None
    with subprocess.Popen(arguments, stdin=stdin, start_new_session=has_children) as process:
        try:
            yield process
        finally:
            if has_children and sys.platform != "win32":
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGTERM)
            process.terminate()
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
            finally:
                process.kill()
