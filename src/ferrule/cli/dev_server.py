"""The process that `ferrule dev` starts again after each save."""

from pathlib import Path
from typing import Any

import click

from ferrule.cli import dev_console, options
from ferrule.cli.failures import explain
from ferrule.cli.targets import load_app
from ferrule.runtime import Runtime
from ferrule.serving import serve


@click.command()
@options.target
@click.argument("url_file", type=click.Path(path_type=Path))
@options.host
@options.port
def main(target: str, url_file: Path, host: str | None, port: int | None) -> None:
    """Write the app's URL to `url_file`, and serve it. The console keeps its files beside that one."""
    try:
        app = load_app(target)
        # Only this process imports the app, and so only it can know an address that the code sets.
        settings = app.runtime(transport="http", host=host, port=port).settings
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        address = f"[{address}]" if ":" in address else address
        draft = url_file.with_suffix(".new")
        draft.write_text(url := f"http://{address}:{settings.port}{settings.path}", "utf-8")
        draft.replace(url_file)
        made: list[Runtime] = []

        def make_runtime(**flags: Any) -> Runtime:
            made.append(app.runtime(**flags))
            return made[-1]

        app.catalog.add_hooks(lifespans=[lambda: dev_console.serving(made[-1], url, url_file.parent)])
        serve(make_runtime, {"transport": "http", "host": host, "port": port, "shutdown_grace_seconds": 1})
    except Exception as error:
        raise explain(error) from None


if __name__ == "__main__":
    main()
