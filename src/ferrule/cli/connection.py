"""From a TARGET to a connection, and from what goes wrong with it to a message for the user."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

import click
import httpx2
from mcp_types import METHOD_NOT_FOUND
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from ferrule.app import App
from ferrule.caller import Caller
from ferrule.cli import targets
from ferrule.cli.failures import Failure, sole_cause, users_traceback
from ferrule.cli.text import printable, stdout_reserved
from ferrule.client.connection import LISTS, Connection, Era, Json, RequestError
from ferrule.client.in_process import InProcessServer
from ferrule.settings import Auth
from ferrule.store.memory import MemoryStore

T = TypeVar("T")

ANSWER_SECONDS = 30
_END_SESSION_SECONDS = 5


@dataclass(frozen=True)
class Endpoint:
    """Where a server is, and the token to show it."""

    url: httpx2.URL
    token: str | None = None
    in_process: InProcessServer | None = None


class Refused(Failure):
    """The server turned the caller away, or was not there."""


def endpoint_for(
    target: str, token: str | None, user: str | None, scopes: Iterable[str]
) -> AbstractAsyncContextManager[Endpoint]:
    """The server at a URL, or the app in a file, which runs while the result is entered."""
    granted = frozenset(re.findall(r"[^\s,]+", " ".join(scopes)))
    if targets.is_url(target):
        if user or granted:
            raise click.UsageError("--as and --scope are for a file. A URL takes --token.")
        return contextlib.nullcontext(remote(target, token))
    if click.get_current_context().get_parameter_source("token") is click.ParameterSource.COMMANDLINE:
        raise click.UsageError("--token is for a URL. A file takes --as and --scope.")
    if granted and not user:
        raise click.UsageError("Scopes belong to a user. Add --as USER.")
    with stdout_reserved():
        app = targets.load_app(target)
    return in_process(app, Caller(user, scopes=granted) if user else None)


def remote(url: str, token: str | None) -> Endpoint:
    """The token may be as people paste it: with space around it, or with the word Bearer."""
    try:
        parsed = httpx2.URL(url.strip())
    except httpx2.InvalidURL as error:
        raise click.UsageError(printable(f"That is not a valid URL: {error}.")) from None
    if not parsed.host or not 0 < (parsed.port or 80) < 65536:
        raise click.UsageError("That is not a valid URL: it needs a host, and any port must be 1 to 65535.")
    words = (token or "").split()
    if len(words) == 2 and words[0].lower() == "bearer":
        del words[0]
    if len(words) > 1 or not all(word.isascii() and word.isprintable() for word in words):
        raise click.UsageError("A token is one word of ASCII characters.")
    return Endpoint(parsed, words[0] if words else None)


@contextlib.asynccontextmanager
async def in_process(app: App, caller: Caller | None = None) -> AsyncIterator[Endpoint]:
    """Run the app in this process, with `caller` as its one user."""
    flags = {"task_poll_interval_ms": 50, "shutdown_grace_seconds": 1}
    # On the app's own store, this process would take up everybody's queued tasks.
    server = InProcessServer(app, MemoryStore(), Auth(required=False), flags)
    async with server.running():
        yield Endpoint(server.url, server.issue_token(caller) if caller else None, server)


@contextlib.asynccontextmanager
async def connect(
    endpoint: Endpoint, era: Era = "modern", *, asks: bool = False
) -> AsyncIterator[Connection]:
    """Connect in `era` or an older one. Whatever goes wrong with the server comes out as a `Failure`."""
    timeout = httpx2.Timeout(ANSWER_SECONDS, read=None)
    async with httpx2.AsyncClient(transport=endpoint.in_process, timeout=timeout) as http:
        connection = Connection(
            http,
            endpoint.url,
            era,
            info={"name": "ferrule", "version": metadata.version("ferrule")},
            capabilities={"elicitation": {"form": {}, "url": {}}} if asks else {},
            tasks=asks,
            headers={"authorization": f"Bearer {endpoint.token}"} if endpoint.token else {},
        )
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await connection.negotiate()
            yield connection
        except Exception as error:
            raise _failure(sole_cause(error), endpoint) from None
        finally:
            with contextlib.suppress(httpx2.HTTPError, TimeoutError):
                async with asyncio.timeout(_END_SESSION_SECONDS):
                    await connection.end_session()


async def read_list(connection: Connection, key: str, invalid: list[str] | None = None) -> list[Json]:
    """The entries of one of `LISTS`. What the official client would refuse in it is added to `invalid`."""
    if connection.server_capabilities.get(LISTS[key].partition("/")[0]) is None:
        return []
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            pages = await connection.pages(key)
    except RequestError as error:
        # Many servers with resources have no templates, and say so this way.
        if error.code != METHOD_NOT_FOUND or key != "resourceTemplates":
            raise
        return []
    entries = []
    for page in pages:
        try:
            validate_server_result(LISTS[key], connection.version, page)
        except ValidationError as error:
            if invalid is not None:
                invalid.append(_invalid(error))
        if isinstance(page.get(key), list):
            entries += [entry for entry in page[key] if isinstance(entry, dict)]
    return entries


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a command's work, with an app's prints and warnings on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    logging.getLogger().addHandler(handler)
    try:
        with stdout_reserved():
            return asyncio.run(work)
    finally:
        logging.getLogger().removeHandler(handler)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{record.levelname} {record.getMessage()}"]
        if record.exc_info and record.exc_info[1]:
            lines.append(users_traceback(record.exc_info[1]))
        return printable("\n".join(lines))


def _failure(error: BaseException, endpoint: Endpoint) -> BaseException:
    # A URL's password and query may be secrets.
    url = endpoint.url.copy_with(userinfo=b"", query=None)
    if isinstance(error, TimeoutError):
        return Refused(f"{url} did not answer within {ANSWER_SECONDS} seconds.")
    if isinstance(error, ValidationError):
        return Failure(f"The server's answer is not valid MCP: {_invalid(error)}")
    if isinstance(error, httpx2.SSEError | httpx2.RemoteProtocolError):
        return Failure(f"The answer from {url} could not be read: {error}")
    if isinstance(error, httpx2.RequestError):
        return Refused(f"Cannot reach {url}: {str(error) or type(error).__name__}. Is the server running?")
    if not isinstance(error, RequestError):
        return error

    status, challenge = error.status, error.headers.get("www-authenticate", "")
    data = error.data if isinstance(error.data, dict) else {}
    scopes = challenge.partition(' scope="')[2].partition('"')[0].split() or data.get("requiredScopes")
    if endpoint.in_process and isinstance(scopes, list) and scopes:
        return Refused(f"That needs a user with scopes. Add --as USER --scope {','.join(map(str, scopes))}")
    if status == 401:
        fix = "The token was not accepted." if endpoint.token else "Give a token with --token or MCP_TOKEN."
        return Refused(f"{url} answered 401 Unauthorized. {fix}")
    if status == 403 and isinstance(scopes, list) and scopes:
        return Refused(f"{url} answered 403 Forbidden. The token needs: {', '.join(map(str, scopes))}.")
    if error.code is not None:
        return Failure(f"{error} (error {error.code})")
    if not error.headers:
        return Failure(str(error))
    detail = "" if "html" in error.headers.get("content-type", "") else str(error).strip()[:500]
    if status in (404, 405) or (status == 200 and not detail):
        detail = "Is that the MCP endpoint? Its path is often /mcp."
    elif "location" in error.headers:
        detail = f"It points to {error.headers['location'].partition('?')[0]}."
    return Failure(f"{url} answered {status} {httpx2.codes.get_reason_phrase(status)}. {detail}".strip())


def _invalid(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
