"""The console under `ferrule dev`, with a form that calls a tool as a real client would."""

import asyncio
import contextlib
import queue
import secrets
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click
from starlette.datastructures import QueryParams
from starlette.responses import Response

from ferrule.cli import arguments
from ferrule.cli.connection import Endpoint, connect, remote
from ferrule.client.call import Call, TaskState
from ferrule.client.connection import Connection, Json
from ferrule.console.fields import answer_of, fields_of
from ferrule.console.operator.local import TokenSession
from ferrule.console.operator.visit import OperatorVisit, result_text
from ferrule.console.questions import question_form
from ferrule.runtime import Runtime

MAX_CALLS = 50
"""How many calls keep their pages. Older ones are forgotten, and their questions dismissed."""

_ANSWER_SECONDS = 3600
_TICKS, _TICK_SECONDS = 30, 0.02


@contextlib.asynccontextmanager
async def serving(runtime: Runtime, mcp_url: str, folder: Path) -> AsyncIterator[None]:
    """Serve the console on a port of its own, where it can hide no route of the app's."""
    session, calls = TokenSession(folder), CallPages(mcp_url)
    console = runtime.console(session)
    console.calls_tools = True
    routes = [
        *console.routes(),
        console.route("/tools/{tool:path}", calls.form, "GET POST"),
        console.route("/calls/{call}", calls.follow, "GET POST"),
    ]
    server = session.listen(page.route for page in routes)
    click.secho(f"Console: {session.link}", err=True, fg="cyan")
    try:
        yield
    finally:
        await server.close()


class PageCall(Call):
    """Runs in a thread of its own, which waits while a question is on the page."""

    def __init__(self, connection: Connection, params: Json, state: "CallState") -> None:
        super().__init__(connection, "tools/call", params)
        self._state = state

    def answer(self, request: Json) -> Json:
        """Wait for the page."""
        self._state.asked += 1
        self._state.question = request["params"]
        try:
            return self._state.answers.get(timeout=_ANSWER_SECONDS)
        except queue.Empty:
            self._state.question = None
            return {"action": "cancel"}

    def on_notification(self, method: str, params: Json) -> None:
        """Keep the latest progress."""
        if method == "notifications/progress":
            self._state.progress = params.get("message") or f"{params['progress']:g}"

    def on_working(self, task: TaskState) -> None:
        """Keep the task's message."""
        self._state.progress = task.statusMessage


class CallState:
    """What the page shows of one call."""

    def __init__(self, tool: str, given: Json) -> None:
        self.tool, self.arguments = tool, given
        self.answers: queue.Queue[Json] = queue.Queue()
        self.question: Json | None = None
        self.asked = 0
        self.progress: str | None = None
        self.task_id: str | None = None
        self.result: Json | None = None

    async def run(self, endpoint: Endpoint, listing: Json) -> None:
        """Make the call. A failure of any kind becomes its result."""
        try:
            async with connect(endpoint, asks=True) as connection:
                connection.input_schemas = lambda _: listing["inputSchema"]
                params: Json = {"name": self.tool, "arguments": self.arguments}
                if not connection.modern and listing.get("execution", {}).get("taskSupport") == "required":
                    params["task"] = {}
                call = PageCall(connection, params, self)
                async with connection.listening(call.on_message):
                    result = await call.start()
                    self.task_id = call.task.taskId if call.task else None
                    self.result = await call.follow() if call.task else result
        except Exception as error:
            self.result = {"isError": True, "content": [{"text": str(error)}]}


class CallPages:
    """A tool's form, and the page of each call that was made with it."""

    def __init__(self, mcp_url: str) -> None:
        self._url = mcp_url
        self._calls: dict[str, CallState] = {}

    async def form(self, visit: OperatorVisit) -> Response:
        """Show a field for each argument, or start the call."""
        access = visit.console.tasks.access
        if (tool := access.catalog.tools.get(visit.request.path_params["tool"])) is None:
            raise visit.stop(404, "There is no such tool", "It may have been renamed since the last save.")
        listing, posting = tool.listing(False), visit.request.method == "POST"
        schema, posted = listing["inputSchema"], await visit.form() if posting else QueryParams()
        fields = [_field(name, schema, posted) for name in arguments.properties_of(schema)]
        problem = None
        if posting:
            given = {field["name"]: field["value"] for field in fields if "value" in field}
            try:
                endpoint = remote(self._url, posted.get("token"))
            except click.UsageError as error:
                problem = error.message
            else:
                if not any(field["problem"] for field in fields):
                    return visit.pages.redirect(visit.url("calls", self._start(endpoint, listing, given)))
                problem = "Nothing was sent yet. Check the marked fields."
        status = 422 if problem else 200
        return visit.show(
            "call_form", status, tool=listing, fields=fields, problem=problem, protected=access.protected
        )

    async def follow(self, visit: OperatorVisit) -> Response:
        """The call's question, its progress or its result."""
        call_id = visit.request.path_params["call"]
        if (call := self._calls.get(call_id)) is None:
            raise visit.stop(404, "This call is gone", "The server has restarted since. Call the tool again.")
        if visit.request.method == "POST":
            posted = await visit.form()
            # A form from an earlier question must not answer this one.
            if (question := call.question) and posted.get("_question") == str(call.asked):
                response: Json = {"action": "decline" if posted.get("_action") == "decline" else "accept"}
                if response["action"] == "accept" and "requestedSchema" in question:
                    fields = fields_of(question["requestedSchema"], posted)
                    if (content := answer_of(fields)) is None:
                        return question_form(visit, call.tool, question, fields, 422, number=call.asked)
                    response["content"] = content
                call.question = None
                call.answers.put(response)
            return visit.pages.redirect(visit.url("calls", call_id))
        for _ in range(_TICKS):
            if call.question is None and call.result is None:
                await asyncio.sleep(_TICK_SECONDS)
        if (question := call.question) is not None:
            return question_form(visit, call.tool, question, None, number=call.asked)
        return visit.show("call", call=call, result=call.result and result_text(call.result))

    def _start(self, endpoint: Endpoint, listing: Json, given: Json) -> str:
        if len(self._calls) >= MAX_CALLS:
            self._calls.pop(next(iter(self._calls))).answers.put({"action": "cancel"})
        call = self._calls[call_id := secrets.token_hex(8)] = CallState(listing["name"], given)
        threading.Thread(target=lambda: asyncio.run(call.run(endpoint, listing)), daemon=True).start()
        return call_id


def _field(name: str, root: Json, posted: QueryParams) -> dict[str, Any]:
    """How one argument looks, and its `value` if a valid one was posted."""
    schema = arguments.properties_of(root)[name]
    schema = schema if isinstance(schema, dict) else {}
    options = [option for option in arguments.branches(schema, root) if option.get("type") != "null"]
    kinds = list(dict.fromkeys(kind for option in options for kind in arguments.kinds_of(option)))
    choices = [arguments.spell(choice) for option in options for choice in arguments.choices_of(option)]
    field = {
        "name": name,
        "kinds": kinds,
        "choices": ["true", "false"]
        if kinds == ["boolean"]
        else choices
        if all(map(arguments.choices_of, options))
        else [],
        "description": schema.get("description"),
        "default": None if schema.get("default") is None else arguments.spell(schema["default"]),
        "required": name in root.get("required", ()),
        "typed": (typed := posted.get(f"argument-{name}", "").replace("\r\n", "\n")),
        "problem": None,
    }
    if typed or (posted and field["required"]):
        try:
            field["value"] = arguments.convert(typed, schema, root)
        except ValueError as error:
            field["problem"] = f"This {error}." if typed else "Fill this in."
    return field
