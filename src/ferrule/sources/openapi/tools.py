"""Declares a tool for each operation that the author chose."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, Unpack
from urllib.parse import urljoin, urlsplit

from ferrule.catalog import Module, Tool
from ferrule.catalog.edits import described_call
from ferrule.catalog.entry import check_options
from ferrule.catalog.schemas import CheckedSchema
from ferrule.catalog.tool import ToolOptions
from ferrule.errors import DefinitionError
from ferrule.sources.openapi.api import Api, Endpoint, Headers, Send, cookies_in
from ferrule.sources.openapi.document import Document, Flaw, Source, mapping, sequence
from ferrule.sources.openapi.inputs import VARIABLE, inputs_of, is_json
from ferrule.sources.openapi.network import Network
from ferrule.sources.openapi.operations import READS, Operation, Selection, operations_of, select
from ferrule.sources.openapi.request import template_of
from ferrule.sources.openapi.schemas import Schemas, shortened

logger = logging.getLogger("ferrule.sources")

MAX_TOOL_DESCRIPTION = 1_000
TIMEOUT_SECONDS = 60


class ApiOptions(TypedDict, total=False):
    """The options of `Module.from_openapi` and `Module.from_fastapi`."""

    headers: Headers | None
    query: Mapping[str, str] | None
    include: Selection | None
    exclude: Selection | None
    confirm: Selection | bool | None
    timeout: float


def read_document(source: Source, base_url: str | None, headers: Headers | None) -> Document:
    """Fixed headers go with the request for a document only if it is on the API's own origin."""
    if base_url is not None and not re.fullmatch(r"https?://[^/\s?#]+[^\s?#]*", base_url.strip(), re.I):
        fix = "Give one such as https://api.example.com/v1, with no query"
        raise DefinitionError("base_url", "it is not an http or https URL", fix)
    at_api = isinstance(source, str) and base_url and urlsplit(source)[:2] == urlsplit(base_url)[:2]
    return Document(source, headers if at_api and not callable(headers) else None)


def add_remote_tools(
    module: Module,
    document: Document,
    base_url: str | None,
    variables: Mapping[str, str],
    **options: Unpack[ApiOptions],
) -> None:
    """Add the tools of an API that is reached over the network."""
    network = Network()
    module.lifespan(network.lifespan)
    unknown: list[Operation] = []

    def address(operation: Operation) -> str:
        if not (url := base_url or _server_url(operation, document, variables)):
            unknown.append(operation)
        return url.strip()

    add_tools(module, document, address, lambda operation: network.send, **options)
    if unknown:
        logger.warning(
            "%s does not say where %d of its operations are served. To call them, pass base_url=, "
            "or on the command line set OPENAPI_BASE_URL.",
            document.subject,
            len(unknown),
        )


def add_tools(
    module: Module,
    document: Document,
    address: Callable[[Operation], str],
    sender: Callable[[Operation], Send],
    other_routes: Iterable[tuple[str, str]] = (),
    **options: Unpack[ApiOptions],
) -> None:
    """Add a tool for each operation that is chosen. A flaw in one is logged, and costs only that one.

    `other_routes` has the method and path of what the API serves beyond its document.
    """
    check_options(options, ApiOptions, document.subject)
    headers, query = options.get("headers") or {}, options.get("query") or {}
    fixed = {} if callable(headers) else headers
    for name, value in (*fixed.items(), *query.items()):
        if not isinstance(value, str) or not value.strip().isprintable():
            raise DefinitionError(
                document.subject, f"the value of {name!r} is not a line of text", "Give one"
            )
    supplied = {("header", name.lower()) for name in fixed} | {("query", name.lower()) for name in query}
    for name, value in fixed.items():
        if name.lower() == "cookie":
            supplied |= {("cookie", key) for key in cookies_in(value)}
    supplied |= {("header", name) for name in _key_headers(document) if callable(headers)}
    chosen, confirmed = _choose(everything := operations_of(document), options)
    routes = [*((operation.method, operation.path) for operation in everything), *other_routes]
    schemas = Schemas(document)
    for operation in chosen:
        try:
            endpoint = Endpoint(
                Api(sender(operation), headers, query, options.get("timeout", TIMEOUT_SECONDS)),
                operation.method,
                address(operation),
                template_of(operation.path),
                _accept(operation, document),
                inputs_of(operation, document, schemas, supplied),
                routes,
            )
            tool = Tool(endpoint.handler(), _tool_options(operation, endpoint))
        except Exception as error:
            reason = error if isinstance(error, Flaw) else f"it cannot be read ({error!r})"
            what = f"{operation.name} ({operation.method} {operation.path})"
            logger.warning("%s: %s is left out, since %s.", document.subject, what, reason)
            continue
        tool.has_foreign_name = True
        module.catalog.add(tool)
        if operation in confirmed:
            what = f"Send {operation.method} {operation.path}"
            module.edit(operation.name, confirm=functools.partial(described_call, what))


def _choose(everything: list[Operation], options: ApiOptions) -> tuple[list[Operation], set[Operation]]:
    """The operations to serve, and those that the user must confirm."""
    chosen = set(everything)
    if (include := options.get("include")) is not None:
        chosen = select(include, everything, "include", "operation")
    chosen -= select(options.get("exclude") or (), everything, "exclude", "operation")
    writes = [operation for operation in everything if operation.method not in READS]
    confirm = options.get("confirm") or ()
    confirmed = (
        set(writes) if confirm is True else select(confirm, writes, "confirm", "operation that writes")
    )
    return [operation for operation in everything if operation in chosen], confirmed


def _tool_options(operation: Operation, endpoint: Endpoint) -> ToolOptions:
    given, method = operation.definition, operation.method
    summary = shortened(given.get("summary") or operation.path_item.get("summary"))
    details = shortened(given.get("description"), MAX_TOOL_DESCRIPTION)
    parts = [details] if details.startswith(summary.rstrip(".")) else [summary, details]
    description = "\n".join(filter(None, parts)) or f"{method} {operation.path}"
    hints: dict[str, Any] = {"readOnlyHint": method in READS}
    if method == "DELETE":
        hints["destructiveHint"] = True
    if method in ("PUT", "DELETE"):
        hints["idempotentHint"] = True
    return {
        "name": operation.name,
        "description": f"Deprecated. {description}" if given.get("deprecated") is True else description,
        "annotations": hints,
        "input_schema": CheckedSchema(endpoint.inputs.schema),
    }


def _server_url(operation: Operation, document: Document, variables: Mapping[str, str]) -> str:
    """The first server that applies, or nothing if that is no full URL."""
    root = document.root
    if document.is_swagger:
        schemes = sequence(operation.definition.get("schemes") or root.get("schemes"))
        scheme = (
            "https" if "https" in schemes else "http" if "http" in schemes else urlsplit(document.url).scheme
        )
        host = root.get("host") or urlsplit(document.url).netloc
        url = f"{scheme or 'https'}://{host}/{str(root.get('basePath') or '').lstrip('/')}"
    else:
        listed = (
            sequence(owner.get("servers")) for owner in (operation.definition, operation.path_item, root)
        )
        server = mapping(next(filter(None, listed), [{}])[0])
        defaults = {name: mapping(v).get("default") for name, v in mapping(server.get("variables")).items()}
        values = {name: value for name, value in (defaults | dict(variables)).items() if value is not None}
        url = VARIABLE.sub(lambda found: str(values.get(found[1], found[0])), str(server.get("url") or "/"))
        url = urljoin(document.url or "https:", url.strip())
    return url if re.fullmatch(r"https?://[^/{]+[^{]*", url) else ""


def _key_headers(document: Document) -> list[str]:
    """The headers that the document's security schemes name."""
    root = document.root
    schemes = mapping(
        root.get("securityDefinitions") or mapping(root.get("components")).get("securitySchemes")
    )
    return [str(s.get("name")).lower() for s in map(mapping, schemes.values()) if s.get("in") == "header"]


def _accept(operation: Operation, document: Document) -> str:
    """JSON is asked for first, in the operation's own kind of it."""
    offered = sequence(operation.definition.get("produces", document.root.get("produces")))
    for status, response in mapping(operation.definition.get("responses")).items():
        if str(status).startswith("2"):
            offered = [*offered, *mapping(mapping(response).get("content"))]
    kinds = [kind for kind in map(str, offered) if is_json(kind) and "*" not in kind and kind.isprintable()]
    if offered and not kinds:
        return "*/*"
    return f"{kinds[0] if kinds and 'application/json' not in kinds else 'application/json'}, */*;q=0.5"
