import pytest

from tests.server.running import new_key, running


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with running(log=tmp_path_factory.mktemp("server") / "log.jsonl", cache_memory=512 * 2**20) as server:
        yield server


@pytest.fixture
def key():
    """A tenant of the test's own, so that it starts cold."""
    return new_key()
