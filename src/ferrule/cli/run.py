"""`ferrule run` and `ferrule worker`"""

import click

from ferrule.cli import options
from ferrule.cli.targets import RuntimeFactory


@click.command("run")
@options.target
@click.option("--transport", metavar="stdio|http|dual", help="How clients connect.  [default: stdio]")
@options.host
@options.port
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="How many processes serve HTTP.  [default: 1]",
)
def run(target: str, transport: str | None, host: str | None, port: int | None, workers: int) -> None:
    """Serve an app.

    TARGET is FILE[:NAME] or package.module:NAME, and NAME defaults to `app`. A flag beats the
    environment, which beats the .env file beside the app, which beats the code.

    \b
    Examples:
      ferrule run server.py
      ferrule run server.py --transport http --port 8000
      ferrule run shop.mcp:app --transport http --workers 4
    """
    from ferrule.serving import serve

    serve(RuntimeFactory(target), {"transport": transport, "host": host, "port": port}, workers)


@click.command("worker")
@options.target
def worker(target: str) -> None:
    """Run an app's tasks without serving.

    The worker takes tasks from the store that MCP_STORE_URL names. To leave all tasks to workers,
    start the servers with MCP_RUN_TASKS=false.

    \b
    Example:
      MCP_STORE_URL=postgresql://db/shop ferrule worker server.py
    """
    from ferrule.serving import run_tasks

    run_tasks(RuntimeFactory(target))
