"""Text from a server, a tool or a task, made safe for a terminal."""

import contextlib
import difflib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

# Controls other than tab and newline, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text with each character that a terminal would obey written out as an escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object) -> str:
    """The printable text, with each run of white space made one space."""
    return " ".join(printable(text).split())


def count(number: int, noun: str) -> str:
    """A number and its noun, plural unless the number is 1."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_json(value: object, indent: int | None = 2) -> None:
    """Print a value as JSON on stdout."""
    click.echo(json.dumps(value, indent=indent))


def close_to(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the likeliest of `known`, with a space before it, or nothing."""
    folded = {name.lower(): name for name in known}
    found = difflib.get_close_matches(word.lower(), folded, 1)
    return f" Did you mean {folded[found[0]]}?" if found else ""


def describe_content(result: Mapping[str, Any]) -> str:
    """A tool's result: its text as it is, and a line for anything that a terminal cannot show."""
    text = "\n".join(map(_describe_block, result.get("content", ())))
    if not text and result.get("structuredContent") is not None:
        return json.dumps(result["structuredContent"], indent=2, ensure_ascii=False)
    return text


def _describe_block(block: Mapping[str, Any]) -> str:
    inner = block.get("resource", block)
    if "text" in inner:
        return str(inner["text"])
    if block.get("type") == "resource_link":
        return f"[link: {block['uri']}]"
    size = len(str(inner.get("data") or inner.get("blob") or "").rstrip("=")) * 3 // 4
    facts = filter(None, (inner.get("uri"), inner.get("mimeType"), count(size, "byte")))
    return f"[{block.get('type')}: {', '.join(facts)}; --json has the data]"


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send what an app or its child processes print to stderr, since stdout is for the command's result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], whole: int = 1) -> None:
    """The first `whole` columns are for copying, and so never wrap. In a pipe, nothing does."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for index, header in enumerate(headers):
        table.add_column(header, no_wrap=index < whole, overflow="fold", style="bold" if index == 0 else None)
    for row in rows:
        table.add_row(*(Text(one_line("" if cell is None else cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
