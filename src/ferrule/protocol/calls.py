"""`tools/call`, `resources/read` and `prompts/get`: picks the way that a call runs for its client."""

import asyncio
import dataclasses
import time
from collections.abc import Mapping
from typing import Any, cast

from mcp import MCPError
from mcp_types import METHOD_NOT_FOUND

from ferrule.catalog import Tool
from ferrule.errors import ToolError
from ferrule.protocol.access import Access, has_context, unknown
from ferrule.protocol.peer import RequestPeer
from ferrule.protocol.task_methods import TaskMethods, needs_tasks
from ferrule.runs import faults
from ferrule.runs.attempt import Attempt
from ferrule.runs.call import Call
from ferrule.runs.context import Context
from ferrule.runs.dialogue import Asking
from ferrule.runs.journal import Run
from ferrule.runs.rounds import Perform, Rounds
from ferrule.runs.runner import Outcome, Runner, resource_not_found
from ferrule.runs.signals import Crash, Detach
from ferrule.runs.tasks import waiting
from ferrule.runs.tasks.service import task_id_of
from ferrule.settings import Settings
from ferrule.store import Task

_CALL_AGAIN_SECONDS = 0.25
_FIRST_WITH_TASKS = "2025-11-25"


@dataclasses.dataclass
class Calls:
    access: Access
    settings: Settings
    runner: Runner
    rounds: Rounds
    task_methods: TaskMethods

    async def call_tool(self, peer: RequestPeer) -> dict[str, Any]:
        call = await self._tool_call(peer)
        tool = cast("Tool", call.entry)
        if tool.task == "forbidden":
            result = await self._serve(call, peer, None)
        elif peer.modern and peer.follows_tasks:
            call.may_detach = True
            result = await self._serve(call, peer, self._inline if tool.ask_first else self._as_task)
        elif tool.durable:
            # The wait gives the result its era's shape, as it does for `wait_for_task`.
            return await self._serve(call, peer, self._as_awaited_task)
        elif tool.task == "optional":
            result = await self._serve(call, peer, None)
        elif peer.modern:
            raise needs_tasks(f"The tool {tool.name!r} runs only as a task.")
        else:
            raise MCPError(METHOD_NOT_FOUND, f"The tool {tool.name!r} runs only as a task: send params.task.")
        if peer.modern or tool.handler.fn is waiting.wait_for_task:
            return result
        return tool.for_2025(result)

    def asks_for_2025_task(self, peer: RequestPeer) -> bool:
        return (
            peer.request.protocol_version == _FIRST_WITH_TASKS
            and isinstance(peer.params.get("task"), Mapping)
            and bool(self.access.survey.task_tools)
        )

    async def create_2025_task(self, peer: RequestPeer) -> Task:
        call = await self._tool_call(peer)
        if not isinstance(call.entry, Tool) or call.entry.task == "forbidden":
            raise MCPError(METHOD_NOT_FOUND, f"The tool {call.name!r} does not run as a task.")
        return await self.access.tasks.create(call, Run())

    async def get_prompt(self, peer: RequestPeer) -> dict[str, Any]:
        name, caller = peer.params["name"], await self.access.caller(peer)
        if (prompt := self.access.prompt(name, caller)) is None:
            raise unknown("prompt", name)
        self.access.authorize(prompt, caller)
        call = Call(prompt, "prompts/get", name, peer.params.get("arguments") or {}, caller, peer)
        return await self._serve(call, peer, None)

    async def read_resource(self, peer: RequestPeer) -> dict[str, Any]:
        uri, caller = peer.params["uri"], await self.access.caller(peer)
        if (found := self.access.resource(uri, caller)) is None:
            raise resource_not_found(uri, peer.modern)
        resource, values = found
        self.access.authorize(resource, caller)
        call = Call(resource, "resources/read", uri, values, caller, peer)
        result = await self._serve(call, peer, None)
        if not peer.modern or "contents" not in result:
            return result
        personal = call.personal or resource.scopes or resource.visible is not None
        return {
            **result,
            "ttlMs": self.settings.cache_ttl_ms if resource.ttl_ms is None else resource.ttl_ms,
            "cacheScope": "private" if personal else resource.cache_scope or self.settings.cache_scope,
        }

    async def _tool_call(self, peer: RequestPeer) -> Call:
        params, caller = peer.params, await self.access.caller(peer)
        if (tool := self.access.tool(params["name"], caller)) is None:
            raise unknown("tool", params["name"])
        self.access.authorize(tool, caller)
        return Call(tool, "tools/call", tool.name, params.get("arguments") or {}, caller, peer)

    async def _serve(self, call: Call, peer: RequestPeer, perform: Perform | None) -> dict[str, Any]:
        entry, params = call.entry, peer.params
        if peer.modern and (state := params.get("requestState")) is not None:
            result = await self.rounds.resume(
                call, state, params.get("inputResponses") or {}, perform or self._inline
            )
            if result.get("resultType") == "task" and not peer.follows_tasks:
                raise needs_tasks("This call has become a task.")
            return result
        try:
            if perform or entry.timeout or entry.handler.dependencies or has_context(entry):
                run = Run()
                outcome = await (perform or self._inline)(call, self.runner.begin(run))
            elif isinstance(outcome := await self.runner.run_plain(call), Asking):
                run = Run()
            if not isinstance(outcome, Asking):
                return outcome
            if peer.modern:
                return await self.rounds.ask(call, run, outcome)
            return await self._converse(call, peer, run, outcome, perform or self._inline)
        except Crash:
            raise faults.crashed() from None

    async def _converse(
        self, call: Call, peer: RequestPeer, run: Run, outcome: Outcome, perform: Perform
    ) -> dict[str, Any]:
        """A 2025 client keeps its request open, so the rounds all happen here."""
        while isinstance(outcome, Asking):
            requests = run.dialogue.put(outcome)
            if not requests:
                await asyncio.sleep(_CALL_AGAIN_SECONDS)
            relayed = outcome.state == waiting.RELAYED
            try:
                for key, request in requests.items():
                    timeout = self.settings.answer_timeout_seconds
                    if relayed:
                        # The client must have its handle before it stops waiting.
                        timeout = call.received_at + self.settings.task_wait_seconds - time.monotonic()
                    if run.dialogue.hear({key: await peer.ask(request, timeout)}):
                        raise ToolError(f"The client's response is not a result of {request['method']}.")
            except ToolError as error:
                if not relayed:
                    return self.runner.failure(call, error)
            outcome = await perform(call, self.runner.begin(run))
        return outcome

    async def _inline(self, call: Call, attempt: Attempt) -> Outcome:
        try:
            return await self.runner.run(call, attempt)
        except Detach:
            return self.task_methods.handle(await self.access.tasks.create(call, attempt.run))

    async def _as_task(self, call: Call, attempt: Attempt) -> Outcome:
        if refusal := self._refusal(call):
            return refusal
        return self.task_methods.handle(await self.access.tasks.create(call, attempt.run))

    async def _as_awaited_task(self, call: Call, attempt: Attempt) -> Outcome:
        run, access = attempt.run, self.access
        if refusal := self._refusal(call):
            return refusal
        if run.dialogue.round:
            task = await access.task(task_id_of(run), call.caller)
        else:
            task = await access.tasks.create(call, run)

        async def wait(ctx: Context) -> Any:
            return await waiting.wait(ctx, access, task)

        return await self.runner.run(call, attempt, wait)

    def _refusal(self, call: Call) -> dict[str, Any] | None:
        """Bad arguments need no task. Middleware may mend them, though, and it runs in the task."""
        if not call.entry.middleware:
            try:
                call.entry.bind(call.arguments, self.settings.ignored_arguments)
            except Exception as error:
                return self.runner.failure(call, error)
        return None
