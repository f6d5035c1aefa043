"""Tasks as an operator reads them."""

import json
from datetime import UTC, datetime
from typing import Any

import click

from ferrule.cli.text import describe_content, one_line, print_table, printable

Report = dict[str, Any]

MAX_CELL = 100


def print_list(rows: list[Report]) -> None:
    """Print a table with a row for each task."""
    print_table(
        ("ID", "TOOL", "STATUS", "CALLER", "AGE", "MESSAGE"),
        [
            (row["id"], row["tool"], _status(row), row["caller"] or "-", _age(row["created_at"]), _why(row))
            for row in rows
        ],
        whole=3,
    )


def print_change(row: Report) -> None:
    """Print one line for a task that has changed."""
    moment = datetime.fromisoformat(row["updated_at"]).astimezone()
    cells = (f"{moment:%H:%M:%S}", row["id"], row["tool"], _status(row), _why(row))
    click.echo("  ".join(map(one_line, cells)).rstrip())


def print_task(task: Report) -> None:
    """Print all that is known of one task."""
    facts = {
        "Task": task["id"],
        "Tool": task["tool"],
        "Arguments": _brief(task["arguments"]),
        "Caller": task["caller"] or "anonymous",
        "Status": f"{task['status']} ({state})" if (state := _state(task)) else task["status"],
        "Attempts": task["attempts"],
        "Created": f"{task['created_at']} ({_age(task['created_at'])} ago)",
        "Updated": f"{task['updated_at']} ({_age(task['updated_at'])} ago)",
    }
    for label, value in facts.items():
        click.echo(f"{label:11}{one_line(value)}")
    _section("Approvals", [_approval(approval) for approval in task["approvals"]])
    _section("Steps", [_step(step) for step in task["steps"]])
    _section(
        "Failed attempts", [one_line("{at} {step}: {exception}".format(**a)) for a in task["failed_attempts"]]
    )
    waits = [one_line(_wait(wait)) for wait in task["waits"]]
    _section("Waiting for", [*map(_question, task["questions"].values()), *waits])
    if failure := task["failure"]:
        _section(
            one_line(f"Step {failure['step']!r} raised") if failure["step"] else "The handler raised",
            [failure["exception"]],
        )
    match task["outcome"]:
        case {"error": error}:
            _section("Error", [f"{error['message']} (error {error['code']})"])
        case {"result": result}:
            _section("Tool error" if result.get("isError") else "Result", [describe_content(result)])


def _section(title: str, entries: list[str]) -> None:
    if entries:
        click.secho(f"\n{title}", bold=True)
        click.echo("\n".join(f"  {line}" for entry in entries for line in printable(entry).split("\n")))


def _step(step: Report) -> str:
    outcome = f"raised {step['raised']}" if "raised" in step else f"-> {_brief(step['result'])}"
    return one_line(f"{step['name']} {outcome}")


def _approval(approval: Report) -> str:
    if (decision := approval["decision"]) is None:
        return one_line(f"{approval['message']} Asked at {approval['at']}.")
    verb = "Approved" if decision["approved"] else "Refused"
    return one_line(
        f"{approval['message']} {verb} by {decision['by']} at {decision['at']}. {decision['comment']}"
    )


def _question(request: Report) -> str:
    params = request.get("params") or {}
    wanted = params.get("url") or ", ".join(params.get("requestedSchema", {}).get("properties", ()))
    return one_line(f"{params.get('message', request['method'])} {f'[{wanted}]' if wanted else ''}")


def _status(row: Report) -> str:
    return "tool error" if row["is_error"] else str(row["status"])


def _wait(wait: Report) -> str:
    return str(wait["for"]) + (f", until {wait['until']}" if wait["until"] else "")


def _why(row: Report) -> str:
    """What made the task fail, or what it waits for, or else its state."""
    if (failure := row["failure"]) and (row["is_error"] or row["status"] == "failed"):
        return _cut(": ".join(filter(None, (failure["step"], failure["exception"]))))
    if row["status"] == "waiting" and row["waits"]:
        return _cut(f"Waiting for {'; '.join(map(_wait, row['waits']))}")
    return _state(row)


def _state(row: Report) -> str:
    if row["status"] == "working" and not row["attempts"]:
        return "Queued: no worker has taken it yet"
    progress = row["progress"] or {}
    amount = "/".join(f"{progress[key]:.15g}" for key in ("done", "total") if progress.get(key) is not None)
    message = row["message"] or ""
    return _cut(message if message == amount else f"{amount} {message}".strip())


def _age(timestamp: str) -> str:
    seconds = max((datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds(), 0)
    units = (("d", 86_400), ("h", 3600), ("m", 60))
    return next(
        (f"{seconds // size:.0f}{unit}" for unit, size in units if seconds >= size), f"{seconds:.0f}s"
    )


def _brief(value: object) -> str:
    return _cut(json.dumps(value, ensure_ascii=False))


def _cut(text: str) -> str:
    return text if len(text) <= MAX_CELL else f"{text[: MAX_CELL - 3]}..."
