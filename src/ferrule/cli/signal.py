"""`ferrule signal`"""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

from ferrule.cli import options
from ferrule.cli.failures import Failure
from ferrule.cli.tasks import on_store
from ferrule.cli.text import one_line
from ferrule.store import TooManySignals

if TYPE_CHECKING:
    from ferrule.runtime import Runtime


@click.command("signal")
@options.target
@click.argument("name")
@click.argument("value", default="null")
@click.option("--key", help="What makes two signals one, such as an event's id. By default, the value.")
def command(target: str, name: str, value: str, key: str | None) -> None:
    """Send a signal to the tasks that wait for it, now or later.

    VALUE is JSON, or - to read that from standard input. Any other word is sent as text.

    \b
    Example:
      ferrule signal server.py returned:A-1 '{"order": "A-1", "weight": 2}'
    """
    from ferrule.runs.signals import channel_of

    data = _read(sys.stdin.buffer.read().decode("utf-8-sig") if value == "-" else value)

    async def send(runtime: "Runtime") -> bool:
        return await runtime.signals.send(channel_of(name), data, key)

    try:
        stored = on_store(target, send)
    except (ValueError, TooManySignals) as error:
        raise Failure(str(error)) from None
    again = "was sent before, so nothing changed. Give --key to send the same value again"
    click.echo(one_line(f"The signal {name!r} {'is stored' if stored else again}."))


def _read(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise Failure(f"The value is not JSON: {error}.") from None
        return text.strip()
