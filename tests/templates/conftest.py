from functools import cache

import pytest

from tests.templates.models import FAMILIES, SMOL, made_up, real


@pytest.fixture(scope="package")
def family(tmp_path_factory):
    @cache
    def load(name):
        return real(SMOL) if name == "generic" else made_up(tmp_path_factory.mktemp("model"), FAMILIES[name])

    return load
