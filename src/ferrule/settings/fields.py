"""How a setting is declared, and the kinds of value that people type."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from ferrule.errors import SettingsError


class Group(BaseModel):
    """Settings that belong together. A field is a `setting`, another group, or for code alone."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        hide_input_in_errors=True,
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
    )

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        """Refuse a keyword that is not a setting, and suggest the one that was meant."""
        for name in names:
            if name not in cls.model_fields:
                spellings = cls._spellings()
                meant = nearest(str(name).lower(), spellings)
                hint = f" Did you mean {spellings[meant]}?" if meant else ""
                raise SettingsError(f"There is no setting called {name!r}.{hint}")

    @classmethod
    def _spellings(cls) -> dict[str, str]:
        """Names that an author might try, each with the keyword that works."""
        spellings: dict[str, str] = {}
        for name, field in cls.model_fields.items():
            if group := group_of(field):
                for tried, works in group._spellings().items():
                    spellings.setdefault(tried, f"{name}={group.__name__}({works}=...)")
            spellings[name] = spellings[(variable_of(field) or name).lower()] = name
        return spellings

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            cls.check_names(values)
        return values


def setting(default: Any, variable: str, takes: str, **constraints: Any) -> Any:
    """A field that `variable` sets. `takes` completes the sentence "It takes ..." in an error."""
    return Field(default, description=takes, json_schema_extra={"variable": variable}, **constraints)


def variable_of(field: FieldInfo) -> str | None:
    """The variable that sets a field, if one does."""
    extra = field.json_schema_extra
    return str(extra["variable"]) if isinstance(extra, dict) else None


def group_of(field: FieldInfo) -> type[Group] | None:
    """The group that a field holds, if it holds one."""
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, Group) else None


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The one of `names` that is most like `name`, if any is as similar as `cutoff`."""
    import difflib

    return next(iter(difflib.get_close_matches(name, names, 1, cutoff)), None)


def _fold(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _split(value: object) -> object:
    return re.findall(r"[^\s,]+", value) if isinstance(value, str) else value


Folded = BeforeValidator(_fold)
"""Marks a value in which letter case and surrounding space do not count."""
Split = BeforeValidator(_split)
"""Marks a list that may be typed with commas or spaces between its items."""

Flag = Annotated[bool, Folded]
Words = Annotated[tuple[str, ...], Split]
