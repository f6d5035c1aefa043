"""The life of one serving process: start, serve, drain, exit."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from ferrule.serving.exits import Deadline, abandon_threads_at_exit, on_signals, run_past_exits

if TYPE_CHECKING:
    import socket

    from ferrule.runtime import Runtime
    from ferrule.transport.stdio.descriptors import Descriptors

logger = logging.getLogger("ferrule.serving")

_SLACK_SECONDS = 5
_LINGER_SECONDS = 1


class ServerProcess:
    """Serves stdio if given descriptors, HTTP if given a listener, and with neither only runs tasks."""

    def __init__(
        self,
        runtime: "Runtime",
        *,
        descriptors: "Descriptors | None" = None,
        listener: "socket.socket | None" = None,
        on_ready: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._descriptors = descriptors
        self._listener = listener
        self._on_ready = on_ready
        self._deadline = Deadline()
        self._main: asyncio.Task[None] | None = None
        self._started = False
        self._stopping = False

    def run(self, loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None) -> None:
        """Serve on a new event loop until `stop` is called or a signal arrives."""
        status = 1
        with on_signals(self.stop):
            runner = asyncio.Runner(loop_factory=loop_factory)
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    loop = runner.get_loop()
                    run_past_exits(loop.run_until_complete, loop.create_task(self._serve()))
                status = 0
            finally:
                self._stopping = True
                self._close(runner, status)

    def stop(self) -> None:
        """Begin to shut down. Safe from a signal handler and from any thread."""
        if self._stopping:
            return
        self._stopping = True
        self._allow_grace("requests did not end in time")
        if self._main is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._main.get_loop().call_soon_threadsafe(self._begin_shutdown, self._main)

    def _begin_shutdown(self, main: asyncio.Task[None]) -> None:
        if self._started:
            logger.info("Shutting down.")
            self._runtime.begin_shutdown()
        else:
            main.cancel()

    def _allow_grace(self, reason: str) -> None:
        self._deadline.set(self._runtime.settings.shutdown_grace_seconds + _SLACK_SECONDS, 1, reason)

    async def _serve(self) -> None:
        self._main = asyncio.current_task()
        if self._stopping:
            return
        async with self._runtime.running(), contextlib.AsyncExitStack() as stack:
            transports = []
            if self._listener is not None:
                from ferrule.serving.http import listening

                http = await stack.enter_async_context(listening(self._runtime, self._listener))
                transports.append(http.serve_until_closing())
            if self._descriptors is not None:
                from ferrule.transport.stdio.server import StdioServer

                runtime = self._runtime
                stdio = StdioServer(
                    runtime.server, runtime.settings, runtime.closing, self._descriptors, self.stop
                )
                transports.append(stdio.serve())
            self._started = True
            self._on_ready()
            await asyncio.gather(self._runtime.closing.wait(), *transports)
            self._allow_grace("running steps or shutdown hooks did not end in time")

    def _close(self, runner: asyncio.Runner, status: int) -> None:
        # Closing waits for every task and for the loop's own threads.
        self._deadline.set(_LINGER_SECONDS, status, "a handler could not be cancelled")
        runner.close()
        self._deadline.clear()
        abandon_threads_at_exit(_LINGER_SECONDS, status)
