"""One call from its first request to its result, through its questions and its task."""

import abc
import asyncio

from mcp_types import ErrorData, InputRequiredResult
from pydantic import BaseModel, Field

from ferrule.client.connection import Connection, Json, RequestError


class _Progress(BaseModel):
    done: float | None = None
    total: float | None = None


class _Meta(BaseModel):
    """The protocol gives a task only a message. A Ferrule server adds the numbers."""

    progress: _Progress = Field(_Progress(), alias="ferrule/progress")


class TaskState(BaseModel):
    """What a client needs of a task. The two eras name the interval differently."""

    taskId: str
    status: str
    statusMessage: str | None = None
    pollIntervalMs: float | None = None
    pollInterval: float | None = None
    inputRequests: dict[str, Json] | None = None
    result: Json | None = None
    error: ErrorData | None = None
    meta: _Meta = Field(_Meta.model_validate({}), alias="_meta")


class Call(abc.ABC):
    """A subclass answers the server's questions, and shows or keeps its progress."""

    max_rounds = 1000

    def __init__(self, connection: Connection, method: str, params: Json) -> None:
        self.connection = connection
        self.task: TaskState | None = None
        self._method = method
        self._params = {**params, "_meta": {"progressToken": "progress"}}
        self._answered: set[str] = set()

    @abc.abstractmethod
    def answer(self, request: Json) -> Json:
        """The result for a request from the server: a form, a URL to visit, sampling or roots."""

    @abc.abstractmethod
    def on_notification(self, method: str, params: Json) -> None:
        """Called for each notification, such as progress or a log message."""

    @abc.abstractmethod
    def on_working(self, task: TaskState) -> None:
        """Called each time that the task is seen to be working."""

    @property
    def poll_seconds(self) -> float:
        """The wait between two looks at the task."""
        asked = self.task and (self.task.pollIntervalMs or self.task.pollInterval)
        return min(max((asked or 1000) / 1000, 0.05), 30)

    async def send(self, method: str, params: Json) -> Json:
        """Send one of the call's requests. A subclass may send it again after a failure."""
        __tracebackhide__ = True
        return await self.connection.request(method, params, self.on_message)

    def on_message(self, message: Json) -> Json | None:
        """Pass a message from the server to `answer` or `on_notification`."""
        __tracebackhide__ = True
        if "id" in message:
            return self.answer(message)
        self.on_notification(message["method"], message.get("params") or {})
        return None

    async def start(self) -> Json:
        """Answer questions until there is a result. If that is a task, it sets `task`."""
        __tracebackhide__ = True
        params = self._params
        for _ in range(self.max_rounds):
            result = await self.send(self._method, params)
            if result.get("resultType") != "input_required":
                if result.get("resultType") == "task" or ("task" in result and "task" in params):
                    self.task = TaskState.model_validate(result.get("task", result))
                return result
            InputRequiredResult.model_validate(result)
            if not (requests := result.get("inputRequests") or {}):
                await asyncio.sleep(min(self.poll_seconds, 0.25))
            params = {**self._params, "inputResponses": self._answer_all(requests)}
            if "requestState" in result:
                params["requestState"] = result["requestState"]
        raise RequestError(f"The server still has questions after {self.max_rounds} rounds.")

    async def follow(self) -> Json:
        """Answer the task's questions until it ends, and return its result."""
        __tracebackhide__ = True
        if not self.connection.modern:
            return await self._follow_2025()
        while (task := await self._poll()).status != "completed":
            if task.status in ("failed", "cancelled"):
                raise _ended(task)
            requests = task.inputRequests or {}
            if fresh := {key: request for key, request in requests.items() if key not in self._answered}:
                await self.task_request("tasks/update", inputResponses=self._answer_all(fresh))
                self._answered.update(fresh)
            await asyncio.sleep(self.poll_seconds)
        return task.result or {}

    async def get_task(self) -> Json:
        """The task as `tasks/get` shows it now."""
        __tracebackhide__ = True
        result = await self.task_request("tasks/get")
        self.task = TaskState.model_validate(result)
        if self.task.status == "working":
            self.on_working(self.task)
        return result

    async def task_request(self, method: str, **params: Json) -> Json:
        """Send a request about the call's task."""
        __tracebackhide__ = True
        assert self.task is not None
        return await self.send(method, {"taskId": self.task.taskId, **params})

    async def _poll(self) -> TaskState:
        __tracebackhide__ = True
        await self.get_task()
        assert self.task is not None
        return self.task

    async def _follow_2025(self) -> Json:
        __tracebackhide__ = True
        # Questions arrive as requests while `tasks/result` is open.
        result = asyncio.create_task(self.task_request("tasks/result"))
        try:
            while not result.done():
                task = await self._poll()
                await asyncio.wait([result], timeout=self.poll_seconds)
                if task.status == "cancelled" and not result.done():
                    raise _ended(task)
            return result.result()
        finally:
            result.cancel()
            await asyncio.gather(result, return_exceptions=True)

    def _answer_all(self, requests: Json) -> Json:
        __tracebackhide__ = True
        return dict(zip(requests, map(self.answer, requests.values()), strict=True))


def _ended(task: TaskState) -> RequestError:
    if task.status == "cancelled":
        return RequestError("The task was cancelled.")
    if task.error is None:
        return RequestError(f"The task failed: {task.statusMessage}")
    return RequestError(task.error.message, task.error.code, task.error.data)
