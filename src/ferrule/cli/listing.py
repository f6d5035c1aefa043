"""`ferrule list`"""

import textwrap
from typing import Any

import click

from ferrule.cli import options
from ferrule.cli.arguments import Schema, branches, choices_of, kinds_of, properties_of, spell
from ferrule.cli.text import one_line, print_json, print_table


@click.command("list")
@options.target
@options.token
@options.user
@options.scopes
@options.as_json
def command(target: str, token: str | None, user: str | None, scopes: tuple[str, ...], as_json: bool) -> None:
    """Show a server's tools, resources and prompts.

    TARGET is the URL of any MCP server, or a Ferrule app as FILE[:NAME] or package.module:NAME.
    A ? marks an argument that is optional.

    \b
    Examples:
      ferrule list server.py
      ferrule list server.py --as ada --scope admin
      ferrule list http://127.0.0.1:3000/mcp --json
    """
    from ferrule.cli.connection import connect, endpoint_for, read_list, run
    from ferrule.client.connection import LISTS

    opening = endpoint_for(target, token, user, scopes)

    async def read() -> dict[str, Any]:
        async with opening as endpoint, connect(endpoint) as connection:
            return {
                "server": connection.server_info,
                "protocolVersion": connection.version,
                **{key: await read_list(connection, key) for key in LISTS},
            }

    found = run(read())
    if as_json:
        print_json(found)
    else:
        _show(found)


def _show(found: dict[str, Any]) -> None:
    server = found["server"]
    title = f"{server.get('name', 'Server')} {server.get('version', '')}"
    click.echo(f"{click.style(one_line(title), bold=True)} (MCP {one_line(found['protocolVersion'])})")
    tools = [
        (tool.get("name"), _signature(tool.get("inputSchema")), _summary(tool)) for tool in found["tools"]
    ]
    resources = [
        (entry.get("uri") or entry.get("uriTemplate"), entry.get("mimeType"), _summary(entry))
        for entry in found["resources"] + found["resourceTemplates"]
    ]
    prompts = [
        (prompt.get("name"), _prompt_signature(prompt), _summary(prompt)) for prompt in found["prompts"]
    ]
    for headers, rows in (
        (("TOOL", "ARGUMENTS", "DESCRIPTION"), tools),
        (("RESOURCE", "TYPE", "DESCRIPTION"), resources),
        (("PROMPT", "ARGUMENTS", "DESCRIPTION"), prompts),
    ):
        if rows:
            click.echo()
            print_table(headers, rows)
    if not (tools or resources or prompts):
        click.echo("It shows this caller no tools, resources or prompts.")


def _summary(entry: dict[str, Any]) -> str:
    paragraph = str(entry.get("description") or entry.get("title") or "").strip().partition("\n\n")[0]
    return textwrap.shorten(paragraph[:1000], 200, placeholder="...")


def _signature(schema: object) -> str:
    root: Schema = schema if isinstance(schema, dict) else {}
    required = root["required"] if isinstance(root.get("required"), list) else []
    return ", ".join(
        f"{key}{'' if key in required else '?'}: {_type(field, root)}"
        for key, field in properties_of(root).items()
    )


def _type(field: object, root: Schema) -> str:
    words = [word for option in branches(field, root) for word in choices_of(option) or kinds_of(option)]
    return "|".join([*map(spell, words[:6]), *(["..."] if words[6:] else [])])


def _prompt_signature(prompt: dict[str, Any]) -> str:
    arguments = prompt["arguments"] if isinstance(prompt.get("arguments"), list) else []
    return ", ".join(
        f"{argument.get('name')}{'' if argument.get('required') else '?'}"
        for argument in arguments
        if isinstance(argument, dict)
    )
