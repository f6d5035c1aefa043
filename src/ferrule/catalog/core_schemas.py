"""Copies pydantic's core schemas with changes that reach inside the author's models."""

from collections.abc import Callable, Iterator
from typing import Any

Node = dict[str, Any]

_NESTED = frozenset(
    {"schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "return_schema"}
    | {"lax_schema", "strict_schema", "json_schema", "python_schema"}
    | {"choices", "steps", "fields", "computed_fields", "definitions"}
)
_BY_NAME = frozenset({"choices", "fields"})


def nodes(node: Node) -> Iterator[Node]:
    """The node and every one inside it. References are not followed."""
    yield node
    inner: list[Node] = []
    _map_children(node, inner.append)
    for child in inner:
        yield from nodes(child)


def rewrite(node: Node, change: Callable[[Node], Node], skip: Callable[[Node], bool] | None = None) -> Node:
    """A copy with `change` applied to each node, innermost first. What `skip` picks is left whole."""
    if skip is not None and skip(node):
        return node
    copy = _map_children(node, lambda child: rewrite(child, change, skip))
    if node["type"] in ("model", "dataclass") and "__pydantic_validator__" in vars(node["cls"]):
        copy["cls"] = _Proxy(node["cls"].__name__, (), {"target": node["cls"]})
    return change(copy)


def with_aliases_inlined(root: Node) -> Node:
    """A copy in which a shared type with no configuration of its own stands where it is used.

    Among the definitions, it would not follow that of the model that uses it. One in a cycle has to stay.
    """
    named = {node["ref"]: node for node in root.get("definitions", ())}
    uses = {
        ref: {part["schema_ref"] for part in nodes(node) if part["type"] == "definition-ref"}
        for ref, node in named.items()
    }

    def is_in_cycle(ref: str) -> bool:
        reached = set(uses[ref])
        while more := {inner for outer in reached for inner in uses.get(outer, ())} - reached:
            reached |= more
        return ref in reached

    aliases = {ref: node for ref, node in named.items() if not (_has_config(node) or is_in_cycle(ref))}

    def inline(node: Node) -> Node:
        if node["type"] == "definition-ref" and node["schema_ref"] in aliases:
            own = {key: node[key] for key in ("ref", "serialization") if key in node}
            return inline(aliases[node["schema_ref"]]) | own
        return _map_children(node, inline)

    return inline(root) if aliases else root


def _has_config(node: Node) -> bool:
    is_wrapper = node["type"] in ("function-before", "function-after", "function-wrap")
    return _has_config(node["schema"]) if is_wrapper else "config" in node


def subclasses_first(choices: list[Any], root: Node) -> list[Any]:
    """The members of a union, in the order that a rewritten serializer needs.

    It takes the first member of which the value is an instance, so a base class would drop fields.
    """
    named = {node["ref"]: node for node in nodes(root) if "ref" in node}

    def depth(choice: Any) -> int:
        inside = nodes(choice[0] if isinstance(choice, tuple) else choice)
        targets = (part for node in inside for part in nodes(named.get(node.get("schema_ref"), node)))
        cls = next((class_of(node) for node in targets if node["type"] in ("model", "dataclass")), object)
        return len(cls.__mro__)

    return sorted(choices, key=depth, reverse=True)


def class_of(node: Node) -> Any:
    """The author's class for a model or dataclass, in a rewritten schema too."""
    cls = node["cls"]
    return cls.target if isinstance(cls, _Proxy) else cls


def is_table(node: Node) -> bool:
    """Whether the node is for a table of SQLModel, whose `__init__` checks nothing."""
    return node["type"] == "model" and bool(getattr(class_of(node), "model_config", {}).get("table"))


class _Proxy(type):
    """A class that stands for a model, and whose instances are the model's own.

    Given the model itself, pydantic-core would reuse the model's validator and ignore the changed schema.
    """

    target: Any

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> "_Proxy":
        target = namespace["target"]
        # A step's record may have to find its model by the qualified name alone.
        members = {"__new__": lambda _: target.__new__(target), "__qualname__": f"_Proxy.{name}"}
        return super().__new__(cls, name, bases, namespace | members)

    def __call__(cls, /, **fields: Any) -> Any:
        return cls.target(**fields)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.target)


def _map_children(node: Node, change: Callable[[Node], Any]) -> Node:
    def mapped(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(mapped, value))
        return change(value) if isinstance(value, dict) else value

    copy = dict(node)
    for key in _NESTED.intersection(node):
        if key in _BY_NAME and isinstance(node[key], dict):
            copy[key] = {name: mapped(child) for name, child in node[key].items()}
        else:
            copy[key] = mapped(node[key])
    return copy
