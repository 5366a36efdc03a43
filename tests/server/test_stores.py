import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprefix.chat.generation import Text, Turn
from reprefix.errors import LeaseRefusedError
from reprefix.server import named
from reprefix.server.history import History, Stored
from reprefix.server.named import NamedCache, NamedCaches
from reprefix.server.shelf import Shelf
from reprefix.web.statuses import RefusedError
from tests.server.running import Clock


def add(caches, request=b'{"contents": []}', expires=4e9):
    fields = {"model": "m", "display_name": "", "created": 0, "updated": 0, "expires": expires, "tokens": 1}
    cache = NamedCache(tenant="t", name=caches.new_name(), request_bytes=len(request), **fields)
    caches.add(cache, request)
    return cache


def opened(folder, clock=None):
    return NamedCaches(Shelf(folder / "named"), clock or Clock())


def test_two_servers_share_a_folder(tmp_path):
    first, second = opened(tmp_path), opened(tmp_path)
    cache = add(first, b"content")
    assert second.request(second.get("t", cache.name)) == b"content"
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
    second.remove(cache)
    assert first.of("t") == list((tmp_path / "named").iterdir()) == []


def test_the_first_version_of_the_files_opens(tmp_path):
    (tmp_path / "named").mkdir()
    about = (
        b'{"tenant":"t","name":"cachedContents/a","model":"m","display_name":"d","created":0.0,"updated":0.0,'
        b'"expires":9e9,"tokens":1,"request_bytes":2}'
    )
    checksum = b"ec5dcbc71da6cce12a6eb3a260a4919f11538587aecd497149bc2c299e3d4ba2"
    (tmp_path / "named" / "t.a.about").write_bytes(b"reprefix-named 1 " + checksum + b"\n" + about)
    assert opened(tmp_path).get("t", "cachedContents/a").display_name == "d"


@given(st.sampled_from(["about", "request"]), st.integers(0), st.integers(1, 255))
def test_a_damaged_cache_is_not_found(tmp_path_factory, part, place, flip):
    caches = opened(folder := tmp_path_factory.mktemp("cache"))
    cache, other = add(caches), add(caches)
    [path] = folder.rglob(f"*{cache.name.rpartition('/')[2]}.{part}")
    data = bytearray(path.read_bytes())
    data[place % len(data)] ^= flip
    path.write_bytes(data)
    with pytest.raises(RefusedError):
        caches.request(caches.get("t", cache.name))
    assert caches.of("t") == [other]


def test_files_of_a_later_version_are_left_alone(tmp_path):
    (tmp_path / "named").mkdir()
    for part in ("about", "request"):
        (tmp_path / "named" / f"t.a.{part}").write_bytes(b"reprefix-named 2 anything\n")
    assert opened(tmp_path).of("t") == []
    assert len(list((tmp_path / "named").iterdir())) == 2


def test_expired_content_is_removed_at_start(tmp_path):
    add(opened(tmp_path), expires=1)
    opened(tmp_path)
    assert list((tmp_path / "named").iterdir()) == []


@pytest.mark.parametrize("name", ["../../x", "cachedContents/", "\0", "a" * 999])
def test_a_name_is_never_a_path(tmp_path, name):
    with pytest.raises(RefusedError):
        opened(tmp_path).get("t", name)


def test_a_tenants_content_is_bounded(monkeypatch):
    monkeypatch.setattr(named, "MAX_TENANT_BYTES", 100)
    caches = NamedCaches({}, Clock())
    add(caches, bytes(60))
    with pytest.raises(LeaseRefusedError):
        add(caches, bytes(60))


def test_history_forgets_the_least_recently_used():
    stored = Stored((Turn("user", (Text("x" * 1000),)),), b"{}")
    history = History(max_bytes=2 * stored.size)
    for name in "abc":
        history.add("t", name, stored)
        assert history.get("t", "a") is stored
    with pytest.raises(RefusedError):
        history.get("t", "b")


def test_a_tenant_that_floods_the_history_loses_only_its_own():
    stored = Stored((Turn("user", (Text("x" * 1000),)),), b"{}")
    history = History(max_bytes=4 * stored.size)
    history.add("quiet", "a", stored)
    for name in "abcdefgh":
        history.add("loud", name, stored)
    history.add("loud", "huge", Stored(stored.turns * 9, b"{}"))
    assert history.get("quiet", "a") is stored
