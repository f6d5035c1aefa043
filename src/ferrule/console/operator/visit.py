"""A request for one of the console's pages: who may see it, and the frame around it."""

import json
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode, urlsplit

from starlette.requests import Request
from starlette.responses import Response

from ferrule import audit
from ferrule.console.operator import PATH, SCOPE, Console
from ferrule.console.visits import Interruption, Visit
from ferrule.runs.tasks.activity import tenant_of
from ferrule.store import Task, Unsupported

if TYPE_CHECKING:
    from ferrule.sign_in.operator import SignIns

MAX_SHOWN = 20_000
"""The characters of one value that a page shows."""
_MAX_KEPT_QUERY = 1000
"""The address to return to after a sign-in must fit in a cookie."""


class OperatorVisit(Visit):
    """An operator who belongs to a tenant sees that tenant alone."""

    def __init__(self, request: Request, console: Console) -> None:
        browsers = console.local_session or console.tasks.links.browsers()
        super().__init__(request, console.app_name, browsers, console.tasks.settings.max_request_bytes)
        self.console = console
        self._base = urlsplit(browsers.base_url if browsers else "").path + PATH
        self._admitted = False

    @property
    def tenant(self) -> str | None:
        """None for an operator of the whole server."""
        return self.person.tenant if self.person else None

    @property
    def sign_ins(self) -> "SignIns | None":
        """None unless sign-in is set up."""
        return self.console.sign_in.sign_ins if self.console.sign_in else None

    def may_see(self, task: Task) -> bool:
        """Whether the task exists for this operator."""
        return self.tenant is None or tenant_of(task.owner) == self.tenant

    def url(self, *parts: str, **query: object) -> str:
        """The path of a page. Empty values are left out of its query."""
        given = urlencode({name: value for name, value in query.items() if value})
        return "/".join((self._base, *(quote(part, safe="") for part in parts))) + (given and f"?{given}")

    async def admit(self, page: Callable[["OperatorVisit"], Awaitable[Response]]) -> Response:
        """The page, for someone who is signed in and holds the scope."""

        async def guarded(_: Visit) -> Response:
            path = self.request.scope["path"].removeprefix(self.request.scope.get("root_path", ""))
            path, query = quote(PATH + path.partition(PATH)[2]), str(self.request.query_params)
            if 0 < len(query) <= _MAX_KEPT_QUERY:
                path += f"?{query}"
            person = await self.require_sign_in(path, SCOPE)
            if SCOPE not in person.scopes:
                audit.record("refused", person, reason=f"The console needs the scope {SCOPE}.")
                text = f"The console is for people who hold the scope {SCOPE}, and your account does not."
                raise self.stop(403, "You are not an operator", text)
            self._admitted = True
            try:
                return await page(self)
            except Unsupported as error:
                raise self.stop(501, "The store cannot do this", str(error)) from None

        return await self.serve(guarded)

    def show(self, page: str, status: int = 200, **values: Any) -> Response:
        """One of the templates in `console/`."""
        frame = {"url": self.url, "tenant": self.tenant, "console": self.console, "now": time.time()}
        formats = {"duration": duration, "stamp": stamp, "as_text": as_text}
        return self.render(f"console/{page}.html", status, **frame, **formats, **values)

    def stop(self, status: int, heading: str, text: str) -> Interruption:
        """Only an operator gets the console's frame around the message."""
        if not self._admitted:
            return super().stop(status, heading, text)
        return Interruption(self.show("message", status, heading=heading, text=text))


def duration(seconds: float) -> str:
    """A length of time, in the unit that suits it."""
    seconds = max(seconds, 0)
    for unit, size, least in (("d", 86_400, 2), ("h", 3600, 1), ("min", 60, 1), ("s", 1, 1)):
        if (amount := seconds / size) >= least:
            return f"{amount:.0f} {unit}" if amount >= 10 else f"{amount:.2g} {unit}"
    return f"{seconds * 1000:.0f} ms"


def stamp(seconds: float, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    """A time in UTC. An absurdly late deadline is shown as the last day that there is."""
    return datetime.fromtimestamp(min(seconds, 253_402_214_400), UTC).strftime(form)


def as_text(value: object) -> str:
    """Text as it is and anything else as JSON, cut at `MAX_SHOWN`."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if 80 < len(text) <= MAX_SHOWN and not isinstance(value, str):
        text = json.dumps(value, ensure_ascii=False, default=str, indent=2)
    if len(text) <= MAX_SHOWN:
        return text
    return f"{text[:MAX_SHOWN]}\n… and {len(text) - MAX_SHOWN:,} more characters."


def result_text(result: dict[str, Any]) -> str:
    """A tool's result: its text, and the type of each other block."""
    blocks = (block.get("text", f"[{block.get('type')}]") for block in result.get("content", ()))
    return as_text("\n".join(blocks) or result.get("structuredContent", ""))
