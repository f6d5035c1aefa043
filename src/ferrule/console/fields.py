"""A question's schema as the fields of an HTML form, and a posted form as the question's answer."""

import dataclasses
import math
from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Any

from pydantic import AnyUrl, TypeAdapter
from starlette.datastructures import QueryParams

_BOOLEAN = TypeAdapter(bool)
_MAX_RADIO_BUTTONS = 6
_LONG_TEXT = 200
_INPUT_TYPES = {"email": "email", "uri": "url", "date": "date", "date-time": "datetime-local"}


@dataclasses.dataclass
class Field:
    """One field: how it looks, what it holds and what is wrong with that."""

    name: str
    schema: Mapping[str, Any]
    required: bool
    values: list[str]
    problem: str | None = None

    @property
    def choices(self) -> list[tuple[str, str]]:
        """Values and their labels."""
        if self.schema["type"] == "boolean":
            return [("true", "Yes"), ("false", "No")]
        source = self.schema.get("items", self.schema)
        if titled := source.get("oneOf") or source.get("anyOf"):
            return [(option["const"], option.get("title", option["const"])) for option in titled]
        values = source.get("enum", [])
        return list(zip(values, source.get("enumNames") or values, strict=False))

    @property
    def control(self) -> str:
        """An `input`'s type, or `select` or `textarea`."""
        kind = self.schema["type"]
        if kind == "array":
            return "checkbox"
        if self.choices:
            return "radio" if len(self.choices) <= _MAX_RADIO_BUTTONS else "select"
        if kind != "string":
            return "number"
        plain = "textarea" if self.schema.get("maxLength", 0) > _LONG_TEXT else "text"
        return _INPUT_TYPES.get(self.schema.get("format", ""), plain)

    def read(self) -> Any:
        """The JSON value, None if the field was left empty, or a `ValueError` in words for its user."""
        schema, kind, allowed = self.schema, self.schema["type"], dict(self.choices)
        if kind == "array":
            picked = list(dict.fromkeys(self.values))
            if any(value not in allowed for value in picked):
                raise ValueError("Choose from the options shown.")
            if not picked and not self.required and not schema.get("default"):
                return None
            _check_range(len(picked), schema.get("minItems"), schema.get("maxItems"), "Choose {}.")
            return picked
        typed = self.values[-1].replace("\r\n", "\n") if self.values else ""
        if not (text := typed.strip()):
            if self.required:
                raise ValueError("Choose one." if allowed else "Fill this in.")
            return (
                "" if self.control in ("text", "textarea") and self.values and schema.get("default") else None
            )
        if kind == "boolean":
            return _parsed(_BOOLEAN.validate_python, text, "Choose yes or no.")
        if allowed:
            if typed not in allowed:
                raise ValueError("Choose from the options shown.")
            return typed
        if kind == "string":
            _check_range(len(text), schema.get("minLength"), schema.get("maxLength"), "Use {} characters.")
            return _formatted(text, schema.get("format"))
        number = _parsed(_number, text, "Enter a number.")
        if kind == "integer" and number != int(number):
            raise ValueError("Enter a whole number.")
        _check_range(number, schema.get("minimum"), schema.get("maximum"), "Enter {}.")
        return int(number) if kind == "integer" else number


def fields_of(schema: Mapping[str, Any], posted: QueryParams | None = None) -> list[Field]:
    """The fields, holding what was posted or else their defaults."""
    return [
        Field(
            name,
            field,
            name in schema.get("required", ()),
            _default(field) if posted is None else posted.getlist(name),
        )
        for name, field in schema["properties"].items()
    ]


def answer_of(fields: list[Field]) -> dict[str, Any] | None:
    """The answer's content. None if a field has a problem, which it then holds."""
    content = {}
    for field in fields:
        try:
            if (value := field.read()) is not None:
                content[field.name] = value
        except ValueError as error:
            field.problem = str(error)
    return None if any(field.problem for field in fields) else content


def _default(schema: Mapping[str, Any]) -> list[str]:
    value = schema.get("default", [])
    if schema.get("format") == "date-time" and value:
        moment = datetime.fromisoformat(value)
        return [(moment.astimezone(UTC) if moment.tzinfo else moment).strftime("%Y-%m-%dT%H:%M:%S")]
    return (
        value if isinstance(value, list) else [str(value).lower() if isinstance(value, bool) else str(value)]
    )


def _number(text: str) -> int | float:
    if text.lstrip("+-").isdecimal():
        return int(text)
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _formatted(text: str, format: str | None) -> str:
    if format == "date":
        return str(_parsed(date.fromisoformat, text, "Enter a date, as year-month-day."))
    if format == "date-time":
        moment: datetime = _parsed(datetime.fromisoformat, text, "Enter a date and a time.")
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).isoformat()
    if format == "uri":
        _parsed(AnyUrl, text, "Enter a whole address, such as https://example.com.")
    if format == "email" and (not all(text.rpartition("@")) or len(text.split()) > 1):
        raise ValueError("Enter an email address, such as name@example.com.")
    return text


def _parsed(parse: Any, text: str, problem: str) -> Any:
    try:
        return parse(text)
    except ValueError:
        raise ValueError(problem) from None


def _check_range(value: float, least: float | None, most: float | None, sentence: str) -> None:
    if least is not None and value < least:
        raise ValueError(sentence.format(f"at least {least:.15g}"))
    if most is not None and value > most:
        raise ValueError(sentence.format(f"at most {most:.15g}"))
