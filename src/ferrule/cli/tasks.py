"""`ferrule tasks`"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import click

from ferrule.cli import options
from ferrule.cli.failures import Failure
from ferrule.cli.targets import load_app
from ferrule.cli.task_text import print_change, print_list, print_task
from ferrule.cli.text import one_line, print_json, stdout_reserved
from ferrule.store import FINISHED, Event, Status, Store, Task

if TYPE_CHECKING:
    from ferrule.runtime import Runtime

T = TypeVar("T")

MAX_LIMIT = 10_000
WATCHED = 200
_BATCH = 500
_REREAD_SECONDS = 5
_PAUSE_SECONDS = 0.1


@click.group("tasks")
def command() -> None:
    """Look at, retry and cancel the tasks in an app's store.

    TARGET is the app's FILE[:NAME] or package.module:NAME. The store is the one that the app would use,
    so set MCP_STORE_URL as the server has it. No task is run, and every caller's tasks are shown.

    \b
    Examples:
      ferrule tasks list server.py --status input_required
      ferrule tasks show server.py 3f2a...
      ferrule tasks watch server.py
      ferrule tasks cancel server.py 3f2a...
      ferrule tasks retry server.py --tool refund
    """


def _status(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    word = text and text.strip().lower().replace("-", "_").replace("canceled", "cancelled")
    return word and click.Choice(get_args(Status)).convert(word, option, context)


_by_status = click.option(
    "--status", callback=_status, help=f"Only one of: {', '.join(get_args(Status))}. A tool error is failed."
)
_by_tool = click.option("--tool", metavar="NAME", help="Only this tool's tasks.")
_every = click.option("--all", "every", is_flag=True, help="Every task that it applies to, in place of IDs.")
_ids = click.argument("task_ids", metavar="[ID]...", nargs=-1)


@command.command("list")
@options.target
@_by_status
@_by_tool
@click.option(
    "--limit", type=click.IntRange(1, MAX_LIMIT), default=50, show_default=True, metavar="N", help="How many."
)
@options.as_json
def list_tasks(target: str, status: Status | None, tool: str | None, limit: int, as_json: bool) -> None:
    """List tasks, newest first."""

    async def read(runtime: "Runtime") -> list[Task]:
        return await _page(await runtime.store(), status, tool, None, limit + 1)

    found = on_store(target, read)
    rows = [_summary(task) for task in found[:limit]]
    if as_json:
        print_json(rows)
    elif rows:
        print_list(rows)
    else:
        of_tool = one_line(f" of {tool!r}") if tool else ""
        click.echo(f"No tasks{of_tool}." if status is None else f"No task{of_tool} is {status}.")
    if len(found) > limit:
        click.echo(f"There are more than these {limit}. Raise --limit to see them.", err=True)


@command.command("show")
@options.target
@click.argument("task_id", metavar="ID")
@options.as_json
def show(target: str, task_id: str, as_json: bool) -> None:
    """Show a task's steps, what it waits for, and its outcome or the step that failed."""
    from ferrule.runs.task_record import describe

    async def read(runtime: "Runtime") -> dict[str, Any]:
        store = await runtime.store()
        task = await _find(store, task_id)
        return describe(task, await store.journal(task.id))

    (print_json if as_json else print_task)(on_store(target, read))


@command.command("watch")
@options.target
@click.argument("task_id", metavar="[ID]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def watch(target: str, task_id: str | None, as_json: bool) -> None:
    """Print a line whenever a task changes.

    With an ID, it stops when that task ends, and the exit code is 1 unless the task succeeded. With none,
    it follows all tasks until Ctrl-C.
    """

    async def follow(runtime: "Runtime") -> bool:
        async with contextlib.aclosing(_changes(await runtime.store(), task_id)) as changes:
            async for task in changes:
                row = _summary(task)
                print_json(row, indent=None) if as_json else print_change(row)
                if task_id and task.status in FINISHED:
                    return task.status == "completed" and not row["is_error"]
        return False

    if not on_store(target, follow):
        raise click.exceptions.Exit(1)


@command.command("cancel")
@options.target
@_ids
@_by_status
@_by_tool
@_every
@options.as_json
def cancel(target: str, **selection: Any) -> None:
    """Cancel tasks, wherever they run: those named, or the unfinished ones that match."""

    async def stop(runtime: "Runtime", task: Task) -> Task | str:
        task = await runtime.tasks.cancel(task.id) or task
        return task if task.status == "cancelled" else f"had already {task.status}"

    _change_each(target, stop, "is cancelled", ("working", "waiting", "input_required"), **selection)


@command.command("retry")
@options.target
@_ids
@_by_status
@_by_tool
@_every
@options.as_json
def retry(target: str, **selection: Any) -> None:
    """Go on from the step that failed: in the tasks named, or in the failed ones that match."""

    async def reopen(runtime: "Runtime", task: Task) -> Task | str:
        failed = task.status == "failed" or task.errored
        if failed and (reopened := await runtime.tasks.retry(task.id)):
            return reopened
        return "was declined" if failed else f"is {task.status}, and has not failed"

    _change_each(target, reopen, "is queued again", ("failed",), **selection)


def _change_each(
    target: str,
    change: Callable[["Runtime", Task], Awaitable[Task | str]],
    done: str,
    statuses: tuple[Status, ...],
    *,
    task_ids: tuple[str, ...],
    status: Status | None,
    tool: str | None,
    every: bool,
    as_json: bool,
) -> None:
    """`change` returns the changed task, or why it left the task alone."""
    if bool(task_ids) == bool(status or tool or every):
        raise click.UsageError("Give either task IDs, or --tool, --status or --all.")
    if status is not None and status not in statuses:
        raise click.UsageError(f"--status takes {' or '.join(statuses)} here.")

    async def selected(store: Store) -> AsyncGenerator[Task, None]:
        for task in [await _find(store, typed) for typed in task_ids]:
            yield task
        for each in () if task_ids else [status] if status else statuses:
            before = None
            while page := await _page(store, each, tool, before, _BATCH):
                for task in page:
                    yield task
                before = page[-1].created_at, page[-1].id

    async def apply(runtime: "Runtime") -> tuple[list[dict[str, Any]], list[str]]:
        changed, problems = [], []
        async for task in selected(await runtime.store()):
            if isinstance(result := await change(runtime, task), Task):
                changed.append(_summary(result))
            elif task_ids:
                problems.append(f"Task {task.id} {result}.")
        return changed, problems

    changed, problems = on_store(target, apply)
    if as_json and (changed or not problems):
        print_json(changed[0] if len(task_ids) == 1 else changed)
    elif changed or not problems:
        click.echo("\n".join(f"Task {row['id']} {done}." for row in changed) or "No task matches.")
    if problems:
        raise Failure(" ".join(problems))


async def _page(
    store: Store, status: Status | None, tool: str | None, before: tuple[float, str] | None, limit: int
) -> list[Task]:
    failed = status == "failed" and store.interface_version > 1
    return await store.list_tasks(
        owners=None, status=None if failed else status, before=before, limit=limit, tool=tool, failed=failed
    )


def on_store(target: str, work: Callable[["Runtime"], Awaitable[T]], *, signs_in: bool = False) -> T:
    """The runtime is never started, so neither a worker nor a start-up hook runs."""
    from ferrule.settings import Auth, SignIn

    with stdout_reserved():
        app = load_app(target)

    async def run() -> T:
        runtime = app.runtime() if signs_in else app.runtime(auth=Auth(), sign_in=SignIn())
        async with contextlib.aclosing(runtime):
            if not (await runtime.store()).durable:
                raise Failure("The app's store is in memory, so only its own process can see it.")
            return await work(runtime)

    return asyncio.run(run())


async def _find(store: Store, typed: str) -> Task:
    task_id = typed.strip().lower()
    if not (task_id.isascii() and task_id.isalnum()) or (task := await store.get_task(task_id)) is None:
        raise Failure(
            f"There is no task {typed!r}. It may have expired, or be in another store (MCP_STORE_URL)."
        )
    return task


async def _changes(store: Store, task_id: str | None) -> AsyncGenerator[Task, None]:
    """One task, or all that are unfinished, as they stand and then after each change."""
    woken = asyncio.Event()
    touched: set[str] = set()

    def deliver(event: Event) -> None:
        if event.kind == "task" and not task_id:
            touched.add(event.key)
        woken.set()

    revisions: dict[str, int] | None = None
    async with store.listen(deliver):
        while True:
            woken.clear()
            if task_id:
                tasks = [await _find(store, task_id)]
            else:
                # A new task sends no event with its id, so the newest are read each time.
                tasks = await store.list_tasks(owners=None, status=None, before=None, limit=WATCHED)
                older = touched - {task.id for task in tasks}
                touched.clear()
                tasks += filter(None, [await store.get_task(key) for key in older])
            for task in sorted(tasks, key=lambda task: task.updated_at):
                news = (
                    revisions.get(task.id) != task.revision
                    if revisions is not None
                    else task.status not in FINISHED
                )
                if news or (task_id and revisions is None):
                    yield task
            revisions = {task.id: task.revision for task in tasks}
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), _REREAD_SECONDS)


def _summary(task: Task) -> dict[str, Any]:
    from ferrule.runs.task_record import describe

    report = describe(task, {})
    result = (report["outcome"] or {}).get("result") or {}
    keys = ("id", "tool", "caller", "status", "message", "progress", "attempts", "created_at", "updated_at")
    return {
        **{key: report[key] for key in (*keys, "waits", "failure")},
        "is_error": bool(result.get("isError")),
    }
