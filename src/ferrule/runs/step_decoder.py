"""Reads a step's result or exception back from the JSON that `step_values` made of it."""

import base64
import collections
import contextlib
import dataclasses
import re
import sys
import typing
import zoneinfo
from collections.abc import Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticCustomError, PydanticUndefined, ValidationError

from ferrule.runs import step_data
from ferrule.runs.step_types import (
    COLLECTIONS,
    HTTP_LIBRARIES,
    Classes,
    Unrecordable,
    class_adapter,
    find_class,
    is_plain_object,
)

MAX_ERROR_BYTES = 1024 * 1024
SECRETS = (SecretStr, SecretBytes, Secret)


class Unrecorded:
    """Stands for a part of an exception that a record cannot hold, such as an open connection."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<{self._kind}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A step's record cannot hold this {self.__dict__.get('_kind')}. "
            f"Catch the exception inside the step, and return its {name}."
        )


class Decoder:
    """Reads one record. If `lenient`, a part that cannot be read becomes `Unrecorded`."""

    def __init__(self, classes: Classes, *, lenient: bool = False) -> None:
        self._classes = dict(classes)
        self._lenient = lenient

    def value(self, data: Any) -> Any:
        """The value that was encoded, or `Unrecordable`."""
        if isinstance(data, list):
            return list(map(self.value, data))
        if not isinstance(data, dict):
            return data
        if "$" not in data:
            return {key: self.value(item) for key, item in data.items()}
        if data["$"] == "error":
            return self._error(data)
        if data["$"] == "unrecorded":
            return Unrecorded(data["value"])
        if data["$"] == "data":
            return step_data.put_together(data["kind"], *self.value(data["value"]))
        try:
            return self._tagged(data["$"], self._class(*data["class"]), data)
        except Exception as error:
            if self._lenient:
                return Unrecorded(data["class"][1])
            raise Unrecordable(f"its {data['class'][1]} cannot be read back ({error})") from error

    def _tagged(self, tag: str, kind: Any, data: dict[str, Any]) -> Any:
        value = data["value"] if tag == "pydantic" else self.value(data["value"])
        if tag == "enum" and issubclass(kind, Enum):
            return kind(value)
        if tag == "secret" and issubclass(kind, SECRETS):
            return kind(value)
        if tag == "dict":
            mapping = kind.__new__(kind)
            for key, item in value:
                mapping[key] = item
            if data["factory"]:
                mapping.default_factory = self._class(*data["factory"])
            return self._with_attributes(mapping, data)
        if tag == "collection" and issubclass(kind, tuple) and hasattr(kind, "n_sequence_fields"):
            return kind.__new__(kind, value, self.value(data["fields"]))
        if tag in ("collection", "bytes", "scalar"):
            base: Any = next(
                b for b in (*COLLECTIONS, bytes, bytearray, str, int, float) if issubclass(kind, b)
            )
            value = base64.b64decode(value) if tag == "bytes" else base(value)
            made = base.__new__(kind, value)
            if base is collections.deque:
                base.__init__(made, value, data.get("maxlen"))
            elif base in (list, set, bytearray):
                base.__init__(made, value)
            return self._with_attributes(made, data)
        if tag == "model":
            model = _model(kind, value, set(data["given"]), self.value(data["private"]) or {})
            return self._with_attributes(model, data)
        if tag == "object" and (self._lenient or is_plain_object(kind)):
            made = object.__new__(kind)
            for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
                if field.name not in value and field.default_factory is not dataclasses.MISSING:
                    value[field.name] = field.default_factory()
            for name, item in value.items():
                object.__setattr__(made, name, item)
            return made
        if tag == "datetime":
            moment = kind.fromisoformat(value)
            zone = zoneinfo.ZoneInfo(data["zone"]) if data["zone"] else moment.tzinfo
            return moment.replace(tzinfo=zone, fold=data["fold"])
        if tag == "pattern":
            return re.compile(value, data["flags"])
        if tag == "numpy":
            return sys.modules["numpy"].array(value, dtype=data["dtype"]).reshape(data["shape"])[()]
        if tag == "request" and kind.__module__ in HTTP_LIBRARIES:
            return kind(*value.split(" ", 1), headers=data["headers"])
        if tag == "response" and kind.__module__ in HTTP_LIBRARIES:
            parts = self.value(data["parts"])
            response = kind(value, content=parts.pop("content", None))
            for name in parts.keys() & {"request", "history", "encoding", "elapsed", "extensions"}:
                setattr(response, name, parts[name])
            # Afterwards, because the content is decompressed already.
            response.headers = type(response.headers)(list(map(tuple, data["headers"])))
            return response
        if tag == "pydantic" and (adapter := class_adapter(kind)):
            return adapter.validate_python(value)
        raise Unrecordable("the class has become another kind")

    def _with_attributes(self, made: Any, data: dict[str, Any]) -> Any:
        """Those that its class has just set stay: they belong to the new content."""
        if data.get("attributes") == "items":
            object.__setattr__(made, "__dict__", made)
        else:
            for name, part in data.get("attributes", ()):
                with contextlib.suppress(Unrecordable):
                    vars(made).setdefault(name, self.value(part))
        return made

    def _error(self, data: dict[str, Any]) -> BaseException:
        args, text = self.value(data["args"]), data.get("value")
        error: BaseException = Exception(*args)
        for name in data["types"]:
            with contextlib.suppress(Exception):
                # A class that nothing has imported cannot be in an `except` clause.
                kind: Any = self._class(*name, may_import=False)
                if kind is ValidationError:
                    return _validation_error(*args, hide_input="input_value=" not in (text or ""))
                if issubclass(kind, BaseException):
                    error = self._filled(kind, args, data["parts"])
                    if text is not None and _text_of(error) != text:
                        # Its text is made from a part that the record does not hold.
                        members = {"__str__": lambda _: text, "__module__": kind.__module__}
                        error = self._filled(type(kind.__name__, (kind,), members), args, data["parts"])
                    break
        return error

    def _filled(self, kind: Any, args: list[Any], parts: Mapping[str, Any]) -> BaseException:
        builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error: BaseException = builtin.__new__(kind, *(args if issubclass(kind, BaseExceptionGroup) else ()))
        object.__setattr__(error, "args", tuple(args))
        for name, part in parts.items():
            with contextlib.suppress(AttributeError, TypeError):
                object.__setattr__(error, name, self.value(part))
        return error

    def _class(self, module: str, name: str, *, may_import: bool = True) -> type:
        if (module, name) not in self._classes:
            self._classes[module, name] = find_class(module, name, may_import)
        return self._classes[module, name]


def _model(kind: type[BaseModel], values: dict[str, Any], given: set[str], private: dict[str, Any]) -> Any:
    """Not by `model_construct`, which would run `model_post_init` again."""
    model = kind.__new__(kind)
    fields = vars(model)
    for name, field in kind.model_fields.items():
        if name in values:
            fields[name] = values.pop(name)
        elif field.is_required():
            raise Unrecordable(f"the field {name!r} is new, and has no default")
        else:
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    for name, attribute in kind.__private_attributes__.items():
        if name not in private:
            default = attribute.get_default(call_default_factory=True, validated_data=fields | private)
            private |= {} if default is PydanticUndefined else {name: default}
    object.__setattr__(model, "__pydantic_fields_set__", given)
    if not kind.__pydantic_root_model__:
        extra = values if kind.model_config.get("extra") == "allow" else None
        object.__setattr__(model, "__pydantic_extra__", extra)
    if kind.__pydantic_post_init__ or not kind.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_private__", private if kind.__private_attributes__ else None)
    return model


def _text_of(error: BaseException) -> str | None:
    try:
        return str(error)[:MAX_ERROR_BYTES]
    except Exception:
        return None


def _validation_error(title: str, problems: list[Any], *, hide_input: bool) -> ValidationError:
    def line(problem: Any) -> Any:
        known = {key: part for key, part in problem.items() if key != "msg"}
        with contextlib.suppress(KeyError, TypeError):
            if (
                ValidationError.from_exception_data(title, [typing.cast(Any, known)]).errors()[0]["msg"]
                == problem["msg"]
            ):
                return known
        return known | {"type": PydanticCustomError(problem["type"], problem["msg"], problem.get("ctx"))}

    lines = [line(problem) for problem in problems if isinstance(problem, dict) and "input" in problem]
    return ValidationError.from_exception_data(title, lines, hide_input=hide_input)
