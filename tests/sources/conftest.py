import pytest

from tests.sources.apis import Recorder


@pytest.fixture(scope="session")
def _recorder():
    with Recorder().serving() as recorder:
        yield recorder


@pytest.fixture
def api(_recorder):
    _recorder.seen.clear()
    _recorder.replies.clear()
    return _recorder
