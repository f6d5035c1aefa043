"""`ferrule sign-ins`"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

import click

from ferrule.cli import options
from ferrule.cli.failures import Failure
from ferrule.cli.targets import load_app
from ferrule.cli.text import one_line, print_json, print_table, stdout_reserved

if TYPE_CHECKING:
    from ferrule.sign_in.operator import SignIns

T = TypeVar("T")


@click.group("sign-ins")
def command() -> None:
    """See who is signed in, and sign a user out everywhere.

    TARGET is the app's FILE[:NAME] or package.module:NAME. Run it with the server's settings: RESOURCE_URI,
    MCP_STORE_URL, MCP_SECRET_KEYS and the SIGN_IN_ variables. USER is an address or a subject.

    \b
    Examples:
      ferrule sign-ins list server.py
      ferrule sign-ins revoke server.py ada@example.com
    """


@command.command("list")
@options.target
@click.argument("user", required=False)
@options.as_json
def list_sign_ins(target: str, user: str | None, as_json: bool) -> None:
    """List everyone's sign-ins, or one user's, newest first."""
    found = _on_sign_ins(target, lambda sign_ins: sign_ins.list(user))
    if as_json:
        print_json(
            [
                dataclasses.asdict(s) | {"created_at": _time(s.created_at), "ends_at": _time(s.ends_at)}
                for s in found
            ]
        )
    elif found:
        rows = [
            (s.subject, s.email, s.kind, s.client, " ".join(s.scopes), _time(s.created_at), _time(s.ends_at))
            for s in found
        ]
        print_table(("SUBJECT", "EMAIL", "KIND", "CLIENT", "SCOPES", "SINCE", "UNTIL"), rows, whole=2)
    else:
        click.echo("No sign-ins.")


@command.command("revoke")
@options.target
@click.argument("user")
@options.as_json
def revoke(target: str, user: str, as_json: bool) -> None:
    """End a user's sign-ins, streams and unfinished tasks, on every replica."""
    from ferrule.serving.logs import configure_logging
    from ferrule.settings import Settings

    configure_logging(Settings())  # For the audit trail.
    revoked = _on_sign_ins(target, lambda sign_ins: sign_ins.revoke(user))
    if not revoked.sign_ins and not revoked.tasks:
        raise Failure(
            f"{user!r} has no sign-in and no unfinished task. See `ferrule sign-ins list`, and check"
            " that RESOURCE_URI, MCP_STORE_URL and MCP_SECRET_KEYS are the server's."
        )
    if as_json:
        print_json(dataclasses.asdict(revoked))
    else:
        click.echo(
            one_line(f"Revoked {user}. Sign-ins ended: {revoked.sign_ins}. Tasks cancelled: {revoked.tasks}.")
        )


def _on_sign_ins(target: str, work: Callable[["SignIns"], Awaitable[T]]) -> T:
    """The runtime is never started, so neither a worker nor a start-up hook runs."""
    with stdout_reserved():
        app = load_app(target)

    async def run() -> T:
        async with contextlib.aclosing(app.runtime()) as runtime:
            if runtime.sign_in is None:
                raise Failure("The app signs nobody in. Set the SIGN_IN_ variables as the server has them.")
            if not (await runtime.store()).durable:
                raise Failure("The app's store is in memory, so only its own process can see its sign-ins.")
            return await work(runtime.sign_in.sign_ins)

    return asyncio.run(run())


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
