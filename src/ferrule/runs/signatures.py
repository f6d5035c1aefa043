"""What tells one step from another of the same name."""

import dataclasses
import datetime
import functools
import inspect
from collections.abc import Collection
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import BaseModel

from ferrule.runs.journal import digest

_DIGEST_BUDGET = 2000
_DIGEST_DEPTH = 16
_SCALARS = (str, bytes, int, float, Decimal, UUID, PurePath, datetime.date, datetime.time, datetime.timedelta)


class Signature(NamedTuple):
    digest: str
    """Of the name and the arguments. It is the same in every process."""
    telling: bool
    """Whether the arguments say what the work is: there are some, and all could be read."""
    parts: list[Any]
    """Everything that the call is made of, for comparing within one attempt."""

    def is_same_call(self, other: "Signature") -> bool:
        return len(self.parts) == len(other.parts) and all(
            mine is theirs or (isinstance(mine, _SCALARS) and isinstance(theirs, _SCALARS) and mine == theirs)
            for mine, theirs in zip(self.parts, other.parts, strict=True)
        )


def sign(name: str, call: functools.partial[Any], injected: Collection[int]) -> Signature:
    """`injected` has the ids of the handler's dependencies. They are the means of a step, not its subject."""
    budget, unread, read = _DIGEST_BUDGET, [], 0

    def describe(value: Any, depth: int) -> Any:
        nonlocal budget, read
        budget -= 1
        if value is None or isinstance(value, (Enum, *_SCALARS)):
            read += 1
            return value.hex() if isinstance(value, bytes) else str(value)
        if id(value) in injected:
            return "injected"
        if isinstance(value, BaseModel):
            value = dict(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {part.name: getattr(value, part.name, None) for part in dataclasses.fields(value)}
        if isinstance(value, dict | list | tuple | set | frozenset) and depth and len(value) <= budget:
            items = [
                describe(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)
            ]
            return items if isinstance(value, list | tuple) else sorted(items, key=repr)
        unread.append(value)
        return type(value).__qualname__

    described = describe((call.args, call.keywords), _DIGEST_DEPTH)
    return Signature(digest(name, described), read > 0 and not unread, [*_made_of(call.func), *unread])


def _made_of(fn: Any) -> list[Any]:
    if inspect.isfunction(fn):
        return [fn.__code__, *(fn.__defaults__ or ()), *map(_content, fn.__closure__ or ())]
    if inspect.isroutine(fn):
        return [fn.__name__, getattr(fn, "__self__", None)]
    return [fn]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
