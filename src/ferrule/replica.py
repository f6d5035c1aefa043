"""A runtime, served over HTTP."""

from ferrule.runtime import Runtime
from ferrule.transport.http import HttpApp
from ferrule.transport.http.sessionless import SessionlessQuestions


class Replica(HttpApp):
    """One replica of an app, as an ASGI app."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        timeout = runtime.settings.answer_timeout_seconds
        super().__init__(
            runtime,
            address=runtime.address,
            server=runtime.server,
            inspector=runtime.inspector,
            subscriptions=runtime.subscriptions,
            questions=SessionlessQuestions(runtime.store, runtime.events, runtime.sealer, timeout),
            guard=runtime.guard,
            routes=lambda: (*runtime.routes, *runtime.definition.routes),
        )
