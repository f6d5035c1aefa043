"""Events between processes."""

import asyncio

from ferrule.store import Event, Store
from ferrule.testing.contract.base import Fixtures, claim_one, create, move

_MARK = Event("mark")


class Inbox:
    """Collects what a listener is given."""

    def __init__(self) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self.deliver = self._events.put_nowait

    async def until(self, last: Event) -> list[Event]:
        """What arrives before `last`. A `resync` is allowed at any time, so it is left out."""
        events = []
        async with asyncio.timeout(30):
            while (event := await self._events.get()) != last:
                events.append(event)
        return [event for event in events if event.kind != "resync"]

    async def all_from(self, store: Store) -> list[Event]:
        """All that this store has sent so far."""
        await store.publish(_MARK)
        return await self.until(_MARK)


class Events(Fixtures):
    """Tests of publishing and listening."""

    async def test_every_listener_gets_each_event_once(self, store: Store, other: Store) -> None:
        near, also_near, far = Inbox(), Inbox(), Inbox()
        sent = [Event("resource", f"key:{n}") for n in range(20)]
        async with store.listen(near.deliver), store.listen(also_near.deliver), other.listen(far.deliver):
            await asyncio.gather(*map(store.publish, sent))
            await store.publish(_MARK)
            for inbox in (near, also_near, far):
                assert sorted(await inbox.until(_MARK)) == sorted(sent)

    async def test_a_listener_that_left_gets_nothing(self, store: Store) -> None:
        left: list[Event] = []
        stayed = Inbox()
        async with store.listen(stayed.deliver):
            async with store.listen(left.append):
                pass
            await store.publish(Event("tools"))
            assert await stayed.all_from(store) == [Event("tools")]
        assert Event("tools") not in left

    async def test_a_change_to_a_task_is_announced(self, store: Store, other: Store) -> None:
        inbox = Inbox()
        async with other.listen(inbox.deliver):
            await create(store, "t")
            await inbox.all_from(store)
            await store.update_task("t", lambda *_: None)
            assert Event("task", "t") not in await inbox.all_from(store)
            await move(store, "t", "completed")
            assert (await inbox.all_from(store)).count(Event("task", "t")) == 1

    async def test_work_is_announced_when_created_released_or_resumed(
        self, store: Store, other: Store
    ) -> None:
        inbox = Inbox()

        async def announced() -> bool:
            return any(event.kind == "work" for event in await inbox.all_from(store))

        async with other.listen(inbox.deliver):
            await create(store, "t")
            assert await announced()
            await store.release((await claim_one(store)).lease)
            assert await announced()
            await move(store, "t", "input_required")
            assert not await announced()
            await move(store, "t", "working")
            assert await announced()
