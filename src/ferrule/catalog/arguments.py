"""A handler's parameters: the schema that clients see, and the check of what they send."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import ValidationError, from_json, to_json

from ferrule.catalog import hints
from ferrule.catalog.coercion import ArgumentCoercer, is_path
from ferrule.catalog.handler import EMPTY, Handler, Parameter
from ferrule.catalog.json_values import json_value
from ferrule.catalog.schemas import Schema, SchemaGenerator, published_input, walk
from ferrule.catalog.validation import (
    INVALID,
    MAX_FAULTS,
    MAX_PROBLEMS,
    Validator,
    bulleted,
    is_large,
    problems,
)
from ferrule.errors import ArgumentError, DefinitionError, ResultError

_SCALARS = (str, int, float, bool, NoneType)
# pydantic reads a number through underscores and any spaces, so an escape such as \n may end one too.
_FOLDED = bytes(range(256)).lower().translate(bytes.maketrans(b"\\123456789", b'"000000000'))
_SKIPPED_IN_NUMBERS = b" _+." + bytes(range(128, 256))
# In folded text. A number that is too large for a float has a long exponent or very many digits.
_MAYBE_NOT_FINITE = (b'nan"', b'inf"', b"infinity", b"0e000", b"0" * 200)


class Arguments:
    """Parameters that the signature declares."""

    def __init__(self, handler: Handler, descriptions: Mapping[str, str]) -> None:
        if handler.takes_any_keyword:
            fix = "Name each parameter, or give the tool an input_schema"
            raise DefinitionError(handler.subject, "a schema cannot be made for ** parameters", fix)
        self._handler = handler
        self.full_schema = _plain_schema(handler.parameters) or self._compiled[1]
        fields = self.full_schema["properties"]
        for name, parameter in handler.parameters.items():
            key, description = _name_and_description(name, parameter, descriptions.get(name))
            if description and key in fields:
                fields[key]["description"] = description
        self.schema: Schema = {"type": "object"} | published_input(self.full_schema)

    @functools.cached_property
    def _compiled(self) -> tuple[TypeAdapter[Any], Schema, bool]:
        generator = SchemaGenerator()
        return *_compile(self._handler, self._handler.parameters, generator), generator.tolerates_extra

    @functools.cached_property
    def _validator(self) -> Validator:
        adapter, _, tolerates_extra = self._compiled
        # pydantic's default would drop a misspelt key inside a model in silence.
        return Validator(adapter, self.full_schema, None if tolerates_extra else "forbid")

    @functools.cached_property
    def _has_numbers(self) -> bool:
        return any(node.get("type") in ("integer", "number") for node in walk(self.full_schema))

    @functools.cached_property
    def _has_paths(self) -> bool:
        return any(map(is_path, walk(self.full_schema)))

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
        """The handler's keyword arguments, or an `ArgumentError`."""
        # As JSON, so that strict models take dates, enums and tuples in the only form a client can send.
        text = _encode(without_ignored(arguments, self.schema["properties"], ignored))
        validate: Callable[[bytes], dict[str, Any]] = self._validator.validate
        try:
            if not self._must_coerce_first(text):
                try:
                    return validate(text)
                except ValidationError:
                    pass
            return validate(_encode(ArgumentCoercer(self.full_schema).coerce(_decode(text))))
        except ValidationError as error:
            raise ArgumentError(bulleted(INVALID, problems(error, self.full_schema))) from None
        except RecursionError:
            raise _too_deep() from None

    def _must_coerce_first(self, text: bytes) -> bool:
        """Whether pydantic alone could take what it should refuse, or keep too many errors."""
        if self._has_paths or (self._has_numbers and _may_pass_for_a_number(text)):
            return True
        return is_large(text) and (text.count(b'":') > MAX_FAULTS or self._validator.has_custom_init)


class CustomArguments:
    """Parameters that a hand-written schema declares. The handler gets them as JSON values."""

    def __init__(self, handler: Handler, schema: Mapping[str, Any]) -> None:
        from ferrule.catalog.custom_schema import CustomSchema

        self._handler = handler
        self._custom = CustomSchema(schema, handler.subject)
        self.schema = self._custom.schema
        self._declared = self.schema.get("properties", {})
        if self.schema.get("type") != "object":
            raise DefinitionError(
                handler.subject, "its input_schema is not for an object", 'Add "type": "object"'
            )
        for name in self._declared:
            if not self._accepts(name):
                problem = f"the function cannot take {name!r}, which its input_schema declares"
                raise DefinitionError(handler.subject, problem, "Add that parameter, or **arguments")
        for name, parameter in handler.parameters.items():
            if parameter.default is EMPTY and name not in self.schema.get("required", ()):
                problem = f"parameter {name!r} has no default, yet its input_schema does not require it"
                raise DefinitionError(
                    handler.subject, problem, "Require it, give it a default, or take **arguments"
                )

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
        """The handler's keyword arguments, or an `ArgumentError`."""
        values: dict[str, Any] = _decode(_encode(without_ignored(arguments, self._declared, ignored)))
        valid = ", ".join(self._declared) or "none"
        found = [
            f"{key[:80]}: unknown name; valid names: {valid}" for key in values if not self._accepts(key)
        ]
        try:
            if found := found or self._custom.problems(values, MAX_PROBLEMS + 1):
                values = ArgumentCoercer(self.schema, decodes_fractions=True).coerce(values)
                if not all(map(self._accepts, values)) or self._custom.problems(values, 1):
                    raise ArgumentError(bulleted(INVALID, found))
        except RecursionError:
            raise _too_deep() from None
        return values

    def _accepts(self, name: str) -> bool:
        handler = self._handler
        return name in handler.parameters or (handler.takes_any_keyword and name not in handler.reserved)


def _plain_schema(parameters: Mapping[str, Parameter]) -> Schema | None:
    """The schema that `_compile` would give, if every type and default is one that cannot be refused.

    Compiling is most of the cost of declaring a tool. For such parameters it can wait for the first call.
    """
    fields: dict[str, Schema] = {}
    for name, (hint, default) in parameters.items():
        is_scalar = type(default) in _SCALARS and (type(default) is not float or math.isfinite(default))
        if not (default is EMPTY or is_scalar) or not _is_plain(hint):
            return None
        fields[name] = from_json(_field_schema(hint, repr(hint)))
        if default is not EMPTY:
            fields[name]["default"] = default
    schema: Schema = {"type": "object", "properties": fields}
    if required := [name for name, parameter in parameters.items() if parameter.default is EMPTY]:
        schema["required"] = required
    return schema | {"additionalProperties": False}


def _is_plain(hint: Any) -> bool:
    if type(hint) is type:
        return hint in _SCALARS
    if (origin := get_origin(hint)) is Literal:
        return all(type(value) in (str, int, bool) for value in get_args(hint))
    return origin in (list, Union, UnionType) and all(map(_is_plain, get_args(hint)))


@functools.lru_cache(maxsize=1024)
def _field_schema(hint: Any, spelling: str) -> bytes:
    """`spelling` is part of the key, since unions are equal in any order."""
    return to_json(SchemaGenerator().schema_of(TypeAdapter(hint), "validation", spelling))


def _compile(
    handler: Handler, parameters: Mapping[str, Parameter], generator: SchemaGenerator
) -> tuple[TypeAdapter[Any], Schema]:
    names = handler.local_names()
    try:
        fields = {name: _field(parameter, names) for name, parameter in parameters.items()}
        shape = hints.typed_dict("Arguments", fields)
        shape.__pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)
        adapter = hints.adapter_for(shape, names)
        return adapter, generator.schema_of(adapter, "validation", handler.subject)
    except hints.UNUSABLE as error:
        if len(parameters) > 1:
            for name, parameter in parameters.items():
                _compile(handler, {name: parameter}, SchemaGenerator())
        raise hints.unusable(
            handler.subject, f"parameter {', '.join(map(repr, parameters))}", error
        ) from None


def _field(parameter: Parameter, names: dict[str, Any]) -> Any:
    hint = hints.portable(parameter.hint, names)
    if parameter.default is EMPTY:
        return hint
    default = parameter.default
    return Annotated[hint, default if isinstance(default, FieldInfo) else Field(default=default)]


def _name_and_description(name: str, parameter: Parameter, documented: str | None) -> tuple[str, str | None]:
    """The name that clients use, and its description: from a `Field`, `Annotated` text or the docstring."""
    marks = hints.metadata(parameter.hint)
    description = next((mark for mark in reversed(marks) if isinstance(mark, str)), documented)
    for mark in (*marks, parameter.default):
        if isinstance(mark, FieldInfo):
            aliases = getattr(mark.validation_alias, "choices", [mark.validation_alias])
            name = next((alias for alias in aliases if isinstance(alias, str)), name)
            description = mark.description or description
    return name, description


def _may_pass_for_a_number(text: bytes) -> bool:
    """pydantic takes true for 1 and, inside a model, "NaN" or 1e999 for a float."""
    if b"true" in text or b"false" in text:
        return True
    return any(map(text.translate(_FOLDED, _SKIPPED_IN_NUMBERS).__contains__, _MAYBE_NOT_FINITE))


def is_protocol_key(key: str) -> bool:
    """Some clients put these among the arguments."""
    return key == "_meta" or key.startswith("io.modelcontextprotocol/")


def only_declared(
    arguments: Mapping[str, Any], declared: Collection[str], ignored: Collection[str]
) -> dict[str, Any]:
    """The arguments without the ignored ones, or an `ArgumentError` if another is not declared."""
    kept = without_ignored(arguments, declared, ignored)
    if unknown := [f"{name[:80]}: unknown name" for name in kept if name not in declared]:
        raise ArgumentError(bulleted(INVALID, unknown))
    return kept


def without_ignored(
    arguments: Mapping[str, Any], declared: Collection[str], ignored: Collection[str]
) -> dict[str, Any]:
    """The arguments without those that a client adds by itself, unless they are declared."""
    return {
        key: value
        for key, value in arguments.items()
        if key in declared or not (key in ignored or is_protocol_key(key))
    }


def _encode(arguments: Any) -> bytes:
    try:
        return to_json(arguments)
    except ValueError:
        try:
            return to_json(json_value(arguments, ("arguments",)))
        except ResultError as error:
            raise ArgumentError(bulleted(INVALID, [str(error)])) from None


def _decode(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise ArgumentError(bulleted(INVALID, [f"arguments: too deep or too large ({error})"])) from None


def _too_deep() -> ArgumentError:
    return ArgumentError(bulleted(INVALID, ["arguments: nested too deeply"]))
