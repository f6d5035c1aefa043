"""Takes apart, for a step's record, what databases and data frames return, and puts it together again."""

import array
import functools
import importlib
import io
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any


class Row(tuple[Any, ...]):
    """Stands for a row whose columns are attributes, as SQLAlchemy's are."""

    _fields: tuple[str, ...]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    _mapping = property(_asdict)


class KeyedRow(Row):
    """Stands for a row that is read by position or by name, as sqlite3's and asyncpg's are."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return AnyCaseDict(reversed(self.items()))[key]
        return super().__getitem__(key)

    def keys(self) -> list[str]:
        """The names of the columns."""
        return list(self._fields)

    def values(self) -> list[Any]:
        """The values of the columns."""
        return list(self)

    def items(self) -> list[tuple[str, Any]]:
        """The name and value of each column."""
        return list(zip(self._fields, self, strict=True))

    def get(self, key: str, default: Any = None) -> Any:
        """The value of a column, if there is one of that name."""
        return self[key] if key in self._fields else default


class AnyCaseDict(dict[str, Any]):
    """Stands for a mapping that is read without regard to letter case, such as HTTP headers."""

    def __missing__(self, key: str) -> Any:
        for name, value in self.items():
            if name.lower() == str(key).lower():
                return value
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return str(key).lower() in map(str.lower, self)

    def get(self, key: str, default: Any = None) -> Any:
        """The value, if the key is there in any case."""
        return self[key] if key in self else default  # noqa: SIM401


@functools.lru_cache(maxsize=1024)
def is_data(kind: Any) -> bool:
    """Whether the class is one of pandas, a row, or a container that is not built in."""
    if _is_pandas(kind) or issubclass(kind, Row):
        return True
    if issubclass(kind, (str, bytes, bytearray, dict, tuple, list, set, frozenset, deque, io.IOBase)):
        return False
    return _has_keys(kind) or issubclass(kind, Sequence | Set | Iterator | MappingView)


def as_dict(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy that finds the same keys."""
    copy = dict(mapping)
    if all(isinstance(key, str) for key in copy):
        others = [key.swapcase() for key in copy if key.swapcase() not in copy]
        if others and others[0] in mapping:
            return AnyCaseDict({str.__str__(key): item for key, item in copy.items()})
    return copy


def take_apart(value: Any) -> list[Any] | None:
    """A word for the kind of value, then its parts. None for a class of pandas that holds no data."""
    kind = type(value)
    if _is_pandas(kind):
        return _pandas_parts(value)
    if isinstance(value, Mapping):
        return ["as is", as_dict(value)]
    if _has_keys(kind):
        names = list(value.keys())
        # By position where there is one: two columns of a join may share a name.
        by_position = isinstance(value, Iterable) and list(value) != names
        return ["keyed row", names, list(value) if by_position else [value[name] for name in names]]
    if isinstance(value, Sequence) and hasattr(value, "_fields"):
        return ["row", list(value._fields), list(value)]
    if isinstance(value, memoryview):
        return ["memoryview", bytes(value)]
    if isinstance(value, array.array):
        return ["array", value.typecode, list(value)]
    return ["as is", set(value) if isinstance(value, Set) else list(value)]


def put_together(word: str, *parts: Any) -> Any:
    """The value that `take_apart` was given, or what stands for it."""
    if word in ("row", "keyed row"):
        names, values = parts
        row = Row(values) if word == "row" else KeyedRow(values)
        vars(row).update(zip(names, values, strict=True) if word == "row" else (), _fields=tuple(names))
        return row
    if word == "memoryview":
        return memoryview(*parts)
    if word == "array":
        return array.array(*parts)
    return parts[0] if word == "as is" else _from_pandas_parts(word, *parts)


def _has_keys(kind: type) -> bool:
    return hasattr(kind, "keys") and hasattr(kind, "__getitem__")


def _is_pandas(kind: type) -> bool:
    return any(base.__module__.partition(".")[0] == "pandas" for base in kind.__mro__)


def _pandas_parts(value: Any) -> list[Any] | None:
    pandas = sys.modules["pandas"]
    if value is pandas.NaT or value is pandas.NA:
        return ["NaT" if value is pandas.NaT else "NA"]
    if isinstance(value, pandas.Timestamp):
        return ["Timestamp", value.to_pydatetime(warn=False), value.nanosecond, value.unit]
    if isinstance(value, pandas.Timedelta):
        return ["Timedelta", int(value.asm8.view("i8")), value.unit]
    if isinstance(value, pandas.Period):
        return ["Period", value.ordinal, value.freqstr]
    if isinstance(value, pandas.DataFrame):
        return ["DataFrame", value.index, value.columns, [column.array for _, column in value.items()]]
    if isinstance(value, pandas.Series):
        return ["Series", value.array, value.index, value.name]
    if isinstance(value, pandas.MultiIndex):
        return ["MultiIndex", list(map(value.get_level_values, range(value.nlevels)))]
    if isinstance(value, pandas.Index):
        return ["Index", value.array, value.name]
    if isinstance(value, pandas.Categorical):
        return ["Categorical", value.codes.tolist(), value.categories, value.ordered]
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return ["column", value.tolist(), str(value.dtype)]
    return None


def _from_pandas_parts(word: str, *parts: Any) -> Any:
    pandas = importlib.import_module("pandas")
    match word, parts:
        case "Timestamp", (moment, nanosecond, unit):
            return pandas.Timestamp(moment).as_unit(unit).replace(nanosecond=nanosecond)
        case "Timedelta", (count, unit):
            return pandas.Timedelta(count, unit).as_unit(unit)
        case "Period", (ordinal, freq):
            return pandas.Period(ordinal=ordinal, freq=freq)
        case "DataFrame", (index, names, columns):
            frame = pandas.DataFrame(dict(enumerate(columns)), index=range(len(index)))
            return frame.set_axis(index).set_axis(names, axis=1)
        case "Series", (column, index, name):
            return pandas.Series(column, name=name).set_axis(index)
        case "MultiIndex", (levels,):
            return pandas.MultiIndex.from_arrays(levels)
        case "Index", (column, name):
            return pandas.Index(column, dtype=column.dtype, name=name, tupleize_cols=False)
        case "Categorical", (codes, categories, ordered):
            return pandas.Series(pandas.Categorical.from_codes(codes, categories, ordered))
        case "column", (values, dtype):
            return pandas.Series(values, dtype=dtype)
    return {"NaT": pandas.NaT, "NA": pandas.NA}[word]
