import pytest

from tests.fleet.rig import Yard


@pytest.fixture
async def yard(monkeypatch):
    monkeypatch.setattr("reprefix.proxy.fleet.PROBE_EVERY_S", 0.02)
    monkeypatch.setattr("reprefix.dispatch.shared.RETRY_S", 0.02)
    async with Yard() as yard:
        yield yard
