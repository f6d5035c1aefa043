"""The driver for a 2026 client: each round is a request of its own, which may reach any replica.

The questions and answers travel in the sealed `requestState`. The run's journal in the store holds its steps
and, for each round, the first responses that arrived and the outcome that they led to. A replica serves a
round only under the run's lease, so every other retry finds that outcome and runs nothing.
"""

import asyncio
import dataclasses
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY

from ferrule.caller import owner_of
from ferrule.errors import StoreError, ToolError
from ferrule.event_loop import Background
from ferrule.runs import faults
from ferrule.runs.asking import audit_answers
from ferrule.runs.attempt import Attempt
from ferrule.runs.call import Call, canonical
from ferrule.runs.executor import Executor
from ferrule.runs.journal import Run, digest, step_entries
from ferrule.runs.leases import HeldLease, LeaseRenewer, retrying
from ferrule.runs.outcomes import Abandoned, Completed, Crash, Failed, HandOver, Outcome, Suspended, result_of
from ferrule.runs.questions import QuestionLog
from ferrule.settings import Settings
from ferrule.store import Store
from ferrule.store.sealing import BadSeal, Sealer
from ferrule.telemetry import Telemetry

Perform = Callable[[Call, Attempt], Awaitable[Outcome]]

_PURPOSE = "request-state"


@dataclasses.dataclass
class RoundDriver:
    """Keeps a suspended run in the store, and its questions with the client."""

    settings: Settings
    executor: Executor
    sealer: Sealer
    leases: LeaseRenewer
    telemetry: Telemetry
    store: Callable[[], Awaitable[Store]]
    _background: Background = dataclasses.field(default_factory=Background)

    async def begin(self, call: Call, run: Run, suspended: Suspended) -> dict[str, Any]:
        """End a call's first round. Only now can the run be resumed, so only now is it stored."""
        try:
            store = await retrying(lambda: self._keep(run), self.leases.seconds if run.journal else 0)
        except StoreError as error:
            if not run.journal:
                raise
            problem = faults.store_failed(error).message.replace(" Try again.", "")
            raise MCPError(
                INTERNAL_ERROR,
                f"{problem} The steps before the question have run. A new call runs them again.",
            ) from None
        run.trace = self.telemetry.carrier()
        home = {"id": store.id, "durable": store.durable}
        return result_of(await self._input_required(call, run, suspended, home))

    async def seal(self, call: Call, requests: Mapping[str, Any], state: Mapping[str, Any]) -> Outcome:
        """The result that puts questions to the client, with a state that only this call can send back."""
        state = {"call": _binding(call), **state}
        sealed = await self.sealer.seal(_PURPOSE, state, self.settings.request_state_ttl_seconds)
        if len(sealed) > (limit := self.settings.max_request_bytes // 2):
            problem = f"The answers so far take over {limit} bytes, half of MCP_MAX_REQUEST_BYTES."
            return self.executor.failure(call, ToolError(problem))
        result = {"resultType": "input_required", "requestState": sealed}
        return Completed({**result, "inputRequests": requests} if requests else result)

    async def unseal(self, call: Call, sealed: str) -> dict[str, Any]:
        """The state that a later round brings."""
        call.personal = True
        try:
            state: dict[str, Any] = await self.sealer.unseal(_PURPOSE, sealed)
        except BadSeal as error:
            raise _invalid_state(f"it {error}. Start the call again.") from None
        if state["call"] != _binding(call):
            raise _invalid_state("it belongs to another caller, method or set of arguments.")
        return state

    async def resume(
        self, call: Call, state: dict[str, Any], responses: Mapping[str, Any], perform: Perform
    ) -> dict[str, Any]:
        """Serve a later round, or give the outcome that it has had already."""
        # In a task of its own, so that after a disconnect it can still record a step and free the run.
        work = self._background.add(self._resume(call, state, responses, perform))
        try:
            return result_of(await asyncio.shield(work))
        except asyncio.CancelledError:
            work.cancel()
            raise

    async def close(self, timeout: float) -> None:
        """Wait for the rounds whose clients have left."""
        await self._background.wait(timeout)

    async def _keep(self, run: Run) -> Store:
        store = await self.store()
        # Nobody else knows the run yet, so the lease need not last, and a failed try leaves none behind.
        if run.journal and (lease := await store.lock_run(run.id, 0, self._record_ttl)):
            await store.append(lease, run.journal)
        return store

    @property
    def _margin(self) -> float:
        """A run's record must outlast every state that points to it, on any replica's clock."""
        return min(max(self.settings.request_state_ttl_seconds, 5), 600)

    @property
    def _record_ttl(self) -> float:
        return self.settings.request_state_ttl_seconds + self._margin

    async def _resume(
        self, call: Call, state: dict[str, Any], responses: Mapping[str, Any], perform: Perform
    ) -> Outcome:
        store, home = await self.store(), state["store"]
        away = home["id"] != store.id
        if away and (state["steps"] or store.durable or home["durable"]):
            raise _elsewhere()
        held = await self.leases.lock_run(store, state["run"], self._record_ttl)
        locked_at = time.monotonic()
        questions, writer = QuestionLog(**state["dialogue"]), _NoSteps() if away else held
        attempt = Attempt(Run(state["run"], {}, questions, writer, state["trace"], state.get("format", 1)))

        async def lost() -> None:
            attempt.halt(HandOver())

        held.on_lost = lost
        outcome: Outcome | None = None
        try:
            outcome = await self._round(call, attempt, held, state, responses, perform)
        except HandOver as stop:
            outcome = Abandoned(stop)
        finally:
            try:
                if not isinstance(attempt.stop, Crash):
                    if outcome is None or isinstance(outcome, Abandoned):
                        await self.executor.wind_down(call, attempt)
                    await held.release()
            finally:
                self.leases.drop(held)
        if time.monotonic() - locked_at > self._margin / 2 and (
            lease := await store.lock_run(attempt.run.id, self.leases.seconds, self._record_ttl)
        ):
            await store.release(lease)
        return outcome

    async def _round(
        self,
        call: Call,
        attempt: Attempt,
        held: HeldLease,
        state: dict[str, Any],
        responses: Mapping[str, Any],
        perform: Perform,
    ) -> Outcome:
        run = attempt.run
        heard, ended = f"heard:{run.questions.round}", f"ended:{run.questions.round}"
        journal = await held.store.journal(run.id)
        if ended in journal:
            kept = json.loads(journal[ended])
            return Failed(MCPError(**kept["error"])) if "error" in kept else Completed(kept["result"])
        run.journal = step_entries(journal)
        if len(run.journal) < state["steps"]:
            raise _elsewhere()
        if heard not in journal:
            journal[heard] = json.dumps(
                {key: responses[key] for key in run.questions.open if key in responses}
            )
            await held.append({heard: journal[heard]})
            audit_answers(call, run.questions, responses)
        run.questions.receive(json.loads(journal[heard]))

        outcome = await perform(call, attempt)
        if isinstance(outcome, Suspended):
            outcome = await self._input_required(call, run, outcome, state["store"])
        if isinstance(outcome, Completed):
            kept = {"result": outcome.result}
        elif isinstance(outcome, Failed) and _is_final(outcome.error):
            kept = {"error": outcome.error.error.model_dump(mode="json")}
        else:
            return outcome
        # A disconnect at this moment must not lose the outcome of work that is done.
        writing = asyncio.ensure_future(held.append({ended: json.dumps(kept)}))
        try:
            await asyncio.shield(writing)
        except asyncio.CancelledError:
            await writing
            raise
        return outcome

    async def _input_required(
        self, call: Call, run: Run, suspended: Suspended, home: dict[str, Any]
    ) -> Outcome:
        requests = run.questions.start_round(suspended.questions, suspended.state)
        state = {
            "format": run.format,
            "run": run.id,
            "store": home,
            "steps": len(run.journal),
            "dialogue": dataclasses.asdict(run.questions),
            "trace": run.trace,
        }
        return await self.seal(call, requests, state)


class _NoSteps:
    """Keeps a run that began in another process's memory from taking steps, which that one could repeat."""

    async def confirm(self) -> None:
        raise HandOver(_elsewhere())

    async def append(self, entries: Mapping[str, str]) -> None:
        await self.confirm()


def _is_final(error: MCPError) -> bool:
    """False if the same round may work when it is sent again."""
    return error.code != MISSING_REQUIRED_CLIENT_CAPABILITY and not faults.is_retryable(error)


def _invalid_state(problem: str) -> MCPError:
    return MCPError(INVALID_PARAMS, f"Invalid requestState: {problem}", {"reason": "invalid_request_state"})


def _elsewhere() -> MCPError:
    return MCPError(
        INTERNAL_ERROR,
        "This call is recorded in a store that this replica cannot see. "
        "Give every replica the same MCP_STORE_URL.",
    )


def _binding(call: Call) -> str:
    return digest(owner_of(call.caller), call.method, call.name, canonical(call.own_arguments()))
