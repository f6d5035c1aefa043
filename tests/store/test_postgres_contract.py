import itertools

import pytest

from ferrule.store.postgres import PostgresStore
from ferrule.testing import StoreContract
from tests.support.postgres import cluster_or_skip


@pytest.fixture(scope="module")
def postgres():
    with cluster_or_skip() as running:
        yield running


@pytest.fixture(scope="module")
def app_names():
    return (f"app {number}" for number in itertools.count())


class TestPostgres(StoreContract):
    @pytest.fixture
    def make_store(self, postgres, app_names):
        name = next(app_names)
        return lambda: PostgresStore(postgres.url, name)
