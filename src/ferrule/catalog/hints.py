"""Reads a function's signature, annotations and docstring, and prepares its types for pydantic."""

import contextlib
import functools
import inspect
import operator
import re
import sys
import textwrap
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typing_extensions
from pydantic import ConfigDict, PydanticUserError, TypeAdapter
from pydantic_core import SchemaError

from ferrule.errors import DefinitionError

UNUSABLE = (PydanticUserError, SchemaError, NameError, TypeError, KeyError)
"""What pydantic raises for a type that it cannot use."""

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_ALIASES: Any = (
    typing_extensions.TypeAliasType,
    getattr(typing, "TypeAliasType", typing_extensions.TypeAliasType),
)

# Only this part is cut out: a parser would also drop the prose that it cannot place.
_PARAMETER_SECTION = re.compile(
    r"""
      ^(?:Args|Arguments|Parameters|Params):[ ]*\n(?:\n*[ ]+.*\n)+       # Google
    | ^(?:Args|Arguments):[ ]*\n(?:[a-z_]\w*(?:[ ]\(.*\))?:[ ].*\n(?:[ ]+.*\n)*)+  # Google, with no indent
    | ^Parameters\n-{3,}\n(?:\n*[ ]+.*\n|\n*\w+(?:[ ]?:.*)?\n(?!---))+   # NumPy
    | (?:^:(?:param|type)[ ].*\n(?:[ ]+.*\n)*)+                          # Sphinx
    """,
    re.MULTILINE | re.VERBOSE,
)


def innermost(fn: Callable[..., Any]) -> Any:
    """The plain function behind partials, decorators, bound methods, classes and callable objects."""
    found = inspect.unwrap(fn)
    if isinstance(found, functools.partial):
        return innermost(found.func)
    if inspect.ismethod(found):
        return innermost(found.__func__)
    if inspect.isroutine(found):
        return found
    cls: Any = found
    return inspect.unwrap(cls.__init__ if inspect.isclass(found) else type(found).__call__)


def enclosing_names(function: Any) -> dict[str, Any]:
    """The local names that a function's annotations may use, as far as they still exist."""
    names: dict[str, Any] = {}
    qualified = getattr(function, "__qualname__", "")
    if "<locals>" not in qualified or not inspect.isfunction(function):
        return names
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            names[name] = cell.cell_contents
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is function.__globals__ and qualified.startswith(f"{frame.f_code.co_qualname}."):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names


def sibling_classes(method: Any) -> dict[str, Any]:
    """The classes nested in a bound method's class, which its annotations may name with no prefix."""
    if not inspect.ismethod(method):
        return {}
    owner = method.__self__ if inspect.isclass(method.__self__) else type(method.__self__)
    home = getattr(method, "__qualname__", "").rpartition(".")[0]
    bodies = [vars(base) for base in owner.__mro__ if base.__qualname__ == home]
    return {name: value for body in bodies for name, value in body.items() if inspect.isclass(value)}


def resolve(annotation: Any, function: Any, names: dict[str, Any]) -> Any:
    """The type that an annotation of `function` names. `names` are its local names."""
    if type(annotation) is type:
        return annotation
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    scope = getattr(function, "__globals__", {})
    return typing_extensions.get_type_hints(holder, scope, names, include_extras=True)["hint"]


def signature(fn: Callable[..., Any]) -> inspect.Signature:
    """The parameters that a call can fill: those that a partial or a wrapper supplies itself are left out.

    No annotation is evaluated, so that a bad one can be blamed on its parameter.
    """
    if hasattr(fn, "__signature__") and not hasattr(fn, "__wrapped__"):
        return _own_signature(fn)
    if isinstance(fn, functools.partial):
        found = signature(fn.func)
        bound = found.bind_partial(*fn.args, **fn.keywords).arguments
        free = [p for p in found.parameters.values() if p.name not in bound or p.kind in _VARIADIC]
        return found.replace(parameters=free)
    if inspect.ismethod(fn):
        return signature(functools.partial(fn.__func__, fn.__self__))
    if hasattr(fn, "__wrapped__") and not hasattr(fn, "__signature__"):
        own = _own_signature(fn).parameters.values() if inspect.isfunction(fn) else None
        if own is None or any(parameter.kind in _VARIADIC for parameter in own):
            return signature(fn.__wrapped__)
    return _own_signature(fn)


def _own_signature(fn: Callable[..., Any]) -> inspect.Signature:
    follow = not inspect.isfunction(fn)
    if sys.version_info >= (3, 14):
        forward = typing_extensions.Format.FORWARDREF
        return inspect.signature(fn, follow_wrapped=follow, annotation_format=forward)
    return inspect.signature(fn, follow_wrapped=follow)


def bound_keywords(fn: Any) -> set[str]:
    """The keywords that partials have bound, at any depth. A call could override them."""
    if isinstance(fn, functools.partial):
        return {*fn.keywords, *bound_keywords(fn.func)}
    return bound_keywords(fn.__wrapped__) if hasattr(fn, "__wrapped__") else set()


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, or the one type."""
    if type(hint) is type or get_origin(target := _unaliased(hint)) not in (Union, types.UnionType):
        return [hint]
    return [member for argument in get_args(target) for member in alternatives(argument)]


def union(hints: list[Any]) -> Any:
    """The union of the types."""
    return functools.reduce(operator.or_, hints)


def bare(hint: Any) -> Any:
    """The type without any alias or `Annotated` around it."""
    if type(hint) is type:
        return hint
    hint = _unaliased(hint)
    return bare(get_args(hint)[0]) if get_origin(hint) is Annotated else hint


def metadata(hint: Any) -> tuple[Any, ...]:
    """What `Annotated` attaches to the type, or to the type of `X | None`, innermost first."""
    if type(hint) is type:
        return ()
    if get_origin(hint := _unaliased(hint)) is Annotated:
        return (*metadata(get_args(hint)[0]), *hint.__metadata__)
    members = [member for member in alternatives(hint) if member is not type(None)]
    return metadata(members[0]) if len(members) == 1 and members[0] is not hint else ()


def mentioned(hint: Any, seen: tuple[Any, ...] = ()) -> Iterator[Any]:
    """The type and those in its brackets, at any depth."""
    yield (target := bare(hint))
    if get_origin(target) is not Literal and hint not in seen:
        for argument in get_args(target):
            yield from mentioned(argument, (*seen, hint))


def _unaliased(hint: Any) -> Any:
    """What the name in a `type` statement stands for."""
    if get_origin(hint) is None and isinstance(hint, _ALIASES):
        return _unaliased(hint.__value__)
    if isinstance(alias := get_origin(hint), _ALIASES):
        given = dict(zip(alias.__type_params__, get_args(hint), strict=False))
        free = getattr(value := alias.__value__, "__parameters__", ())
        return _unaliased(value[tuple(given.get(name, name) for name in free)] if free else value)
    return hint


def adapter_for(hint: Any, names: dict[str, Any], config: ConfigDict | None = None) -> TypeAdapter[Any]:
    """`names` are for the postponed annotations of classes that the hint refers to."""
    adapter = TypeAdapter[Any](hint, config=config)
    adapter.rebuild(_types_namespace=names)
    return adapter


def portable(hint: Any, names: dict[str, Any], copies: dict[Any, Any] | None = None) -> Any:
    """The hint with each `typing.TypedDict` rebuilt, since pydantic refuses them on Python 3.11."""
    if sys.version_info >= (3, 12):
        return hint
    copies = {} if copies is None else copies
    if typing.is_typeddict(hint):
        if hint not in copies:
            copy = copies[hint] = typed_dict(hint.__name__, {})
            fields = typing.get_type_hints(hint, localns={**names, hint.__name__: hint}, include_extras=True)
            copy.__annotations__ = {key: portable(field, names, copies) for key, field in fields.items()}
            for attribute in ("__doc__", "__required_keys__", "__optional_keys__", "__pydantic_config__"):
                if hasattr(hint, attribute):
                    setattr(copy, attribute, getattr(hint, attribute))
        return copies[hint]
    if get_origin(hint) is None or not any(map(typing.is_typeddict, mentioned(hint))):
        return hint
    arguments = [portable(argument, names, copies) for argument in get_args(hint)]
    if get_origin(hint) is types.UnionType:
        return union(arguments)
    return get_origin(hint)[tuple(arguments) if len(arguments) > 1 else arguments[0]]


def typed_dict(name: str, fields: dict[str, Any]) -> Any:
    """A `TypedDict` that pydantic takes on every Python."""
    return typing_extensions.TypedDict(name, fields)  # type: ignore[operator]


def unusable(subject: str, what: str, error: Exception) -> DefinitionError:
    """The error for a type that pydantic has refused."""
    if "regex parse error" in str(error):
        problem = (
            f"{what} has a pattern that pydantic refuses ({str(error).rpartition('error: ')[2].strip()})"
        )
        return DefinitionError(
            subject, problem, "Correct it, or pass re.compile(pattern) for Python's syntax"
        )
    reason = str(error).split("\n")[0].split(". ")[0].rstrip(".")
    return DefinitionError(
        subject,
        f"{what} has a type that JSON cannot carry ({reason})",
        "Use a JSON type, enum, dataclass, TypedDict or pydantic model; take services through Depends",
    )


def read_docstring(fn: Any) -> tuple[str | None, dict[str, str]]:
    """The description in a function's docstring, and what it says of each parameter."""
    while isinstance(fn, functools.partial) and "__doc__" not in vars(fn):
        fn = fn.func
    text = type(fn).__call__.__doc__ if _has_own_call(fn) else None
    text = inspect.cleandoc(text or inspect.getdoc(fn) or "") + "\n"
    described: dict[str, str] = {}
    for section in _PARAMETER_SECTION.findall(text):
        import docstring_parser

        heading, _, body = section.partition("\n")
        flush = heading.startswith("Arg") and not body[0].isspace()
        body = textwrap.indent(body, "    ") if flush else body
        found = docstring_parser.parse(f"\nSummary.\n\n{heading}\n{body}").params
        for item in found:
            # People write "- a", "`a`" and "a, b".
            names = re.findall(r"\w+", item.arg_name) if item.description else ()
            described |= dict.fromkeys(names, " ".join((item.description or "").split()))
        if found:
            before, _, after = text.partition(section)
            text = before.rstrip("\n") + "\n\n" + after.lstrip("\n")
    return text.strip() or None, described


def _has_own_call(fn: Any) -> bool:
    return inspect.isfunction(type(fn).__call__) and not hasattr(fn, "__wrapped__")
