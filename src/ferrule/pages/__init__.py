"""Ferrule's own web pages: templates that escape, strict headers, and forms that cannot be forged."""

import base64
import functools
import hashlib
import hmac
import re
import secrets
from typing import TYPE_CHECKING, Any

from pydantic import AnyHttpUrl
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

if TYPE_CHECKING:
    from jinja2 import Environment

__all__ = ["Pages", "same_url"]

_SECRET = re.compile(r"[\w-]{43}", re.ASCII)
_NEW_SECRET = "ferrule.pages.secret"
_HEADERS = {
    "cache-control": "no-store",
    "pragma": "no-cache",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    # With no-referrer, a form would be posted with `Origin: null`.
    "referrer-policy": "same-origin",
}


class Pages:
    """The pages of one origin, such as `https://mcp.example.com`. It holds no state.

    Templates are in `templates/`, and extend `base.html`.
    """

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self._secure = origin.startswith("https:")
        # The prefix keeps a neighbouring subdomain from planting a cookie. Plain http cannot have it.
        self.cookie_prefix = "__Host-ferrule-" if self._secure else "ferrule-"
        """How the names of all our cookies start."""

    def render(self, request: Request, template: str, status: int = 200, **values: Any) -> Response:
        """A page. Its template can call `form_token()` for the hidden field that each form needs."""
        policy = _policy(template.startswith("console/"))
        text = (
            _templates()
            .get_template(template)
            .render(form_token=functools.partial(self.form_token, request), **values)
        )
        # A right-to-left override in someone's text would show the 1900 after it as 0091.
        # Half a surrogate pair, which JSON can carry, has no UTF-8 form.
        body = text.replace("\u202e", "").encode(errors="replace")
        response = HTMLResponse(body, status, {**_HEADERS, "content-security-policy": policy})
        if secret := request.scope.get(_NEW_SECRET):
            self.set_cookie(response, "browser", secret, None)
        return response

    def redirect(self, url: str) -> Response:
        """Send the browser on, with a GET."""
        return Response(status_code=303, headers={**_HEADERS, "location": url})

    def form_token(self, request: Request) -> str:
        """A value that only this browser's pages hold. `render` sets its cookie if there is none yet."""
        secret = self.cookie(request, "browser") or ""
        if not _SECRET.fullmatch(secret):
            secret = request.scope.setdefault(_NEW_SECRET, secrets.token_urlsafe(32))
        return hashlib.sha256(secret.encode()).hexdigest()

    def is_own_form(self, request: Request, token: object) -> bool:
        """Whether a POST that carried this `form_token` came from one of our pages in this browser."""
        # Cookies are shared among the ports of a host, so on loopback the token alone proves little.
        return (
            isinstance(token, str)
            and token.isascii()
            and hmac.compare_digest(token, self.form_token(request))
            and request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
            and same_url(request.headers.get("origin", self.origin), self.origin)
        )

    def cookie(self, request: Request, name: str) -> str | None:
        """The value that `set_cookie` gave this name."""
        return request.cookies.get(self.cookie_prefix + name)

    def set_cookie(self, response: Response, name: str, value: str, seconds: int | None) -> None:
        """Set a cookie that scripts cannot read. None lasts until the browser closes, and 0 deletes it."""
        response.set_cookie(
            self.cookie_prefix + name, value, seconds, secure=self._secure, httponly=True, samesite="lax"
        )


def same_url(one: str, other: str) -> bool:
    """Equal but for the case of scheme and host, a default port and a trailing slash."""
    try:
        return str(AnyHttpUrl(one)).removesuffix("/") == str(AnyHttpUrl(other)).removesuffix("/")
    except ValueError:
        return False


@functools.cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    return Environment(
        loader=PackageLoader("ferrule.pages"), autoescape=True, undefined=StrictUndefined, auto_reload=False
    )


@functools.cache
def _policy(console: bool) -> str:
    """The content security policy. It admits a page's stylesheet, the console's script, and nothing else."""

    def source(name: str) -> str:
        text = _templates().get_template(name).render()
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    admitted = f"style-src {source('console/style.css' if console else 'style.css')}"
    if console:
        admitted += f"; script-src {source('console/live.js')}; connect-src 'self'"
    # No form-action: browsers apply it to each redirect that follows, and a provider may make any.
    return f"default-src 'none'; {admitted}; base-uri 'none'; frame-ancestors 'none'"
