import asyncio
import contextlib
import contextvars

import pytest

from ferrule import App, DefinitionError, Module
from ferrule.catalog import loader

pytestmark = pytest.mark.anyio


def ping() -> str:
    return "pong"


def counting(name, before=None, **options):
    """A module whose loader adds a tool in each run, and the list of its runs."""
    module, runs = Module(name), []

    @module.loader(**options)
    async def load():
        runs.append(name)
        await (before or asyncio.sleep)(0)
        module.tool(ping, name=f"{name}{len(runs)}")

    return module, runs


def including(*modules):
    app = App("loading")
    for module in modules:
        app.include(module)
    return app


async def test_a_loader_runs_once_for_concurrent_requests_and_again_after_reload():
    module, runs = counting("a")
    app = including(module)
    assert app.catalog.loaders
    assert not App("plain").catalog.loaders
    assert not runs
    await asyncio.gather(*(app.catalog.load() for _ in range(5)))
    await app.catalog.load()
    assert list(app.catalog.tools) == ["a1"]
    module.reload()
    await app.catalog.load()
    assert list(app.catalog.tools) == ["a1", "a2"]


async def test_a_reload_during_a_run_is_not_lost():
    started, go = asyncio.Event(), asyncio.Event()

    async def pause(_):
        started.set()
        await go.wait()

    module, runs = counting("a", pause)
    loading = asyncio.create_task(module.catalog.load())
    await started.wait()
    module.reload()
    go.set()
    await loading
    assert len(runs) == 2


async def test_loaders_run_side_by_side():
    barrier = asyncio.Barrier(2)
    app = including(*(counting(name, lambda _: barrier.wait())[0] for name in "ab"))
    await app.catalog.load()
    assert set(app.catalog.tools) == {"a1", "b1"}


async def test_a_failure_costs_one_module_and_is_retried_after_a_delay(monkeypatch, caplog):
    async def fail(_):
        raise OSError("down")

    monkeypatch.setattr(loader, "FIRST_RETRY_SECONDS", 3600)
    patient, patient_runs = counting("patient", fail)
    monkeypatch.setattr(loader, "FIRST_RETRY_SECONDS", 0)
    eager, eager_runs = counting("eager", fail)
    app = including(patient, eager, counting("good")[0])
    for _ in range(3):
        await app.catalog.load()
    assert list(app.catalog.tools) == ["good1"]
    assert (len(patient_runs), len(eager_runs)) == (1, 3)
    assert "module 'patient' failed" in caplog.text


async def test_a_slow_loader_is_left_running_and_its_entries_come_later():
    go, changed = asyncio.Event(), asyncio.Event()
    app = including(counting("slow", lambda _: go.wait(), wait=0.01)[0], counting("quick")[0])
    await app.catalog.load()
    assert list(app.catalog.tools) == ["quick1"]
    app.catalog.watchers.append(lambda _: changed.set())
    go.set()
    await changed.wait()
    assert "slow1" in app.catalog.tools


async def test_a_lookup_waits_only_for_its_own_entry_and_shutdown_ends_the_run():
    hung, runs = counting("hung", lambda _: asyncio.Event().wait(), wait=3600)
    app, before = including(hung, counting("quick")[0]), asyncio.all_tasks()
    async with contextlib.AsyncExitStack() as stack:
        for lifespan in app.catalog.lifespans():
            await stack.enter_async_context(lifespan())
        await app.catalog.load(until=lambda: "quick1" in app.catalog.tools)
        assert runs
    assert asyncio.all_tasks() == before


async def test_a_loader_sees_nothing_of_the_request_that_started_it():
    user, seen, module = contextvars.ContextVar("user", default=None), [], Module()

    @module.loader
    async def load(given):
        seen.append((given, user.get()))

    user.set("ada")
    await module.catalog.load()
    assert seen == [(module, None)]


async def test_lifespans_are_gathered_once_from_every_depth():
    inner, outer, events = Module(), Module(), []
    outer.include(inner)
    app = including(outer, inner)

    @inner.lifespan
    async def around():
        events.append("up")
        yield
        events.append("down")

    async with contextlib.AsyncExitStack() as stack:
        for lifespan in app.catalog.lifespans():
            await stack.enter_async_context(lifespan())
    assert events == ["up", "down"]


async def test_a_hook_of_the_wrong_kind_fails_at_registration():
    with pytest.raises(DefinitionError, match="not an async function"):
        Module().loader(ping)
    with pytest.raises(DefinitionError, match="not an async generator"):
        Module().lifespan(ping)
