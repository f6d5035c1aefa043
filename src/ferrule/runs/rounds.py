"""Questions for a 2026 client: each round is a request of its own, which may reach any replica.

The dialogue travels in the sealed `requestState`. The run's journal in the store holds its steps and,
for each round, the first responses that arrived and the outcome that they led to. A replica serves a
round only under the run's lease, so every other retry finds that outcome and runs nothing.
"""

import asyncio
import dataclasses
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from mcp import MCPError
from mcp_types import INTERNAL_ERROR, MISSING_REQUIRED_CLIENT_CAPABILITY

from ferrule.caller import owner_of
from ferrule.errors import StoreError, ToolError
from ferrule.runs import faults
from ferrule.runs.attempt import Attempt
from ferrule.runs.call import Call
from ferrule.runs.dialogue import Asking, Dialogue
from ferrule.runs.journal import Run, digest, steps_in
from ferrule.runs.leases import Held, Leases, patiently
from ferrule.runs.runner import Outcome, Runner
from ferrule.runs.signals import Crash, HandOver, Interrupted
from ferrule.settings import Settings
from ferrule.store import LeaseLost, Store
from ferrule.store.sealing import BadSeal, Sealer
from ferrule.telemetry import Telemetry

Perform = Callable[[Call, Attempt], Awaitable[Outcome]]

_PURPOSE = "request-state"


@dataclasses.dataclass
class Rounds:
    settings: Settings
    runner: Runner
    sealer: Sealer
    leases: Leases
    telemetry: Telemetry
    store: Callable[[], Awaitable[Store]]
    _busy: set[asyncio.Task[Any]] = dataclasses.field(default_factory=set)

    async def ask(self, call: Call, run: Run, asking: Asking) -> dict[str, Any]:
        """End a call's first round. Only now can the run be resumed, so only now is it stored."""
        try:
            store = await patiently(lambda: self._keep(run), self.leases.seconds if run.steps else 0)
        except StoreError as error:
            if not run.steps:
                raise
            problem = faults.store_failed(error).message.replace(" Try again.", "")
            raise MCPError(
                INTERNAL_ERROR,
                f"{problem} The steps before the question have run. A new call runs them again.",
            ) from None
        run.trace = self.telemetry.carrier()
        return await self._input_required(call, run, asking, {"id": store.id, "durable": store.durable})

    async def resume(
        self, call: Call, sealed: str, responses: Mapping[str, Any], perform: Perform
    ) -> dict[str, Any]:
        call.personal = True
        try:
            state = await self.sealer.unseal(_PURPOSE, sealed)
        except BadSeal as error:
            raise faults.invalid_state(f"it {error}. Start the call again.") from None
        if state["call"] != _binding(call):
            raise faults.invalid_state("it belongs to another caller, method or set of arguments.")
        # In a task of its own, so that after a disconnect it can still record a step and free the run.
        work = asyncio.create_task(self._resume(call, state, responses, perform))
        self._busy.add(work)
        work.add_done_callback(self._forget)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            work.cancel()
            raise

    async def close(self, timeout: float) -> None:
        if self._busy:
            await asyncio.wait(self._busy, timeout=timeout)

    def _forget(self, work: asyncio.Task[Any]) -> None:
        self._busy.discard(work)
        if not work.cancelled():
            work.exception()

    async def _keep(self, run: Run) -> Store:
        store = await self.store()
        # Nobody else knows the run yet, so the lease need not last, and a failed try leaves none behind.
        if run.steps and (lease := await store.lock_run(run.id, 0, self._record_ttl)):
            await store.append(lease, run.steps)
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
    ) -> dict[str, Any]:
        store, home = await self.store(), state["store"]
        away = home["id"] != store.id
        if away and (state["steps"] or store.durable or home["durable"]):
            raise _elsewhere()
        held = await self._lock(store, state["run"])
        locked_at = time.monotonic()
        run = Run(state["run"], dialogue=Dialogue(**state["dialogue"]), trace=state["trace"])
        run.keeper = _NoSteps() if away else held
        attempt = self.runner.begin(run)

        async def lost() -> None:
            attempt.halt(HandOver())

        held.on_lost = lost
        crashed, outcome = False, None
        try:
            outcome = await self._round(call, attempt, held, state, responses, perform)
        except Crash:
            crashed = True
            raise faults.crashed() from None
        except (HandOver, LeaseLost):
            raise faults.retryable("Another replica took this call over. Send the request again.") from None
        except Interrupted as stop:
            raise stop.error from None
        finally:
            try:
                if outcome is None and not crashed:
                    await self.runner.wind_down(attempt)
                if not crashed:
                    await held.release()
            finally:
                self.leases.drop(held)
        if time.monotonic() - locked_at > self._margin / 2 and (
            lease := await store.lock_run(run.id, self.leases.seconds, self._record_ttl)
        ):
            await store.release(lease)
        if "error" in outcome:
            raise MCPError(**outcome["error"])
        return dict(outcome["result"])

    async def _lock(self, store: Store, run_id: str) -> Held:
        delay = 0.005
        while True:
            now = time.time()
            if lease := await store.lock_run(run_id, self.leases.seconds, self._record_ttl):
                return self.leases.hold(store, lease, now, patience=self.leases.seconds)
            await asyncio.sleep(delay := min(delay * 2, 0.25))

    async def _round(
        self,
        call: Call,
        attempt: Attempt,
        held: Held,
        state: dict[str, Any],
        responses: Mapping[str, Any],
        perform: Perform,
    ) -> dict[str, Any]:
        run = attempt.run
        heard, ended = f"heard:{run.dialogue.round}", f"ended:{run.dialogue.round}"
        journal = await held.store.journal(run.id)
        if ended in journal:
            return dict(json.loads(journal[ended]))
        run.steps = steps_in(journal)
        if len(run.steps) < state["steps"]:
            raise _elsewhere()
        if heard not in journal:
            journal[heard] = json.dumps(
                {key: responses[key] for key in run.dialogue.open if key in responses}
            )
            await held.store.append(held.lease, {heard: journal[heard]})
        run.dialogue.hear(json.loads(journal[heard]))

        try:
            result = await perform(call, attempt)
            if isinstance(result, Asking):
                result = await self._input_required(call, run, result, state["store"])
            elif len(json.dumps(result)) > (limit := self.settings.max_result_bytes):
                result = self.runner.failure(call, too_large(limit))
            outcome: dict[str, Any] = {"result": result}
        except MCPError as error:
            if error.code == MISSING_REQUIRED_CLIENT_CAPABILITY or faults.is_retryable(error):
                raise
            outcome = {"error": error.error.model_dump(mode="json")}
        # A disconnect at this moment must not lose the outcome of work that is done.
        writing = asyncio.ensure_future(held.append({ended: json.dumps(outcome)}))
        try:
            await asyncio.shield(writing)
        except asyncio.CancelledError:
            await writing
            raise
        return outcome

    async def _input_required(
        self, call: Call, run: Run, asking: Asking, home: dict[str, Any]
    ) -> dict[str, Any]:
        requests = run.dialogue.put(asking)
        state = {
            "call": _binding(call),
            "run": run.id,
            "store": home,
            "steps": len(run.steps),
            "dialogue": dataclasses.asdict(run.dialogue),
            "trace": run.trace,
        }
        sealed = await self.sealer.seal(_PURPOSE, state, self.settings.request_state_ttl_seconds)
        if len(sealed) > (limit := self.settings.max_request_bytes // 2):
            problem = f"The answers so far take over {limit} bytes, half of MCP_MAX_REQUEST_BYTES."
            return self.runner.failure(call, ToolError(problem))
        result = {"resultType": "input_required", "requestState": sealed}
        return {**result, "inputRequests": requests} if requests else result


class _NoSteps:
    """Keeps a run that began in another process's memory from taking steps, which that one could repeat."""

    async def confirm(self) -> None:
        raise Interrupted(_elsewhere())

    async def append(self, entries: Mapping[str, str]) -> None:
        await self.confirm()


def too_large(limit: int) -> ToolError:
    return ToolError(f"The work was done, but its result is over {limit} bytes (MCP_MAX_RESULT_BYTES).")


def _elsewhere() -> MCPError:
    return MCPError(
        INTERNAL_ERROR,
        "This call is recorded in a store that this replica cannot see. "
        "Give every replica the same MCP_STORE_URL.",
    )


def _binding(call: Call) -> str:
    return digest(owner_of(call.caller), call.method, call.name, _canonical(call.own_arguments()))


def _canonical(value: Any) -> Any:
    """A client may write `1.0` in one round and `1` in the next."""
    if isinstance(value, Mapping):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
