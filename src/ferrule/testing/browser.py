"""Stands in for a person's browser, and for the sign-in that it has been through."""

import html
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import httpx2
from starlette.requests import Request
from starlette.responses import Response

from ferrule.caller import Caller
from ferrule.client.in_process import InProcessServer

_FORM_TOKEN = re.compile(r'name="form_token" value="(\w+)"')
_MAIN = re.compile(r"<main>(.*)</main>", re.DOTALL)


class TokenSessions:
    """Takes the test client's tokens for browser sessions."""

    def __init__(self, server: InProcessServer) -> None:
        self._server = server
        self.base_url = str(server.url.copy_with(path="/")).rstrip("/")
        self.sign_out_url = self.base_url

    async def caller(self, request: Request, scopes: Iterable[str] = ()) -> Caller | None:
        """The caller whose token is in the cookie."""
        token = request.cookies.get("session")
        return await self._server.verify(token) if token else None

    def sign_in(self, path: str, scopes: Iterable[str] = ()) -> Response:
        """There is nowhere to sign in."""
        return Response("<main>The page needs a sign-in. Give the client a caller.</main>", 401)


async def submit(server: InProcessServer, person: Caller | None, url: str, form: Mapping[str, Any]) -> None:
    """Open a page and post its form. Fails the test with the page's text if that is refused."""
    __tracebackhide__ = True
    cookies = {"session": server.issue_token(person)} if person else {}
    browser = httpx2.AsyncClient(transport=server, cookies=cookies)
    page = await browser.get(url)
    if page.is_success:
        token = {"form_token": found[1]} if (found := _FORM_TOKEN.search(page.text)) else {}
        paths = {name: value for name, value in form.items() if isinstance(value, Path)}
        files = {name: (path.name, path.read_bytes()) for name, path in paths.items()}
        fields = {name: value for name, value in form.items() if name not in paths}
        page = await browser.post(url, data=fields | token, files=files)
    if page.is_error:
        shown = found[1] if (found := _MAIN.search(page.text)) else page.text
        text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", shown)).split())
        raise AssertionError(f"The page answered {page.status_code}: {text}")
