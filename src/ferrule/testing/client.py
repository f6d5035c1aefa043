"""The test client for ordinary tests: the async one, on an event loop in a thread."""

import asyncio
import contextlib
import copy
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, ParamSpec, Self, TypeVar, Unpack

import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal

from ferrule.app import App
from ferrule.caller import Caller
from ferrule.client.connection import Era, Json
from ferrule.runs.clock import Duration
from ferrule.serving.exits import run_past_exits
from ferrule.settings import SettingsOptions
from ferrule.testing.async_client import AsyncClient, AsyncTask, Overrides
from ferrule.testing.reply import Reply

P = ParamSpec("P")
T = TypeVar("T")


class Client:
    """Runs an app in a thread, and calls it through its HTTP layers with no socket.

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
        self._async = AsyncClient(
            app,
            caller=caller,
            era=era,
            replicas=replicas,
            overrides=overrides,
            tasks=tasks,
            can_answer=can_answer,
            headers=headers,
            timeout=timeout,
            **settings,
        )
        self._loop = _LoopThread()

    def __enter__(self) -> Self:
        self._loop.start(self._async)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.stop()

    def as_caller(self, caller: Caller | None) -> Self:
        """Another user's client of the same running app."""
        other = copy.copy(self)
        other._async = self._async.as_caller(caller)
        return other

    def call(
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
        return self._loop.run(self._async.call, tool, arguments, answers=answers, crash_after=crash_after)

    def start(
        self, tool: str, arguments: Mapping[str, Any] | None = None, *, answers: Iterable[Any] = ()
    ) -> "Task":
        """Call a tool that becomes a task, and return as soon as it has."""
        __tracebackhide__ = True
        return Task(self._loop, self._loop.run(self._async.start, tool, arguments, answers=answers))

    def signal(self, name: str, value: Any = None, *, key: str | None = None) -> None:
        """Send a signal, as `app.signal` does, and return once the tasks that it wakes have gone on."""
        self._loop.run(self._async.signal, name, value, key=key)

    def skip(self, time: Duration) -> None:
        """Move the time of sleeps, backoffs and timeouts on, and let tasks do what falls due meanwhile."""
        self._loop.run(self._async.skip, time)

    def http(self, method: str, path: str, **options: Any) -> httpx2.Response:
        """Call one of the app's routes as this caller. `options` are httpx2's, such as `json=`."""
        return self._loop.run(self._async.http, method, path, **options)

    def answer(self, asked: "Reply | Task", answer: Any) -> None:
        """Answer on the page that a reply or a task links to: a dict, model, bool, `Path` or `Declined`."""
        __tracebackhide__ = True
        self._loop.run(self._async.answer, _inner(asked), answer)

    def approve(self, asked: "Reply | Task", comment: str = "") -> None:
        """As this client's caller, approve what a reply or a task waits for."""
        __tracebackhide__ = True
        self._loop.run(self._async.approve, _inner(asked), comment)

    def refuse(self, asked: "Reply | Task", comment: str = "") -> None:
        """As this client's caller, refuse to approve what a reply or a task waits for."""
        __tracebackhide__ = True
        self._loop.run(self._async.refuse, _inner(asked), comment)

    def repeat(self) -> Reply:
        """Send the last round of the last call again, as a client does that missed the response."""
        __tracebackhide__ = True
        return self._loop.run(self._async.repeat)

    def read(self, uri: str, *, answers: Iterable[Any] = ()) -> Reply:
        """Read a resource, and answer its questions in order."""
        __tracebackhide__ = True
        return self._loop.run(self._async.read, uri, answers=answers)

    def prompt(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, answers: Iterable[Any] = ()
    ) -> Reply:
        """Get a prompt, and answer its questions in order. Arguments are sent as text."""
        __tracebackhide__ = True
        return self._loop.run(self._async.prompt, name, arguments, answers=answers)

    def list_tools(self) -> list[Json]:
        """The tools that this caller is shown, from every page."""
        return self._loop.run(self._async.list_tools)

    def list_resources(self) -> list[Json]:
        """The resources that this caller is shown, from every page."""
        return self._loop.run(self._async.list_resources)

    def list_resource_templates(self) -> list[Json]:
        """The resource templates that this caller is shown, from every page."""
        return self._loop.run(self._async.list_resource_templates)

    def list_prompts(self) -> list[Json]:
        """The prompts that this caller is shown, from every page."""
        return self._loop.run(self._async.list_prompts)

    def request(self, method: str, params: Mapping[str, Any] | None = None) -> Json:
        """Send any one request, and return its result as it came."""
        __tracebackhide__ = True
        return self._loop.run(self._async.request, method, params)


class Task:
    """A task that was started and may still be running."""

    def __init__(self, loop: "_LoopThread", task: AsyncTask) -> None:
        self.id = task.id
        self._loop = loop
        self._async = task

    def get(self) -> Json:
        """The task as `tasks/get` shows it now."""
        __tracebackhide__ = True
        return self._loop.run(self._async.get)

    def until(self, status: str) -> Json:
        """Wait until the task has this status. Fails the test if it ends with another."""
        __tracebackhide__ = True
        return self._loop.run(self._async.until, status)

    def result(self, *, answers: Iterable[Any] = ()) -> Reply:
        """Follow the task to its end, skipping time. These answers come after any that `start` was given."""
        __tracebackhide__ = True
        return self._loop.run(self._async.result, answers=answers)

    def retry(self) -> None:
        """Go on from the step that failed, as `ferrule tasks retry` does."""
        __tracebackhide__ = True
        self._loop.run(self._async.retry)

    def cancel(self) -> None:
        """Cancel the task."""
        __tracebackhide__ = True
        self._loop.run(self._async.cancel)


def _inner(asked: Reply | Task) -> Reply | AsyncTask:
    return asked._async if isinstance(asked, Task) else asked


def _new_loop() -> asyncio.AbstractEventLoop:
    """A loop that, like the server's, outlasts a `sys.exit` in a handler's branch."""
    loop = asyncio.new_event_loop()
    run = loop.run_until_complete
    vars(loop)["run_until_complete"] = lambda main: run_past_exits(
        run, asyncio.ensure_future(main, loop=loop)
    )
    return loop


class _LoopThread:
    def __init__(self) -> None:
        self._portal: BlockingPortal | None = None
        self._stack = contextlib.ExitStack()

    def start(self, client: AsyncClient) -> None:
        with contextlib.ExitStack() as stack:
            portal = stack.enter_context(
                start_blocking_portal(backend_options={"loop_factory": _new_loop}, name="ferrule-testing")
            )
            stack.enter_context(portal.wrap_async_context_manager(client))
            self._portal, self._stack = portal, stack.pop_all()

    def stop(self) -> None:
        self._portal = None
        self._stack.close()

    def run(self, fn: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        if self._portal is None:
            raise RuntimeError("The app is not running. Use the client inside its `with` block.")
        running = self._portal.start_task_soon(functools.partial(fn, *args, **kwargs))
        try:
            error = running.exception()
        finally:
            running.cancel()  # Ctrl-C must not leave the call behind.
        if error is not None:
            raise error
        return running.result()
