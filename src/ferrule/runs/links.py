"""Links that send a person to a page, for a task that waits for someone whom its client cannot ask."""

import dataclasses
import json
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from starlette.requests import Request
from starlette.responses import Response

from ferrule.caller import Caller
from ferrule.runs.call import Call
from ferrule.runs.journal import digest
from ferrule.runs.questions import missing_capability
from ferrule.runs.task_record import TaskDetail, load_call
from ferrule.settings.address import Address
from ferrule.store import PARKED, Store, Task

logger = logging.getLogger("ferrule.runs")

META_KEY = "ferrule/question"
NO_SIGN_IN = "no browser sign-in is set up. Set SIGN_IN_CLIENT_ID and the other SIGN_IN_ settings"


class Browsers(Protocol):
    """Who is signed in to Ferrule's pages, as `sign_in.sessions.BrowserSessions` knows it."""

    base_url: str
    sign_out_url: str

    async def caller(self, request: Request, scopes: Iterable[str] = ()) -> Caller | None:
        """The person whose browser sent this request, unless a new sign-in might add one of `scopes`."""

    def sign_in(self, path: str, scopes: Iterable[str] = ()) -> Response:
        """Send the browser to sign in, and then to `base_url + path`."""


class OpenQuestion(NamedTuple):
    """A form to fill in or a page to visit, which a task waits for."""

    id: str
    """It stays the same if the question is put again."""
    key: str
    request: dict[str, Any]
    via_model: bool


class Link(NamedTuple):
    """What a client is told of a task that waits for a person."""

    id: str
    task_id: str
    url: str | None
    """None if only the model can bring the answer."""
    text: str

    def meta(self) -> dict[str, Any]:
        """The `_meta` of a result that gives this link."""
        return {META_KEY: {"url": self.url, "task_id": self.task_id}} if self.url else {}


def open_questions(task: Task, *, even_at_work: bool = False) -> list[OpenQuestion]:
    """The task's questions that a person can answer. Another branch may have put it to work meanwhile."""
    if task.status != "input_required" and not (even_at_work and task.status == "working"):
        return []
    detail = TaskDetail.of(task)
    return [
        OpenQuestion((known["id"] or digest(key))[:16], key, detail.requests[key], "via_model" in known)
        for key, known in detail.questions.open.items()
        if known["method"] == "elicitation/create" and key in detail.requests and key not in detail.held
    ]


def askable(task: Task, capabilities: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The open requests that a client can answer itself: by default, the client that made the task."""
    if task.status != "input_required":
        return {}
    capabilities = load_call(task.request).answerable if capabilities is None else capabilities
    requests = TaskDetail.of(task).requests.items()
    return {key: request for key, request in requests if not missing_capability(request, capabilities)}


@dataclasses.dataclass
class Links:
    """Knows where this app's pages are, and who can be sent to them."""

    address: Address
    store: Callable[[], Awaitable[Store]]
    browsers: Callable[[], Browsers | None]
    local_origin: Callable[[], str]
    """Starts to serve the pages on loopback, for a client that did not come over HTTP."""

    def can_ask(self, call: Call, request: Mapping[str, Any]) -> bool:
        """Whether a question that this call's client cannot answer can be put by link."""
        if not call.durable or request["method"] != "elicitation/create":
            return False
        if obstacle := self._obstacle(call.caller):
            logger.warning("Tool %r cannot ask its caller by link, since %s.", call.name, obstacle)
        return not obstacle

    def _obstacle(self, caller: Caller | None) -> str | None:
        """Why no browser could open this caller's question."""
        if caller is None:
            return None
        if (browsers := self.browsers()) is None:
            return NO_SIGN_IN
        # The test client's browsers have no issuer: they sign in as anyone.
        if getattr(browsers, "issuer", caller.issuer) != caller.issuer:
            return f"browsers do not sign in at {caller.issuer!r}, which issued its token"
        return None

    def path(self, *parts: str) -> str:
        """Pages stand under the MCP path, which proxies already forward and other routes leave free."""
        return "/".join((self.address.settings.path.rstrip("/"), *parts))

    def url(self, headers: Mapping[str, str], *parts: str) -> str:
        """The address of a page, for the client that sent these headers."""
        address = self.address
        if (browsers := self.browsers()) is not None:
            return browsers.base_url + self.path(*parts)
        if address.settings.resource_uri:
            return "/".join((address.resource_uri.partition("?")[0].rstrip("/"), *parts))
        if host := headers.get("host"):
            scheme = "https" if headers.get("x-forwarded-proto", "").startswith("https") else "http"
            return f"{scheme}://{host}{address.prefix}{self.path(*parts)}"
        return self.local_origin() + self.path(*parts)

    def of(
        self,
        task: Task,
        headers: Mapping[str, str] | None = None,
        capabilities: Mapping[str, Any] | None = None,
    ) -> Link | None:
        """The page that the task waits for, for this client or else for the one that made the task."""
        if task.status not in PARKED:
            return None
        stored = load_call(task.request)
        answerable = askable(task, stored.answerable if capabilities is None else capabilities)
        headers = stored.headers if headers is None else headers
        wait = f'wait_for_task with task_id "{task.id}"'
        for question in open_questions(task):
            if question.key in answerable:
                continue
            params, url, ways = question.request["params"], None, []
            if not self._obstacle(stored.caller):
                url = self.url(headers, "questions", task.id, question.id)
                ways.append(f"Show the user this link, where they can answer: {url}\nThen call {wait}.")
            if question.via_model:
                schema = json.dumps(params["requestedSchema"], ensure_ascii=False)
                ways.insert(0, f"Call {wait} and an `answer` that fits this schema: {schema}")
            if ways:
                text = f"This needs an answer before it goes on: {params['message']}\n" + "\nOr: ".join(ways)
                # A person sees on the page that an answer was rejected. The model must be told.
                return Link(
                    digest(task.id, question.key if question.via_model else question.id), task.id, url, text
                )
        for approval in (wait.approval for wait in TaskDetail.of(task).waits if wait.approval):
            url = self.url(headers, "approvals", approval)
            text = f"A second person must approve this, at {url}\nTell the user so, then call {wait}."
            return Link(approval, task.id, url, text)
        return None

    async def is_new(self, link: Link) -> bool:
        """True the first time only, so that a model that has had a link can wait for the answer."""
        ttl = self.address.settings.task_input_timeout_seconds
        return await (await self.store()).increment("links-given", link.id, ttl) == 1
