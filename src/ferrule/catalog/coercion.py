"""Reads arguments the way that models and clients really send them."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from ferrule.catalog.schemas import Schema, branches
from ferrule.catalog.validation import INVALID, MAX_FAULTS
from ferrule.errors import ArgumentError

_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
# Text in these formats is never blank, has no spaces around it, and is never a JSON object or array.
_STRICT_FORMATS = re.compile(r"date|date-time|time|duration|decimal|uuid\d?|(name-)?email|uri|ipv\w+")
_NOTHING = frozenset({"", "null", "none", "undefined"})


class ArgumentCoercer:
    """Decodes text where the declared type cannot take it, and drops what stands for "omitted".

    It serves one value, and stops with an `ArgumentError` once it has seen `MAX_FAULTS` faults.
    A fraction stays text, which pydantic reads exactly, unless `decodes_fractions` is set.
    """

    def __init__(self, root: Schema, *, decodes_fractions: bool = False) -> None:
        self._root = root
        self._decodes_fractions = decodes_fractions
        self._missing = 0
        self._invalid = 0

    def coerce(self, value: Any) -> Any:
        """A copy of the value that is nearer to the schema. It is not validated."""
        return self._coerce(value, self.options([self._root]))

    def options(self, nodes: list[Schema]) -> list[Schema]:
        """The alternatives that the nodes allow, each once: a recursive union repeats them at every level."""
        return list({id(branch): branch for node in nodes for branch in branches(node, self._root)}.values())

    def _coerce(self, value: Any, options: list[Schema]) -> Any:
        if _is_no_finite_float(value, options):
            # In a model pydantic would take it, and NaN passes any check of an amount. It refuses an array.
            self._count_invalid()
            return [value]
        if options and not takes(options, value):
            value = self._convert(value, options)
        if isinstance(value, dict):
            return self._object(value, list(filter(_is_object, options)))
        if isinstance(value, list) and (arrays := [option for option in options if "items" in option]):
            last = max(len(array.get("prefixItems", ())) for array in arrays)
            if len(value) < last:
                self._count_missing(range(len(value), min(array.get("minItems", 0) for array in arrays)))
            slots = [self.options([_slot(array, at) for array in arrays]) for at in range(last + 1)]
            return [self._coerce(item, slots[min(at, last)]) for at, item in enumerate(value)]
        return value

    def _convert(self, value: Any, options: list[Schema]) -> Any:
        """What to validate in place of a value that no option takes."""
        if isinstance(value, str):
            if _takes_stripped(options, value):
                return value.strip()
            if _says_nothing(value) and takes(options, None):
                return None
            with contextlib.suppress(ValueError):
                decoded = from_json(value.removeprefix("\ufeff"), allow_inf_nan=False)
                if takes(options, decoded):
                    return value if type(decoded) is float and self._stays_text(decoded, options) else decoded
        self._count_invalid()
        # pydantic would take true for 1. It refuses an array, and says what it expected.
        return [value] if isinstance(value, bool) else value

    def _stays_text(self, number: float, options: list[Schema]) -> bool:
        if self._decodes_fractions and any("number" in option.get("type", ()) for option in options):
            return not math.isfinite(number)
        return not _is_choice(options)

    def _object(self, value: dict[str, Any], objects: list[Schema]) -> dict[str, Any]:
        if len(objects) > 1:
            objects = [node for node in objects if _tags_agree(node, value)] or objects
        coerced = {}
        for key, item in value.items():
            nodes = [node for parent in objects if (node := _field(parent, key)) is not None]
            options = self.options(nodes)
            if not nodes and objects:
                self._count_invalid()
            if not _is_omitted(key, item, objects, options):
                coerced[key] = self._coerce(item, options) if nodes else item
        lacking = ([key for key in node.get("required", ()) if key not in coerced] for node in objects)
        self._count_missing(min(lacking, key=len, default=()))
        return coerced

    def _count_missing(self, missing: Sequence[str | int]) -> None:
        self._missing += len(missing)
        if self._missing > MAX_FAULTS:
            raise ArgumentError(f"{INVALID}: over {MAX_FAULTS:,} fields are missing, such as {missing[0]!r}.")

    def _count_invalid(self) -> None:
        self._invalid += 1
        if self._invalid > MAX_FAULTS:
            raise ArgumentError(f"{INVALID}: over {MAX_FAULTS:,} values are not valid; try a few to see why.")


def shown_arguments(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Valid arguments for another person to read: decoded, with their defaults, and with no secrets."""
    coercer = ArgumentCoercer(schema, decodes_fractions=True)

    def shown(value: Any, nodes: list[Schema]) -> Any:
        options = coercer.options(nodes)
        if value is not None and any(option.get("format") == "password" for option in options):
            return "[secret]"
        if isinstance(value, list):
            arrays = [option for option in options if "items" in option]
            return [shown(item, [_slot(array, at) for array in arrays]) for at, item in enumerate(value)]
        if isinstance(value, dict):
            return {key: shown(item, [_field(o, key) or {} for o in options]) for key, item in value.items()}
        return value

    given = coercer.coerce(arguments)
    for name, field in schema.get("properties", {}).items():
        if isinstance(field, dict) and field.get("default") is not None:
            given.setdefault(name, field["default"])
    return dict(shown(given, [schema]))


def takes(options: list[Schema], value: Any) -> bool:
    """Whether some option is for this kind of JSON value. What is inside a container is not looked at."""
    kind = _JSON_TYPES.get(type(value), "null")
    for option in options:
        declared = option.get("type", kind)
        names = declared if isinstance(declared, list) else (declared,)
        if kind not in names and not (kind == "number" and "integer" in names):
            continue
        if "enum" in option or "const" in option:
            if value in option.get("enum", [option.get("const")]):
                return True
        elif kind != "string" or _takes_text(option, value):
            return True
    return False


def _is_no_finite_float(value: Any, options: list[Schema]) -> bool:
    """Whether the value would be read as a float, and as NaN or an infinite one."""
    if type(value) not in (str, int, float) or not any("number" in o.get("type", ()) for o in options):
        return False
    try:
        if math.isfinite(float(str(value).removeprefix("\ufeff").replace("_", ""))):
            return False
    except ValueError:
        return False
    if isinstance(value, str):
        return not takes(options, value)
    return isinstance(value, float) or not any("integer" in option.get("type", ()) for option in options)


def _takes_stripped(options: list[Schema], value: Any) -> bool:
    return isinstance(value, str) and value != value.strip() and takes(options, value.strip())


def _takes_text(option: Schema, text: str) -> bool:
    if "format" in option and _STRICT_FORMATS.fullmatch(option["format"]):
        return not (_says_nothing(text) or text != text.strip() or text.startswith(("{", "[")))
    if is_path(option):
        return bool(text.strip())
    if not text and "pattern" in option:
        with contextlib.suppress(re.error):
            return bool(re.search(option["pattern"], "")) and not option.get("minLength")
    return bool(text) or not option.get("minLength")


def is_path(node: Schema) -> bool:
    """Whether the node is for a path. pydantic would read a blank one as the working directory."""
    return node.get("format") in ("path", "file-path", "directory-path")


def _says_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def _is_omitted(key: str, value: Any, objects: list[Schema], options: list[Schema]) -> bool:
    if not _says_nothing(value) or takes(options, value) or _takes_stripped(options, value):
        return False
    # The word "null" is a null, where the type has one. A blank is no value at all.
    if value and value.strip() and takes(options, None):
        return False
    return any(key in node.get("properties", ()) and key not in node.get("required", ()) for node in objects)


def _is_object(node: Schema) -> bool:
    return "object" in node.get("type", ()) or "properties" in node


def _is_choice(options: list[Schema]) -> bool:
    return any("enum" in option or "const" in option for option in options)


def _tags_agree(node: Schema, value: dict[str, Any]) -> bool:
    fields = [(name, field) for name, field in node.get("properties", {}).items() if isinstance(field, dict)]
    return all(
        value.get(name, field["const"]) == field["const"] for name, field in fields if "const" in field
    )


def _field(parent: Schema, key: str) -> Schema | None:
    others = parent.get("additionalProperties", "properties" not in parent or "patternProperties" in parent)
    node = parent.get("properties", {}).get(key, others or "patternProperties" in parent)
    return {} if node is True else node if isinstance(node, dict) else None


def _slot(array: Schema, index: int) -> Schema:
    slots = array.get("prefixItems", ())
    node = slots[index] if index < len(slots) else array["items"]
    return node if isinstance(node, dict) else {}
