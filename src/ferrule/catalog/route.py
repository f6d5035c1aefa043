"""An HTTP endpoint beside `/mcp`."""

from collections.abc import Awaitable, Callable, Iterable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ferrule.catalog.entry import read_scopes
from ferrule.errors import DefinitionError

Endpoint = Callable[[Request], Awaitable[Response] | Response]


class HttpRoute:
    """A Starlette route, and who may call it. Its path counts from the app's prefix."""

    def __init__(
        self,
        path: str,
        endpoint: Endpoint,
        *,
        methods: Iterable[str] = ("GET",),
        scopes: Iterable[str] = (),
        public: bool = False,
        reads_body: bool = False,
    ) -> None:
        subject = f"route {path!r}"
        if not isinstance(path, str) or not path.startswith("/"):
            raise DefinitionError(
                subject, "its path does not begin with a slash", 'Write @app.route("/path")'
            )
        names = methods.replace(",", " ").split() if isinstance(methods, str) else methods
        self.methods = frozenset(name.strip().upper() for name in names)
        self.scopes = read_scopes(scopes, subject)
        self.public = public
        self.reads_body = reads_body
        """Whether the endpoint takes the body as it comes, and so applies a limit of its own."""
        if not self.methods:
            raise DefinitionError(subject, "it has no method", 'Pass methods=["POST"], for example')
        if public and self.scopes:
            raise DefinitionError(subject, "a public route checks no token", "Remove public=True or scopes")
        try:
            self.route = Route(path.rstrip("/") or "/", endpoint, methods=self.methods)
        except (AssertionError, ValueError) as error:
            raise DefinitionError(subject, str(error), "Write parameters as {name} or {name:int}") from None
