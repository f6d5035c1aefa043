"""Turns what a handler returned or raised into the outcome of its attempt."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from mcp_types import InputRequiredResult

from ferrule.catalog import Resource, Tool
from ferrule.errors import ArgumentError, Declined, ToolError
from ferrule.runs import faults
from ferrule.runs.access import Access
from ferrule.runs.attempt import Attempt
from ferrule.runs.budgets import within_budget
from ferrule.runs.call import Call
from ferrule.runs.files import FileStore
from ferrule.runs.links import Links
from ferrule.runs.outcomes import Cause, Completed, Failed, Outcome, Rendered, Suspended
from ferrule.runs.questions import Question, missing_capability
from ferrule.runs.steps import json_size
from ferrule.runs.transfers import has_large_file, with_links
from ferrule.settings import Settings


@dataclasses.dataclass
class Results:
    """Holds a result to its type, its size and its budget."""

    settings: Settings
    access: Access
    links: Links
    files: FileStore

    async def outcome(
        self, call: Call, value: Any, hide: Callable[[Any], Any] | None = None
    ) -> Completed | Suspended:
        """What the client gets for this value. `hide` takes secrets out of it."""
        entry = call.entry
        if type(value) is InputRequiredResult:
            return self._questions(call, value, hide)
        if isinstance(entry, Tool) and has_large_file(value, self.settings.max_inline_file_bytes):
            value = await with_links(value, call, self.files, self.links)
        result = self.render(call, value)
        result = hide(result) if hide else result
        if isinstance(entry, Tool) and (tokens := self.access.budget(entry)):
            result = await within_budget(result, call, tokens, self.files)
        return Completed(result)

    def check(self, call: Call, value: Any) -> None:
        """Raise if the value is not one that the tool could give a client."""
        if type(value) is InputRequiredResult:
            self._questions(call, value, None)
        elif not has_large_file(value, self.settings.max_inline_file_bytes):
            self.render(call, value)

    def render(self, call: Call, value: Any) -> dict[str, Any]:
        """The value as a result on the wire."""
        if type(value) is Rendered:
            return dict(value.result)
        entry = call.entry
        result = entry.render(value, call.name) if isinstance(entry, Resource) else entry.render(value)
        if json_size(result) > (limit := self.settings.max_result_bytes):
            raise ToolError(
                f"The work was done, but its result is over {limit} bytes (MCP_MAX_RESULT_BYTES)."
            )
        return result

    def _questions(
        self, call: Call, value: InputRequiredResult, hide: Callable[[Any], Any] | None
    ) -> Suspended:
        requests = value.model_dump(mode="json", by_alias=True, exclude_none=True).get("inputRequests", {})
        for request in requests.values():
            required = missing_capability(request, call.requester.answerable)
            if required and not self.links.can_ask(call, request):
                raise faults.CannotAsk(required)
        questions = [Question(key, hide(request) if hide else request) for key, request in requests.items()]
        return Suspended(questions, value.request_state)


def with_cause(outcome: Completed | Failed, attempt: Attempt, error: BaseException | None) -> Outcome:
    """Say why the run ended without its work done, if it did."""
    refusal, chain = attempt.refusal, list(_chain_of(error))
    nothing_since = refusal is not None and refusal.steps_before == attempt.steps_taken
    # A step that refused its arguments has done nothing, so they can still be corrected.
    refused = attempt.raised is not None and isinstance(attempt.raised[1], ArgumentError)
    # This attempt may have ended ahead of the steps that an earlier one took.
    took_steps = bool(attempt.steps_taken > int(refused) or attempt.run.journal or attempt.run.took_steps)
    if refusal is not None and (nothing_since or _passes_on_a_refusal(chain, attempt)):
        # Steps that follow a refusal may have undone those before it.
        outcome.cause = Cause(
            declined=True, question=refusal.question, took_steps=took_steps, resumable=nothing_since
        )
    elif isinstance(outcome, Failed) or outcome.result.get("isError"):
        step, raised = attempt.raised or (None, None)
        if error is not None and not any(link is raised for link in chain):
            step, raised = None, error
        outcome.cause = Cause(
            None if raised is None else faults.summary(attempt.mask.hide_in_error(raised)),
            step,
            took_steps=took_steps,
            resumable=not (took_steps and attempt.may_have_undone),
        )
    return outcome


def _passes_on_a_refusal(chain: list[BaseException], attempt: Attempt) -> bool:
    """Whether the handler raised `Declined`, or reworded it. A failure while it handled one is a failure."""
    for link in chain:
        if isinstance(link, Declined):
            return True
        of_step = attempt.raised is not None and link is attempt.raised[1]
        if of_step or not (faults.is_for_the_model(link) or isinstance(link, BaseExceptionGroup)):
            return False
    return False


def _chain_of(error: BaseException | None, depth: int = 20) -> Iterator[BaseException]:
    """An exception, and those that led to it."""
    if error is not None and depth:
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for link in members or (error.__cause__ or error.__context__,):
            yield from _chain_of(link, depth - 1)
