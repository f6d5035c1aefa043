"""A step's result or exception as JSON, and back as what it was.

JSON values stand for themselves. Anything else is an object whose key "$" names its kind. Reading one
calls no `__init__` or `__reduce__` that a record could choose, which is why this is not pickle.
"""

import base64
import collections
import contextlib
import dataclasses
import datetime
import functools
import math
import re
import sys
import types
import typing
import zoneinfo
from collections.abc import Mapping, MappingView
from enum import Enum
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticCustomError, ValidationError

from ferrule.catalog import File
from ferrule.runs import step_data
from ferrule.runs.step_types import (
    COLLECTIONS,
    HTTP_LIBRARIES,
    Classes,
    Unrecordable,
    attributes_of,
    class_adapter,
    class_name,
    find_class,
    is_plain_object,
)

MAX_DEPTH = 128
MAX_ERROR_VALUES = 10_000
MAX_ERROR_BYTES = 1024 * 1024
_MAX_ERROR_OBJECTS = 3
"""How many objects deep the attributes of an exception are followed."""

CREDENTIAL = re.compile(r"authori[sz]|^_*auth$|cookie|token|api.?key|secret|passw|credential", re.IGNORECASE)

_SECRETS = (SecretStr, SecretBytes, Secret)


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


def encode(value: Any) -> tuple[Any, Classes]:
    """The value as JSON values, and the classes in it, or `Unrecordable`."""
    encoder = _Encoder()
    return encoder.value(value, MAX_DEPTH), encoder.classes


def encode_error(error: BaseException) -> tuple[Any, Classes]:
    """The same for an exception. What cannot be recorded becomes `Unrecorded`, and credentials stay out."""
    encoder = _ErrorEncoder()
    return encoder.value(error, MAX_DEPTH), encoder.classes


def decode(data: Any, classes: Classes | None = None) -> Any:
    """The value that was encoded, or `Unrecordable`. `classes` are tried before any other of their name."""
    return _Decoder(classes or {}).value(data)


def decode_error(data: Any, classes: Classes | None = None) -> BaseException:
    """An exception that the same `except` clauses catch."""
    error: BaseException = _Decoder(classes or {}, lenient=True).value(data)
    return error


def plain(data: Any) -> Any:
    """An encoded value as an operator wants to read it, with secrets masked."""
    if isinstance(data, list):
        return list(map(plain, data))
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: plain(item) for key, item in data.items()}
    if data["$"] == "dict":
        return {str(plain(key)): plain(item) for key, item in data["value"]}
    return "**********" if data["$"] == "secret" else plain(data.get("value"))


class _Encoder:
    def __init__(self) -> None:
        self.classes: Classes = {}

    def value(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
            return value
        if not depth:
            raise Unrecordable(f"it contains itself, or is over {MAX_DEPTH} levels deep")
        part = functools.partial(self.value, depth=depth - 1)
        if kind is list or isinstance(value, MappingView | types.GeneratorType | map | filter | zip | range):
            return list(map(part, value))
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return {key: part(item) for key, item in value.items()}
        if isinstance(value, Enum):
            return self.tagged("enum", kind, part(value.value))
        if isinstance(value, dict):
            factory = getattr(value, "default_factory", None)
            pairs = [[part(key), part(item)] for key, item in value.items()]
            return self.tagged("dict", kind, pairs, factory=isinstance(factory, type) and self.name(factory))
        if self.takes_apart(kind) and (parts := step_data.take_apart(value)):
            return {"$": "data", "kind": parts[0], "value": part(parts[1:])}
        if isinstance(value, COLLECTIONS):
            return self.tagged("collection", kind, list(map(part, value)))
        if isinstance(value, bytes | bytearray):
            return self.tagged("bytes", kind, base64.b64encode(value).decode())
        if isinstance(value, _SECRETS):
            return self.tagged("secret", kind, part(value.get_secret_value()))
        if isinstance(value, BaseModel):
            private, given = part(value.__pydantic_private__), sorted(value.model_fields_set)
            fields = {name: item for name, item in value if name in given or name in kind.model_fields}
            return self.tagged("model", kind, part(fields), private=private, given=given)
        if isinstance(value, File) and value.copy is not None:
            value = File(value.data, value.uri, value.mime_type)
        if is_plain_object(kind):
            return self.tagged("object", kind, part(attributes_of(value)))
        if isinstance(value, BaseException):
            encoded, classes = encode_error(value)
            self.classes |= classes
            return encoded
        if isinstance(value, datetime.datetime):
            zone = getattr(value.tzinfo, "key", None)
            return self.tagged("datetime", kind, value.isoformat(), zone=zone, fold=value.fold)
        if kind.__module__ == "numpy":
            return self.tagged("numpy", kind, part(value.tolist()), dtype=str(value.dtype))
        if kind.__module__ in HTTP_LIBRARIES and kind.__name__ in ("Request", "Response"):
            return self._http(value, depth)
        if isinstance(value, str | int | float):
            text = str.__str__(value) if isinstance(value, str) else repr(value.real)
            return self.tagged("scalar", kind, text)
        return self.other(value, depth)

    def takes_apart(self, kind: Any) -> bool:
        return step_data.is_data(kind) and not (
            issubclass(kind, BaseModel | BaseException) or is_plain_object(kind)
        )

    def other(self, value: Any, depth: int) -> Any:
        """Whatever pydantic can write and read: decimals, dates, paths, addresses and the like."""
        kind: Any = type(value)
        if (adapter := class_adapter(kind)) is not None:
            with contextlib.suppress(ValueError):
                return self.tagged("pydantic", type(value), adapter.dump_python(value, mode="json"))
        raise Unrecordable(f"a {type(value).__name__} cannot be recorded")

    def tagged(self, tag: str, kind: type, value: Any, **more: Any) -> dict[str, Any]:
        return {"$": tag, "class": self.name(kind), "value": value, **more}

    def name(self, kind: type) -> list[str]:
        self.classes[class_name(kind)] = kind
        return list(class_name(kind))

    def _http(self, message: Any, depth: int) -> dict[str, Any]:
        headers = [
            [name, text] for name, text in message.headers.multi_items() if not CREDENTIAL.search(name)
        ]
        if type(message).__name__ == "Request":
            url = str(message.url.copy_with(userinfo=b""))
            return self.tagged("request", type(message), f"{message.method} {url}", headers=headers)
        content = request = None
        # These raise for a body that was not read, and for a response that has no request.
        with contextlib.suppress(RuntimeError):
            content = self.value(message.content, depth - 1)
        with contextlib.suppress(RuntimeError):
            request = self._http(message.request, depth - 1)
        return self.tagged(
            "response", type(message), message.status_code, headers=headers, content=content, request=request
        )


class _ErrorEncoder(_Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._budget = MAX_ERROR_VALUES
        self._path: list[int] = []
        """The ids of the exceptions and objects that are being encoded."""
        self._objects = 0

    def value(self, value: Any, depth: int) -> Any:
        self._budget -= 1
        if isinstance(value, str | bytes) and len(value) > MAX_ERROR_BYTES:
            value = value[:MAX_ERROR_BYTES]
        elif self._objects and isinstance(value, dict):
            kept = {key: item for key, item in value.items() if not CREDENTIAL.search(str(key))}
            value = step_data.AnyCaseDict(kept) if isinstance(value, step_data.AnyCaseDict) else kept
        if id(value) not in self._path and (self._budget > 0 or isinstance(value, BaseException)):
            self._path.append(id(value))
            try:
                if isinstance(value, BaseException) and depth:
                    return self._error(value, depth - 1)
                return super().value(value, depth)
            except Exception:
                # The exception that the step raised matters more than any part of it.
                pass
            finally:
                self._path.pop()
        return {"$": "unrecorded", "value": type(value).__name__}

    def takes_apart(self, kind: Any) -> bool:
        # An exception's iterators stay unread, and its mappings may hold credentials.
        return False

    def other(self, value: Any, depth: int) -> Any:
        with contextlib.suppress(Unrecordable):
            return super().other(value, depth)
        kind: Any = type(value)
        self._objects += 1
        try:
            if kind.__new__ is object.__new__ and not hasattr(kind, "__del__"):
                if self._objects <= _MAX_ERROR_OBJECTS and (attributes := attributes_of(value)):
                    return self.tagged("object", kind, self.value(attributes, depth - 1))
            elif isinstance(value, Mapping):
                return self.value(step_data.as_dict(value), depth - 1)
        finally:
            self._objects -= 1
        raise Unrecordable(kind.__name__)

    def _error(self, error: BaseException, depth: int) -> dict[str, Any]:
        encoded: dict[str, Any] = {"$": "error", "types": [self.name(kind) for kind in type(error).__mro__]}
        with contextlib.suppress(Exception):
            encoded["value"] = str(error)[:MAX_ERROR_BYTES]
        args: Any = error.args
        if isinstance(error, BaseExceptionGroup):
            args = error.message, list(error.exceptions)
        elif isinstance(error, ValidationError):
            args = error.title, [self.value(problem, depth) for problem in error.errors(include_url=False)]
        parts = {**attributes_of(error), "__cause__": error.__cause__}
        return encoded | {
            "args": list(args)
            if isinstance(error, ValidationError)
            else [self.value(a, depth) for a in args],
            "parts": {name: self.value(part, depth) for name, part in parts.items()},
        }


class _Decoder:
    def __init__(self, classes: Classes, *, lenient: bool = False) -> None:
        self._classes = dict(classes)
        self._lenient = lenient

    def value(self, data: Any) -> Any:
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
        if tag == "secret" and issubclass(kind, _SECRETS):
            return kind(value)
        if tag == "dict":
            mapping = kind.__new__(kind)
            for key, item in value:
                mapping[key] = item
            if data["factory"]:
                mapping.default_factory = self._class(*data["factory"])
            return mapping
        if tag in ("collection", "bytes", "scalar"):
            base: Any = next(
                b for b in (*COLLECTIONS, bytes, bytearray, str, int, float) if issubclass(kind, b)
            )
            value = base64.b64decode(value) if tag == "bytes" else base(value)
            made = base.__new__(kind, value)
            if base in (list, set, collections.deque, bytearray):
                base.__init__(made, value)
            return made
        if tag == "model":
            model = kind.model_construct(set(data["given"]))
            known = {name: item for name, item in value.items() if name in kind.model_fields}
            if missing := kind.model_fields.keys() - vars(model).keys() - known.keys():
                raise Unrecordable(f"the field {min(missing)!r} is new, and has no default")
            vars(model).update(
                {name: known.get(name, vars(model).pop(name, None)) for name in kind.model_fields}
            )
            if model.__pydantic_extra__ is not None:
                model.__pydantic_extra__.update({n: item for n, item in value.items() if n not in known})
            if model.__pydantic_private__ is not None:
                model.__pydantic_private__.update(self.value(data["private"]) or {})
            return model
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
        if tag == "numpy":
            return sys.modules["numpy"].array(value, dtype=data["dtype"])[()]
        if tag == "request" and kind.__module__ in HTTP_LIBRARIES:
            return kind(*value.split(" ", 1), headers=data["headers"])
        if tag == "response" and kind.__module__ in HTTP_LIBRARIES:
            response = kind(value, content=self.value(data["content"]), request=self.value(data["request"]))
            # Afterwards, because the content is decompressed already.
            response.headers = type(response.headers)(list(map(tuple, data["headers"])))
            return response
        if tag == "pydantic" and (adapter := class_adapter(kind)):
            return adapter.validate_python(value)
        raise Unrecordable("the class has become another kind")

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
