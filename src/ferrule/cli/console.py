"""`ferrule console`"""

import asyncio
import contextlib
import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ferrule.cli import options
from ferrule.cli.failures import Failure
from ferrule.cli.targets import load_app
from ferrule.cli.text import stdout_reserved

if TYPE_CHECKING:
    from ferrule.runtime import Runtime


@click.command("console")
@options.target
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="By default, a free one."
)
def command(target: str, port: int) -> None:
    """Serve the operator's pages on loopback, and print a link that works once.

    TARGET is the app's FILE[:NAME] or package.module:NAME. Run it with the server's settings, above all
    MCP_STORE_URL. No task and no start-up hook is run, and every caller's tasks are shown.

    \b
    Example:
      ferrule console server.py
    """
    from ferrule.serving.logs import configure_logging

    with stdout_reserved():
        runtime = load_app(target).runtime()
    configure_logging(runtime.settings)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_serve(runtime, Path(folder), port))


async def _serve(runtime: "Runtime", folder: Path, port: int) -> None:
    from ferrule.console.operator.local import TokenSession

    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stopped.set))
    async with contextlib.aclosing(runtime):
        if not (await runtime.store()).durable:
            raise Failure("The app's store is in memory, so only its own process can see it.")
        session = TokenSession(folder)
        console = runtime.console(session)
        console.app_runs = False
        try:
            server = session.listen((page.route for page in console.routes()), port)
        except OSError as error:
            raise Failure(
                f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            ) from None
        click.echo(f"The console of {runtime.name}. The link works once. Ctrl-C stops.", err=True)
        click.echo(session.link)
        try:
            await stopped.wait()
        finally:
            await server.close()
