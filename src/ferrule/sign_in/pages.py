"""What a person sees. The pages run no script and load nothing."""

import base64
import hashlib
from collections.abc import Sequence
from html import escape
from importlib import resources

from starlette.responses import HTMLResponse, Response

from ferrule.sign_in import redirects
from ferrule.sign_in.oauth import NO_STORE, OAuthError

_STYLE = (resources.files("ferrule.sign_in") / "pages.css").read_text(encoding="utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    **NO_STORE,
    # No form-action: browsers apply it to each redirect that follows, and a provider may make any.
    "content-security-policy": (
        f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    # With no-referrer, the form would be posted with `Origin: null`.
    "referrer-policy": "same-origin",
}


def consent(
    *,
    server: str,
    server_host: str,
    client: str,
    publisher: str | None,
    redirect_uri: str,
    scopes: Sequence[str],
    provider: str,
    provider_scopes: Sequence[str],
    ticket: str,
) -> Response:
    """The page on which a user allows or denies a client."""
    host, on_device = redirects.destination(redirect_uri)
    source = (
        f"Name given by <strong>{escape(publisher)}</strong>"
        if publisher
        else "The app chose this name itself. Nobody has checked it."
    )
    caution = (
        "This goes to a program on your device, and any program can use this name."
        " Allow it only if you have just asked it to connect."
        if on_device
        else f"Allow it only if you trust <strong>{escape(host)}</strong> and have just asked it to connect."
    )
    where = " (this device)" if on_device else ""
    extra = f"<p>And these, if your account has them:</p><ul>{_items(scopes)}</ul>" if scopes else ""
    return _page(
        f"Allow access to {server}?",
        f"""<p class="quiet">{escape(server_host)}</p>
<h1>Allow this app to use <bdi>{escape(server)}</bdi> as you?</h1>
<dl>
<dt>App</dt>
<dd><p class="lead"><bdi id="client">{escape(client)}</bdi></p><p class="quiet">{source}</p></dd>
<dt>Access goes to</dt>
<dd><p class="lead" id="destination">{escape(host)}{where}</p><p class="quiet">{escape(redirect_uri)}</p></dd>
<dt>Permissions</dt>
<dd><p>Basic access, including your own data.</p>{extra}</dd>
</dl>
<p class="caution">{caution}</p>
<form method="post" action="consent">
<input type="hidden" name="ticket" value="{escape(ticket)}">
<button name="decision" value="deny">Deny</button>
<button name="decision" value="allow" class="primary">Allow</button>
</form>
<p class="quiet next">Next you sign in at <strong>{escape(provider)}</strong>, which is asked for:
{escape(", ".join(provider_scopes))}.</p>""",
    )


def failure(error: OAuthError, back: str | None = None) -> Response:
    """The page for a sign-in that failed, with a link `back` to the client if it has one."""
    link = ""
    if back:
        host = redirects.destination(back)[0]
        link = f'<p><a class="button" href="{escape(back)}">Return to the app at {escape(host)}</a></p>'
    body = f"""<p class="quiet">{escape(error.error)}</p>
<h1>You are not signed in</h1>
<p class="reason">{escape(str(error))}</p>{link}"""
    # A 401 would need a challenge, which a browser would turn into a password box.
    return _page("Not signed in", body, 400 if error.status == 401 else error.status)


def redirect(url: str) -> Response:
    """Send the browser on."""
    return Response(status_code=303, headers={**_HEADERS, "location": url})


def _items(words: Sequence[str]) -> str:
    return "".join(f"<li>{escape(word)}</li>" for word in words)


def _page(title: str, body: str, status: int = 200) -> Response:
    document = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
<main>
{body}
</main>
</html>"""
    return HTMLResponse(document, status, _HEADERS)
