"""What a run has asked and been told. It is plain data, kept in sealed state or with a task."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mcp_types import CreateMessageResultWithTools, ElicitResult, ListRootsResult
from pydantic import BaseModel, ValidationError

MAX_TRIES = 3
"""How often one question is put to a client whose answers do not fit."""

ASKED_AGAIN = "\n\nThe last answer was not accepted: "
"""Stands between the message of a question that is put again and the reason."""

RELAYED = "ferrule:relayed"
"""Starts the state of a round that passes a task's questions on. Left unanswered, it ends with the handle."""

YES_OR_NO = {
    "type": "object",
    "properties": {"confirm": {"type": "boolean", "title": "Yes"}},
    "required": ["confirm"],
}

ANSWER_TYPES: Mapping[str, type[BaseModel]] = {
    "elicitation/create": ElicitResult,
    "sampling/createMessage": CreateMessageResultWithTools,
    "roots/list": ListRootsResult,
}


class Question(NamedTuple):
    """A request for the client, under its name on the wire."""

    key: str
    request: dict[str, Any]
    id: str | None = None
    """A digest of the question. None if the handler reads the answer itself, from `input_responses`."""
    via_model: bool = False
    """Whether the model may bring the answer, if the client cannot ask."""


@dataclass(slots=True)
class QuestionLog:
    """The questions of one run, over all its rounds."""

    round: int = 0
    answers: dict[str, Any] = field(default_factory=dict)
    """Responses by question id."""
    open: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Unanswered questions by their key on the wire."""
    state: str | None = None
    responses: dict[str, dict[str, Any]] = field(default_factory=dict)
    """This round's responses for the handler to read itself, each with its method."""
    positions: dict[str, int] = field(default_factory=dict)
    """By question id, where its answer stands in the order of the run's records."""
    rejections: dict[str, list[str]] = field(default_factory=dict)
    """By question id, or else key, why each answer that did not fit was rejected."""

    def start_round(
        self, questions: Iterable[Question], state: str | None, suffix: str = ""
    ) -> dict[str, dict[str, Any]]:
        """Open the questions, and return their requests by key."""
        self.round += 1
        self.state = state
        self.responses, self.open = {}, {}
        requests = {}
        for key, request, id_, via_model in questions:
            self.open[key + suffix] = {"key": key, "id": id_, "method": request["method"]}
            self.open[key + suffix] |= {"via_model": True} if via_model else {}
            requests[key + suffix] = request
        return requests

    def receive(self, responses: Mapping[str, Any]) -> None:
        """Close each open question that has a response, and ignore the other responses."""
        for key in self.open.keys() & responses.keys():
            question = self.open.pop(key)
            try:
                ANSWER_TYPES[question["method"]].model_validate(responses[key])
            except ValidationError:
                self.reject(question["id"] or question["key"], f"it is not a result of {question['method']}")
                continue
            if question["id"] is None:
                self.responses[question["key"]] = {"method": question["method"], "result": responses[key]}
            else:
                self.answers[question["id"]] = responses[key]

    def forget(self, question: str | None) -> None:
        """Before an ended run goes on: drop this answer and the open questions, to put them again."""
        self.answers.pop(question or "", None)
        self.open, self.rejections = {}, {}

    def reject(self, question: str, reason: str) -> None:
        """Forget an answer that does not fit, so that the question is put again."""
        self.answers.pop(question, None)
        self.rejections.setdefault(question, []).append(reason[:500])


def is_relayed(state: str | None) -> bool:
    """Whether a round with this state passes on the questions of a task."""
    return state is not None and state.partition(" ")[0] == RELAYED


def missing_capability(request: Mapping[str, Any], capabilities: Mapping[str, Any]) -> dict[str, Any] | None:
    """The capability that a client would need to answer this request, if it lacks it."""
    params = request.get("params") or {}
    name = request["method"].partition("/")[0]
    declared = capabilities.get(name)
    if name == "elicitation":
        feature = params.get("mode", "form")
        # A client that names no mode means forms.
        if isinstance(declared, Mapping) and "url" not in declared:
            declared = {"form": {}}
    else:
        feature = "tools" if "tools" in params or "toolChoice" in params else None
    if isinstance(declared, Mapping) and (feature is None or feature in declared):
        return None
    return {name: {feature: {}} if feature else {}}
