import sys

from benchmarks.fleet import measure
from tests.server.running import MODEL


async def test_two_of_our_servers_hit_and_survive_a_kill():
    serve = [sys.executable, "-m", "reprefix", "serve", MODEL, "--cache-memory", "256MiB"]
    found = await measure([serve, serve], MODEL)
    assert found["requests"] == [4, 4]
    assert found["warm"] > 0.85
    assert max(found["cold"], found["another tenant"]) < 0.05
    assert found["killed under load"]["lost"] == 0
    assert found["killed under load"]["moved"] > 0
    assert found["killed under load"]["whole"] >= 24
