"""A call whose questions are answered from a test's list, and which keeps what happens in a `Reply`."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from ferrule.client.call import Call, TaskState
from ferrule.client.connection import Connection, Json, RequestError
from ferrule.errors import Declined
from ferrule.runs.questions import ASKED_AGAIN
from ferrule.testing.crashes import CrashingStore
from ferrule.testing.reply import Progress, Question, Reply

POLL_SECONDS = 0.01


class ScriptedCall(Call):
    """It sends a request again if a crash that the test asked for ended it."""

    max_rounds = sys.maxsize

    def __init__(
        self, connection: Connection, method: str, params: Json, answers: Iterable[Any], store: CrashingStore
    ) -> None:
        super().__init__(connection, method, params)
        self.reply = Reply()
        self._answers: list[Any] = []
        self._asked = self.reply.questions
        self._store = store
        self._last_round = method, params
        self.add_answers(answers)

    @property
    def poll_seconds(self) -> float:
        """Tests do not wait for the interval that the server asks for."""
        return POLL_SECONDS

    def add_answers(self, answers: Iterable[Any]) -> None:
        """Put answers after those that it has."""
        if isinstance(answers, str | Mapping) or not isinstance(answers, Iterable):
            raise TypeError(f"answers takes a list, with one answer for each question: answers=[{answers!r}]")
        self._answers += answers

    def repeated(self) -> "ScriptedCall":
        """A call that starts with this one's last round."""
        method, params = self._last_round
        again = ScriptedCall(self.connection, method, params, self._answers, self._store)
        again.reply.wrapped = self.reply.wrapped
        if method == "tasks/update":
            again.task = self.task
        return again

    async def finish(self) -> Reply:
        """Make the call, and follow its task if it becomes one."""
        __tracebackhide__ = True
        self.reply.raw = await self.start()
        return await self.task_reply() if self.task else self.reply

    async def task_reply(self) -> Reply:
        """Follow the task to its end."""
        __tracebackhide__ = True
        self.reply.task_id = self.task.taskId if self.task else None
        self.reply.raw = await self.follow()
        return self.reply

    async def send(self, method: str, params: Json) -> Json:
        """Send a request, and keep it for `repeated` if it is a round."""
        __tracebackhide__ = True
        if method in ("tasks/get", "tasks/result", "tasks/cancel"):
            return await super().send(method, params)
        self._last_round = method, params
        while True:
            crashes, asked = self._store.crashes, len(self._asked)
            try:
                return await super().send(method, params)
            except RequestError as error:
                if self._store.crashes == crashes or not error.retryable:
                    raise
            # The client sends the request again, and its user gives the same answers.
            del self._asked[asked:]

    def on_notification(self, method: str, params: Json) -> None:
        """Keep progress and log messages."""
        if method == "notifications/progress":
            self.reply.progress.append(
                Progress(params["progress"], params.get("total"), params.get("message"))
            )
        elif method == "notifications/message":
            self.reply.logs.append((params["level"], params["data"]))

    def on_working(self, task: TaskState) -> None:
        """Keep the task's progress, if it has changed."""
        progress = Progress(task.meta.progress.done, task.meta.progress.total, task.statusMessage)
        if task.statusMessage is not None and self.reply.progress[-1:] != [progress]:
            self.reply.progress.append(progress)

    def answer(self, request: Json) -> Json:
        """The next answer, as a client would send it. Fails the test if none is left, or it does not fit."""
        __tracebackhide__ = True
        question = Question(request["method"], request.get("params") or {})
        advice = self._advice(question)
        if len(self._asked) >= len(self._answers):
            raise AssertionError(
                f"There is no scripted answer for question {len(self._asked) + 1}, {_describe(question)}"
                f"{advice or ' Add one to answers=[...].'}"
            )
        answer = self._answers[len(self._asked)]
        self._asked.append(question)
        if callable(answer) and answer is not Declined:
            answer = answer(question)
        response = _response(question, Declined() if answer is Declined else answer)
        if response is None:
            raise AssertionError(
                f"Answer {len(self._asked)}, {answer!r}, does not fit {_describe(question)}{advice}"
            )
        return response

    def _advice(self, question: Question) -> str:
        """The server asks again after an answer that it refuses, which puts the later answers out of step."""
        if not self._asked or ASKED_AGAIN not in (question.message or ""):
            return ""
        return (
            f" It was just asked, so the answer {self._answers[len(self._asked) - 1]!r} may not fit the form."
        )


def _response(question: Question, answer: Any) -> Json | None:
    if question.method == "roots/list":
        if not isinstance(answer, list | tuple):
            return None
        return {"roots": [{"uri": root} if isinstance(root, str) else _json(root) for root in answer]}
    if question.method == "sampling/createMessage":
        if isinstance(answer, str):
            return {"role": "assistant", "model": "test", "content": {"type": "text", "text": answer}}
        return _object(answer)
    if isinstance(answer, Declined):
        return {"action": answer.action}
    if question.params.get("mode") == "url":
        return {"action": "accept" if answer else "decline"} if isinstance(answer, bool) else None
    fields = question.params["requestedSchema"]["properties"]
    if isinstance(answer, bool) and [field.get("type") for field in fields.values()] == ["boolean"]:
        answer = dict.fromkeys(fields, answer)
    content = _object(answer)
    return None if content is None else {"action": "accept", "content": content}


def _json(value: Any) -> Any:
    return to_jsonable_python(value, by_alias=True, exclude_none=True, fallback=lambda _: None)


def _object(value: Any) -> Json | None:
    converted = _json(value)
    return converted if isinstance(converted, dict) else None


def _describe(question: Question) -> str:
    if question.method == "roots/list":
        return "a request for roots. It takes a list of URIs."
    if question.method == "sampling/createMessage":
        return "a request to sample the model. It takes the model's text."
    if question.params.get("mode") == "url":
        return f"{question.message!r}, to visit {question.params['url']}. It takes True or False."
    fields = question.params["requestedSchema"]["properties"]
    return f"{question.message!r}. It takes a dict with the fields {json.dumps(fields)}, or Declined."
