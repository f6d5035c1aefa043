"""Replicas of an app behind a round-robin balancer, with a store and tokens of their own."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import httpx2
from starlette.types import Receive, Scope, Send

from ferrule.auth.verifier import InvalidToken
from ferrule.caller import Caller
from ferrule.settings import Auth, SignIn
from ferrule.testing.crashes import CrashingStore
from ferrule.testing.transport import StreamingTransport

if TYPE_CHECKING:
    from ferrule.app import App

Overrides = Mapping[Callable[..., Any], Callable[..., Any]]


class Tokens:
    def __init__(self) -> None:
        self._callers: dict[str, Caller] = {}

    def issue(self, caller: Caller) -> str:
        if not isinstance(caller, Caller):
            raise TypeError(f'caller is {caller!r}. It takes a ferrule.Caller, such as Caller("ann").')
        token = secrets.token_hex(16)
        self._callers[token] = caller
        return token

    async def verify(self, token: str) -> Caller:
        if token not in self._callers:
            raise InvalidToken
        return self._callers[token]


class Fleet:
    def __init__(self, app: "App", replicas: int, overrides: Overrides, settings: Mapping[str, Any]) -> None:
        if replicas < 1:
            raise ValueError("replicas takes a whole number above 0.")
        if refused := settings.keys() & {"store", "store_url", "sign_in"}:
            raise TypeError(f"A test client takes no {min(refused)}: it has a store and tokens of its own.")
        for original, replacement in overrides.items():
            if not callable(replacement):
                name = getattr(original, "__name__", original)
                raise TypeError(f"The override of {name} is a value. Write {{{name}: lambda: value}}.")
        self.store = CrashingStore()
        self.tokens = Tokens()
        # Of the era and auth, only what the code declares counts: the environment's belong to a deployment.
        declared = app.declared_settings
        implied = dict(declared.get("auth") or {}).get("implied_scopes") or {}
        auth: Auth = settings.get("auth") or Auth(required=False, implied_scopes=implied)
        flags = {
            "protocol_era": declared.get("protocol_era") or "auto",
            "run_tasks": True,
            **settings,
            "auth": auth.model_copy(update={"verifiers": (self.tokens, *auth.verifiers)}),
            "sign_in": SignIn(),
        }
        self._replicas = [app.replica(store=self.store, **flags) for _ in range(replicas)]
        for replica in self._replicas:
            runtime = replica.runtime
            runtime.after_step = self.store.after_step
            runtime.dependency_overrides.update(overrides)
        self.runtime = self._replicas[0].runtime
        self._turns = itertools.cycle(self._replicas)
        self._stopping = asyncio.Event()
        self._host: asyncio.Task[None] | None = None
        self.transport = StreamingTransport(self._balance)
        self.url = httpx2.URL(self.runtime.resource_uri).copy_with(path=self.runtime.settings.path)

    @property
    def running(self) -> bool:
        return self._host is not None and not self._stopping.is_set()

    async def start(self) -> None:
        if self._host is not None:
            raise RuntimeError("A test client starts once. Make another.")
        # In a task of its own, because a fixture's set-up and tear-down may run in different ones.
        started = asyncio.get_running_loop().create_future()
        self._host = asyncio.create_task(self._run(started))
        try:
            await asyncio.wait([started, self._host], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._host.cancel()
            raise
        if self._host.done():
            await self.stop()

    async def stop(self) -> None:
        self._stopping.set()
        if self._host is not None:
            await self._host

    async def _run(self, started: asyncio.Future[None]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for replica in self._replicas:
                await stack.enter_async_context(replica.runtime.running())
                await stack.enter_async_context(replica.serving())
            started.set_result(None)
            await self._stopping.wait()
            for replica in self._replicas:
                replica.runtime.begin_shutdown()

    async def _balance(self, scope: Scope, receive: Receive, send: Send) -> None:
        await next(self._turns)(scope, receive, send)
