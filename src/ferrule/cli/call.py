"""`ferrule call`"""

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import click

from ferrule.cli import arguments, options
from ferrule.cli.failures import Failure
from ferrule.cli.text import close_to, describe_content, print_json, printable

if TYPE_CHECKING:
    from ferrule.cli.connection import Endpoint


@click.command("call")
@options.target
@click.argument("tool")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@options.token
@options.user
@options.scopes
@options.as_json
def command(
    target: str,
    tool: str,
    pairs: tuple[str, ...],
    token: str | None,
    user: str | None,
    scopes: tuple[str, ...],
    as_json: bool,
) -> None:
    """Call a tool, answer its questions and follow its task.

    TARGET is the URL of any MCP server, or a Ferrule app as FILE[:NAME] or package.module:NAME. An app
    runs in this process on a throw-away store, so no queued task of its real store is touched.

    Each VALUE is read as the type that the tool declares: JSON for an object or a list, or repeat the
    key for a list. KEY:=JSON is sent as it stands. The exit code is 1 if the tool reports an error.

    \b
    Examples:
      ferrule call server.py greet name=Ada
      ferrule call server.py ship to='{"city": "Oslo"}' tags=red tags=large
      ferrule call server.py refund order_id=007 --as ada --scope refunds
      ferrule call http://127.0.0.1:3000/mcp greet name=Ada --json
    """
    from ferrule.cli.connection import endpoint_for, run

    result = run(_call(endpoint_for(target, token, user, scopes), tool, pairs))
    if as_json:
        print_json(result)
    elif result.get("isError"):
        raise Failure(describe_content(result) or "The tool reported an error.")
    elif text := describe_content(result):
        click.echo(printable(text))
    if result.get("isError"):
        raise click.exceptions.Exit(1)


async def _call(
    opening: AbstractAsyncContextManager["Endpoint"], name: str, pairs: tuple[str, ...]
) -> dict[str, Any]:
    from mcp_types import CallToolResult

    from ferrule.cli.connection import connect, read_list
    from ferrule.cli.terminal import TerminalCall

    async with opening as endpoint, connect(endpoint, asks=True) as connection:
        invalid: list[str] = []
        tools = {str(tool.get("name")): tool for tool in await read_list(connection, "tools", invalid)}
        if name not in tools:
            hint = close_to(name, tools) or " `ferrule list` shows the tools."
            raise click.UsageError(printable(f"The server shows this caller no tool {name!r}.{hint}"))
        if invalid:
            raise Failure(f"The server's list of tools is not valid MCP: {invalid[0]}")
        schema = tools[name]["inputSchema"]
        try:
            params: dict[str, Any] = {"name": name, "arguments": arguments.parse(pairs, schema)}
        except ValueError as error:
            raise click.UsageError(printable(error)) from None
        connection.input_schemas = lambda _: schema
        # A 2025 server must be asked for a task. A 2026 server decides by itself.
        opts_in = not connection.modern and connection.server_capabilities.get("tasks") is not None
        if opts_in and (tools[name].get("execution") or {}).get("taskSupport") in ("optional", "required"):
            params["task"] = {}
        result = await TerminalCall(connection, params).finish()
        CallToolResult.model_validate(result)
        return result
