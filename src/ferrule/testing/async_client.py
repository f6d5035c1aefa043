"""The test client for async tests."""

import asyncio
import contextlib
import copy
import json
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Self, Unpack

import httpx2
from pydantic_core import to_jsonable_python

from ferrule.app import App
from ferrule.caller import Caller
from ferrule.client.connection import VERSIONS, Connection, Era, Json
from ferrule.client.in_process import InProcessServer
from ferrule.errors import Declined
from ferrule.runs.clock import Duration, seconds_of
from ferrule.runs.links import META_KEY
from ferrule.runs.signals import channel_of
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Auth, SettingsOptions
from ferrule.store import FINISHED
from ferrule.testing.answers import POLL_SECONDS, ScriptedCall
from ferrule.testing.browser import TokenSessions, submit
from ferrule.testing.clock import SkippingClock
from ferrule.testing.crashes import CrashingStore
from ferrule.testing.reply import Reply

Overrides = Mapping[Callable[..., Any], Callable[..., Any]]

_CAN_ANSWER: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}


class AsyncClient:
    """Runs an app on the test's event loop, and calls it through its HTTP layers with no socket.

    The app gets an empty store in memory, and accepts this client's callers in place of its own auth.
    """

    def __init__(
        self,
        app: App,
        *,
        caller: Caller | None = None,
        era: Era | None = None,
        replicas: int = 1,
        overrides: Overrides | None = None,
        tasks: bool = True,
        can_answer: bool = True,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 60,
        **settings: Unpack[SettingsOptions],
    ) -> None:
        if era is not None and era not in VERSIONS:
            raise ValueError(f'era is {era!r}. It takes "modern" (2026-07-28) or "legacy" (2025-11-25).')
        if replicas < 1:
            raise ValueError("replicas takes a whole number above 0.")
        if refused := settings.keys() & {"store", "store_url", "sign_in"}:
            raise TypeError(f"A test client takes no {min(refused)}: it has a store and tokens of its own.")
        for original, replacement in (overrides or {}).items():
            if not callable(replacement):
                name = getattr(original, "__name__", original)
                raise TypeError(f"The override of {name} is a value. Write {{{name}: lambda: value}}.")

        # Of the era and auth, only what the code declares counts: the environment's belong to a deployment.
        declared = app.declared_settings
        implied = dict(declared.get("auth") or {}).get("implied_scopes") or {}
        auth = settings.get("auth") or Auth(required=False, implied_scopes=implied)
        flags = {"protocol_era": declared.get("protocol_era") or "auto", **settings}
        self._store = CrashingStore()
        self._server = InProcessServer(app, self._store, auth, flags, replicas)
        self._clock, sessions = SkippingClock(self._store), TokenSessions(self._server)
        for replica in self._server.replicas:
            replica.runtime.use_clock(self._clock)
            replica.runtime.links.browsers = lambda: sessions
            replica.runtime.after_step = self._store.after_step
            replica.runtime.dependency_overrides.update(overrides or {})
        self._host = _HostTask(self._server)
        self._era = era or ("legacy" if self._server.runtime.settings.protocol_era == "legacy" else "modern")
        self._tasks, self._can_answer, self._headers, self._timeout = (
            tasks,
            can_answer,
            headers or {},
            timeout,
        )
        self._connection = self._connect(caller)
        self._last: ScriptedCall | None = None

    async def __aenter__(self) -> Self:
        await self._host.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._host.stop()

    def as_caller(self, caller: Caller | None) -> Self:
        """Another user's client of the same running app."""
        other = copy.copy(self)
        other._connection = other._connect(caller)
        other._last = None
        return other

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        answers: Iterable[Any] = (),
        crash_after: str | None = None,
    ) -> Reply:
        """Call a tool, answer its questions in order, and follow its task if it becomes one.

        With `crash_after`, the run stops dead once that step is recorded, and is taken up as in production.
        Time skips to the end of each sleep, backoff and timeout.
        """
        __tracebackhide__ = True
        call = self._tool_call(tool, arguments, answers)
        async with (
            self._bounded(tool),
            self._clock.skipping_for(
                lambda: call.task.taskId if call.task else None, self._server.runtime.tasks
            ),
        ):
            with self._store.crash_after(crash_after):
                return await call.finish()

    async def start(
        self, tool: str, arguments: Mapping[str, Any] | None = None, *, answers: Iterable[Any] = ()
    ) -> "AsyncTask":
        """Call a tool that becomes a task, and return as soon as it has."""
        __tracebackhide__ = True
        call = self._tool_call(tool, arguments, answers)
        async with self._bounded(tool):
            call.reply.raw = await call.start()
        if call.task is None:
            raise AssertionError(f"{tool} did not become a task. It gave {call.reply!r}.")
        return AsyncTask(call.task.taskId, call, self._bounded, self._clock, self._server.runtime.tasks)

    async def signal(self, name: str, value: Any = None, *, key: str | None = None) -> None:
        """Send a signal, as `app.signal` does, and return once the tasks that it wakes have gone on."""
        async with self._bounded("the signal"):
            await self._server.runtime.signals.send(channel_of(name), value, key)
            await self._clock.skip(0)

    async def skip(self, time: Duration) -> None:
        """Move the time of sleeps, backoffs and timeouts on, and let tasks do what falls due meanwhile."""
        async with self._bounded("the time to pass"):
            await self._clock.skip(seconds_of(time, "skip"))

    async def http(self, method: str, path: str, **options: Any) -> httpx2.Response:
        """Call one of the app's routes as this caller. `options` are httpx2's, such as `json=`."""
        http = httpx2.AsyncClient(transport=self._server, headers=self._sent_headers)
        async with self._bounded(path):
            return await http.request(method, self._server.url.join(path), **options)

    async def answer(self, asked: "Reply | AsyncTask", answer: Any) -> None:
        """Answer on the page that a reply or a task links to: a dict, model, bool, `Path` or `Declined`."""
        __tracebackhide__ = True
        if answer is Declined or isinstance(answer, Declined):
            form: dict[str, Any] = {"_action": "decline"}
        elif isinstance(answer, Path):
            form = {"file": answer}
        elif isinstance(answer, bool):
            form = {"confirm": "true"} if answer else {"_action": "decline"}
        else:
            form = to_jsonable_python(answer, by_alias=True, exclude_none=True)
        await self._submit(asked, form)

    async def approve(self, asked: "Reply | AsyncTask", comment: str = "") -> None:
        """As this client's caller, approve what a reply or a task waits for."""
        __tracebackhide__ = True
        await self._submit(asked, {"decision": "approve", "comment": comment})

    async def refuse(self, asked: "Reply | AsyncTask", comment: str = "") -> None:
        """As this client's caller, refuse to approve what a reply or a task waits for."""
        __tracebackhide__ = True
        await self._submit(asked, {"decision": "refuse", "comment": comment})

    async def repeat(self) -> Reply:
        """Send the last round of the last call again, as a client does that missed the response."""
        __tracebackhide__ = True
        if self._last is None:
            raise RuntimeError("There is no call to repeat yet.")
        async with self._bounded("the repeated round"):
            return await self._last.repeated().finish()

    async def read(self, uri: str, *, answers: Iterable[Any] = ()) -> Reply:
        """Read a resource, and answer its questions in order."""
        __tracebackhide__ = True
        async with self._bounded(uri):
            return await self._new_call("resources/read", {"uri": uri}, answers).finish()

    async def prompt(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, answers: Iterable[Any] = ()
    ) -> Reply:
        """Get a prompt, and answer its questions in order. Arguments are sent as text."""
        __tracebackhide__ = True
        # The protocol carries a prompt's arguments only as text, and has no null for them.
        texts = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in to_jsonable_python(dict(arguments or {}), by_alias=True).items()
            if value is not None
        }
        async with self._bounded(name):
            return await self._new_call("prompts/get", {"name": name, "arguments": texts}, answers).finish()

    async def list_tools(self) -> list[Json]:
        """The tools that this caller is shown, from every page."""
        return await self._list("tools")

    async def list_resources(self) -> list[Json]:
        """The resources that this caller is shown, from every page."""
        return await self._list("resources")

    async def list_resource_templates(self) -> list[Json]:
        """The resource templates that this caller is shown, from every page."""
        return await self._list("resourceTemplates")

    async def list_prompts(self) -> list[Json]:
        """The prompts that this caller is shown, from every page."""
        return await self._list("prompts")

    async def request(self, method: str, params: Mapping[str, Any] | None = None) -> Json:
        """Send any one request, and return its result as it came."""
        __tracebackhide__ = True
        async with self._bounded(method):
            return await self._connection.request(method, params or {})

    def _connect(self, caller: Caller | None) -> Connection:
        headers, self._caller = httpx2.Headers(self._headers), caller
        if isinstance(caller, Caller):
            headers["authorization"] = f"Bearer {self._server.issue_token(caller)}"
        elif caller is not None:
            raise TypeError(f'caller is {caller!r}. It takes a ferrule.Caller, such as Caller("ann").')
        self._sent_headers = headers
        connection = Connection(
            httpx2.AsyncClient(transport=self._server),
            self._server.url,
            self._era,
            info={"name": "ferrule.testing", "version": "1"},
            capabilities=_CAN_ANSWER if self._can_answer else {},
            tasks=self._tasks,
            headers=headers,
        )
        tools = self._server.runtime.catalog.tools
        connection.input_schemas = lambda name: (tool := tools.get(name)) and tool.header_schema
        return connection

    async def _submit(self, asked: "Reply | AsyncTask", form: Mapping[str, Any]) -> None:
        __tracebackhide__ = True
        async with self._bounded("the page"):
            shown = asked.raw if isinstance(asked, Reply) else await asked.get()
            while META_KEY not in shown.get("_meta", {}):
                if isinstance(asked, Reply) or shown["status"] != "working":
                    raise AssertionError(f"There is no link to a page in {shown}")
                await asyncio.sleep(POLL_SECONDS)
                shown = await asked.get()
            await submit(self._server, self._caller, shown["_meta"][META_KEY]["url"], form)
            await self._clock.skip(0)

    async def _list(self, key: str) -> list[Json]:
        async with self._bounded(f"the list of {key}"):
            return [entry for page in await self._connection.pages(key) for entry in page[key]]

    def _tool_call(
        self, name: str, arguments: Mapping[str, Any] | None, answers: Iterable[Any]
    ) -> ScriptedCall:
        params: Json = {"name": name, "arguments": arguments or {}}
        tool, modern = self._server.runtime.catalog.tools.get(name), self._connection.modern
        if tool and not modern and tool.task != "forbidden" and self._tasks:
            params["task"] = {}
        call = self._new_call("tools/call", params, answers)
        if tool and tool.always_wraps:
            call.reply.wrapped = True
        elif tool and not modern:
            schema = tool.listing(True).get("outputSchema")
            call.reply.wrapped = schema and schema != tool.listing(False)["outputSchema"]
        return call

    def _new_call(self, method: str, params: Json, answers: Iterable[Any]) -> ScriptedCall:
        self._last = ScriptedCall(self._connection, method, params, answers, self._store)
        return self._last

    @contextlib.asynccontextmanager
    async def _bounded(self, subject: str) -> AsyncIterator[None]:
        __tracebackhide__ = True
        if not self._host.running:
            raise RuntimeError("The app is not running. Use the client inside its `with` block.")
        try:
            async with asyncio.timeout(self._timeout) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(
                f"Waited {self._timeout} s for {subject}. The client's timeout= sets this."
            ) from None


class AsyncTask:
    """A task that was started and may still be running."""

    def __init__(
        self,
        task_id: str,
        call: ScriptedCall,
        bounded: Callable[[str], AbstractAsyncContextManager[None]],
        clock: SkippingClock,
        tasks: TaskService,
    ) -> None:
        self._clock = clock
        self._tasks = tasks
        self.id = task_id
        self._bounded = bounded
        self._call = call

    async def get(self) -> Json:
        """The task as `tasks/get` shows it now."""
        __tracebackhide__ = True
        async with self._bounded("the task"):
            return await self._call.get_task()

    async def until(self, status: str) -> Json:
        """Wait until the task has this status. Fails the test if it ends with another."""
        __tracebackhide__ = True
        async with self._bounded(f"the task to be {status}"):
            while (task := await self._call.get_task())["status"] != status:
                if task["status"] in FINISHED:
                    raise AssertionError(f"The task is {task['status']}, and will never be {status}: {task}")
                await asyncio.sleep(POLL_SECONDS)
        return task

    async def result(self, *, answers: Iterable[Any] = ()) -> Reply:
        """Follow the task to its end, skipping time. These answers come after any that `start` was given."""
        __tracebackhide__ = True
        self._call.add_answers(answers)
        async with self._bounded("the task's result"), self._clock.skipping_for(lambda: self.id, self._tasks):
            return await self._call.task_reply()

    async def retry(self) -> None:
        """Go on from the step that failed, as `ferrule tasks retry` does."""
        __tracebackhide__ = True
        if await self._tasks.retry(self.id) is None:
            raise AssertionError("The task has not failed, so it cannot be retried.")

    async def cancel(self) -> None:
        """Cancel the task."""
        __tracebackhide__ = True
        async with self._bounded("the task to be cancelled"):
            await self._call.task_request("tasks/cancel")


class _HostTask:
    """Runs the server in a task of its own, since a fixture may start and stop it from different ones."""

    def __init__(self, server: InProcessServer) -> None:
        self._server = server
        self._stopping = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def running(self) -> bool:
        return self._task is not None and not self._stopping.is_set()

    async def start(self) -> None:
        if self._task is not None:
            raise RuntimeError("A test client starts once. Make another.")
        started = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._run(started))
        try:
            await asyncio.wait([started, self._task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._task.cancel()
            raise
        if self._task.done():
            await self.stop()

    async def stop(self) -> None:
        self._stopping.set()
        if self._task is not None:
            await self._task

    async def _run(self, started: asyncio.Future[None]) -> None:
        async with self._server.running():
            started.set_result(None)
            await self._stopping.wait()
