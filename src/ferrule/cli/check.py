"""`ferrule check`"""

import click

from ferrule.cli import options
from ferrule.cli.text import count, one_line, print_json

COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command("check")
@options.target
@options.token
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@options.as_json
def command(target: str, token: str | None, strict: bool, as_json: bool) -> None:
    """Find what real clients would refuse, before they do.

    It connects in both protocol eras, reviews each tool and measures the catalogue. For a file, it also
    asks the app's store and auth provider to answer, and looks for members that Context lacks. It calls
    no tool. The exit code is 1 on an error.

    \b
    Examples:
      ferrule check server.py
      ferrule check https://example.com/mcp --token "$TOKEN" --strict
    """
    from ferrule.cli.connection import run
    from ferrule.cli.server_checks import check_target

    report = run(check_target(target, token))
    levels = [finding.level for finding in report.findings]
    passed = "error" not in levels and not (strict and "warning" in levels)
    if as_json:
        findings = [finding._asdict() for finding in report.findings]
        print_json({"ok": passed, "catalog": report.catalog, "findings": findings})
    else:
        for level, subject, message in report.findings:
            label = click.style(f"{level:8}", fg=COLOURS[level])
            click.echo(f"{label}{click.style(one_line(subject), bold=True)}: {one_line(message)}")
        click.echo(f"\n{count(levels.count('error'), 'error')}, {count(levels.count('warning'), 'warning')}.")
    if not passed:
        raise click.exceptions.Exit(1)
