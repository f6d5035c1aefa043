"""What an operation takes: the arguments of its tool, and where in the request each one goes."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from ferrule.catalog.schemas import Schema
from ferrule.sources.openapi.document import Document, Flaw, Node, mapping, sequence
from ferrule.sources.openapi.operations import READS, Operation
from ferrule.sources.openapi.schemas import Schemas, shortened

CONTEXT = "ferrule_context"
"""The handler's own parameter, which no argument may be called."""
VARIABLE = re.compile(r"\{([^{}]+)\}")
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"

Encoding = Literal["json", "form", "multipart", "raw"]

# OpenAPI says to ignore the first three. The others frame the request.
_OWN_HEADERS = {"accept", "content-type", "authorization", "host", "content-length", "transfer-encoding"}
_OWN_HEADERS |= {"connection", "upgrade", "proxy-authorization"}
_COLLECTION_FORMATS = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}


class Field(NamedTuple):
    """A parameter, a property of the body, or the whole body."""

    place: str
    """`path`, `query`, `header`, `cookie`, `property` or `body`."""
    name: str
    required: bool = False
    style: str = ""
    """Empty for a property whose encoding the document leaves open."""
    explode: bool = True
    media_type: str = ""
    allow_reserved: bool = False
    is_file: bool = False


@dataclasses.dataclass
class Body:
    """How the body is written."""

    media_type: str
    encoding: Encoding
    required: bool
    properties: dict[str, Field] = dataclasses.field(default_factory=dict)
    is_flat: bool = False
    """Whether its properties are the tool's arguments. If not, the argument `body` is all of it."""


class Inputs(NamedTuple):
    """The tool's schema, and the field of each argument."""

    schema: Schema
    fields: dict[str, Field]
    body: Body | None
    supplied: Collection[tuple[str, str]]


def inputs_of(
    operation: Operation, document: Document, schemas: Schemas, supplied: Collection[tuple[str, str]]
) -> Inputs:
    """`supplied` has the place and the lower-case name of each parameter that the author fills."""
    parameters = _parameters(operation, document)
    own = {*_OWN_HEADERS, *(() if operation.method in READS else ["idempotency-key"])}
    found = [
        _parameter(parameter, schemas, document.is_swagger)
        for (place, name), parameter in parameters.items()
        if place not in ("body", "formData")
        and (place, name.lower()) not in supplied
        and not (place == "header" and name in own)
    ]
    declared = operation.definition.get("requestBody")
    if document.is_swagger or not declared:
        declared = _swagger_body(operation, document, list(parameters.values()))
    body, others = None, False
    if content := mapping((declared := document.resolved(declared)).get("content")):
        body, whole = _body(declared, content, schemas)
        top = schemas.top(whole)
        if body.is_flat:
            found += [(field, top["properties"].get(name, {})) for name, field in body.properties.items()]
            others = top.get("additionalProperties", False)
        else:
            found.append((Field("body", "body", body.required, is_file=_is_file(top, schemas)), whole))
    names = _argument_names([field for field, _ in found])
    fields = {name: field for name, (field, _) in zip(names, found, strict=True)}
    properties = {name: schema for name, (_, schema) in zip(names, found, strict=True)}
    root: Schema = {"type": "object", "properties": properties}
    optional = "property" if body and not body.required else None
    if required := [name for name, field in fields.items() if field.required and field.place != optional]:
        root["required"] = required
    return Inputs(schemas.complete(root | {"additionalProperties": others}), fields, body, supplied)


def is_json(media_type: str) -> bool:
    """Whether it is `application/json` or one of its kin."""
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def _parameters(operation: Operation, document: Document) -> dict[tuple[str, str], Node]:
    found: dict[tuple[str, str], Node] = {}
    variables = VARIABLE.findall(operation.path.partition("#")[0])
    for owner in (operation.path_item, operation.definition):
        if not isinstance(owner.get("parameters") or [], list):
            raise Flaw("its parameters are not a list")
        for parameter in map(document.resolved, sequence(owner.get("parameters"))):
            place, name = parameter.get("in"), str(parameter.get("name", ""))
            if place not in ("path", "query", "header", "cookie", "body", "formData"):
                raise Flaw(f"its parameter {name!r} is in {place!r}")
            if not name and place != "body":
                raise Flaw("one of its parameters has no name")
            if place != "path" or name in variables:
                found[place, name.lower() if place == "header" else name] = parameter
    for name in variables:
        if ("path", name) not in found:
            # A variable in the path's own query string, as in /search?q={q}, is declared as a query's.
            found["path", name] = found.pop(("query", name), {"name": name}) | {"in": "path"}
    return found


def _parameter(parameter: Node, schemas: Schemas, is_swagger: bool) -> tuple[Field, Schema]:
    place = parameter["in"]
    media_type, content = next(iter(mapping(parameter.get("content")).items()), ("", None))
    schema = schemas.convert(mapping(content).get("schema") or parameter.get("schema") or _own(parameter))
    if description := shortened(parameter.get("description")):
        schema = schema | {"description": description}
    usual = "form" if place in ("query", "cookie") else "simple"
    styled = _swagger_style(parameter, usual) if is_swagger else parameter
    style = str(styled.get("style") or usual)
    field = Field(
        place,
        str(parameter["name"]),
        place == "path" or parameter.get("required") in (True, "true"),
        style,
        bool(styled.get("explode", style == "form")),
        media_type,
        place == "query" and parameter.get("allowReserved") is True,
    )
    return field, schema


def _own(parameter: Node) -> Node:
    """The schema of a Swagger parameter, which stands among its other keys."""
    return {key: value for key, value in parameter.items() if key != "required"}


def _swagger_style(parameter: Node, usual: str) -> Node:
    given = str(parameter.get("collectionFormat"))
    return {"style": _COLLECTION_FORMATS.get(given, usual), "explode": given == "multi"}


def _swagger_body(operation: Operation, document: Document, parameters: list[Node]) -> Node:
    """The `requestBody` that Swagger's `body` and `formData` parameters stand for."""
    consumes = [str(t) for t in sequence(operation.definition.get("consumes", document.root.get("consumes")))]
    for parameter in parameters:
        if parameter["in"] == "body":
            media = {"schema": parameter.get("schema")}
            return parameter | {"content": dict.fromkeys(consumes or ["application/json"], media)}
    form = {str(parameter["name"]): parameter for parameter in parameters if parameter["in"] == "formData"}
    if not form:
        return {}
    has_file = any(parameter.get("type") == "file" for parameter in form.values())
    required = [name for name, parameter in form.items() if parameter.get("required")]
    schema = {"type": "object", "properties": {n: _own(p) for n, p in form.items()}, "required": required}
    encoding = {name: _swagger_style(p, "form") for name, p in form.items() if p.get("type") == "array"}
    media_type = MULTIPART if has_file or (MULTIPART in consumes and FORM not in consumes) else FORM
    return {"required": bool(required), "content": {media_type: {"schema": schema, "encoding": encoding}}}


def _body(declared: Node, content: Node, schemas: Schemas) -> tuple[Body, Schema]:
    media_type = min(content, key=_preference)
    media = mapping(content[media_type])
    schema = schemas.convert(media.get("schema"))
    top = schemas.top(schema)
    encoding = _encoding(media_type)
    if "*" in media_type and encoding != "multipart":
        as_json = not _is_file(top, schemas) and (encoding == "json" or media_type.startswith(("*", "appl")))
        encoding, media_type = ("json", "application/json") if as_json else ("raw", "")
    if encoding == "raw" and top.get("type") != "string":
        # XML, for one: the model writes the text.
        top = schema = schemas.convert({"type": "string", "format": "binary"})
    if description := shortened(declared.get("description")):
        schema = schema | {"description": f"{description} {top.get('description', '')}".strip()}
    body = Body(media_type, encoding, declared.get("required") in (True, "true"))
    body.is_flat = "properties" in top and "anyOf" not in top and "object" in top.get("type", "object")
    required = top.get("required", ()) if body.is_flat else ()
    for name, field in (*_properties(top, schemas), *((name, {}) for name in required)):
        given = mapping(mapping(media.get("encoding")).get(name))
        style = str(given.get("style") or ("form" if "explode" in given else ""))
        explode = bool(given.get("explode", style in ("", "form")))
        is_file = encoding == "multipart" and _is_file(schemas.top(field), schemas)
        part_type = str(given.get("contentType") or "").partition(",")[0].strip()
        body.properties.setdefault(
            name, Field("property", name, name in required, style, explode, part_type, is_file=is_file)
        )
    return body, schema


def _properties(top: Schema, schemas: Schemas) -> Iterator[tuple[str, Schema]]:
    for option in (top, *map(schemas.top, top.get("anyOf", ()))):
        yield from option.get("properties", {}).items()


def _is_file(top: Schema, schemas: Schemas, depth: int = 3) -> bool:
    """Whether it is a file, a list of files, or a union with one of those."""
    inner = [*top.get("anyOf", ()), *([top["items"]] if "items" in top else ())] if depth else []
    return top.get("format") == "binary" or any(_is_file(schemas.top(s), schemas, depth - 1) for s in inner)


def _encoding(media_type: str) -> Encoding:
    bare = media_type.partition(";")[0].strip().lower()
    if is_json(bare):
        return "json"
    return "form" if bare == FORM else "multipart" if bare.startswith("multipart/") else "raw"


def _preference(media_type: str) -> tuple[int, bool, bool]:
    # A JSON Patch is a list of edits, where the schema that several types share describes an object.
    order = ("json", "form", "multipart", "raw").index(_encoding(media_type))
    return (
        order,
        not media_type.startswith("application/json;") and media_type != "application/json",
        ("json-patch" in media_type),
    )


def _argument_names(fields: list[Field]) -> list[str]:
    """Names that clients accept. Of equal ones the body's stays, and a parameter's gets its place added."""
    legal = [_legal(field.name) for field in fields]
    times = collections.Counter(legal)
    places = collections.Counter(zip(legal, (field.place for field in fields), strict=True))
    names: dict[int, str] = {}
    taken: set[str] = {CONTEXT}
    for index, field in sorted(enumerate(fields), key=lambda pair: legal[pair[0]] != pair[1].name):
        wanted = legal[index]
        if times[wanted] > places[wanted, field.place] and field.place not in ("property", "body"):
            wanted = f"{wanted[:54]}__{field.place}"
        name, number = wanted, 1
        while name in taken:
            number += 1
            name = f"{wanted[:59]}_{number}"
        taken.add(name)
        names[index] = name
    return [names[index] for index in range(len(fields))]


def _legal(name: str) -> str:
    # Twilio, for one, tells its filters apart by these alone: DateSent<, DateSent>.
    name = name.replace("<", "_lt").replace(">", "_gt")
    return "_".join(re.findall(r"[A-Za-z0-9_.-]+", name))[:64] or "value"
