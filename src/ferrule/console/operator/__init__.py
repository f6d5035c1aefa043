"""The operator's console. A page's code is imported when it is first visited."""

import dataclasses
import pkgutil
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response

from ferrule.catalog.route import HttpRoute
from ferrule.runs.links import Browsers
from ferrule.runs.signals import Signals
from ferrule.runs.tasks.service import TaskService

if TYPE_CHECKING:
    from ferrule.sign_in import AuthorizationServer

PATH = "/console"
SCOPE = "ferrule:operate"

_PAGES = (
    ("", "task_list:page", "GET"),
    ("/tasks/{task}", "task_page:page", "GET POST"),
    ("/workers", "server_pages:workers", "GET"),
    ("/sign-ins", "server_pages:sign_ins", "GET POST"),
    ("/tools", "server_pages:tools", "GET"),
)


@dataclasses.dataclass
class Console:
    """What the pages show and act on, and who may see them."""

    app_name: str
    tasks: TaskService
    signals: Signals
    sign_in: "AuthorizationServer | None"
    """Its parts are first used by a request, since they depend on where the app is mounted."""
    local_session: Browsers | None
    """If given, it admits operators in place of `sign_in`."""
    app_runs: bool = True
    """False if the app's start-up hooks have not run in this process."""
    calls_tools: bool = False
    """Whether there is a page for calling each tool."""

    def routes(self) -> list[HttpRoute]:
        """They take no bearer token: each asks for a browser's sign-in and the scope."""
        return [self.route(path, f"{__name__}.{page}", methods) for path, page, methods in _PAGES]

    def route(self, path: str, page: str | Callable[..., Awaitable[Response]], methods: str) -> HttpRoute:
        """A route for a function, or the name of one, that takes an admitted `OperatorVisit`."""

        async def endpoint(request: Request) -> Response:
            visit = pkgutil.resolve_name(f"{__name__}.visit:OperatorVisit")(request, self)
            response: Response = await visit.admit(
                pkgutil.resolve_name(page) if isinstance(page, str) else page
            )
            return response

        return HttpRoute(PATH + path, endpoint, methods=methods, public=True, reads_body=True)
