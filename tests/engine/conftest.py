from functools import cache

import pytest

from tests.engine.tiny import save_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    return cache(lambda family="llama": save_model(tmp_path_factory.mktemp(family), family))
