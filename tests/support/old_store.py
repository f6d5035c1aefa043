"""A custom store with exactly the methods and parameters of interface version 1."""

from ferrule.store import Store


class OldStore(Store):
    def __init__(self, inner):
        self._inner = inner

    async def open(self):
        await self._inner.open()
        self.id = self._inner.id

    async def close(self):
        return await self._inner.close()

    async def ping(self):
        return await self._inner.ping()

    async def sweep(self):
        return await self._inner.sweep()

    async def get(self, space, key):
        return await self._inner.get(space, key)

    async def add(self, space, key, value, ttl):
        return await self._inner.add(space, key, value, ttl)

    async def swap(self, space, key, old, new, ttl):
        return await self._inner.swap(space, key, old, new, ttl)

    async def take(self, space, key):
        return await self._inner.take(space, key)

    async def increment(self, space, key, ttl):
        return await self._inner.increment(space, key, ttl)

    async def count(self, space):
        return await self._inner.count(space)

    async def lock_run(self, run_id, seconds, ttl):
        return await self._inner.lock_run(run_id, seconds, ttl)

    async def journal(self, run_or_task_id):
        return await self._inner.journal(run_or_task_id)

    async def append(self, lease, entries):
        return await self._inner.append(lease, entries)

    async def renew(self, leases, seconds):
        return await self._inner.renew(leases, seconds)

    async def release(self, lease, delay=0):
        return await self._inner.release(lease, delay)

    async def create_task(self, task, journal, *, per_owner, total):
        return await self._inner.create_task(task, journal, per_owner=per_owner, total=total)

    async def get_task(self, task_id):
        return await self._inner.get_task(task_id)

    async def update_task(self, task_id, change, lease=None):
        return await self._inner.update_task(task_id, change, lease)

    async def claim_tasks(self, tools, limit, seconds):
        return await self._inner.claim_tasks(tools, limit, seconds)

    async def list_tasks(self, *, owners, status, before, limit):
        return await self._inner.list_tasks(owners=owners, status=status, before=before, limit=limit)

    async def overdue_tasks(self, limit):
        return await self._inner.overdue_tasks(limit)

    async def queue_depth(self):
        return await self._inner.queue_depth()

    async def publish(self, event):
        return await self._inner.publish(event)

    def listen(self, deliver):
        return self._inner.listen(deliver)
