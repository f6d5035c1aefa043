"""Requests to an authorization server, bounded in time and size."""

import asyncio
import ipaddress
import json
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2

from ferrule.auth.verifier import VerifierUnavailable

TIMEOUT_SECONDS = 5
MAX_DOCUMENT_BYTES = 1024 * 1024
MAX_CONCURRENT_REQUESTS = 32

T = TypeVar("T")


class NoDocument(VerifierUnavailable):
    """The server answered, but not with the JSON that was asked for."""

    def __init__(self, problem: str, status: int = 200, document: object = None) -> None:
        super().__init__(problem)
        self.status = status
        self.document = document if isinstance(document, dict) else {}
        """The JSON object that came with an error status."""


def is_secure_url(url: object) -> bool:
    """Whether keys and tokens may travel to it: https, or plain http that stays on this machine."""
    if not isinstance(url, str) or not url.isprintable() or " " in url:
        return False
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0 or "@" in parts.netloc or parts.fragment:
            return False
        if parts.scheme == "http":
            return parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname).is_loopback
    except ValueError:
        return False
    return parts.scheme == "https"


class ProviderClient:
    """An HTTP client for one server's requests to identity providers."""

    def __init__(self) -> None:
        self._client: httpx2.AsyncClient | None = None
        self._turns = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._tasks: set[asyncio.Task[Any]] = set()

    def share(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work that several requests wait for, so that one hanging up does not cancel it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Everyone who waited may have left, and asyncio would log that.

    async def aclose(self) -> None:
        """Cancel shared work and close the connections."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def fetch(self, url: str, method: str = "GET", **request: Any) -> dict[str, Any]:
        """The JSON object at a URL. Raises `VerifierUnavailable`."""
        document = await self.fetch_json(url, method, **request)
        if not isinstance(document, dict):
            raise NoDocument(f"{url} did not send a JSON object")
        return document

    async def fetch_json(self, url: str, method: str = "GET", **request: Any) -> Any:
        """Any JSON value at a URL, or None if it is not JSON. Raises `VerifierUnavailable`."""
        if self._client is None:
            self._client = httpx2.AsyncClient(
                # Uncompressed, so that the size limit bounds memory.
                headers={"accept": "application/json", "accept-encoding": "identity"},
                # Plain http is for loopback, and must not leave the machine through a proxy.
                mounts={"http://": None},
            )
        body = bytearray()
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self._turns,
                self._client.stream(method, url, **request) as response,
            ):
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > MAX_DOCUMENT_BYTES:
                        raise NoDocument(f"{url} sent more than {MAX_DOCUMENT_BYTES} bytes")
        except (TimeoutError, httpx2.TimeoutException):
            raise VerifierUnavailable(f"{url} did not answer in {TIMEOUT_SECONDS} seconds") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise VerifierUnavailable(f"{url} cannot be reached: {error!r}") from None
        try:
            document = json.loads(body)
        except (ValueError, RecursionError):
            document = None
        if (status := response.status_code) != 200:
            raise NoDocument(f"{url} answered with status {status}", status, document)
        return document

    async def discover(self, server_url: str, issuers: Collection[str], *needs: str) -> dict[str, Any]:
        """The server's metadata, which names one of `issuers` and has a secure URL under each of `needs`."""
        problems = []
        for url in _metadata_urls(server_url):
            try:
                metadata = await self.fetch(url)
            except NoDocument as error:
                problems.append(str(error))
                continue
            issuer = metadata.get("issuer")
            if not isinstance(issuer, str) or issuer not in issuers:
                problems.append(
                    f"{url} names the issuer {issuer!r:.200}, which is not exactly {server_url!r}"
                )
            elif lacking := [field for field in needs if not is_secure_url(metadata.get(field))]:
                problems.append(f"{url} has no https {lacking[0]}")
            else:
                return metadata
        raise VerifierUnavailable("; ".join(problems))


def _metadata_urls(server_url: str) -> list[str]:
    """In the order that the specification gives."""
    parts = urlsplit(server_url)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    urls = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    return list(dict.fromkeys(urls))
