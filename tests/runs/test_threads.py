import asyncio
import threading

import pytest

from ferrule.runs.threads import Threads


@pytest.mark.anyio
async def test_a_pool_whose_threads_all_hang_says_so_once_and_recovers(caplog):
    threads, go, started = Threads(1, stall_seconds=0.02), threading.Event(), threading.Event()
    hung = threads.run(lambda: (started.set(), go.wait()))
    try:
        await asyncio.to_thread(started.wait)
        await asyncio.sleep(0.05)
        assert not threads.stalled, "a long call alone is no stall"
        caplog.clear()
        waiting = [threads.run(int) for _ in range(3)]
        await asyncio.sleep(0.1)
        assert threads.stalled
        assert caplog.text.count("MCP_MAX_THREADS") == 1
    finally:
        go.set()
    await asyncio.gather(hung, *waiting)
    assert not threads.stalled
    threads.close()
