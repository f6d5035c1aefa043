"""Gives a handler the answer to its question, or stops it until there is one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ferrule import audit
from ferrule.catalog import clean_text
from ferrule.errors import Declined
from ferrule.runs import format_1
from ferrule.runs.attempt import Attempt, Refusal
from ferrule.runs.call import Call
from ferrule.runs.faults import CannotAsk
from ferrule.runs.links import Links
from ferrule.runs.outcomes import Detach
from ferrule.runs.questions import ASKED_AGAIN, MAX_TRIES, QuestionLog, is_relayed, missing_capability

T = TypeVar("T")

NO_FALLBACK: Any = object()


class NoValidAnswer(Declined):
    """The client's answers did not fit, as often as a question is put. That counts as a dismissal."""

    def __init__(self, reason: str) -> None:
        super().__init__("cancel")
        self.args = (f"The question was put {MAX_TRIES} times, and no answer was valid: {reason}.",)


@dataclasses.dataclass
class Asker:
    """Asks the questions of one attempt."""

    call: Call
    attempt: Attempt
    links: Links

    async def elicit(
        self,
        params: dict[str, Any],
        read: Callable[[Any], T],
        key: str | None,
        fallback: T,
        via_model: bool = False,
    ) -> T:
        """Ask the user, and raise `Declined` unless they accept."""

        def accepted(response: Mapping[str, Any]) -> T:
            if response["action"] != "accept":
                raise Declined(response["action"])
            return read(response.get("content"))

        request = {"method": "elicitation/create", "params": params}
        return await self.answer(request, accepted, key, fallback, via_model)

    async def answer(
        self,
        request: dict[str, Any],
        read: Callable[[Any], T],
        key: str | None,
        fallback: T,
        via_model: bool = False,
    ) -> T:
        """The answer as `read` gives it. A `ValueError` from `read` has the question put again."""
        self.call.personal = True
        attempt, log = self.attempt, self.attempt.run.questions
        request = attempt.mask.hide(request)
        question = attempt.identify(request, key)._replace(via_model=via_model)
        id_ = question.id or ""
        if attempt.run.format == 1 and id_ not in log.answers and not attempt.in_handler():
            id_ = format_1.answer_in_branch(request, key, log.answers) or id_
        if id_ in log.answers:
            if attempt.run.journal and id_ in log.positions:
                await attempt.replay.wait_for_position(log.positions[id_])
                await attempt.checkpoint()
            try:
                attempt.refusal = Refusal(id_, attempt.steps_taken)
                if (answer := read(log.answers[id_])) is not False:
                    attempt.refusal = None
                return answer
            except ValueError as error:
                log.reject(id_, str(error))
        if reasons := log.rejections.get(id_):
            if len(reasons) >= MAX_TRIES:
                attempt.refusal = Refusal(id_, attempt.steps_taken)
                raise NoValidAnswer(reasons[-1])
            question = question._replace(request=_with_reason(request, reasons[-1]))
        if required := missing_capability(request, self.call.requester.answerable):
            call = self.call
            if fallback is not NO_FALLBACK:
                attempt.refusal = Refusal(id_, attempt.steps_taken) if fallback is False else None
                return fallback
            if call.may_detach and getattr(call.entry, "durable", False):
                await attempt.stop_when_settled(Detach())
            if not ((via_model and call.durable) or self.links.can_ask(call, request)):
                raise CannotAsk(required)
        return await attempt.pause_for(question)


def audit_answers(call: Call, log: QuestionLog, responses: Mapping[str, Any]) -> None:
    """Record that a caller with a token has answered. A task records the answers that are passed on to it."""
    if call.caller is not None and not is_relayed(log.state) and log.open.keys() & responses.keys():
        audit.record("answered", call.caller, method=call.method, name=call.entry.name, via="client")


def form(message: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of a request for a form."""
    return {"mode": "form", "message": clean_text(message), "requestedSchema": schema}


def read_yes_or_no(content: Any) -> bool:
    """The answer to `YES_OR_NO`."""
    if not isinstance(answer := (content or {}).get("confirm"), bool):
        raise ValueError("it is neither yes nor no")
    return answer


def _with_reason(request: dict[str, Any], reason: str) -> dict[str, Any]:
    params = request["params"]
    if "message" not in params:
        return request
    message = f"{params['message']}{ASKED_AGAIN}{clean_text(reason)}."
    return {**request, "params": {**params, "message": message}}
