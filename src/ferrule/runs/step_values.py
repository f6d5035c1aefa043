"""A step's result or exception as JSON, and back as what it was.

JSON values stand for themselves. Anything else is an object whose key "$" names its kind. Reading one
calls no `__init__` or `__reduce__` that a record could choose, which is why this is not pickle.
"""

import base64
import collections
import contextlib
import datetime
import functools
import math
import re
import types
from collections.abc import Iterator, Mapping, MappingView
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import ValidationError

from ferrule.catalog import File
from ferrule.runs import step_data
from ferrule.runs.step_decoder import MAX_ERROR_BYTES, SECRETS, Decoder
from ferrule.runs.step_types import (
    COLLECTIONS,
    HTTP_LIBRARIES,
    Classes,
    Unrecordable,
    attributes_of,
    class_adapter,
    class_name,
    is_plain_object,
    known_class,
)

MAX_DEPTH = 128
MAX_ERROR_VALUES = 10_000
_MAX_ERROR_OBJECTS = 3
"""How many objects deep the attributes of an exception are followed."""
_STATUS_LINE = ("http_version", "reason_phrase")

CREDENTIAL = re.compile(
    r"authori[sz]|^_*auth$|-auth\b|cookie|token|api.?key|-key$|secret|passw|credential", re.IGNORECASE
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
    return Decoder(classes or {}).value(data)


def decode_error(data: Any, classes: Classes | None = None) -> BaseException:
    """An exception that the same `except` clauses catch."""
    error: BaseException = Decoder(classes or {}, lenient=True).value(data)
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
    def __init__(self, classes: Classes | None = None) -> None:
        self.classes = {} if classes is None else classes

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
            factory = isinstance(factory, type) and self.name(factory)
            return self.tagged("dict", kind, pairs, factory=factory, **self.attributes(value, depth))
        if self.takes_apart(kind) and (parts := step_data.take_apart(value)):
            return {"$": "data", "kind": parts[0], "value": part(parts[1:])}
        if isinstance(value, COLLECTIONS):
            more = self.attributes(value, depth)
            if isinstance(value, collections.deque):
                more["maxlen"] = value.maxlen
            elif hasattr(kind, "n_sequence_fields"):
                # A tuple that is written in C, such as `struct_time`, has more fields than items.
                more["fields"] = part(value.__reduce__()[1][1])
            return self.tagged("collection", kind, list(map(part, value)), **more)
        if isinstance(value, bytes | bytearray):
            return self.tagged(
                "bytes", kind, base64.b64encode(value).decode(), **self.attributes(value, depth)
            )
        if isinstance(value, SECRETS):
            return self.tagged("secret", kind, part(value.get_secret_value()))
        if isinstance(value, BaseModel):
            return self._model(value, depth)
        if isinstance(value, File) and value.copy is not None:
            value = File(value.data, value.uri, value.mime_type)
        if is_plain_object(kind):
            return self.tagged("object", kind, part(attributes_of(value)))
        if isinstance(value, BaseException):
            encoded, classes = encode_error(value)
            self.classes |= classes
            return encoded
        if isinstance(value, datetime.datetime | datetime.time):
            kind = known_class(kind) if isinstance(value, datetime.time) else kind
            zone = getattr(value.tzinfo, "key", None)
            return self.tagged("datetime", kind, value.isoformat(), zone=zone, fold=value.fold)
        if isinstance(value, re.Pattern):
            return self.tagged("pattern", kind, part(value.pattern), flags=value.flags)
        if kind.__module__ == "numpy":
            return self.tagged(
                "numpy", kind, part(value.tolist()), dtype=str(value.dtype), shape=list(value.shape)
            )
        if kind.__module__ in HTTP_LIBRARIES and kind.__name__ in ("Request", "Response"):
            return self._http(value, depth)
        if isinstance(value, str | int | float):
            text = str.__str__(value) if isinstance(value, str) else repr(value.real)
            return self.tagged("scalar", kind, text, **self.attributes(value, depth))
        return self.other(value, depth)

    def attributes(self, value: Any, depth: int) -> dict[str, Any]:
        """What a subclass of a built-in type has beside its content, as far as that can be recorded."""
        if (attributes := getattr(value, "__dict__", {})) is value:
            return {"attributes": "items"}
        kept = []
        for name, part in attributes.items():
            with contextlib.suppress(Exception):
                kept.append([name, _AttributeEncoder(self.classes).value(part, depth - 1)])
        return {"attributes": kept} if kept else {}

    def takes_apart(self, kind: Any) -> bool:
        return step_data.is_data(kind) and not (
            issubclass(kind, BaseModel | BaseException) or is_plain_object(kind)
        )

    def other(self, value: Any, depth: int) -> Any:
        """Whatever pydantic can write and read: decimals, dates, paths, addresses and the like."""
        kind = known_class(type(value))
        if (adapter := class_adapter(kind)) is not None:
            with contextlib.suppress(ValueError):
                return self.tagged("pydantic", kind, adapter.dump_python(value, mode="json"))
        raise Unrecordable(f"a {type(value).__name__} cannot be recorded")

    def tagged(self, tag: str, kind: type, value: Any, **more: Any) -> dict[str, Any]:
        return {"$": tag, "class": self.name(kind), "value": value, **more}

    def name(self, kind: type) -> list[str]:
        self.classes[class_name(kind)] = kind
        return list(class_name(kind))

    def _model(self, model: BaseModel, depth: int) -> dict[str, Any]:
        kind, held = type(model), vars(model)
        if missing := kind.model_fields.keys() - held.keys():
            # Reading it could query a database, and leaving it out would bring back its default.
            raise Unrecordable(f"the field {min(missing)!r} of a {kind.__name__} is not set, or not loaded")
        fields = {name: held[name] for name in kind.model_fields} | (model.__pydantic_extra__ or {})
        others = {name: held[name] for name in held if name not in fields and not name.startswith("__")}
        return self.tagged(
            "model",
            kind,
            self.value(fields, depth - 1),
            private=self.value(model.__pydantic_private__, depth - 1),
            given=sorted(model.model_fields_set),
            **self.attributes(types.SimpleNamespace(**others), depth),
        )

    def reply_headers(self, headers: Any) -> list[list[str]]:
        """All of them: a session's cookie or the next page's token may be what the step was for."""
        return list(map(list, headers.multi_items()))

    def _http(self, message: Any, depth: int) -> dict[str, Any]:
        kind = type(message)
        if kind.__name__ == "Request":
            line = f"{message.method} {message.url.copy_with(userinfo=b'')}"
            return self.tagged("request", kind, line, headers=_without_credentials(message.headers))
        parts: dict[str, Any] = {}
        for name in ("content", "request", "history", "encoding", "elapsed"):
            # Raised for a body that was not read, and for a response that has no request.
            with contextlib.suppress(RuntimeError):
                parts[name] = self.value(getattr(message, name), depth - 1)
        status = {key: message.extensions[key] for key in _STATUS_LINE if key in message.extensions}
        parts["extensions"] = self.value(status, depth - 1)
        headers = self.reply_headers(message.headers)
        return self.tagged("response", kind, message.status_code, headers=headers, parts=parts)


def _without_credentials(headers: Any) -> list[list[str]]:
    return [[name, text] for name, text in headers.multi_items() if not CREDENTIAL.search(name)]


class _AttributeEncoder(_Encoder):
    """Reads nothing lazy, and follows no link to a value that has attributes, such as a tree's parent."""

    def value(self, value: Any, depth: int) -> Any:
        if isinstance(value, Iterator):
            raise Unrecordable("an iterator")
        return super().value(value, depth)

    def attributes(self, value: Any, depth: int) -> dict[str, Any]:
        if getattr(value, "__dict__", None):
            raise Unrecordable("a link")
        return {}

    def takes_apart(self, kind: Any) -> bool:
        return False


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

    def attributes(self, value: Any, depth: int) -> dict[str, Any]:
        # They may hold credentials.
        return {}

    def reply_headers(self, headers: Any) -> list[list[str]]:
        return _without_credentials(headers)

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
                    if "method" in attributes and "body" in attributes:
                        # A request, whose body may be a sign-in form.
                        attributes["body"] = None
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
