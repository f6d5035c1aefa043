"""The process that `ferrule dev` starts again after each save."""

from pathlib import Path

import click

from ferrule.cli import options
from ferrule.cli.failures import explain
from ferrule.cli.targets import load_app
from ferrule.serving import serve


@click.command()
@options.target
@click.argument("url_file", type=click.Path(path_type=Path))
@options.host
@options.port
def main(target: str, url_file: Path, host: str | None, port: int | None) -> None:
    """Write the app's URL to `url_file`, and serve it."""
    try:
        app = load_app(target)
        # Only this process imports the app, and so only it can know an address that the code sets.
        settings = app.runtime(transport="http", host=host, port=port).settings
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        address = f"[{address}]" if ":" in address else address
        draft = url_file.with_suffix(".new")
        draft.write_text(f"http://{address}:{settings.port}{settings.path}", "utf-8")
        draft.replace(url_file)
        serve(app.runtime, {"transport": "http", "host": host, "port": port, "shutdown_grace_seconds": 1})
    except Exception as error:
        raise explain(error) from None


if __name__ == "__main__":
    main()
