"""Finds mistakes in the use of `Context` that otherwise show only when their line runs."""

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import get_args

from ferrule import Context
from ferrule.cli.text import close_to
from ferrule.cli.tool_checks import Finding

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# What stands in for members of the contexts of FastMCP and of the official SDK.
_REPLACEMENTS = {
    **{level: f'await ctx.log("{level}", message)' for level in ("debug", "info", "warning", "error")},
    "report_progress": "await ctx.progress(done, total, message)",
    "elicit": "await ctx.ask(Model, message), or await ctx.confirm(message)",
    "elicit_url": "await ctx.visit(url, message)",
    "list_roots": "await ctx.roots()",
    "sample_step": "await ctx.sample(prompt)",
    "client_id": "ctx.caller.client_id",
    "notify_resource_updated": "await app.resource_updated(uri)",
    "get_http_request": "ctx.headers",
    "session_id": "ctx.caller, and keep what a session held in your database",
    **dict.fromkeys(("protocol_version", "client_capabilities"), "ctx.client"),
    **dict.fromkeys(("fastmcp", "mcp_server"), "app"),
    **dict.fromkeys(("read_resource", "get_prompt"), "a call to its function"),
    **dict.fromkeys(("get_state", "set_state", "delete_state"), "ctx.state[key], which lasts for one run"),
    **dict.fromkeys(("lifespan_context", "request_context"), 'a parameter with Depends(fn, scope="process")'),
    "session": "ctx.ask, ctx.sample, ctx.roots, ctx.log or ctx.progress",
}
_TIMERS = (
    "asyncio.timeout",
    "asyncio.timeout_at",
    "asyncio.wait_for",
    "anyio.fail_after",
    "anyio.move_on_after",
)
# The members that stop the handler while they wait, and what limits each instead of a timer.
_OWN_LIMITS = {
    "sleep": "Sleep for the shorter time",
    **dict.fromkeys(("wait_for", "approval"), "Give it timeout="),
    **dict.fromkeys(("ask", "confirm", "visit", "sample", "roots"), "Race it against ctx.sleep in a task"),
}


@contextlib.contextmanager
def newly_imported() -> Iterator[list[ModuleType]]:
    """A list that is filled, when the block ends, with the modules that it imported."""
    before, modules = sys.modules.copy(), list[ModuleType]()
    yield modules
    for name, module in sys.modules.copy().items():
        if type(module) is ModuleType and before.get(name) is not module and name.split(".")[0] != "ferrule":
            modules.append(module)


def context_mistakes(modules: Iterable[ModuleType]) -> Iterator[Finding]:
    """For each parameter that is annotated as `Context`: missing members, and waits under a timer."""
    members = set(dir(Context)).union(
        *(_assigned(ast.parse(inspect.getsource(kind))) for kind in Context.__mro__[:-1])
    )
    public = sorted(name for name in members if not name.startswith("_"))
    trees = {}
    for module in modules:
        file = Path(vars(module).get("__file__") or "")
        if file.suffix == ".py" and file.is_file():
            source = file.read_bytes()
            aliases = {name for name, value in vars(module).items() if _is_context(value)}
            if aliases or b"ferrule" in source:
                trees[file] = ast.parse(source), aliases
    uses = {file: set(_uses(tree, aliases)) for file, (tree, aliases) in trees.items()}
    # Middleware may put an attribute of its own on the context.
    members |= {use.attr for found in uses.values() for use in found if isinstance(use.ctx, ast.Store)}
    for file, found in uses.items():
        timed = set(_under_timers(trees[file][0]))
        for use in sorted(found, key=lambda use: (use.lineno, use.col_offset)):
            if use.attr not in members:
                advice = close_to(use.attr, public) or f" It has: {', '.join(public)}."
                if use.attr in _REPLACEMENTS:
                    advice = f" Write {_REPLACEMENTS[use.attr]}."
                yield Finding("error", f"{file}:{use.lineno}", f"Context has no {use.attr}.{advice}")
            elif use in timed and use.attr in _OWN_LIMITS:
                problem = f"The timer around ctx.{use.attr} does not run while the call is parked."
                yield Finding("warning", f"{file}:{use.lineno}", f"{problem} {_OWN_LIMITS[use.attr]}.")


def _under_timers(tree: ast.Module) -> Iterator[ast.AST]:
    timers = set(_TIMERS)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            timers |= {
                each.asname or each.name for each in node.names if f"{node.module}.{each.name}" in _TIMERS
            }
    for node in ast.walk(tree):
        calls = (
            [item.context_expr for item in node.items]
            if isinstance(node, ast.With | ast.AsyncWith)
            else [node]
        )
        if any(isinstance(call, ast.Call) and ast.unparse(call.func) in timers for call in calls):
            yield from ast.walk(node)


def _is_context(value: object) -> bool:
    """Also true of an alias such as `Annotated[Context, ...]`. It runs no code of a lazy proxy's."""
    is_alias = type(value).__module__ in ("typing", "types")
    return value is Context or (is_alias and any(argument is Context for argument in get_args(value)))


def _assigned(tree: ast.AST) -> set[str]:
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}


def _uses(tree: ast.Module, aliases: set[str]) -> Iterator[ast.Attribute]:
    """Attributes of a context, also in the functions of this file that it is passed to."""
    spellings = set(aliases)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "ferrule":
            spellings |= {each.asname or each.name for each in node.names if each.name == "Context"}
        elif isinstance(node, ast.Import):
            spellings |= {
                f"{each.asname or each.name}.Context" for each in node.names if each.name == "ferrule"
            }
    functions = {
        node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    pending: list[tuple[Function, str]] = [
        (node, parameter.arg)
        for node in ast.walk(tree)
        if isinstance(node, Function)
        for parameter in _parameters(node)
        if _names(parameter.annotation, spellings)
    ]
    seen = set()
    while pending:
        function, name = pair = pending.pop()
        if pair in seen:
            continue
        seen.add(pair)
        nodes = list(_scope(function, name))
        if any(
            _is(node, name) and isinstance(node.ctx, ast.Store)
            for node in nodes
            if isinstance(node, ast.Name)
        ):
            continue  # The name is given another value, so it may not be a context.
        calls = [node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
        tested = {ast.unparse(call) for call in calls if _is(call.func, "hasattr")}
        for node in nodes:
            match node:
                case ast.Attribute(value, member) if _is(value, name):
                    if f"hasattr({name}, {member!r})" not in tested:
                        yield node
                case ast.Call(ast.Name(called), values, keywords) if called in functions:
                    passed = [(each.arg, each.value) for each in keywords if each.arg]
                    passed += zip((each.arg for each in _parameters(functions[called])), values, strict=False)
                    pending += [(functions[called], key) for key, value in passed if _is(value, name)]


def _parameters(function: Function) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def _is(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _names(annotation: ast.expr | None, spellings: set[str]) -> bool:
    """Whether an annotation is one of `spellings`: alone, in quotes, in a union or in `Annotated`."""
    match annotation:
        case ast.Constant(str(text)):
            return any(part.strip() in spellings for part in text.split("|"))
        case ast.BinOp(left, _, right):
            return _names(left, spellings) or _names(right, spellings)
        case ast.Subscript(outer, inner) if ast.unparse(outer).endswith(("Annotated", "Optional", "Union")):
            return _names(inner.elts[0] if isinstance(inner, ast.Tuple) else inner, spellings)
    return annotation is not None and ast.unparse(annotation) in spellings


def _scope(node: ast.AST, name: str) -> Iterator[ast.AST]:
    """The nodes within `node`, except in inner functions that have a parameter called `name`."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, Function) and any(each.arg == name for each in _parameters(child))):
            yield child
            yield from _scope(child, name)
