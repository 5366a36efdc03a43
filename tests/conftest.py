import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of public recordings, logs and traces, which is no part of the project."""
    folder = os.environ.get("REPREFIX_TEST_DATA")
    if not folder:
        pytest.skip("REPREFIX_TEST_DATA is not set")
    return Path(folder)
