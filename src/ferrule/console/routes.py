"""The routes for questions, approvals and files. A page's code is imported when it is first visited."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response

from ferrule.catalog.route import HttpRoute
from ferrule.runs.approvals import Approvals
from ferrule.runs.files import FileStore
from ferrule.runs.tasks.service import TaskService

if TYPE_CHECKING:
    from ferrule.auth.guard import Guard
    from ferrule.console.visits import Visit


def page_routes(
    app_name: str, tasks: TaskService, approvals: Approvals, guard: Callable[[], "Guard | None"]
) -> list[HttpRoute]:
    """They need no token: each page decides who may see it."""
    links = tasks.links

    def route(path: str, page: Callable[["Visit"], Awaitable[Response]], *methods: str) -> HttpRoute:
        async def endpoint(request: Request) -> Response:
            from ferrule.console.visits import Visit

            return await Visit(request, app_name, links.browsers(), tasks.settings.max_request_bytes).serve(
                page
            )

        return HttpRoute(links.path(path), endpoint, methods=methods, public=True, reads_body=True)

    async def question(visit: "Visit") -> Response:
        from ferrule.console.questions import QuestionPage

        return await QuestionPage(tasks)(visit)

    async def inbox(visit: "Visit") -> Response:
        from ferrule.console.approvals import ApprovalPages

        return await ApprovalPages(approvals).inbox(visit)

    async def approval(visit: "Visit") -> Response:
        from ferrule.console.approvals import ApprovalPages

        return await ApprovalPages(approvals).one(visit)

    async def file(visit: "Visit") -> Response:
        from ferrule.console.downloads import download

        return await download(visit, FileStore(tasks.settings, tasks.store), links, guard())

    return [
        route("files/{file}", file, "GET"),
        route("questions/{task}/{question}", question, "GET", "POST"),
        route("approvals", inbox, "GET"),
        route("approvals/{approval}", approval, "GET", "POST"),
    ]
