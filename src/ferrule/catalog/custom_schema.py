"""Schemas that the author wrote by hand."""

import contextvars
import functools
import itertools
import json
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from ferrule.catalog.json_values import dotted
from ferrule.catalog.quick_check import surely_fits
from ferrule.catalog.schemas import CheckedSchema, Schema, check_depth, children, rebuild
from ferrule.errors import DefinitionError

DIALECT = "https://json-schema.org/draft/2020-12/schema"

# An empty registry retrieves nothing; the default one would fetch a remote reference.
_NO_REMOTE: Registry[Any] = Registry()
_BASE_VISITS = 10_000
_VISITS_PER_CONTAINER = 100


def _unique_items(validator: Any, wanted: bool, instance: Any, schema: Schema) -> Iterator[ValidationError]:
    """jsonschema's own compares every pair of objects, which takes minutes for a small request."""
    if wanted and isinstance(instance, list) and len(set(map(_fingerprint, instance))) < len(instance):
        yield ValidationError("has duplicates")


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _fingerprint(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_fingerprint, value))
    # As text, since true is not 1, and since a client can choose numbers whose hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _fits(validator: Any, instance: Any, option: Schema) -> bool:
    return next(validator.descend(instance, option), None) is None


def _any_of(
    validator: Any, options: list[Schema], instance: Any, schema: Schema
) -> Iterator[ValidationError]:
    """jsonschema's own keeps every error of every option."""
    if not any(_fits(validator, instance, option) for option in options):
        yield ValidationError("fits no option")


def _one_of(
    validator: Any, options: list[Schema], instance: Any, schema: Schema
) -> Iterator[ValidationError]:
    if sum(_fits(validator, instance, option) for option in options) != 1:
        yield ValidationError("does not fit exactly one option")


class _Visits:
    """Counts the references followed for one value. In a recursive union they can double with each level."""

    def __init__(self) -> None:
        self._count = 0
        self._seen: set[int] = set()

    def note(self, instance: Any) -> None:
        """Count a visit. Raises `RecursionError` when there are too many for the containers seen."""
        if isinstance(instance, dict | list):
            self._count += 1
            self._seen.add(id(instance))
            if self._count > _BASE_VISITS + _VISITS_PER_CONTAINER * len(self._seen):
                raise RecursionError("the value is nested too deeply for its schema")


_visits = contextvars.ContextVar[_Visits]("visits")


def _counted(keyword: str) -> Any:
    def follow(validator: Any, target: str, instance: Any, schema: Schema) -> Any:
        _visits.get().note(instance)
        return Draft202012Validator.VALIDATORS[keyword](validator, target, instance, schema)

    return follow


_KEYWORDS = {"uniqueItems": _unique_items, "anyOf": _any_of, "oneOf": _one_of}
_KEYWORDS |= {keyword: _counted(keyword) for keyword in ("$ref", "$dynamicRef")}
_Validator = validators.extend(Draft202012Validator, _KEYWORDS)  # type: ignore[no-untyped-call]


def _without_dialect(node: Schema) -> Schema:
    """At `$schema`, jsonschema would go back to its own validator."""
    return {key: value for key, value in rebuild(node, _without_dialect).items() if key != "$schema"}


class CustomSchema:
    """An `input_schema` or `output_schema`, checked when it is declared."""

    def __init__(self, schema: Mapping[str, Any], subject: str) -> None:
        self._subject = subject
        if isinstance(schema, CheckedSchema):
            self.schema: Schema = dict(schema)
            return
        if not isinstance(schema, Mapping):
            raise DefinitionError(subject, f"its schema is a {type(schema).__name__}", "Pass a dict")
        check_depth(dict(schema), subject)
        try:
            self.schema = json.loads(json.dumps(dict(schema), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise DefinitionError(subject, f"its schema is not JSON ({error})", "Use JSON types") from None
        self._check_dialect(self.schema)
        try:
            Draft202012Validator.check_schema(self.schema)
        except SchemaError as error:
            problem = f"its schema is invalid at {error.json_path} ({error.message})"
            raise DefinitionError(subject, problem, "Write JSON Schema 2020-12") from None
        self._check_references(
            self.schema, _NO_REMOTE.resolver_with_root(DRAFT202012.create_resource(self.schema))
        )

    @functools.cached_property
    def _validator(self) -> Any:
        return _Validator(_without_dialect(self.schema), registry=_NO_REMOTE)

    def problems(self, value: Any, limit: int, root: tuple[str, ...] = ()) -> list[str]:
        """Where the value does not fit, and what was expected there. No value is quoted."""
        if surely_fits(self.schema, value):
            return []
        token = _visits.set(_Visits())
        try:
            errors = list(itertools.islice(self._validator.iter_errors(value), limit))
        finally:
            _visits.reset(token)
        return [
            f"{dotted((*root, *error.absolute_path)) or 'arguments'}: {_expected(error)}" for error in errors
        ]

    def _check_dialect(self, node: Schema) -> None:
        if str(node.get("$schema", DIALECT)).rstrip("#") != DIALECT:
            raise DefinitionError(
                self._subject, f"its schema's dialect is {node['$schema']}", f"Use {DIALECT}"
            )
        for child in children(node):
            self._check_dialect(child)

    def _check_references(self, node: Schema, resolver: Any) -> None:
        for target in (node[keyword] for keyword in ("$ref", "$dynamicRef") if keyword in node):
            try:
                resolver.lookup(target)
            except Unresolvable:
                problem = f"its schema refers to {target!r}, which is not inside it"
                raise DefinitionError(self._subject, problem, "Copy that schema into $defs") from None
        for child in children(node):
            self._check_references(child, resolver.in_subresource(DRAFT202012.create_resource(child)))


def _expected(error: ValidationError) -> str:
    node: Any = error.schema
    if error.validator in ("required", "dependentRequired", "unevaluatedProperties"):
        return error.message[:300]
    if error.validator == "additionalProperties":
        valid, patterns = node.get("properties", {}), node.get("patternProperties", {})
        keys: Any = error.instance
        unknown = [key for key in keys if key not in valid and not any(re.search(p, key) for p in patterns)]
        names = ", ".join([*valid, *patterns]) or "none"
        return f"unknown name {', '.join(unknown)[:300]}; valid names: {names}"
    if error.validator is None:
        return "no value is allowed here"
    return f"must satisfy {json.dumps({error.validator: error.validator_value})[:300]}"
