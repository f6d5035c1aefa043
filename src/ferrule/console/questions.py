"""The page on which a person answers a task's question."""

import contextlib
import dataclasses
import re
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import QueryParams, UploadFile
from starlette.responses import Response

from ferrule import audit
from ferrule.caller import Caller
from ferrule.catalog.upload import safe_name
from ferrule.console.fields import Field, answer_of, fields_of
from ferrule.console.visits import Interruption, Visit
from ferrule.runs.files import FileStore, NoRoom
from ferrule.runs.links import OpenQuestion, open_questions
from ferrule.runs.questions import ASKED_AGAIN, YES_OR_NO
from ferrule.runs.task_record import TaskDetail, load_call
from ferrule.runs.tasks.service import TaskService
from ferrule.runs.transfers import UPLOAD_MODE
from ferrule.store import Task

# How long the page waits for a task that is running: to reject an answer, or to ask its next question.
_FOLLOW_SECONDS = 2
_QUESTION_ID = re.compile(r"[0-9a-f]{16}")


@dataclasses.dataclass
class QuestionPage:
    """Opening it changes nothing. It is the caller's alone or, with no auth, its address is the secret."""

    tasks: TaskService

    async def __call__(self, visit: Visit) -> Response:
        """Show the question, or take its answer."""
        task_id, question_id = (visit.request.path_params[name].lower() for name in ("task", "question"))
        task, caller = await self._own_task(visit, task_id, question_id)
        if not _QUESTION_ID.fullmatch(question_id):
            raise visit.stop(404, "This link does not work", "Its end is cut off, or has something added.")
        if task.status == "working" and not _find(task, question_id) and not _was_answered(task, question_id):
            task = await self._once_parked(task, caller)
        if (question := _find(task, question_id)) is None:
            return self._closed(visit, task, question_id, 409 if visit.request.method == "POST" else 200)
        if visit.request.method != "POST":
            return self._form(visit, task, question, None)

        params, posted = question.request["params"], QueryParams()
        if params.get("mode") == UPLOAD_MODE:
            response = await self._take_file(visit, task, question)
        else:
            posted = await visit.form()
            response = {"action": "decline" if posted.get("_action") == "decline" else "accept"}
            if response["action"] == "accept" and "requestedSchema" in params:
                fields = fields_of(params["requestedSchema"], posted)
                if (content := answer_of(fields)) is None:
                    return self._form(visit, task, question, fields, 422)
                response["content"] = content
        if not await self.tasks.answer(task.id, {question.key: response}):
            return self._closed(visit, await self.tasks.find(task.id, caller) or task, question_id, 409)
        audit.record("answered", visit.person, tool=task.tool, task_id=task.id, action=response["action"])
        if response["action"] == "accept" and _web_address(params):
            return visit.pages.redirect(params["url"])

        task = await self._once_parked(task, caller)
        if again := _find(task, question_id):
            return self._form(visit, task, again, _posted_fields(again, posted), 422)
        if response["action"] == "accept" and _ran_out_of_tries(task, question_id):
            text = "It did not fit either, and that was the last try. Go back to your conversation."
            raise visit.stop(422, "Your answer was not accepted", text)
        return self._closed(visit, task, question_id, 200, declined=response["action"] == "decline", now=True)

    async def _take_file(self, visit: Visit, task: Task, question: OpenQuestion) -> dict[str, Any]:
        files = FileStore(self.tasks.settings, self.tasks.store)
        async with visit.form_with_file(files.settings.max_file_bytes) as form:
            if form.get("_action") == "decline":
                return {"action": "decline"}
            if not isinstance(file := form.get("file"), UploadFile) or not file.filename:
                raise Interruption(self._form(visit, task, question, None, 422))
            try:
                kept = await files.keep("upload", task.owner, file.file)
            except NoRoom as error:
                raise visit.stop(413, "The file was not taken", str(error)) from None
        about = {"name": safe_name(file.filename), "type": (file.content_type or "")[:300]}
        return {"action": "accept", "content": {"id": kept.id, "size": kept.size, **about}}

    async def _own_task(self, visit: Visit, task_id: str, question_id: str) -> tuple[Task, Caller | None]:
        task = await self.tasks.find(task_id, None) if self.tasks.access.summary.task_tools else None
        if task is not None:
            return task, None
        if visit.browsers is not None:
            person = await visit.require_sign_in(self.tasks.links.path("questions", task_id, question_id))
            if (task := await self.tasks.find(task_id, person)) is not None:
                # The tool's scopes were checked when it was called. A browser may have been given fewer.
                return task, load_call(task.request).caller
        mistaken = ", or it is meant for another account" if visit.person else ""
        raise visit.stop(404, "This link does not work", f"It has expired or is incomplete{mistaken}.")

    async def _once_parked(self, task: Task, caller: Caller | None) -> Task:
        follower = caller and dataclasses.replace(caller, expires_at=None)
        async with contextlib.aclosing(self.tasks.follow(task.id, follower, _FOLLOW_SECONDS)) as changes:
            async for task in changes:
                if task.status != "working":
                    break
        return task

    def _form(
        self, visit: Visit, task: Task, question: OpenQuestion, fields: list[Field] | None, status: int = 200
    ) -> Response:
        params = question.request["params"]
        max_file_bytes = self.tasks.settings.max_file_bytes if params.get("mode") == UPLOAD_MODE else 0
        return question_form(visit, task.tool, params, fields, status, max_file_bytes=max_file_bytes)

    def _closed(
        self,
        visit: Visit,
        task: Task,
        question_id: str,
        status: int,
        declined: bool = False,
        now: bool = False,
    ) -> Response:
        following = next(iter(open_questions(task)), None)
        if following is not None and now:
            return visit.pages.redirect(following.id)
        heading, text = "This question is closed", "It has been answered, or it is no longer needed."
        if now:
            heading = "You declined" if declined else "Your answer is in"
            text = "You can close this page and go back to your conversation."
        elif task.status == "cancelled":
            text = "The work that it was about has been cancelled."
        return visit.render("message.html", status, heading=heading, text=text, done=now)


def question_form(
    visit: Visit,
    tool: str,
    params: dict[str, Any],
    fields: list[Field] | None,
    status: int = 200,
    *,
    max_file_bytes: int = 0,
    number: int = 0,
) -> Response:
    """A question's page. A `number` comes back as the field `_question`, where one address shows several."""
    message, _, rejection = params["message"].partition(ASKED_AGAIN)
    schema = params.get("requestedSchema", {"properties": {}})
    return visit.render(
        "question.html",
        status,
        tool=tool,
        message=message,
        rejection=rejection,
        fields=fields_of(schema) if fields is None else fields,
        yes_or_no=schema == YES_OR_NO,
        max_file_bytes=max_file_bytes,
        no_file=status == 422,
        address=params.get("url"),
        host=_web_address(params),
        number=number,
    )


def _find(task: Task, question_id: str) -> OpenQuestion | None:
    questions = open_questions(task, even_at_work=True)
    return next((question for question in questions if question.id == question_id), None)


def _was_answered(task: Task, question_id: str) -> bool:
    return any(known.startswith(question_id) for known in TaskDetail.of(task).questions.answers)


def _ran_out_of_tries(task: Task, question_id: str) -> bool:
    detail = TaskDetail.of(task)
    ended_by = (detail.cause and detail.cause.question) or ""
    return ended_by.startswith(question_id) and ended_by in detail.questions.rejections


def _posted_fields(question: OpenQuestion, posted: QueryParams) -> list[Field]:
    return fields_of(question.request["params"].get("requestedSchema", {"properties": {}}), posted)


def _web_address(params: dict[str, Any]) -> str | None:
    """The host of the page that the user is asked to visit, if a browser may be sent there."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(str(params.get("url", "")))
        if parts.scheme in ("http", "https") and parts.geturl().isascii() and params["url"].isprintable():
            return parts.hostname
    return None
