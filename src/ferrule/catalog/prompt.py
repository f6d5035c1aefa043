"""A prompt: its listing and its messages."""

from collections.abc import Callable
from typing import Any

from mcp_types import GetPromptResult, PromptMessage

from ferrule.catalog.content import Message, Wire, blocks, to_wire, without_none
from ferrule.catalog.entry import Completable, Options, check_options
from ferrule.catalog.handler import name_of
from ferrule.errors import ResultError


class Prompt(Completable):
    """A declared prompt."""

    kind = "prompt"

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        name = name_of(fn) if (given := options.get("name")) is None else given
        subject = f"prompt {name!r}"
        check_options(options, Options, subject)
        super().__init__(fn, name, subject, options)

    def render(self, value: Any) -> Wire:
        """The result of `prompts/get` for what the handler returned."""
        if isinstance(value, GetPromptResult):
            return {key: part for key, part in to_wire(value).items() if key != "resultType"}
        if value is None:
            raise ResultError("The prompt returned no messages.")
        items = value if isinstance(value, list | tuple) else [value]
        messages = [message for item in items for message in _messages(item)]
        return without_none(description=self._details.get("description"), messages=messages)

    def _describe(self, modern: bool) -> Wire:
        arguments = [
            without_none(
                name=name,
                title=field.get("title"),
                description=field.get("description"),
                required=name in self._required,
            )
            for name, field in self._fields.items()
        ]
        return {"name": self.name, **self._details, "arguments": arguments}


def _messages(item: Any) -> list[Wire]:
    if isinstance(item, dict) and item.keys() == {"role", "content"}:
        given = item["content"]
        if isinstance(given, list) and all(isinstance(part, dict) and "type" in part for part in given):
            return [message for part in given for message in _messages(item | {"content": part})]
        item = PromptMessage.model_validate(item) if isinstance(given, dict) else Message(given, item["role"])
    if not isinstance(item, Message | PromptMessage):
        item = Message(item)
    return [{"role": item.role, "content": block} for block in blocks(item.content)]
