"""The questions that `ferrule check` puts to a server, its store and its auth provider."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import httpx2

from ferrule.cli import endpoints, targets
from ferrule.cli.connection import ANSWER_SECONDS, LISTS, Endpoint, Refused, connect
from ferrule.cli.failures import Failure
from ferrule.cli.findings import Finding, review, size_of, tokens_in
from ferrule.cli.text import count
from ferrule.errors import StoreError

if TYPE_CHECKING:
    from ferrule.app import App
    from ferrule.catalog import Entry
    from ferrule.runtime import Runtime

Lists = dict[str, list[dict[str, Any]]]
MODERN = "2026-07-28"


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    catalog: dict[str, int] = field(default_factory=dict)


async def examine(target: str, token: str | None) -> Report:
    report = Report()
    if targets.is_url(target):
        endpoint = endpoints.remote(target, token)
        _review(report, *await _visit(report, endpoint))
        report.findings += await _readiness(endpoint)
        return report

    app = targets.load_app(target)
    runtime = app.runtime()
    async with endpoints.in_process(app) as endpoint:
        await _visit(report, endpoint)
    # From the catalogue, since no one caller need be shown all of it.
    _review(report, app.name, [_declared(app, modern) for modern in (True, False)])
    async with contextlib.aclosing(runtime):
        report.findings += [await _store(runtime), *await _auth(runtime)]
    return report


async def _visit(report: Report, endpoint: Endpoint) -> tuple[str, list[Lists]]:
    """Connect as a client of each era. Return the server's name, and the lists that each was given."""
    name, seen, failures = "", [], []
    for era, mode in (("2026", "auto"), ("2025", "legacy")):
        subject = f"{era} clients"
        try:
            async with connect(endpoint, mode=mode) as connection:
                client = connection.client
                version = client.protocol_version
                if era == "2026" and version < MODERN:
                    report.findings.append(Finding("warning", subject, f"They must fall back to {version}."))
                    continue
                name = client.server_info.name if client.server_info else name
                seen.append({key: await connection.listing(key) for key in LISTS})
        except Refused:
            raise
        except Failure as failure:
            failures.append(failure)
            report.findings.append(Finding("warning", subject, f"They cannot connect: {failure.message}"))
            continue
        report.findings.append(Finding("ok", subject, f"They connect, with {version}."))
        for problem in connection.invalid:
            report.findings.append(
                Finding("error", subject, f"The official client refuses a list: {problem}.")
            )
    if not seen:
        raise failures[0]
    return name, seen


def _declared(app: "App", modern: bool) -> Lists:
    catalog = app.catalog
    groups: dict[str, Mapping[str, Entry]] = {
        "tools": catalog.tools,
        "resources": catalog.resources,
        "resourceTemplates": catalog.templates,
        "prompts": catalog.prompts,
    }
    return {key: [entry.listing(modern) for entry in group.values()] for key, group in groups.items()}


def _review(report: Report, server: str, eras: list[Lists]) -> None:
    lists = eras[0]
    size = size_of(lists["tools"])
    report.catalog = {key: len(entries) for key, entries in lists.items()}
    report.catalog |= {"toolBytes": size, "toolTokens": tokens_in(size)}
    nouns = ("tool", "resource", "template", "prompt")
    amounts = ", ".join(
        count(len(entries), noun) for entries, noun in zip(lists.values(), nouns, strict=True)
    )
    summary = f"{amounts}. The tools take {size:,} bytes, or about {tokens_in(size):,} tokens."
    report.findings.append(Finding("ok" if any(lists.values()) else "warning", "catalogue", summary))
    report.findings += dict.fromkeys(found for lists in eras for found in review(server, lists["tools"]))


async def _readiness(endpoint: Endpoint) -> list[Finding]:
    """A Ferrule server tells whether its store answers. Other servers have no such page."""
    url = httpx2.URL(endpoint.url)
    with contextlib.suppress(httpx2.HTTPError, ValueError, TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS), httpx2.AsyncClient(timeout=None) as http:
            match (await http.get(url.copy_with(path=f"{url.path.rstrip('/')}/ready"))).json():
                case {"status": "ready"}:
                    return [Finding("ok", "readiness", "The server says that it is ready.")]
                case {"status": "not ready", "reason": reason}:
                    return [Finding("error", "readiness", f"The server is not ready: {reason}")]
    return []


async def _store(runtime: "Runtime") -> Finding:
    settings, catalog = runtime.settings, runtime.catalog
    uses = (
        settings.store_url or settings.sign_in.active or settings.auth.rate_limit or runtime.asks,
        *(tool.task != "forbidden" for tool in catalog.tools.values()),
        *(entry.subscribable for entry in (*catalog.resources.values(), *catalog.templates.values())),
    )
    if not any(uses):
        # Asking would make its file.
        return Finding("ok", "store", "The app has no need of one.")
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            store = await runtime.store()
            await store.ping()
    except (StoreError, TimeoutError) as error:
        return Finding("error", "store", str(error) or f"It did not answer within {ANSWER_SECONDS} seconds.")
    if not store.durable:
        return Finding("warning", "store", "It is in memory, so a restart loses tasks and open questions.")
    return Finding("ok", "store", "It answers.")


async def _auth(runtime: "Runtime") -> list[Finding]:
    if runtime.guard is None or not runtime.guard.protects:
        if scoped := [entry.name for entry in runtime.catalog.entries() if entry.scopes]:
            message = f"None is set up, so nobody can use what needs a scope, such as {scoped[0]}."
            return [Finding("warning", "auth", message)]
        return [Finding("ok", "auth", "None is set up: whoever can reach the server can use it.")]
    problems = [Finding("error", "auth", problem) for problem in await runtime.guard.check()]
    return problems or [Finding("ok", "auth", "Tokens can be verified.")]
