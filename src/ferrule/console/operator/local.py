"""The console on a loopback port, for the person at this machine."""

import hmac
import secrets
from collections.abc import Iterable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ferrule import audit
from ferrule.caller import Caller
from ferrule.console.loopback import LoopbackServer
from ferrule.console.operator import PATH, SCOPE
from ferrule.pages import Pages

OPERATOR = Caller("local operator", issuer="ferrule console", scopes=frozenset({SCOPE}))


class TokenSession:
    """Admits the one browser that opens `link` first.

    Its secrets and its port are files in a private folder, so that they outlast a restart of `ferrule dev`.
    """

    sign_out_url = ""

    def __init__(self, folder: Path) -> None:
        self.base_url = ""
        self._token, self._secret, self._port = (folder / name for name in ("token", "secret", "port"))
        if not self._secret.exists():
            self._token.write_text(secrets.token_urlsafe(32))
            self._secret.write_text(secrets.token_urlsafe(32))

    @property
    def link(self) -> str:
        """With the token, until that has been used."""
        return (
            self.base_url + PATH + (f"/enter?token={self._token.read_text()}" if self._token.exists() else "")
        )

    def listen(self, routes: Iterable[Route], port: int = 0) -> LoopbackServer:
        """Serve the routes: on this port, or else on the one that the folder's last server had."""
        port = port or (int(self._port.read_text()) if self._port.exists() else 0)
        server = LoopbackServer([Route(f"{PATH}/enter", self._enter), *routes], port)
        self.base_url = server.origin
        self._port.write_text(server.origin.rpartition(":")[2])
        return server

    async def caller(self, request: Request, scopes: Iterable[str] = ()) -> Caller | None:
        """The operator, if this is the browser that used the token."""
        return OPERATOR if _holds(self._secret, Pages(self.base_url).cookie(request, self._cookie)) else None

    def sign_in(self, path: str, scopes: Iterable[str] = ()) -> Response:
        """There is nowhere to sign in, so say where the link is."""
        text = "It admits one browser, once. If it has been used, start the command again for a new one."
        heading = "Open the link that the command printed"
        return Pages(self.base_url).render(
            Request({"type": "http"}), "notice.html", 401, heading=heading, text=text
        )

    @property
    def _cookie(self) -> str:
        """The ports of one host share their cookies, so two consoles need two names."""
        return f"console-{self.base_url.rpartition(':')[2]}"

    async def _enter(self, request: Request) -> Response:
        pages = Pages(self.base_url)
        response = pages.redirect(self.base_url + PATH)
        if request.method == "GET" and _holds(self._token, request.query_params.get("token", "").strip()):
            self._token.unlink()
            pages.set_cookie(response, self._cookie, self._secret.read_text(), None)
            audit.record("signed_in", OPERATOR, via="token")
        return response


def _holds(file: Path, given: str | None) -> bool:
    return file.exists() and hmac.compare_digest(file.read_bytes(), (given or "").encode(errors="replace"))
