"""A step's result or exception as JSON, and back in its own type."""

import contextlib
import functools
import inspect
import json
import sys
import typing
from collections.abc import Awaitable, Callable, Coroutine
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter

from ferrule.errors import DefinitionError

_EXACT = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")
_CACHED_TYPES = 1024
_ERROR_PART = 4000
_RECORDED = (
    "A step raised this in an earlier run, and only its JSON parts were kept. "
    "To use the others, catch it inside the step and return what you need."
)


class StepResult:
    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        self._name = name
        try:
            declared = _return_type(fn)
            try:
                self._adapter = _cached_adapter(declared)
            except TypeError:
                self._adapter = _adapter(declared)
        except (NameError, PydanticUserError) as error:
            raise self._fault(f"its return type cannot be recorded ({str(error).splitlines()[0]})") from error

    def dump(self, value: Any) -> str:
        try:
            text = self._adapter.dump_json([value], by_alias=True, round_trip=True, warnings="error").decode()
            self._adapter.validate_json(text)
        except ValueError as error:
            raise self._fault("its result does not fit its return type, or is not JSON") from error
        return text

    def load(self, text: str) -> Any:
        try:
            return self._adapter.validate_json(text)[0]
        except ValueError as error:
            raise self._fault("its record does not fit its return type") from error

    def _fault(self, problem: str) -> DefinitionError:
        fix = "Return, and declare, a type that pydantic can write as JSON, defined at module level"
        return DefinitionError(f"step {self._name!r}", problem, fix)


def dump_error(error: Exception) -> dict[str, Any]:
    """An exception's classes, and those of its arguments and attributes that are small JSON values."""
    return {
        "types": [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__],
        "args": list(error.args) if _is_small_json(error.args) else [str(error)[:_ERROR_PART]],
        "attributes": {name: value for name, value in vars(error).items() if _is_small_json(value)},
    }


def load_error(stored: dict[str, Any]) -> Exception:
    """An exception that the same `except` clause catches. Nothing is imported, and no `__init__` runs."""
    for module, name in stored["types"]:
        kind = functools.reduce(
            lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
        )
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):
                error = kind.__new__(kind, *stored["args"])
                error.args = tuple(stored["args"])
                vars(error).update(stored["attributes"])
                error.add_note(_RECORDED)
                return error
    return Exception(*stored["args"])


def _is_small_json(value: Any) -> bool:
    try:
        return len(json.dumps(value)) <= _ERROR_PART
    except (TypeError, ValueError):
        return False


def _adapter(declared: Any) -> TypeAdapter[list[Any]]:
    # Inside a list, because pydantic takes no configuration for a bare model.
    return TypeAdapter(list[declared], config=_EXACT)


_cached_adapter = functools.lru_cache(_CACHED_TYPES)(_adapter)


def _return_type(fn: Callable[..., Any]) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    if inspect.isclass(fn):
        return fn
    target = inspect.unwrap(fn if inspect.isroutine(fn) or hasattr(fn, "__wrapped__") else type(fn).__call__)
    declared = getattr(target, "__annotations__", {}).get("return", Any)
    local = {}
    for name, cell in zip(
        getattr(getattr(target, "__code__", None), "co_freevars", ()),
        getattr(target, "__closure__", None) or (),
        strict=True,
    ):
        with contextlib.suppress(ValueError):
            local[name] = cell.cell_contents
    # Only the return hint is resolved: a parameter's may name a type imported for checkers alone.
    holder = SimpleNamespace(__annotations__={"return": declared})
    declared = typing.get_type_hints(holder, getattr(target, "__globals__", {}), local, True)["return"]
    if typing.get_origin(declared) in (Awaitable, Coroutine):
        return typing.get_args(declared)[-1]
    return declared
