"""Reads the steps and answers of a run that began in format 1, whose keys were made another way."""

import asyncio
import dataclasses
import datetime
import functools
from collections import Counter
from collections.abc import Container, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, TypeAdapter

from ferrule.runs import step_values
from ferrule.runs.journal import Record, digest, step_key

_SCALARS = (str, bytes, int, float, Decimal, UUID, PurePath, datetime.date, datetime.time, datetime.timedelta)
_JSON = ConfigDict(val_json_bytes="base64")
_SIBLINGS = 200


class StepKeys:
    """The keys that format 1 gave to the steps of one attempt."""

    def __init__(self) -> None:
        self._turns: Counter[str] = Counter()
        self._positions: Counter[str] = Counter()

    def next(
        self, name: str, call: functools.partial[Any], injected: Container[int], *, in_handler: bool
    ) -> tuple[str, str]:
        """The key of the step's record, and what its idempotency key was made from."""
        budget, read, unread = 2000, False, False

        def describe(value: Any, depth: int) -> Any:
            nonlocal budget, read, unread
            budget -= 1
            if value is None or isinstance(value, (Enum, *_SCALARS)):
                read = True
                return value.hex() if isinstance(value, bytes) else str(value)
            if id(value) in injected:
                return "injected"
            if isinstance(value, BaseModel):
                value = dict(value)
            elif dataclasses.is_dataclass(value) and not isinstance(value, type):
                value = {part.name: getattr(value, part.name, None) for part in dataclasses.fields(value)}
            if isinstance(value, dict | list | tuple | set | frozenset) and depth and len(value) <= budget:
                parts = value.items() if isinstance(value, dict) else value
                items = [describe(part, depth - 1) for part in parts]
                return items if isinstance(value, list | tuple) else sorted(items, key=repr)
            unread = True
            return type(value).__qualname__

        identity = digest(name, describe((call.args, call.keywords), 16))
        key, position = step_key(identity, self._turns[identity]), self._positions[name]
        self._turns[identity] += 1
        self._positions[name] += 1
        by_arguments = read and not unread and (position or not in_handler)
        return key, key if by_arguments else digest(("", name, position))


def read_value(record: Record, declared: Any) -> Any:
    """A step's result, in the type that its function declares."""
    return TypeAdapter(list[declared], config=_JSON).validate_json(record.value)[0]


def read_error(record: Record) -> BaseException:
    """The exception that a step raised."""
    error = record.error
    parts = {name: step_values.encode(value)[0] for name, value in error["attributes"].items()}
    return step_values.decode_error(
        {"$": "error", "types": error["types"], "args": step_values.encode(error["args"])[0], "parts": parts}
    )


def answer_in_branch(request: Mapping[str, Any], key: str | None, answers: Container[str]) -> str | None:
    """The id of the answer to a question that a branch asked, if exactly one fits.

    Such an id held the name of the branch's coroutine, and its number among those of that name.
    """
    task = asyncio.current_task()
    name = getattr(task and task.get_coro(), "__name__", "")
    ids = (digest(digest(request, key, f"/{name}#{number}"), 0) for number in range(_SIBLINGS))
    found = [id_ for id_ in ids if id_ in answers]
    return found[0] if len(found) == 1 else None
