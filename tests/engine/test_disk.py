"""The disk tier, through the engine. A new rig on the same folder is a restart."""

import math
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from threading import Event

import pytest
import torch

from benchmarks.disk_fuzz import Bench
from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.disk import entries, writer
from reprefix.engine.job import EVERYONE, Lease
from reprefix.errors import InvalidInputError
from tests.engine.test_accuracy import packed
from tests.engine.tiny import Rig, prompt, save_model, stock_adapted, stock_model

TEXT, OTHER = prompt(1100), prompt(1100, seed=1)
STORED = 1100 // PAGE_TOKENS * PAGE_TOKENS
FILE_BYTES = entries.HEADER_BYTES + 2 * 2 * PAGE_TOKENS * 64 * 2
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=4096)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(model, root, monkeypatch):
    """Flushes the earlier rigs, as stopping does, and starts another."""
    monkeypatch.setattr("reprefix.engine.disk.pace.HEAD_START_S", math.inf)
    rigs = []

    def start(folder=model, pages=60, **options):
        for rig in rigs:
            rig.core.flush()
        rigs.append(Rig(folder, pages, **{"cache_dir": root, "dtype": "bfloat16"} | options))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.core.flush()


@pytest.fixture
def stalled_disk(monkeypatch):
    """Writes wait until this event is set."""
    resume, write = Event(), entries.write
    monkeypatch.setattr(entries, "write", lambda *args: (resume.wait(60), write(*args)))
    yield resume
    resume.set()


def pages_in(root):
    """First pages first."""
    return sorted(root.glob("kv/*/*.page"), key=lambda path: -path.stat().st_mtime_ns)


def cached(rig, tokens=TEXT, **job):
    return rig.cached(rig.run(tokens, job))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.2), ("float64", 1e-6)])
def test_a_prefix_survives_a_restart(start, model, device, dtype, tolerance):
    assert cached(start(device=device, dtype=dtype)) == 0
    rig = start(device=device, dtype=dtype)
    rig.run(TEXT[:100])  # reads one page, and leaves half of the next in memory
    ticket = rig.run((*TEXT, 1, 2, 3))
    assert rig.cached(ticket) == STORED
    assert rig.core.stats().tokens_from_disk == 64 + STORED - 100
    assert rig.error(ticket, stock_model(model)) < tolerance


def test_a_prefix_outlives_eviction(start):
    rig = start(pages=20)
    cold = rig.rows(rig.run(TEXT))
    rig.run(OTHER)
    rig.core.flush()
    again = rig.run(TEXT)
    assert rig.cached(again) == STORED and rig.core.stats().tokens_from_disk > 900
    torch.testing.assert_close(rig.rows(again), cold, atol=0.1, rtol=0)


def test_short_prompts_stay_in_memory(start, root):
    start().run(TEXT[:1023])
    start().run(OTHER[:1024])
    assert cached(start()) == 0 and len(pages_in(root)) >= 16
    assert cached(start(), OTHER) == 1024


@pytest.mark.parametrize(("backlog", "kept"), [(1 << 30, STORED), (0, PAGE_TOKENS * 2)])
def test_pages_that_are_evicted_before_their_turn(start, model, monkeypatch, stalled_disk, backlog, kept):
    monkeypatch.setattr(writer, "MAX_BACKLOG_BYTES", backlog)
    rig = start(pages=20)
    rig.run(TEXT)
    rig.run(OTHER)
    stalled_disk.set()
    rig = start()
    assert rig.cached(ticket := rig.run(TEXT)) == kept
    assert rig.error(ticket, stock_model(model)) < 0.2


def test_tenants_salts_and_layouts_share_nothing(start):
    start().run(TEXT, {"tenant": "ab", "salt": "c"})
    rig = start()
    for tenant, salt in (("ab", ""), ("x", "c"), ("a", "bc"), ("", "")):
        assert cached(rig, tenant=tenant, salt=salt) == 0
    assert cached(rig, tenant="ab", salt="c") == STORED
    assert cached(start(dtype="float32"), tenant="ab", salt="c") == 0


def test_weights_are_named_by_content(start, model, tmp_path):
    start().run(TEXT)
    copy = shutil.copytree(model, tmp_path / "copy")
    assert cached(start(copy)) == STORED
    weights, before = copy / "model.safetensors", (copy / "model.safetensors").stat()
    flip(weights, -2)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(start(copy)) == 0
    config = shutil.copytree(model, tmp_path / "config") / "config.json"
    config.write_text(config.read_text().replace('"rope_theta": 10000', '"rope_theta": 20000'))
    assert cached(start(config.parent)) == 0


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "payload": lambda path, other: flip(path, -1),
    "header": lambda path, other: flip(path, 3000),
    "cut": lambda path, other: os.truncate(path, 5000),
    "empty": lambda path, other: os.truncate(path, 0),
    "swapped": lambda path, other: shutil.copyfile(other, path),
    "missing": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_computed_and_stored_again(start, model, root, damage):
    start().run(TEXT)
    rig, pages = start(), pages_in(root)
    rig.run(TEXT[:340])
    DAMAGE[damage](pages[5], pages[6])
    ticket = rig.run(TEXT)
    assert rig.cached(ticket) == (340 if damage == "missing" else 320)
    assert rig.error(ticket, stock_model(model)) < 0.2
    assert cached(start()) == STORED


def test_random_damage_changes_no_answer(tmp_path):
    bench, random = Bench(tmp_path), Random(0)
    assert len({bench.trial(random) for _ in range(15)}) > 3


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-4), pytest.param("auto", 0.08, marks=packed)]
)
def test_what_version_1_stored_still_opens(start, root, dtype, tolerance):
    """Never write these files again: they stand for what users have. A new version adds a folder."""
    stored = Path(__file__).parent / "stored-v1"
    shutil.copytree(stored / "cache", root)
    options = {"adapters": {"tuned": stored / "adapter"}, "device": "cpu", "dtype": dtype}
    rig = start(stored / "model", clock=lambda: 1000.0, **options)
    assert [(grant.name, grant.expires_at) for grant in rig.core.leases] == [("manual", 3600)]
    ticket = rig.run(range(90), {"tenant": "tenant", "salt": "salt", "adapter": "tuned"})
    assert rig.cached(ticket) == 75
    assert rig.error(ticket, stock_adapted(stored / "model", stored / "adapter")) < tolerance


def test_files_are_the_owners_alone(start, root):
    start().run(TEXT, {"leases": (Lease(100, 60),)})
    start()
    assert {path.stat().st_mode & 0o777 for path in (root, *root.rglob("*"))} == {0o600, 0o700}


def test_the_quota_takes_the_ends_of_old_prefixes_and_counts_what_others_left(start, root):
    start(dtype="float32").run(TEXT)
    start().run(TEXT)
    start()
    (root / "kv/draft").write_bytes(bytes(FILE_BYTES))
    (mine := root / "kv/notes.txt").write_text("not ours")
    rig = start(cache_dir_quota=25 * FILE_BYTES)
    assert sum(path.stat().st_size for path in pages_in(root)) <= 25 * FILE_BYTES
    assert not (root / "kv/draft").exists()
    rig.run(OTHER)
    rig = start(cache_dir_quota=25 * FILE_BYTES)
    assert len(pages_in(root)) <= 25 and len(list(root.glob("kv/*/"))) == 1 and mine.exists()
    assert cached(rig, OTHER) == STORED
    assert 4 * PAGE_TOKENS <= cached(rig) <= 8 * PAGE_TOKENS


def test_a_hit_in_memory_counts_as_a_use_on_disk(start):
    rig = start(cache_dir_quota=40 * FILE_BYTES)
    for text in (TEXT, OTHER, TEXT, prompt(1100, seed=2)):
        rig.run(text)
    assert cached(start()) == STORED


def test_the_quota_takes_leased_pages_last(start):
    rig = start(cache_dir_quota=25 * FILE_BYTES)
    rig.run(TEXT, {"leases": (Lease(1000, 600, "manual"),)})
    rig.run(OTHER)
    assert start().core.stats().pages_leased == 16


def test_two_engines_share_a_folder_and_its_quota(start, model, root):
    rigs = [start(cache_dir_quota=40 * FILE_BYTES) for _ in range(2)]
    for seed in range(4):
        for rig in rigs:
            rig.run(prompt(1100, seed), {"tenant": str(id(rig))})
    rigs[0].run(TEXT)
    start()
    assert 30 <= len(pages_in(root)) <= 40
    assert rigs[1].cached(ticket := rigs[1].run(TEXT)) == STORED
    assert rigs[1].error(ticket, stock_model(model)) < 0.2


def test_a_disk_that_takes_no_more_costs_one_warning(start, model, root, caplog):
    rig, limits = start(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES // 2, limits[1]))
    try:
        ticket = rig.run(TEXT)
        rig.core.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert rig.error(ticket, stock_model(model)) < 0.2
    assert len(caplog.records) == 1 and "cannot write" in caplog.text
    assert not pages_in(root) and not (root / "kv/draft").exists()
    rig.run(TEXT)
    assert cached(start()) == STORED


def test_a_folder_that_is_removed_comes_back(start, root):
    rig = start()
    shutil.rmtree(root)
    rig.run(TEXT)
    assert cached(start()) == STORED


def test_a_folder_that_cannot_be_made_is_named(start, model):
    with pytest.raises(InvalidInputError, match="cannot keep a cache in"):
        start(cache_dir=model / "config.json" / "cache")


def test_a_kill_in_the_middle_of_a_write(start, model, root):
    script = f"""
import os, itertools, reprefix
from tests.engine.tiny import prompt
count, writev = itertools.count(), os.writev
def dying(handle, buffers):
    if next(count) < 5:
        return writev(handle, buffers)
    writev(handle, (buffers[0], buffers[1][:4096]))
    os.kill(os.getpid(), 9)
os.writev = dying
engine = reprefix.Engine({str(model)!r}, cache_memory="4MiB", cache_dir={str(root)!r}, dtype="bfloat16")
engine.generate([prompt(1100)], max_tokens=1, progress=False)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert (root / "kv/draft").stat().st_size == 8192
    rig = start()
    assert rig.cached(ticket := rig.run(TEXT)) == 5 * PAGE_TOKENS
    assert rig.error(ticket, stock_model(model)) < 0.2
    assert cached(start()) == STORED


def test_flushing_gives_up_on_a_stalled_disk(start, root, monkeypatch, stalled_disk):
    monkeypatch.setattr(writer, "FLUSH_S", 0.01)
    rig = start()
    rig.run(TEXT)
    rig.core.flush()
    stalled_disk.set()
    monkeypatch.setattr(writer, "FLUSH_S", 60)
    rig.core.flush()
    assert len(pages_in(root)) <= 1


def test_a_disk_that_is_slower_than_computing_is_not_read(start, monkeypatch):
    start().run(TEXT)
    rig = start()
    monkeypatch.setattr("reprefix.engine.disk.pace.HEAD_START_S", -1)
    assert cached(rig) == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_leases_survive_to_the_token_and_to_the_second(start, model, dtype):
    rig = start(dtype=dtype)
    leases = (Lease(33, 300), Lease(101, 3600), Lease(151, 60, "manual"), Lease(170, 60, "deleted"))
    rig.run(TEXT[:200], {"tenant": "a", "leases": leases})
    rig.run(OTHER[:200], {"tenant": EVERYONE, "leases": (Lease(200, math.inf, "warm"),)})
    rig.core.leases.renew("a", "manual", 9000)
    rig.core.leases.renew("a", "deleted", 0)
    expected = {len(grant.tokens): grant.expires_at for grant in rig.core.leases if len(grant.tokens) < 200}
    assert sorted(expected) == [33, 101, 151]
    rig = start(dtype=dtype)
    assert {len(grant.tokens): grant.expires_at for grant in rig.core.leases} == pytest.approx(
        expected, abs=5
    )
    assert rig.cached(ticket := rig.run(TEXT[:200], {"tenant": "a"})) == 151
    assert rig.error(ticket, stock_model(model)) < 0.2
    rig.core.leases.renew("a", "manual", 0)
    assert sorted(len(grant.tokens) for grant in start(dtype=dtype).core.leases) == [33, 101]


def test_a_lease_that_expired_meanwhile_is_removed(start, root):
    start().run(TEXT[:200], {"leases": (Lease(100, 60),)})
    start()
    assert not list(start(clock=lambda: time.time() + 61).core.leases)
    assert not list(root.glob("kv/*/*.lease"))


@pytest.mark.parametrize("pattern", ["*.lease", "*.page"])
def test_a_damaged_lease_is_not_granted(start, root, pattern):
    start().run(TEXT[:200], {"leases": (Lease(100, 60),)})
    start()
    flip(next(root.glob(f"kv/*/{pattern}")), -1)
    assert not list(start().core.leases)


def test_a_lease_that_no_longer_fits_is_not_granted(start):
    start().run(TEXT[:900], {"leases": (Lease(100, 60), Lease(500, 60, "manual"), Lease(900, 60))})
    assert [len(grant.tokens) for grant in start(pages=10).core.leases] == [100]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_partial_page_holds_nothing_of_later_tokens(start, tmp_path, dtype):
    for name, tokens in (("a", TEXT[:60]), ("b", TEXT[:33] + OTHER[:27])):
        start(cache_dir=tmp_path / name, dtype=dtype).run(tokens, {"leases": (Lease(33, 60),)})
    start()
    [a], [b] = pages_in(tmp_path / "a"), pages_in(tmp_path / "b")
    assert (a.name, a.read_bytes()) == (b.name, b.read_bytes())
