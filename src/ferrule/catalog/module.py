"""The decorators that declare tools, resources and prompts."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack, overload

from ferrule.catalog import hints
from ferrule.catalog.entry import Completable, Middleware, Options, Policy, Visible, read_scopes, read_visible
from ferrule.catalog.handler import is_async, name_of
from ferrule.catalog.loader import Loader
from ferrule.catalog.prompt import Prompt
from ferrule.catalog.registry import Catalog
from ferrule.catalog.resource import Resource, ResourceOptions, ViewResource
from ferrule.catalog.tool import Tool, ToolOptions
from ferrule.errors import DefinitionError

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Middleware)


class Module:
    """The base of `ferrule.Module`: all of it that needs nothing from the layers above."""

    def __init__(
        self,
        name: str | None = None,
        scopes: Iterable[str] = (),
        middleware: Iterable[Middleware] = (),
        visible: Visible | None = None,
    ) -> None:
        self.name = name or "module"
        subject = f"module {name!r}" if name else "module"
        self._policy = Policy(read_scopes(scopes, subject), read_visible(visible, subject))
        self.catalog = Catalog(self._policy)
        for layer in middleware:
            self.middleware(layer)

    @overload
    def tool(self, fn: F, /, **options: Unpack[ToolOptions]) -> F: ...
    @overload
    def tool(self, fn: str | None = None, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def tool(self, fn: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Declare a tool. Its schemas come from the signature, and its description from the docstring."""
        fn = _positional(fn, options)

        def declare(fn: F) -> F:
            self.catalog.add(Tool(fn, options))
            return fn

        return declare if fn is None else declare(fn)

    @overload
    def prompt(self, fn: F, /, **options: Unpack[Options]) -> F: ...
    @overload
    def prompt(self, fn: str | None = None, /, **options: Unpack[Options]) -> Callable[[F], F]: ...
    def prompt(self, fn: Any = None, /, **options: Unpack[Options]) -> Any:
        """Declare a prompt. It returns text, content or `Message`s."""
        fn = _positional(fn, options)

        def declare(fn: F) -> F:
            self.catalog.add(Prompt(fn, options))
            return fn

        return declare if fn is None else declare(fn)

    @overload
    def resource(self, uri: str | None = None, **options: Unpack[ResourceOptions]) -> Callable[[F], F]: ...
    @overload
    def resource(self, uri: F, **options: Unpack[ResourceOptions]) -> F: ...
    def resource(self, uri: Any = None, **options: Unpack[ResourceOptions]) -> Any:
        """Declare a resource, or a template if the URI has `{variables}`. Without a URI it is `resource://NAME`."""

        def declare(fn: F) -> F:
            address = uri if isinstance(uri, str) else f"resource://{options.get('name') or name_of(fn)}"
            self.catalog.add(Resource(fn, address, options))
            return fn

        return declare if uri is None or isinstance(uri, str) else declare(uri)

    def completion(self, target: str | Callable[..., Any], argument: str) -> Callable[[F], F]:
        """Suggest values for one argument of a prompt or a template, given by name, URI or function."""
        entries: list[Completable]
        if isinstance(target, str):
            found = self.catalog.prompts.get(target) or self.catalog.templates.get(target)
            entries = [found] if found else []
        else:
            everything = (*self.catalog.prompts.values(), *self.catalog.templates.values())
            entries = [
                entry
                for entry in everything
                if entry.handler.fn == target and not isinstance(entry, ViewResource)
            ]
        if not entries:
            problem = (
                f"there is no prompt or template {target if isinstance(target, str) else name_of(target)!r}"
            )
            raise DefinitionError("completion", problem, "Declare it before its completion")

        def declare(fn: F) -> F:
            for entry in {entry.origin: entry for entry in entries}.values():
                entry.add_completer(argument, fn)
            self.catalog.touch()
            return fn

        return declare

    def middleware(self, fn: M) -> M:
        """Run `async def fn(ctx, call_next)` around every handler here, declared before or after."""
        subject, fix = f"middleware {name_of(fn)!r}", "Write `async def middleware(ctx, call_next)`"
        if not is_async(fn):
            raise DefinitionError(subject, "it is not an async function", fix)
        try:
            hints.signature(fn).bind(None, None)
        except TypeError:
            raise DefinitionError(subject, "it does not take two arguments", fix) from None
        self._policy.middleware.append(fn)
        self.catalog.touch()
        return fn

    @overload
    def loader(self, fn: F, /, *, wait: float = 5, timeout: float = 120) -> F: ...
    @overload
    def loader(self, /, *, wait: float = 5, timeout: float = 120) -> Callable[[F], F]: ...
    def loader(self, fn: Any = None, /, *, wait: float = 5, timeout: float = 120) -> Any:
        """Register an `async def` that adds and removes this module's entries. It may take the module.

        It runs at first need, after `reload`, and after a failure, with backoff.

        Args:
            wait: Seconds into a run after which requests go on without its entries.
            timeout: Seconds after which a run is cancelled, and counts as failed.
        """

        def declare(fn: F) -> F:
            subject = f"loader {name_of(fn)!r} of module {self.name!r}"
            if not is_async(fn):
                raise DefinitionError(subject, "it is not an async function", "Write an `async def`")
            self.catalog.add_hooks(loaders=[Loader(self._bound(fn), subject, wait, timeout)])
            return fn

        return declare if fn is None else declare(fn)

    def reload(self) -> None:
        """Have this module's loaders, and those of the modules it includes, run again at the next need."""
        for loader in self.catalog.loaders:
            loader.reload()

    def lifespan(self, hook: F) -> F:
        """An async generator that runs up to its `yield` at start-up, and on from there at shutdown.

        It may take the module or app that it is declared on.
        """
        if not inspect.isasyncgenfunction(inspect.unwrap(hook)):
            raise DefinitionError(
                "lifespan", "it is not an async generator", "Write an `async def` with one `yield`"
            )
        manager = contextlib.asynccontextmanager(hook) if inspect.isasyncgenfunction(hook) else hook
        self.catalog.add_hooks(lifespans=[self._bound(manager)])
        return hook

    def include(self, module: "Module", prefix: str | None = None) -> None:
        """Serve what `module` has, now and later. With `prefix="shop"`, `buy` is `shop_buy`; URIs stay."""
        if not isinstance(module, Module):
            raise DefinitionError(
                "include", f"it was given a {type(module).__name__}", "Pass a ferrule.Module"
            )
        separator = "" if not prefix or prefix.endswith(("_", "-", ".")) else "_"
        self.catalog.include(module.catalog, (prefix or "") + separator)

    def edit(
        self,
        tool: str | Callable[..., Any],
        /,
        *,
        rename: Mapping[str, str] | None = None,
        describe: Mapping[str, str] | None = None,
        fixed: Mapping[str, Any] | None = None,
        hide: str | Iterable[str] = (),
        confirm: bool | str | Callable[[dict[str, Any]], str] = False,
        approval: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        """Change how this module serves a tool, also one that a loader lists later. Options are `tool`'s.

        Args:
            rename: New names of arguments. The other options go by the old ones, but for `confirm`.
            describe: New descriptions of arguments.
            fixed: Values of arguments, which clients then neither see nor set.
            hide: Optional arguments that clients neither see nor set.
            confirm: Ask the user first: True, a question with `{argument}` in it, or a function that is
                given the client's arguments and returns the question.
            approval: The scope of a second person who must approve. It makes the tool durable.
        """
        from ferrule.catalog.edits import Edit

        if not isinstance(tool, str):
            declared = (each.name for each in self.catalog.tools.values() if each.handler.fn == tool)
            tool = next(declared, name_of(tool))
        hidden = [hide] if isinstance(hide, str) else list(hide)
        changes = dict(rename or {}), dict(describe or {}), fixed or {}, hidden
        self.catalog.edit(Edit(tool, options, *changes, confirm, approval))

    def remove_tool(self, name: str) -> None:
        """Stop serving a tool. A call that has started runs to its end."""
        self.catalog.remove("tool", name, self.catalog.tools.get(self.catalog.current_name(name)))

    def remove_prompt(self, name: str) -> None:
        """Stop serving a prompt."""
        self.catalog.remove("prompt", name, self.catalog.prompts.get(name))

    def remove_resource(self, uri: str) -> None:
        """Stop serving a resource or a template, given as it was declared."""
        self.catalog.remove(
            "resource", uri, self.catalog.resources.get(uri) or self.catalog.templates.get(uri)
        )

    def _bound(self, hook: Callable[..., Any]) -> Callable[[], Any]:
        """The hook with no parameter left: one that needs an argument gets this module."""
        try:
            hints.signature(hook).bind()
        except TypeError:
            return functools.partial(hook, self)
        return hook


def _positional(first: Any, options: Any) -> Any:
    """The function, if it was given. Text in its place is the name."""
    if isinstance(first, str):
        options["name"], first = first, None
    return options.pop("fn", None) if first is None else first
