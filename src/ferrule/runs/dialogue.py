"""What a run has asked and been told. It is plain data, kept in sealed state or with a task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mcp_types import CreateMessageResultWithTools, ElicitResult, ListRootsResult
from pydantic import BaseModel, ValidationError

ANSWER_TYPES: Mapping[str, type[BaseModel]] = {
    "elicitation/create": ElicitResult,
    "sampling/createMessage": CreateMessageResultWithTools,
    "roots/list": ListRootsResult,
}


class Question(NamedTuple):
    key: str
    request: dict[str, Any]
    id: str | None = None
    """A digest of the question. None if the handler reads the answer itself, from `input_responses`."""


class Asking(NamedTuple):
    """How an attempt ends when it needs answers."""

    questions: list[Question]
    state: str | None = None


@dataclass(slots=True)
class Dialogue:
    round: int = 0
    answers: dict[str, Any] = field(default_factory=dict)
    """Responses by question id."""
    open: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Unanswered questions by their key on the wire."""
    state: str | None = None
    responses: dict[str, dict[str, Any]] = field(default_factory=dict)
    """This round's responses for the handler to read itself, each with its method."""

    def put(self, asking: Asking, suffix: str = "") -> dict[str, dict[str, Any]]:
        """Start a round, and return its requests by key."""
        self.round += 1
        self.state = asking.state
        self.responses = {}
        self.open = {
            key + suffix: {"key": key, "id": id_, "method": request["method"]}
            for key, request, id_ in asking.questions
        }
        return {question.key + suffix: question.request for question in asking.questions}

    def hear(self, responses: Mapping[str, Any]) -> list[str]:
        """Take the responses to open questions and ignore the rest. Return the keys of malformed ones."""
        malformed = []
        for key in self.open.keys() & responses.keys():
            question = self.open[key]
            try:
                ANSWER_TYPES[question["method"]].model_validate(responses[key])
            except ValidationError:
                malformed.append(key)
                continue
            del self.open[key]
            if question["id"] is None:
                self.responses[question["key"]] = {"method": question["method"], "result": responses[key]}
            else:
                self.answers[question["id"]] = responses[key]
        return malformed


def lacking(request: Mapping[str, Any], capabilities: Mapping[str, Any]) -> dict[str, Any] | None:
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
        feature = "tools" if params.get("tools") else None
    if isinstance(declared, Mapping) and (feature is None or feature in declared):
        return None
    return {name: {feature: {}} if feature else {}}
