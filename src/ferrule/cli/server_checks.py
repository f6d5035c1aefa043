"""What `ferrule check` checks in a running server, its store and its auth provider."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import httpx2

from ferrule.catalog.cost import compact_size, tokens_in
from ferrule.cli import targets
from ferrule.cli.connection import ANSWER_SECONDS, Endpoint, Refused, connect, in_process, read_list, remote
from ferrule.cli.context_checks import context_mistakes, newly_imported
from ferrule.cli.failures import Failure
from ferrule.cli.text import count
from ferrule.cli.tool_checks import Finding, review
from ferrule.client.connection import LISTS, Era
from ferrule.errors import SettingsError, StoreError
from ferrule.settings.exposure import refuse_exposure

if TYPE_CHECKING:
    from ferrule.app import App
    from ferrule.catalog import Entry
    from ferrule.runtime import Runtime

Lists = dict[str, list[dict[str, Any]]]
_ERAS: dict[str, Era] = {"2026 clients": "modern", "2025 clients": "legacy"}


@dataclass
class Report:
    """The findings, and the size of the catalogue."""

    findings: list[Finding] = field(default_factory=list)
    catalog: dict[str, int] = field(default_factory=dict)


async def check_target(target: str, token: str | None) -> Report:
    """Run every check that applies to a URL or to an app."""
    report = Report()
    if targets.is_url(target):
        endpoint = remote(target, token)
        _review(report, *await _connect_in_each_era(report, endpoint))
        report.findings += await _readiness(endpoint)
        return report

    with _loading_problems() as problems:
        with newly_imported() as modules:
            app = targets.load_app(target)
        runtime = app.runtime()
        async with in_process(app) as endpoint:
            await _connect_in_each_era(report, endpoint)
    report.findings += dict.fromkeys(problems)
    # From the catalogue, since no one caller need be shown all of it.
    _review(report, app.name, [_declared(app, modern) for modern in (True, False)])
    report.findings += context_mistakes(modules)
    async with contextlib.aclosing(runtime):
        report.findings += [await _store(runtime), *await _auth(runtime)]
    return report


@contextlib.contextmanager
def _loading_problems() -> Iterator[list[Finding]]:
    """What the app logs as it fills its catalogue, such as a server that is down or an edit of no tool."""
    found: list[Finding] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            failed = record.levelno > logging.WARNING
            found.append(Finding("error" if failed else "warning", "loading", record.getMessage()))
        return True

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("ferrule.sources", "ferrule.catalog")):
            logger.addFilter(note)
            stack.callback(logger.removeFilter, note)
        yield found


async def _connect_in_each_era(report: Report, endpoint: Endpoint) -> tuple[str, list[Lists]]:
    """Connect as a client of each era. Return the server's name, and the lists that each was given."""
    name, seen, failures = "", [], []
    for subject, era in _ERAS.items():
        invalid: list[str] = []
        try:
            async with connect(endpoint, era) as connection:
                version = connection.version
                if era == "modern" and not connection.modern:
                    report.findings.append(Finding("warning", subject, f"They must fall back to {version}."))
                    continue
                name = str(connection.server_info.get("name", name))
                seen.append({key: await read_list(connection, key, invalid) for key in LISTS})
        except Refused:
            raise
        except Failure as failure:
            failures.append(failure)
            report.findings.append(Finding("warning", subject, f"They cannot connect: {failure.message}"))
            continue
        report.findings.append(Finding("ok", subject, f"They connect, with {version}."))
        for problem in invalid:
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
    size = compact_size(lists["tools"])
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
    url = endpoint.url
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
        if runtime.settings.transport != "stdio":
            try:
                refuse_exposure(runtime.settings, protected=False)
            except SettingsError as error:
                return [Finding("error", "auth", str(error))]
        if scoped := [entry.name for entry in runtime.catalog.entries() if entry.scopes]:
            message = f"None is set up, so nobody can use what needs a scope, such as {scoped[0]}."
            return [Finding("warning", "auth", message)]
        return [Finding("ok", "auth", "None is set up: whoever can reach the server can use it.")]
    problems = [Finding("error", "auth", problem) for problem in await runtime.guard.check()]
    return problems or [Finding("ok", "auth", "Tokens can be verified.")]
