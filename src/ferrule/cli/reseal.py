"""`ferrule reseal`"""

from collections import Counter
from typing import TYPE_CHECKING

import click

from ferrule.cli import options
from ferrule.cli.failures import Failure
from ferrule.cli.tasks import on_store
from ferrule.cli.text import print_json
from ferrule.store import Unsupported

if TYPE_CHECKING:
    from ferrule.runtime import Runtime


@click.command("reseal")
@options.target
@options.as_json
def command(target: str, as_json: bool) -> None:
    """Seal everything in the store under the first key of MCP_SECRET_KEYS.

    Servers can go on running, and it can be stopped and run again. The exit code is 1 if a value is sealed
    under a key that is not in the list.

    \b
    Example:
      MCP_SECRET_KEYS=$NEW,$OLD ferrule reseal server.py
    """

    async def reseal(runtime: "Runtime") -> Counter[str]:
        if not runtime.settings.secret_keys:
            raise Failure("Set MCP_SECRET_KEYS as the servers have it: the new key first, then the old ones.")
        return await (await runtime.store()).reseal()

    try:
        counts = on_store(target, reseal)
    except Unsupported as error:
        raise Failure(str(error)) from None
    if as_json:
        print_json({name: counts[name] for name in ("sealed", "current", "unreadable")})
    else:
        click.echo(f"Sealed {counts['sealed']:,} values. {counts['current']:,} had the first key already.")
    if counts["unreadable"]:
        raise Failure(
            f"No key opens {counts['unreadable']:,} values, which are left as they were. "
            "Add the key that sealed them to MCP_SECRET_KEYS, and run this again."
        )
