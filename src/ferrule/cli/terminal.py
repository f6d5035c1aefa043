"""A call at the terminal: a progress bar, and questions that interrupt it."""

import asyncio
import contextlib
import signal
import sys
import time
from typing import Any

import click
import httpx2
import jsonschema
from mcp_types import ElicitRequest, ProgressNotificationParams
from referencing import Registry
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from ferrule.cli.arguments import Schema, branches, choices_of, convert, kinds_of, properties_of, spell
from ferrule.cli.failures import Failure
from ferrule.cli.text import one_line, printable
from ferrule.client.call import Call, TaskState
from ferrule.client.connection import Connection, Json, RequestError

OUTAGE_SECONDS = 60
_CANCEL_SECONDS = 5


class TerminalCall(Call):
    """A tool call whose questions the person at the terminal answers."""

    def __init__(self, connection: Connection, params: Json) -> None:
        super().__init__(connection, "tools/call", params)
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._row = self._bar.add_task("", total=None)
        self._line = ""

    async def finish(self) -> Json:
        """Make the call, and follow its task if it becomes one. Ctrl-C cancels that task."""
        try:
            async with self.connection.listening(self.on_message):
                result = await self.start()
                if self.task:
                    click.echo(one_line(f"Task {self.task.taskId}"), err=True)
                    result = await self.follow()
            return result
        except asyncio.CancelledError:
            if self.task:
                outcome = "could not be cancelled"
                with contextlib.suppress(RequestError, httpx2.TransportError, TimeoutError):
                    async with asyncio.timeout(_CANCEL_SECONDS):
                        await self.task_request("tasks/cancel")
                    outcome = "was cancelled"
                self._clear()
                click.echo(one_line(f"Task {self.task.taskId} {outcome}."), err=True)
            raise
        finally:
            self._clear()

    async def send(self, method: str, params: Json) -> Json:
        """A task outlasts its server's restart, so requests about it, all safe to repeat, wait one out."""
        deadline = None
        while True:
            try:
                return await super().send(method, params)
            except (RequestError, httpx2.TransportError) as error:
                outage = not isinstance(error, RequestError) or error.retryable or error.status > 500
                deadline = deadline or time.monotonic() + OUTAGE_SECONDS
                if not (self.task and outage) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(self.poll_seconds)

    def answer(self, request: Json) -> Json:
        """It holds the event loop up, which is what keeps several questions from being put at once."""
        if request.get("method") != "elicitation/create":
            raise Failure(f"The server waits for {request.get('method')}, which a terminal cannot give.")
        question = ElicitRequest.model_validate({"params": request.get("params")}).params
        self._clear()
        return _ask(question.model_dump(by_alias=True, exclude_none=True))

    def on_notification(self, method: str, params: Json) -> None:
        """Show progress."""
        if method == "notifications/progress":
            report = ProgressNotificationParams.model_validate(params)
            self._show(report.progress, report.total, report.message)

    def on_working(self, task: TaskState) -> None:
        """Show the task's progress."""
        self._show(task.meta.progress.done, task.meta.progress.total, task.statusMessage or "Working")

    def _show(self, progress: float | None, total: float | None, message: str | None) -> None:
        amount = "/".join(f"{number:.15g}" for number in (progress, total) if number is not None)
        line = one_line(amount if message in (None, amount) else f"{amount} {message}")
        if self._bar.console.is_interactive:
            self._bar.update(self._row, completed=progress, total=total, description=line)
            self._bar.start()
        elif line != self._line:
            click.echo(line, err=True)
        self._line = line

    def _clear(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def _ask(question: Schema) -> dict[str, Any]:
    """The answer to an `elicitation/create`. Ctrl-C declines it, and the end of the input dismisses it."""
    # The event loop's own handler would wait for the line to end before it acted on Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        click.echo(click.style(printable(question["message"]), bold=True) + "  (Ctrl-C declines)", err=True)
        if question.get("mode") == "url":
            click.echo(f"  Open {one_line(question['url'])}", err=True)
            return {"action": "accept" if _field("Done", {"type": "boolean"}, True) else "decline"}
        form = question["requestedSchema"]
        if not (fields := properties_of(form)):
            agreed = _field("Agree", {"type": "boolean"}, True)
            return {"action": "accept", "content": {}} if agreed else {"action": "decline"}
        values = {key: _field(key, field, key in form.get("required", ())) for key, field in fields.items()}
        return {
            "action": "accept",
            "content": {key: value for key, value in values.items() if value is not None},
        }
    except KeyboardInterrupt:
        click.echo(err=True)
        return {"action": "decline"}
    except EOFError:
        click.echo("\nThe input ended, so the question was dismissed.", err=True)
        return {"action": "cancel"}
    finally:
        signal.signal(signal.SIGINT, handler)


def _field(key: str, schema: Schema, required: bool) -> Any:
    several = "array" in kinds_of(schema)
    item = schema.get("items", {}) if several else schema
    prompt = _prompt(key, schema, item, required)
    while True:
        click.echo(prompt, nl=False, err=True)
        if not (line := sys.stdin.readline()):
            raise EOFError
        text = line.strip().removeprefix("\ufeff")
        if not sys.stdin.isatty():
            click.echo(printable(text), err=True)
        try:
            if not text and (not required or "default" in schema):
                return schema.get("default")
            if not text:
                raise ValueError("needs an answer")
            if several:
                value = [convert(part.strip(), item, schema) for part in text.split(",") if part.strip()]
            else:
                value = convert(text, schema, schema)
            # An empty registry, so that a server's schema cannot make this machine fetch a URL.
            validator = jsonschema.Draft202012Validator(
                schema, registry=Registry(), format_checker=jsonschema.FormatChecker()
            )
            validator.validate(value)
        except ValueError as error:
            click.echo(one_line(f"{key} {error}."), err=True)
        except jsonschema.ValidationError as error:
            click.echo(one_line(f"{key}: {error.message}."), err=True)
        else:
            return value


def _prompt(key: str, schema: Schema, item: Schema, required: bool) -> str:
    label = schema.get("title") or key
    if description := schema.get("description"):
        label = f"{label} - {description}"
    choices = [
        spell(choice) + (f" = {option['title']}" if "const" in option and "title" in option else "")
        for option in branches(item, schema)
        for choice in choices_of(option)
    ]
    hints = [
        "y/n" if "boolean" in kinds_of(schema) else " | ".join(choices) or schema.get("format"),
        "with commas between" if item is not schema else None,
        f"default {spell(schema['default'])}" if "default" in schema else None if required else "optional",
    ]
    hint = ", ".join(filter(None, hints))
    return f"  {one_line(f'{label} [{hint}]' if hint else label)}: "
