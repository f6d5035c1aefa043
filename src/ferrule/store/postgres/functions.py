"""Calls the functions in an app's schema."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ferrule.store.postgres.batch import Batch
from ferrule.store.postgres.database import Connection, Database
from ferrule.store.postgres.jobs import Jobs
from ferrule.store.postgres.listener import Listener
from ferrule.store.postgres.schema import schema_name

T = TypeVar("T")

UNSTORABLE = re.compile("[\0\ud800-\udfff]")
"""PostgreSQL refuses even to compare such text, and ids come from clients."""


class Functions:
    """What the parts of the store share."""

    def __init__(self, url: str, app_name: str) -> None:
        self.schema = schema_name(app_name)
        self._database = Database(url)
        self._jobs = Jobs(self.schema)
        self._listeners: set[Listener] = set()
        self._batches: dict[tuple[object, ...], Batch] = {}

    async def _call_on(self, connection: Connection, function: str, *arguments: object) -> Any:
        places = ", ".join(f"${number + 1}" for number in range(len(arguments)))
        cursor = await connection.execute(f"SELECT {self.schema}.{function}({places})", arguments)
        return (await cursor.fetchall())[0][0]

    async def _call(self, function: str, *arguments: object, reads: int = 0) -> Any:
        """One statement. `reads` is the size of the reply, if that is known to be large."""
        return await self._database.use(
            lambda connection: self._call_on(connection, function, *arguments), size=reads + _size(arguments)
        )

    async def _call_with_jobs(self, function: str, *arguments: object) -> Any:
        """One transaction, for the function and for the jobs that it ends and queues."""

        async def work(connection: Connection) -> Any:
            return await self._jobs.apply(connection, await self._call_on(connection, function, *arguments))

        return await self._transaction(work, _size(arguments))

    async def _transaction(self, work: Callable[[Connection], Awaitable[T]], size: int = 0) -> T:
        result = await self._database.use(work, transaction=True, size=size)
        self._wake_listeners()
        return result

    def _batch(self, call: Callable[..., Awaitable[Any]], function: str, *shared: object) -> Batch:
        """The batch of a function that takes a JSON array of calls, and then the `shared` arguments."""
        key = call, function, *shared
        if key not in self._batches:
            self._batches[key] = Batch(lambda calls: call(function, calls, *shared))
        return self._batches[key]

    def _wake_listeners(self) -> None:
        for listener in self._listeners:
            listener.wake()


def _size(arguments: tuple[object, ...]) -> int:
    return sum(len(argument) for argument in arguments if isinstance(argument, str))
