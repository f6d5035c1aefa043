"""Merges flags, variables and code into one `Settings`."""

import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ferrule.errors import SettingsError
from ferrule.settings.era import STATELESS, VERSION, choose_era
from ferrule.settings.fields import Group, group_of, variable_of
from ferrule.settings.model import Settings
from ferrule.settings.store_url import anchored
from ferrule.settings.variables import Given, Variables

Place = tuple[str | int, ...]

_SYNONYMS = {"MCP_LOG_LEVEL": "NITROSTACK_LOG_LEVEL"}


def load_settings(*, code: Mapping[str, Any], flags: Mapping[str, Any], env_file: Path | None) -> Settings:
    """A flag beats the environment, which beats `env_file`, which beats code. `None` means not given."""
    Settings.check_names([*code, *flags])
    variables = Variables({*_variables_in(Settings), *_SYNONYMS.values(), STATELESS, *VERSION}, env_file)
    sources: dict[Place, tuple[FieldInfo, Given]] = {}

    def merge(group: type[Group], code: Mapping[str, Any], flags: Mapping[str, Any], at: Place) -> Any:
        values = {}
        for name, field in group.model_fields.items():
            place, variable = (*at, name), variable_of(field)
            given = Given(code.get(name), ".".join(map(str, place)))
            if flags.get(name) is not None:
                given = Given(flags[name], name)
            elif inner := group_of(field):
                given = Given(merge(inner, _fields(inner, given), {}, place) or None, given.origin)
            elif variable:
                given = variables.get(variable, _SYNONYMS.get(variable, variable)) or given
                if given.value is None and group is not Settings:
                    # In auth and sign-in, a lost setting, such as a deny list, lets people in.
                    variables.refuse_misspelling(variable)
            if given.value is not None:
                values[name] = given.value
                sources[place] = field, given
        return values

    values = merge(Settings, code, flags, ())
    if (
        env_file is not None
        and "store_url" in values
        and sources["store_url",][1].origin.endswith(str(env_file))
    ):
        # Clients start a stdio server in any folder, and each must find the same store.
        values["store_url"] = anchored(values["store_url"], env_file.parent)
    values["protocol_era"], values["era_source"] = choose_era(
        flags.get("protocol_era"), variables, code.get("protocol_era")
    )
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem, sources) for problem in error.errors())
    # Raised out here so that the error, which holds the secrets, is not kept as its context.
    raise SettingsError("\n".join(problems))


def _variables_in(group: type[Group]) -> Iterator[str]:
    for field in group.model_fields.values():
        if inner := group_of(field):
            yield from _variables_in(inner)
        elif variable := variable_of(field):
            yield variable


def _fields(group: type[Group], given: Given) -> Mapping[str, Any]:
    """What the author set in a group, leaving out its defaults."""
    if given.value is None:
        return {}
    if isinstance(given.value, group):
        return {name: getattr(given.value, name) for name in given.value.model_fields_set}
    if isinstance(given.value, Mapping):
        group.check_names(given.value)
        return given.value
    raise SettingsError(f"{given.origin} is a {type(given.value).__name__}. It takes {group.__name__}(...).")


def _explain(problem: ErrorDetails, sources: Mapping[Place, tuple[FieldInfo, Given]]) -> str:
    place = problem["loc"]
    while place and place not in sources:
        place = place[:-1]
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not place:
        return f"{reason}."
    field, given = sources[place]
    if variable_of(field) is None:
        return f"{given.origin}: {reason}."
    # A URL may carry a password wherever it is given.
    secret = "Secret" in repr(field.annotation) or "@" in str(given.value)
    shown = "not valid" if secret else _shorten(given.value)
    detail = f" ({reason})" if problem["type"] == "value_error" else ""
    return f"{given.origin} is {shown}{detail}. It takes {field.description}."


def _shorten(value: object) -> str:
    short = reprlib.Repr()
    short.maxstring = 200
    return short.repr(value)
