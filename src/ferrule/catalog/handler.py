"""Sorts a function's parameters into the client's arguments, the context and dependencies."""

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ferrule.caller import Caller
from ferrule.catalog import hints
from ferrule.errors import DefinitionError

EMPTY: Any = inspect.Parameter.empty

_FOREIGN = {
    "fastapi": ("Depends", "Security", "Header", "Cookie"),
    "fastmcp": ("Context",),
    "mcp": ("Context",),
}


class Injected:
    """A parameter annotated with a subclass receives the call's context."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False)
class Dependency:
    """What `Depends` leaves on a parameter."""

    fn: Any
    scope: Literal["call", "process"]

    @property
    def key(self) -> Hashable:
        """Identifies the function, even an unhashable one."""
        return self.fn if isinstance(self.fn, Hashable) else id(self.fn)


def Depends(fn: Callable[..., Any] | None = None, *, scope: Literal["call", "process"] = "call") -> Any:
    """Fill a parameter with what `fn` returns or yields, made once for each call or for the process.

    Without `fn`, the parameter's own class is called.
    """
    if scope not in ("call", "process"):
        raise DefinitionError("Depends", f"scope is {scope!r}", 'Use "call" or "process"')
    if fn is not None and not callable(fn):
        raise DefinitionError(
            "Depends", f"it was given a {type(fn).__name__}", "Pass the function, not its result"
        )
    return Dependency(fn, scope)


class Parameter(NamedTuple):
    """A parameter that the client fills. `default` is `EMPTY` if it has none."""

    hint: Any
    default: Any


def name_of(fn: Any) -> str:
    """The name of a function, a partial or a callable object."""
    while isinstance(fn, functools.partial) and not hasattr(fn, "__name__"):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def is_async(fn: Any) -> bool:
    """Whether calling it gives a coroutine, as far as its declaration shows."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


class Handler:
    """A function, and what it needs in order to be called."""

    def __init__(
        self,
        fn: Callable[..., Any],
        subject: str,
        thread: bool = True,
        providers: "dict[Hashable, Handler] | None" = None,
    ) -> None:
        self.fn = fn
        self.subject = subject
        self.thread = thread
        self.is_async = is_async(fn)
        self.function = hints.innermost(fn)
        self.is_async_generator = inspect.isasyncgenfunction(self.function)
        self.is_generator = inspect.isgeneratorfunction(self.function)
        self.parameters: dict[str, Parameter] = {}
        self.contexts: list[str] = []
        self.dependencies: dict[str, Dependency] = {}
        self.takes_any_keyword = False
        self.reserved = hints.bound_keywords(fn)
        """Names that are not the client's to fill."""
        self.providers = {} if providers is None else providers
        """The dependencies at every depth."""
        self.takes_context = False
        self._signature = _signature(fn, subject)
        self._is_provider = providers is not None

    @classmethod
    def of(cls, fn: Callable[..., Any], subject: str, thread: bool = True) -> "Handler":
        """Read the function of a tool, resource or prompt."""
        if not callable(fn):
            raise DefinitionError(subject, f"it is a {type(fn).__name__}", "Pass a function")
        handler = cls(fn, subject, thread)._read()
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise DefinitionError(
                subject, "it is a generator", "Return one value, and report with ctx.progress"
            )
        return handler

    @classmethod
    def of_dependency(cls, fn: Callable[..., Any]) -> "Handler":
        """Read a function that stands in for a dependency."""
        return cls(fn, f"dependency {name_of(fn)!r}", providers={})._read()

    def local_names(self) -> dict[str, Any]:
        """The names outside its module's globals that the function's annotations may use."""
        return hints.sibling_classes(self.fn) | hints.enclosing_names(self.function)

    def returns(self) -> Any:
        """The declared return type, or `Any`."""
        annotation = self._signature.return_annotation
        return self._resolve("the return value", annotation, self.local_names())

    def _read(self) -> "Handler":
        names = self.local_names()
        for parameter in self._signature.parameters.values():
            self._classify(parameter, names)
        self.reserved.update(self.contexts, self.dependencies)
        for dependency in self.dependencies.values():
            if dependency.key not in self.providers:
                subject = f"dependency {name_of(dependency.fn)!r} of {self.subject}"
                # Entered before it is read, so that a cycle ends here; start-up reports it.
                self.providers[dependency.key] = Handler(dependency.fn, subject, providers=self.providers)
                self.providers[dependency.key]._read()
        self.takes_context = any(handler.contexts for handler in (self, *self.providers.values()))
        return self

    def _classify(self, parameter: inspect.Parameter, names: dict[str, Any]) -> None:
        name, default = parameter.name, parameter.default
        if name in self.reserved:
            return
        if parameter.kind is parameter.VAR_KEYWORD:
            self.takes_any_keyword = True
            return
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            if self._is_provider and (default is not EMPTY or parameter.kind is parameter.VAR_POSITIONAL):
                return
            raise DefinitionError(
                self.subject, f"parameter {name!r} cannot be passed by name", "Make it a named one"
            )
        if isinstance(default, Dependency) and default.fn is not None:
            self.dependencies[name] = default
            return
        hint = self._resolve(f"parameter {name!r}", parameter.annotation, names)
        marks = (default, *hints.metadata(hint))
        if dependency := next((mark for mark in reversed(marks) if isinstance(mark, Dependency)), None):
            self.dependencies[name] = (
                replace(dependency, fn=hints.bare(hint)) if dependency.fn is None else dependency
            )
        elif any(_is_context(hints.bare(option)) for option in hints.alternatives(hints.bare(hint))):
            self.contexts.append(name)
        elif mistake := _meant_for_injection(name, hint, marks):
            raise DefinitionError(self.subject, f"parameter {name!r} {mistake[0]}", mistake[1])
        elif not self._is_provider:
            self.parameters[name] = Parameter(hint, default)
        elif default is EMPTY:
            raise DefinitionError(
                self.subject,
                f"nothing can fill parameter {name!r}",
                "Give it a default or Depends, or take a Context and read ctx.arguments",
            )

    def _resolve(self, what: str, annotation: Any, names: dict[str, Any]) -> Any:
        if annotation is EMPTY:
            return Any
        try:
            return hints.resolve(annotation, self.function, names)
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            raise DefinitionError(
                self.subject,
                f"the annotation of {what} cannot be resolved ({error})",
                "Define or import the type before this line, outside any TYPE_CHECKING block",
            ) from None


def _is_context(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Injected)


def _meant_for_injection(name: str, hint: Any, marks: tuple[Any, ...]) -> tuple[str, str] | None:
    """Left alone, such a parameter would be the client's to fill: it could name its own user."""
    for kind in (*map(type, marks), *map(hints.bare, hints.alternatives(hints.bare(hint)))):
        found = getattr(kind, "__name__", "")
        package = str(getattr(kind, "__module__", "")).partition(".")[0]
        if found in _FOREIGN.get(package, ()):
            ours = "Depends" if found in ("Depends", "Security") else "Context"
            return f"uses {found} from {package}", f"Use ferrule.{ours}"
        if kind is Caller:
            return "is a Caller, which only the server may name", "Take a Context and read ctx.caller"
    if hint is Any and marks[0] is EMPTY:
        if name == "self":
            return (
                "shows that the method is not bound",
                "Make an instance, then call app.tool(instance.method)",
            )
        if name == "ctx":
            return "has no type", "Write `ctx: Context`"
    return None


def _signature(fn: Callable[..., Any], subject: str) -> inspect.Signature:
    try:
        return hints.signature(fn)
    except (ValueError, TypeError):
        raise DefinitionError(subject, "its signature cannot be read", "Wrap it in a function") from None
