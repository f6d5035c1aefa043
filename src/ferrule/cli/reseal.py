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

    Run it with the server's settings. Servers can go on running, and it can be stopped and run again. The
    exit code is 1 if a value is sealed under a key that is not in the list.

    \b
    Example:
      MCP_SECRET_KEYS=$NEW,$OLD ferrule reseal server.py
    """
    from ferrule.sign_in.grants import GRANTS

    async def reseal(runtime: "Runtime") -> Counter[str]:
        if not runtime.settings.secret_keys:
            raise Failure("Set MCP_SECRET_KEYS as the servers have it: the new key first, then the old ones.")
        store = await runtime.store()
        counts = await store.reseal()
        if not counts["unreadable"] and await store.count(GRANTS):
            counts["sign_ins"] = await runtime.sign_in.sign_ins.reseal() if runtime.sign_in else 0
            if (left := await store.count(GRANTS) - counts["sign_ins"]) > 0:
                click.echo(
                    f"{left:,} sign-ins were not sealed again. Unless they are another app's, run this with"
                    " the server's RESOURCE_URI and SIGN_IN_ variables, or they end with the old key.",
                    err=True,
                )
        return counts

    try:
        counts = on_store(target, reseal, signs_in=True)
    except Unsupported as error:
        raise Failure(str(error)) from None
    if as_json:
        print_json({name: counts[name] for name in ("sealed", "current", "unreadable", "sign_ins")})
    else:
        click.echo(f"Sealed {counts['sealed']:,} values. {counts['current']:,} had the first key already.")
        if counts["sign_ins"]:
            click.echo(f"Sealed {counts['sign_ins']:,} sign-ins.")
    if counts["unreadable"]:
        raise Failure(
            f"No key opens {counts['unreadable']:,} values, which are left as they were. "
            "Add the key that sealed them to MCP_SECRET_KEYS, and run this again."
        )
