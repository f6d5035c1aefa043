"""The `ferrule` command. Each subcommand has a module, which is imported when it is used."""

import io
import pkgutil
import sys
from typing import Any

import click

COMMANDS = {
    "new": "new:command",
    "dev": "dev:command",
    "run": "run:run",
    "worker": "run:worker",
    "list": "listing:command",
    "call": "call:command",
    "check": "check:command",
    "tasks": "tasks:command",
    "console": "console:command",
    "signal": "signal:command",
    "reseal": "reseal:command",
    "sign-ins": "sign_ins:command",
    "install": "install:command",
}
INTERRUPTED = 130


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"ferrule.cli.{COMMANDS[cmd_name]}")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            from ferrule.serving.exits import abandon_threads_at_exit

            # Nothing can stop a tool that blocks in a thread, and Python would wait for it.
            abandon_threads_at_exit(1, INTERRUPTED)
            raise click.exceptions.Exit(INTERRUPTED) from None
        except Exception as error:
            from ferrule.cli.failures import explain

            raise explain(error) from None


@click.group(
    cls=_LazyGroup,
    # Never run: click looks among their names for the one that a misspelt command meant.
    commands=[click.Command(name) for name in COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ferrule", message="ferrule %(version)s")
def main() -> None:
    """Build, serve and operate MCP servers.

    \b
    Start here:
      ferrule new my-server
      cd my-server
      ferrule dev server.py
    """
    # On Windows a pipe or a file gets the system's code page, which lacks most characters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
