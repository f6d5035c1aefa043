"""The form that asks for a model, and the reading of its answer."""

import functools
import math
from typing import Any, NamedTuple, TypeVar, cast

from pydantic_core import ValidationError, to_json

from ferrule.catalog import hints
from ferrule.catalog.coercion import ArgumentCoercer
from ferrule.catalog.json_values import json_value
from ferrule.catalog.schemas import Schema, SchemaGenerator, without_null
from ferrule.catalog.validation import Validator, problems
from ferrule.errors import DefinitionError, ResultError

T = TypeVar("T")

_KEYWORDS = {
    "string": ("minLength", "maxLength", "format", "enum", "enumNames", "oneOf"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
    "boolean": (),
    "array": ("minItems", "maxItems", "items"),
}
_FORMATS = ("email", "uri", "date", "date-time")


class _Form(NamedTuple):
    schema: Schema
    validator: Validator
    full_schema: Schema
    nullable: dict[str, None]
    """Fields with no default that may be left empty."""


def form_schema(model: type) -> Schema:
    """The `requestedSchema` for a model, a dataclass or a TypedDict. It is shared: do not change it."""
    return _form(model).schema


def read_form(model: type[T], content: object) -> T:
    """The answer as an instance of the model, or a `ValueError` that says what is wrong with it."""
    form = _form(cast(type, model))
    fields = form.schema["properties"]
    if not isinstance(content, dict | None):
        raise ValueError("the answer is not an object")
    try:
        given = json_value(
            {name: value for name, value in (content or {}).items() if name in fields}, ("answer",)
        )
    except ResultError as error:
        raise ValueError(str(error)) from None
    if content and fields and not given:
        raise ValueError("the answer has none of the form's fields")
    given = ArgumentCoercer(form.full_schema).coerce(given)
    for name, value in given.items():
        _check_choice(name, fields[name], value)
    try:
        answer: T = form.validator.validate(to_json(form.nullable | given))
    except ValidationError as error:
        raise ValueError("; ".join(problems(error, form.full_schema))) from None
    return answer


@functools.lru_cache(maxsize=1024)
def _form(model: type) -> _Form:
    subject = f"form {getattr(model, '__name__', model)!r}"
    try:
        adapter = hints.adapter_for(hints.portable(model, {}), {})
        full = SchemaGenerator().schema_of(adapter, "validation", subject)
    except hints.UNUSABLE as error:
        raise hints.unusable(subject, "a field", error) from None
    if "properties" not in full:
        raise DefinitionError(
            subject, "it has no named fields", "Use a pydantic model, a dataclass or a TypedDict"
        )
    fields = full["properties"]
    nullable = dict.fromkeys(
        name for name in full.get("required", ()) if without_null(fields[name]) != fields[name]
    )
    schema: Schema = {
        "type": "object",
        "properties": {name: _field(subject, name, field) for name, field in fields.items()},
    }
    required = [name for name in full.get("required", ()) if name not in nullable]
    schema |= {"required": required} if required else {}
    return _Form(schema, Validator(adapter, full, None), full | {"required": required}, nullable)


def _field(subject: str, name: str, declared: Schema) -> Schema:
    field = _choices(without_null(declared))
    if [option.get("type") for option in field.get("anyOf", ())] in (
        ["number", "string"],
        ["integer", "number"],
    ):
        # A Decimal, or int | float.
        field = field["anyOf"][0] | field | {"type": "number"}
        if isinstance(field.get("default"), str):
            field["default"] = float(field["default"])
    kind = field.get("type")
    if kind == "array":
        items = _choices(field["items"])
        titled = items.get("oneOf") or items.get("anyOf")
        if titled and all("const" in option for option in titled):
            field["items"] = {"anyOf": titled}
        elif items.get("type") == "string" and "enum" in items:
            field["items"] = {"type": "string", "enum": items["enum"]}
        else:
            kind = None
    if kind not in _KEYWORDS or (kind in ("integer", "number") and "enum" in field):
        raise DefinitionError(
            subject,
            f"a form cannot ask for field {name!r}",
            "Use text, a number, a bool, a date, a choice of strings or a list of such choices",
        )
    if kind == "integer" and "exclusiveMinimum" in field:
        field["minimum"] = math.floor(field["exclusiveMinimum"]) + 1
    if kind == "integer" and "exclusiveMaximum" in field:
        field["maximum"] = math.ceil(field["exclusiveMaximum"]) - 1
    if field.get("format") not in _FORMATS:
        field["format"] = None
    field.setdefault("title", name.replace("_", " ").strip().capitalize())
    if "oneOf" in field:
        field["enum"] = None
    kept = ("type", "title", "description", *_KEYWORDS[kind], "default")
    return {keyword: field[keyword] for keyword in kept if field.get(keyword) is not None}


def _choices(declared: Schema) -> Schema:
    """A copy in which one literal, or a union of them, is a choice like any other."""
    field = dict(declared)
    options = field.get("anyOf", ())
    if "const" in field:
        field["enum"] = [field["const"]]
    elif options and all(isinstance(option.get("const"), str) for option in options):
        titled = [
            {"const": option["const"], "title": option.get("title", option["const"])} for option in options
        ]
        field |= {"type": "string", "oneOf": titled}
    return field


def _check_choice(name: str, field: Schema, value: Any) -> None:
    """Choices that come from `json_schema_extra` are unknown to pydantic."""
    source = field.get("items", field)
    allowed = source.get("enum") or [
        option["const"] for option in source.get("oneOf") or source.get("anyOf", ())
    ]
    chosen = value if isinstance(value, list) else [value]
    if allowed and value is not None and any(item not in allowed for item in chosen):
        raise ValueError(f"{name}: should be among {', '.join(allowed)}")
