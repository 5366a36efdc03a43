import pytest

from tests.engine.tiny import save_model
from tests.server.running import new_key, running


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with running(log=tmp_path_factory.mktemp("server") / "log.jsonl", cache_memory=512 * 2**20) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model that loads at once, for tests that need a server of their own. Each byte is a token."""
    return save_model(tmp_path_factory.mktemp("models") / "tiny", "llama", max_position_embeddings=4096)


@pytest.fixture
def key():
    """A tenant of the test's own, so that it starts cold."""
    return new_key()
