"""Changes to a tool that someone else wrote.

The handler, its dependencies and the middleware of the module that made the edit all see the arguments as
they were declared. Only the listing and the outermost layer know the names that clients use.
"""

import copy
import dataclasses
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ferrule.catalog.entry import check_options, read_scopes
from ferrule.catalog.json_values import json_value
from ferrule.catalog.schemas import DEFINITIONS, Schema, rebuild, walk
from ferrule.catalog.tool import Tool, ToolOptions
from ferrule.catalog.validation import INVALID, bulleted
from ferrule.errors import ArgumentError, Declined, DefinitionError, ResultError, ToolError

logger = logging.getLogger("ferrule.catalog")

MAX_SHOWN_CHARACTERS = 1_000
"""Of each argument, in a question."""

Confirmation = bool | str | Callable[[dict[str, Any]], str]

_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
_SENT = "ferrule.sent_arguments"
# They could name an argument, and the handler's own check still applies them.
_CONDITIONS = (
    "dependentRequired",
    "dependentSchemas",
    "if",
    "then",
    "else",
    "not",
    "allOf",
    "anyOf",
    "oneOf",
)


@dataclasses.dataclass
class Edit:
    """One call of `Module.edit`."""

    tool: str
    options: ToolOptions
    rename: Mapping[str, str]
    describe: Mapping[str, str]
    fixed: Mapping[str, Any]
    hide: Collection[str]
    confirm: Confirmation
    approval: str | None
    applied: bool = False

    def __post_init__(self) -> None:
        self.subject = f"edit of tool {self.tool!r}"
        check_options(self.options, ToolOptions, self.subject)
        self.options["scopes"] = read_scopes(self.options.get("scopes", ()), self.subject)
        try:
            self.fixed = json_value(dict(self.fixed), ("fixed",))
        except ResultError as error:
            raise DefinitionError(self.subject, str(error).rstrip("."), "Use JSON values") from None
        if self.approval is not None:
            if not isinstance(self.approval, str) or len(read_scopes(self.approval, self.subject)) != 1:
                raise DefinitionError(
                    self.subject, f"approval is {self.approval!r}", "Give the approver's scope"
                )
            self.options.setdefault("durable", True)

    @property
    def new_name(self) -> str:
        """What the tool is called afterwards."""
        return self.options.get("name") or self.tool

    def apply(self, original: Tool) -> Tool:
        """A changed copy, or a `DefinitionError`."""
        tool = original.with_options(self.options, self.subject)
        changes_arguments = self.rename or self.describe or self.fixed or self.hide
        translation = self._change_arguments(tool) if changes_arguments else None
        unsent = self._unsent_values(tool)
        # A later edit may rename or fix an argument, so the client's arguments need not be this edit's.
        received = f"{_SENT}.{id(self)}"

        async def translate(ctx: Any, call_next: Any) -> Any:
            ctx.state[received] = dict(ctx.arguments)
            ctx.state.setdefault(_SENT, ctx.state[received])
            if translation is None:
                return await call_next(ctx)
            ctx.arguments = translation.declared(ctx.arguments)
            try:
                return await call_next(ctx)
            except ArgumentError as error:
                raise translation.reworded(error) from None

        async def ask(ctx: Any, call_next: Any) -> Any:
            # Nobody is asked about a call that cannot run. Unknown names are for the executor to judge.
            tool.bind(ctx.arguments, ignored=ctx.arguments)
            message = self._message(ctx.name, ctx.state[_SENT], unsent | ctx.state[received])
            if self.confirm and not await ctx.confirm(message):
                raise Declined
            if self.approval:
                await ctx.approval(message, scope=self.approval)
            return await call_next(ctx)

        asks = self.confirm or self.approval
        tool.add_middleware([translate] if translation or asks else [], [ask] if asks else [])
        self.applied = True
        return tool

    def apply_or_refuse(self, original: Tool) -> Tool:
        """For a tool that arrives later. If the edit no longer fits, nobody may call it unedited."""
        try:
            return self.apply(original)
        except DefinitionError as error:
            logger.error("%s The tool is withheld.", error)

        async def refuse(ctx: Any, call_next: Any) -> None:
            raise ToolError(f"The tool {ctx.name!r} is not available. The server's log says why.")

        tool = original.with_options({"name": self.new_name, "listed": False}, self.subject)
        tool.add_middleware([refuse], [])
        self.applied = True
        return tool

    def _change_arguments(self, tool: Tool) -> "_Translation":
        schema = tool.input_schema
        fields, required = schema.get("properties") or {}, schema.get("required", ())
        gone = {*self.fixed, *self.hide}
        for name in (*self.rename, *self.describe, *gone):
            if name not in fields:
                fix = f"It has: {', '.join(fields) or 'none'}"
                raise DefinitionError(self.subject, f"there is no argument {name!r}", fix)
            if name in self.hide and name in required and name not in self.fixed:
                raise DefinitionError(self.subject, f"{name!r} is required", "Give it a value with fixed=")
        names = {name: self.rename.get(name, name) for name in fields if name not in gone}
        if len(set(names.values())) < len(names) or not all(isinstance(n, str) and n for n in names.values()):
            raise DefinitionError(
                self.subject, "two arguments would share a name, or one lack it", "Rename it"
            )
        listed = {key: value for key, value in schema.items() if key not in (*_CONDITIONS, "required")}
        listed["properties"] = {
            new: {**(fields[old] if isinstance(fields[old], dict) else {}), "description": self.describe[old]}
            if old in self.describe
            else fields[old]
            for old, new in names.items()
        }
        if still_required := [names[name] for name in required if name in names]:
            listed["required"] = still_required
        if gone:
            # Another spelling or an alias of a hidden argument must not get through as an extra one.
            listed.pop("patternProperties", None)
            listed["additionalProperties"] = False
        if tool.once_per is not None:
            tool.once_per = tuple(names[name] for name in tool.once_per if name in names)
        translation = _Translation(copy.copy(tool).bind_as_listed, fields, names, self.fixed)
        tool.relist(_with_own_references(listed, schema), translation.bind, bool(gone), self.subject)
        return translation

    def _unsent_values(self, tool: Tool) -> dict[str, Any]:
        """What a confirmation's text shows for the arguments that a client leaves out or cannot send."""
        fields = tool.input_schema.get("properties") or {}
        values = {**self.fixed}
        values |= {name: f.get("default") if isinstance(f, dict) else None for name, f in fields.items()}
        for name in _PLACEHOLDER.findall(self.confirm) if isinstance(self.confirm, str) else ():
            if values and name not in values:
                problem = f"confirm has {{{name}}}, which is no argument after the edit"
                raise DefinitionError(self.subject, problem, f"Use one of: {', '.join(values)}")
        return values

    def _message(self, name: str, arguments: dict[str, Any], values: dict[str, Any]) -> str:
        if callable(self.confirm):
            return self.confirm(arguments)
        if isinstance(self.confirm, str):
            return _PLACEHOLDER.sub(lambda found: _inline(values.get(found[1])), self.confirm)
        return described_call(f"Run {name}", arguments)


@dataclasses.dataclass(frozen=True)
class _Translation:
    """From the arguments that clients see to those that the tool had before. `names` maps old to new."""

    bind_before: Callable[[Mapping[str, Any], Collection[str]], dict[str, Any]]
    fields: Collection[str]
    names: Mapping[str, str]
    fixed: Mapping[str, Any]

    def declared(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        old_names = {new: old for old, new in self.names.items()}
        if unknown := [name for name in arguments if name in self.fields and name not in old_names]:
            raise self.reworded(
                ArgumentError(bulleted(INVALID, [f"{n}: unknown name" for n in unknown])), False
            )
        return {old_names.get(name, name): v for name, v in arguments.items()} | copy.deepcopy(
            dict(self.fixed)
        )

    def bind(self, arguments: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
        bound = self.bind_before(self.declared(arguments), ignored)
        return {new: bound[old] for old, new in self.names.items() if old in bound}

    def reworded(self, error: ArgumentError, rename: bool = True) -> ArgumentError:
        """The same complaint, in the names that the client knows."""
        valid = f"unknown name; valid names: {', '.join(self.names.values()) or 'none'}"
        text = re.sub(r"(?m)^(- [^.\[:]+: )unknown name.*", lambda found: found[1] + valid, str(error))
        names = self.names if rename else {}
        text = re.sub(r"(?m)(?<=^- )[^.\[:]+", lambda found: names.get(found[0], found[0]), text)
        return ArgumentError(
            re.sub(r"'([^']+)'(?= is a required)", lambda f: repr(names.get(f[1], f[1])), text)
        )


def _with_own_references(listed: Schema, original: Schema) -> Schema:
    """References to the root or to an argument go on meaning what they did, in a copy under `$defs`."""

    def is_to_root(node: Schema) -> bool:
        target = str(node.get("$ref", ""))
        return target == "#" or target.startswith("#/properties/")

    def repointed(node: Schema) -> Schema:
        node = rebuild(node, repointed)
        return node | {"$ref": f"{DEFINITIONS}unedited{node['$ref'][1:]}"} if is_to_root(node) else node

    if not any(map(is_to_root, walk(listed))):
        return listed
    unedited = {key: value for key, value in original.items() if key not in ("$defs", "$schema", "$id")}
    return repointed(listed | {"$defs": listed.get("$defs", {}) | {"unedited": unedited}})


def described_call(what: str, arguments: Mapping[str, Any]) -> str:
    """A question that shows each argument on a line of its own, as JSON, so that no value can add a line."""
    lines = [f"{json.dumps(name, ensure_ascii=False)[1:-1]}: {_shown(v)}" for name, v in arguments.items()]
    return "\n".join([f"{what}?", *lines])


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    rest = len(text) - MAX_SHOWN_CHARACTERS
    return f"{text[:MAX_SHOWN_CHARACTERS]}… and {rest:,} more characters" if rest > 0 else text


def _inline(value: Any) -> str:
    return _shown(value).removeprefix('"').removesuffix('"') if isinstance(value, str) else _shown(value)
