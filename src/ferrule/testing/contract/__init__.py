"""The tests that every store must pass."""

import pytest

_PARTS = ("base", "events", "journals", "operating", "queue", "records", "tasks", "waiting")
pytest.register_assert_rewrite(*(f"{__name__}.{part}" for part in _PARTS))

from ferrule.testing.contract import events, journals, operating, queue, records, tasks, waiting  # noqa: E402


class StoreContract(
    records.Records,
    journals.Journals,
    tasks.Tasks,
    queue.Queue,
    events.Events,
    waiting.Waiting,
    operating.Operating,
):
    """Subclass it under a name that starts with `Test`, and define the fixture `make_store`.

    The fixture returns a function of no arguments. Each call gives an unopened store on the same data, as
    another process would have. The data is empty at the start of each test.
    """
